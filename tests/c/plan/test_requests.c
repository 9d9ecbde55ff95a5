/* What a GPU call refuses: a forced variant that cannot serve it, and a bad workspace. */
#include "attention/plan.h"
#include "bsr/variants.h"
#include "gemm/plan.h"
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

#include <stdio.h>

#define EACH_VARIANT(v, variants)                                                                  \
    for (int i = 0; tlf_variant_at(&(variants), i); i++)                                           \
        for (const tlf_variant *(v) = tlf_variant_at(&(variants), i); (v); (v) = NULL)

static void use_gpu(void) {
    start_on(TLF_CUDA);
    while (make_up_gpu()->sms < 100)
        continue;
}

/* Forces `name` with `choices`. A refusal launches nothing, and an accepted name is the one used.
 */
static void force(place at, call c, const char *name, const char *choices, tlf_status status,
                  const char *text) {
    char variant[96];
    (void)snprintf(variant, sizeof variant, "%s%s", name, choices);
    note("%s", variant);
    c.exec.variant = variant;
    tlf_call_info info;
    recorded.count = 0;
    tlf_status queried = provide_workspace(&c, &info);
    check_status(at, submit(&c), status, text);
    CHECK(!has_query(c.entry) || queried == status);
    CHECK((recorded.count > 0) == (status == TLF_OK));
    if (status == TLF_OK && has_query(c.entry))
        CHECK(!strncmp(info.variant, name, strlen(name)) && strstr(info.variant, choices));
}

#define SERVES(c, name, choices) force(HERE, c, name, choices, TLF_OK, "")
#define REFUSES(c, name, choices, text) force(HERE, c, name, choices, TLF_UNSUPPORTED, text)

/* With the variant's types, and its values beside keys of `dim`. */
static call attention_for(const tlf_variant *v, int64_t dim) {
    bool narrow_v = v->tile.depth > 128 && !(v->features & TLF_SERVES(V_OVER_128));
    int64_t v_dim = narrow_v ? 128 : tlf_min(dim, TLF_MAX_HEAD_DIM);
    call c = attention_call(v->features & TLF_SERVES(CACHE_8) ? TLF_E4M3 : TLF_F16, 2, 100, 3000, 4,
                            2, dim);
    tlf_attention_args *a = &c.attention;
    a->q = TENSOR(v->types & TLF_TYPE(TLF_F16) ? TLF_F16 : TLF_E4M3, 2, 100, 4, dim);
    a->out = TENSOR(TLF_F16, 2, 100, 4, v_dim);
    a->v = v->features & TLF_SERVES(OWN_VALUES) ? a->v : a->k;
    a->v.shape[3] = v_dim;
    return c;
}

TEST(attention_variants) {
    EACH_VARIANT(v, tlf_attention_variants) {
        use_gpu();
        const char *name = v->name;
        call c = attention_for(v, v->tile.depth);
        SERVES(c, name, "");
        SERVES(c, name, ",splits=5");
        REFUSES(c, name, ",splits=1024", "splits");
        REFUSES(c, name, ",cluster=64", "");
        REFUSES(c, "cpu_generic", "", "another back end");
        if (v->tile.depth < TLF_MAX_HEAD_DIM)
            REFUSES(attention_for(v, v->tile.depth + 16), name, "", "head dim");
        c.attention.mask = TENSOR(TLF_BOOL, 1, 1, 100, 3000);
        force(HERE, c, name, "", v->features & TLF_SERVES(MASK) ? TLF_OK : TLF_UNSUPPORTED, name);
    }
}

static call packed_sequences(int64_t batch, int64_t tokens) {
    call c = attention_call(TLF_F16, 1, 1, 1, 32, 32, 128);
    tlf_attention_args *a = &c.attention;
    tlf_tensor *const packed[] = {&a->q, &a->k, &a->v, &a->out};
    for (int i = 0; i < TLF_COUNT(packed); i++)
        *packed[i] = TENSOR(TLF_F16, tokens, 32, 128);
    a->lse = (tlf_tensor){0};
    a->cu_seqlens_q = a->cu_seqlens_k = TENSOR(TLF_I32, batch + 1);
    a->max_seqlen_q = a->max_seqlen_k = tokens;
    return c;
}

