/* What must hold for any plan, on random problems and made-up GPUs. The recorder checks each
 * launch. Nothing here says which variant should win, so the cost models are free to change. */
#include "bsr/layout.h"
#include "bsr/schedule.h"
#include "core/tensor.h"
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

enum { TRIALS = 5000 };

/* Partial results that merely fill the GPU take room by the SM, not by the problem. */
#define FILL_BYTES_PER_SM ((int64_t)2 << 20)

static const tlf_gpu *begin_trial(void) {
    destroy_plans();
    start_on(TLF_CUDA);
    return ONE_IN(3) ? make_up_portable_gpu() : make_up_gpu();
}

static tlf_dtype random_type(void) {
    return ONE_IN(2) ? TLF_F16 : TLF_BF16;
}

static recording record(call *c, tlf_call_info *info) {
    recorded.count = 0;
    SUCCEEDS(provide_workspace(c, info));
    CHECK(recorded.count == 0);
    SUCCEEDS(submit(c));
    return recorded;
}

/* Runs the call, then again with the variant that its query named. Returns the workspace. */
static int64_t check_plan(call c, bool has_work) {
    tlf_call_info chosen, forced;
    recording first = record(&c, &chosen);
    CHECK((first.count > 0) == has_work);
    c.exec.variant = chosen.variant;
    recording second = record(&c, &forced);
    assert_string_equal(forced.variant, chosen.variant);
    CHECK(forced.workspace_bytes == chosen.workspace_bytes && second.count == first.count);
    for (int i = 0; i < first.count; i++) {
        CHECK(first.launches[i].kernel == second.launches[i].kernel);
        CHECK(!memcmp(&first.launches[i].grid, &second.launches[i].grid, sizeof(tlf_grid)));
    }
    return (int64_t)chosen.workspace_bytes;
}

/* The bound does not depend on the keys, so no plan can keep the scores. */
static void check_attention(call c, const tlf_gpu *gpu) {
    int64_t outputs = tlf_elements(&c.attention.out);
    CHECK(check_plan(c, outputs > 0) <= 8 * outputs + gpu->sms * FILL_BYTES_PER_SM);
}

TEST(attention) {
    for (int i = 0; i < TRIALS; i++) {
        const tlf_gpu *gpu = begin_trial();
        check_attention(random_attention(random_type()), gpu);
    }
}

TEST(attention_at_the_size_limits) {
    const int64_t sizes[] = {1, 1 << 10, 1 << 20, 1 << 30};
    for (int i = 0; i < 16; i++) {
        const tlf_gpu *gpu = begin_trial();
        note("%ld x %ld", sizes[i / 4], sizes[i % 4]);
        check_attention(attention_call(TLF_F16, 1, sizes[i / 4], sizes[i % 4], 2, 1, 128), gpu);
        check_attention(attention_call(TLF_F16, sizes[i / 4] / 4 + 1, 1, 9, 1, 1, 8), gpu);
    }
}

/* At most a 16-bit copy of a: never the decoded weights, nor either product of a gate. */
TEST(nvfp4_gemm) {
    for (int i = 0; i < TRIALS; i++) {
        const tlf_gpu *gpu = begin_trial();
        call c = random_gemm(random_type());
        const tlf_nvfp4_gemm_args *g = &c.gemm;
        int64_t k = g->b.k ? g->b.k : 2 * g->b.data.shape[g->b.data.ndim - 1];
        int64_t rows = g->out.shape[0] * (g->out.ndim == 3 ? g->out.shape[1] : 1);
        CHECK(check_plan(c, tlf_elements(&g->out) > 0) <=
              2 * rows * (k + 256) + gpu->sms * FILL_BYTES_PER_SM);
    }
}

static bool may_round(const tlf_gpu *gpu, const tlf_matrix *b, int32_t precision) {
    return precision == TLF_FP8 && gpu->family == TLF_FAMILY_sm90 &&
           b->layout == TLF_PREPACKED_V2 && b->format != TLF_FORMAT_INT4;
}

static int launches_named(const recording *r, const char *part) {
    int count = 0;
    for (int i = 0; i < r->count; i++)
        count += strstr(r->launches[i].kernel->name, part) != NULL;
    return count;
}

/* The workspace is at most a 16-bit copy of a, or one in FP8 with its scales, and a counter. */
TEST(gemm) {
    int rounded = 0, narrow = 0;
    for (int i = 0; i < TRIALS; i++) {
        const tlf_gpu *gpu = begin_trial();
        call c = random_layer(random_type());
        const tlf_gemm_args *g = &c.matrix_gemm;
        int64_t rows = g->a.shape[0];
        CHECK(check_plan(c, rows > 0) <= 2 * rows * (g->b->k + 128) + 256);
        tlf_call_info info;
        recording r = record(&c, &info);
        CHECK(r.count <= 2 && launches_named(&r, "_fp8") == (rows && info.precision == TLF_FP8));
        CHECK(info.precision == TLF_EXACT || may_round(gpu, g->b, g->precision));
        rounded += launches_named(&r, "_fp8");
        narrow += launches_named(&r, "_narrow_");
    }
    CHECK(rounded > 0 && narrow > 0);
}

TEST(a_gemm_that_reads_in_place_does_without_a_workspace) {
    int spared = 0;
    for (int i = 0; i < TRIALS; i++) {
        begin_trial();
        call c = random_layer(random_type());
        const tlf_gemm_args *g = &c.matrix_gemm;
        if (g->b->layout == TLF_PLAIN || g->a.dtype == TLF_E4M3 || !tlf_rows_aligned(&g->a) ||
            !g->a.shape[0])
            continue;
        recorded.count = 0;
        SUCCEEDS(submit(&c));
        CHECK(recorded.count == 1 && !launches_named(&recorded, "_fp8"));
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        spared += info.workspace_bytes > 0;
    }
    CHECK(spared > 100);
}