/* Offsets on the device could give every sequence all the tokens. */
TEST(a_balanced_schedule_cannot_overflow_its_count_of_tiles) {
    use_gpu();
    for (int64_t over = 0; over < 2; over++) {
        call c = packed_sequences((1 << 14) + over, 1 << 17);
        c.exec.variant = "sm90_d128_q64_k64_general,balance=2";
        tlf_call_info info;
        check_status(HERE, provide_workspace(&c, &info), over ? TLF_UNSUPPORTED : TLF_OK,
                     over ? "over 2^30" : "");
    }
    call c = packed_sequences(1 << 18, 1 << 17);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(!strstr(info.variant, "balance=2"));
}

/* Without the first pass, the blocks would take each sequence for one tile and leave out the rest.
 */
TEST(only_sequences_of_one_tile_are_balanced_with_no_first_pass) {
    use_gpu();
    for (int64_t over = 0; over < 2; over++) {
        call c = attention_call(TLF_E4M3, 2, 4 + over, 3000, 4, 1, 128);
        c.attention.q = TENSOR(TLF_F16, 2, 4 + over, 4, 128);
        c.attention.out = TENSOR(TLF_F16, 2, 4 + over, 4, 128);
        SERVES(c, "sm90_d128_q16_k128_light", ",balance=2");
        CHECK(recorded.count == 2 + over);
    }
}

/* A tile of 16 rows holds one query of nine heads, so each of these sequences has three. With 8193
 * points for each, the line of the larger batch would pass 2^31. Whole tiles need no join. */
TEST(tiles_are_not_cut_if_their_line_could_overflow) {
    use_gpu();
    for (int64_t over = 0; over < 2; over++) {
        int64_t batch = over ? 100000 : 30000;
        call c = attention_call(TLF_F16, batch, 3, 1, 9, 1, 128);
        c.attention.k = c.attention.v = TENSOR(TLF_E4M3, 1024, 1024, 1, 128);
        c.attention.block_table = TENSOR(TLF_I32, batch, 1024);
        SERVES(c, "sm90_d128_q16_k128_light", ",balance=2");
        CHECK(recorded.count == 3 - over);
    }
}

static const unsigned reads[WEIGHT_KINDS] = {TLF_READS(raw), TLF_READS(prepacked), TLF_READS(nvfp4),
                                             TLF_READS(mxfp4), TLF_READS(int4)};

static void try_choices(call c, const tlf_variant *v) {
    const char *name = v->name;
    const char *const of_hopper[] = {",splits=2", ",stages=2", ",queue=2", ",tokens=16"};
    bool has_ring = v->family == TLF_FAMILY_sm90 && !strstr(name, "narrow");
    SERVES(c, name, ",band=3");
    REFUSES(c, name, ",splits=1024", "splits");
    REFUSES(c, name, ",cluster=64", "cluster=64");
    for (int i = 0; i < TLF_COUNT(of_hopper); i++) {
        if (has_ring)
            SERVES(c, name, of_hopper[i]);
        else
            REFUSES(c, name, of_hopper[i], of_hopper[i] + 1);
    }
    if (!has_ring)
        return;
    REFUSES(c, name, ",tokens=17", "tokens=17");
    REFUSES(c, name, ",tokens=1024", "tokens=1024");
    REFUSES(c, name, ",stages=1024", "stages");
    REFUSES(c, name, ",splits=2,queue=2", "splits=2");
}

static call either_call(bool experts, weights kind, tlf_precision precision) {
    return experts ? experts_call(TLF_F16, kind, precision, 100, 2, (layer){320, 4096, true, 4})
                   : layer_call(TLF_F16, kind, precision, 100, (layer){300, 4096, false, 0});
}

TEST(gemm_variants_alone_and_in_a_layer_of_experts) {
    EACH_VARIANT(v, tlf_gemm_variants) {
        for (int trial = 0; trial < 2 * WEIGHT_KINDS && !tlf_gemm_in_fp4(v); trial++) {
            use_gpu();
            weights kind = (weights)(trial / 2);
            call c = either_call(trial % 2, kind, TLF_FP8);
            if (!(v->features & reads[kind])) {
                REFUSES(c, v->name, "", v->name);
                continue;
            }
            try_choices(c, v);
            c = either_call(trial % 2, kind, TLF_EXACT);
            if (tlf_gemm_in_fp8(v))
                REFUSES(c, v->name, "", "expected the precision TLF_FP8");
            else
                SERVES(c, v->name, "");
        }
    }
}

/* With 2560 bytes of control words and 16 rings of 2304, 96384 of K fill shared memory. */
TEST(a_narrow_gemm_refuses_what_it_cannot_hold_or_address) {
    const char *name = "sm90_t8_narrow_nvfp4";
    const layer limits[] = {{64, 96384, false, 0}, {1 << 25, 16, false, 0}};
    const layer past[] = {{64, 96384 + 16, false, 0}, {(1 << 25) + 1, 16, false, 0}};
    for (int i = 0; i < TLF_COUNT(limits); i++) {
        use_gpu();
        SERVES(layer_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, 3, limits[i]), name, "");
        call c = layer_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, 1, past[i]);
        REFUSES(c, name, "", "does not serve n=");
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        CHECK(!strstr(info.variant, "narrow"));
    }
}

TEST(the_widest_tile_splits_k_and_loses_no_stage) {
    use_gpu();
    call c = layer_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, 512, (layer){4096, 4096, false, 0});
    SERVES(c, "sm90_t256_r128_nvfp4", ",splits=2,stages=3,band=16,queue=1,tokens=256");
    REFUSES(c, "sm90_t256_r128_nvfp4", ",splits=2,stages=4,tokens=256", "shared memory");
}

TEST(a_gpu_refuses_plain_mxfp4) {
    use_gpu();
    call good = sample_call(MATRIX_GEMM);
    const tlf_matrix *b = good.matrix_gemm.b;
    UNSUPPORTED("prepack", c.matrix_gemm.b = matrix_like(*b, TLF_PLAIN, 0, b->rows, b->k));
}

TEST(block_sparse_variants) {
    EACH_VARIANT(v, tlf_bsr_variants) {
        destroy_plans();
        use_gpu();
        const char *name = v->name;
        int height = v->tile.part_rows;
        call create = create_call(TLF_F16, 1024, 1024, height, 64, 30);
        REFUSES(create, name, ",cluster=64", "cluster=64");
        SERVES(create, name, "");
        call c = matmul_call(last_plan(), 1000);
        if (v->family == TLF_FAMILY_sm90)
            SERVES(c, name, ",cluster=2");
        else
            REFUSES(c, name, ",cluster=2", "cluster=2");
        SERVES(c, name, ",band=1");
        REFUSES(c, name, ",cluster=64", "cluster=64");
        REFUSES(c, tlf_variant_at(&tlf_bsr_variants, !i)->name, "", "bound to");
        if (v->choices & TLF_CHOICE_QUEUE) {
            SERVES(create, name, ",queue=2");
            tlf_call_info info;
            c = matmul_call(last_plan(), 1000);
            SUCCEEDS(provide_workspace(&c, &info));
            CHECK(strstr(info.variant, "queue=2"));
        }
        if (height > 16) {
            call small = create_call(TLF_F16, 1024, 1024, 16, 16, 100);
            small.create.no_merge = 1;
            REFUSES(small, name, "", "no_merge");
        }
        if (height >= 128)
            REFUSES(create_call(TLF_F16, 2048, 2048, 16, 16, 1), name, "", "times the storage");
    }
}

TEST(a_free_plan_refuses_variants_of_another_height) {
    use_gpu();
    call create = create_call(TLF_F16, 1024, 1024, 64, 64, 30);
    SUCCEEDS(submit(&create));
    tlf_bsr_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_bsr_describe(last_plan(), &info));
    call c = matmul_call(last_plan(), 64);
    EACH_VARIANT(v, tlf_bsr_variants)
    if (v->tile.part_rows != info.block_height)
        REFUSES(c, v->name, "", v->name);
}

static tlf_call_info choice_for(int64_t n) {
    call c = matmul_call(last_plan(), n);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    return info;
}

static void use_full_size_gpu(void) {
    use_gpu();
    while (make_up_gpu()->sms != 132) {
    }
}

/* A stack is 256 rows, so with a narrow b this matrix would keep 8 multiprocessors busy. */
TEST(a_small_typical_n_keeps_short_blocks_out_of_stacks) {
    use_full_size_gpu();
    call create = create_call(TLF_F16, 2048, 2048, 32, 32, 30);
    create.create.typical_n = 8192;
    SUCCEEDS(submit(&create));
    CHECK(strchr(choice_for(16).variant, 'x'));
    create.create.typical_n = 16;
    SUCCEEDS(submit(&create));
    CHECK(!strchr(choice_for(16).variant, 'x'));
}

TEST(blocks_of_64_are_stacked_only_for_a_wide_b) {
    use_full_size_gpu();
    call create = create_call(TLF_F16, 2048, 2048, 64, 64, 40);
    SUCCEEDS(submit(&create));
    CHECK(strstr(choice_for(16).variant, "_h64_"));
    CHECK(strstr(choice_for(2048).variant, "_h64x4_"));
}