/* Each slot has 16-bit rows of H and of I, and a copy of one. Nothing grows as tokens x experts. */
TEST(experts) {
    int rounded = 0, narrow = 0;
    for (int i = 0; i < TRIALS; i++) {
        const tlf_gpu *gpu = begin_trial();
        call c = random_experts(random_type());
        const tlf_moe_args *m = &c.matrix_moe;
        int64_t tokens = m->x.shape[0], slots = tlf_elements(&m->expert_ids);
        tlf_call_info info;
        recording r = record(&c, &info);
        CHECK((int64_t)info.workspace_bytes <=
              4 * slots * (m->up->k + m->up->rows + 128) + 4 * TLF_MAX_GROUPS + 2048);
        CHECK((r.count > 0) == (tokens > 0));
        CHECK(info.precision == TLF_EXACT ? !launches_named(&r, "_fp8")
                                          : may_round(gpu, m->up, m->precision));
        /* Only the products copy rows, for FP8 or for plain weights. Few slots need no sort. */
        int copies = m->up->layout == TLF_PLAIN ? 2 : info.precision == TLF_FP8;
        CHECK(r.count <= 4 + (slots > 256) + copies);
        rounded += launches_named(&r, "_fp8") == 2;
        narrow += launches_named(&r, "_narrow_");
    }
    CHECK(rounded > 0 && narrow > 0);
}

TEST(block_sparse) {
    for (int i = 0; i < TRIALS / 10; i++) {
        const tlf_gpu *gpu = begin_trial();
        call create = random_create(random_type());
        recorded.count = 0;
        SUCCEEDS(submit(&create));
        tlf_bsr_info info = {.struct_size = sizeof info};
        SUCCEEDS(tlf_bsr_describe(last_plan(), &info));
        CHECK(!(info.merged && create.create.no_merge));
        for (int j = 0; j < 10; j++) {
            call c = random_matmul(last_plan());
            int64_t copy_of_b = 2 * (info.cols + 8) * (c.matmul.b.shape[1] + 8);
            CHECK(check_plan(c, tlf_elements(&c.matmul.out) > 0) <=
                  copy_of_b + gpu->sms * FILL_BYTES_PER_SM);
        }
    }
}

TEST(the_sparse_schedule_lists_each_unit_once) {
    enum { MOST = 40 };
    for (int i = 0; i < TRIALS; i++) {
        tlf_bsr_schedule s = {.bands = (int32_t)up_to(MOST), .strips = (int32_t)up_to(MOST)};
        s.outsized = (int32_t)between(0, s.bands - 1);
        s.panel_strips = (int32_t)between(1, s.strips);
        bool seen[MOST][MOST] = {0};
        for (int index = 0; index < s.bands * s.strips; index++) {
            tlf_bsr_unit u = tlf_bsr_unit_at(s, index);
            CHECK(u.band >= 0 && u.band < s.bands && u.strip >= 0 && u.strip < s.strips);
            CHECK(!seen[u.band][u.strip]);
            seen[u.band][u.strip] = true;
        }
    }
}

/* The first piece of the block at (row, k), or -1. */
static int32_t piece_at(const tlf_bsr_layout *layout, int32_t row, int32_t k) {
    for (const tlf_bsr_step *s = layout->steps; s < layout->steps + layout->counts.steps; s++) {
        int bit = (row - s->row) / 64 * TLF_BSR_STEP_SLICES;
        if (s->k[0] == k && row >= s->row && bit < 64 && s->mask >> bit & 1)
            return s->first_piece + __builtin_popcountll(s->mask & (((uint64_t)1 << bit) - 1));
    }
    return -1;
}

TEST(both_listings_find_each_block_in_the_same_place) {
    int64_t compared = 0;
    for (int i = 0; i < 100; i++) {
        begin_trial();
        call c = create_call(TLF_F16, up_to(900), up_to(900), 64, 64, (int)between(5, 100));
        tlf_bsr_pattern pattern = {0};
        tlf_bsr_layout single, stacked;
        SUCCEEDS(tlf_bsr_pattern_read(&c.create, &pattern));
        SUCCEEDS(tlf_bsr_lay_out(&pattern, (tlf_bsr_format){64, 1, 64}, &single));
        SUCCEEDS(tlf_bsr_lay_out(&pattern, (tlf_bsr_format){64, 4, 64}, &stacked));
        SUCCEEDS(tlf_bsr_share_pieces(&stacked, 64, &single));
        CHECK(single.counts.pieces == stacked.counts.pieces);
        for (const tlf_bsr_step *s = single.steps; s < single.steps + single.counts.steps; s++)
            CHECK(s->first_piece == piece_at(&stacked, s->row, s->k[0]));
        compared += single.counts.steps;
        tlf_bsr_layout_free(&single);
        tlf_bsr_layout_free(&stacked);
        tlf_bsr_pattern_free(&pattern);
    }
    CHECK(compared > 0);
}

TEST(conversions_and_merges) {
    for (int i = 0; i < TRIALS; i++) {
        const tlf_gpu *gpu = begin_trial();
        call c = random_conversion();
        tlf_call_info info;
        record(&c, &info);
        CHECK((int64_t)info.workspace_bytes <= gpu->sms * FILL_BYTES_PER_SM);
    }
}

RUN(CASE(attention), CASE(attention_at_the_size_limits), CASE(nvfp4_gemm), CASE(gemm),
    CASE(a_gemm_that_reads_in_place_does_without_a_workspace), CASE(experts), CASE(block_sparse),
    CASE(the_sparse_schedule_lists_each_unit_once),
    CASE(both_listings_find_each_block_in_the_same_place), CASE(conversions_and_merges))