static const tlf_tensor *an_input_of(const call *c) {
    switch (c->entry) {
    case ATTENTION:
        return &c->attention.k;
    case GEMM:
        return &c->gemm.a;
    case QUANTIZE:
        return &c->quantize.x;
    case MATRIX_GEMM:
        return &c->matrix_gemm.a;
    case MATRIX_MOE:
        return &c->matrix_moe.x;
    default:
        return &c->matmul.b;
    }
}

static void check_workspace(call c, void *workspace, size_t bytes, const char *text) {
    c.exec.workspace = workspace;
    c.exec.workspace_bytes = bytes;
    recorded.count = 0;
    FAILS(submit(&c), TLF_INVALID_ARGUMENT, text);
    CHECK(recorded.count == 0);
    tlf_call_info info = {.struct_size = sizeof info};
    SUCCEEDS(query_args(c.entry, c.bytes, &info));
}

TEST(workspaces) {
    use_gpu();
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        if (!has_query(e) || e == MATRIX_QUANTIZE)
            continue;
        recorded.count = 0;
        call c = sample_call(e);
        if (e == ATTENTION)
            c.exec.variant = "sm90_d64_q64_k128_plain,splits=5";
        if (e == MATRIX_GEMM)
            c.matrix_gemm.a = padded(c.matrix_gemm.a, 1);
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        size_t bytes = info.workspace_bytes;
        CHECK(bytes > 0);
        SUCCEEDS(submit(&c));
        check_workspace(c, NULL, bytes, "exec.workspace has 0 bytes");
        check_workspace(c, c.exec.workspace, bytes - 1, "this call needs");
        check_workspace(c, (char *)take(bytes + 8) + 8, bytes, "multiple of 16");
        check_workspace(c, an_input_of(&c)->data, bytes, "overlaps");
    }
}

static call fp8_queries(int64_t dim) {
    call c = attention_call(TLF_E4M3, 1, 4, 100, 2, 2, dim);
    c.attention.out = TENSOR(TLF_BF16, 1, 4, 2, dim);
    return c;
}

TEST(an_e4m3_q_is_refused_where_no_kernel_serves_it) {
    start_on(TLF_CUDA);
    describe_h100();
    call good = fp8_queries(256);
    ACCEPTED();
    UNSUPPORTED("with head dims of up to 256", c = fp8_queries(272));
    make_up_portable_gpu();
    UNSUPPORTED("q is e4m3, which only the sm90 kernels serve");
    ACCEPTED(c.attention.q = TENSOR(TLF_BF16, 1, 4, 2, 256));
}

/* Programs may count on it: the first release asked for none on most of these. */
TEST(attention_does_without_a_workspace) {
    int spared = 0;
    for (int i = 0; i < 2000; i++) {
        start_on(TLF_CUDA);
        (i % 2 ? make_up_portable_gpu : make_up_gpu)();
        call c = random_attention(TLF_F16);
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        if (!info.workspace_bytes || !tlf_elements(&c.attention.out))
            continue;
        c.exec.workspace_bytes = ONE_IN(2) ? 0 : info.workspace_bytes - 1;
        recorded.count = 0;
        if (tlf_present(&c.attention.key_block_counts)) {
            FAILS(submit(&c), TLF_INVALID_ARGUMENT, "this call needs");
            continue;
        }
        SUCCEEDS(submit(&c));
        CHECK(recorded.count == 1);
        spared++;
    }
    CHECK(spared > 100);
}

RUN(CASE(an_e4m3_q_is_refused_where_no_kernel_serves_it), CASE(attention_does_without_a_workspace),
    CASE(attention_variants), CASE(a_balanced_schedule_cannot_overflow_its_count_of_tiles),
    CASE(only_sequences_of_one_tile_are_balanced_with_no_first_pass),
    CASE(tiles_are_not_cut_if_their_line_could_overflow),
    CASE(gemm_variants_alone_and_in_a_layer_of_experts),
    CASE(a_narrow_gemm_refuses_what_it_cannot_hold_or_address),
    CASE(the_widest_tile_splits_k_and_loses_no_stage), CASE(a_gpu_refuses_plain_mxfp4),
    CASE(block_sparse_variants), CASE(a_free_plan_refuses_variants_of_another_height),
    CASE(a_small_typical_n_keeps_short_blocks_out_of_stacks),
    CASE(blocks_of_64_are_stacked_only_for_a_wide_b), CASE(workspaces))
