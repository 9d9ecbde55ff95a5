#include "gemm/fp4/host.h"

#include "gemm/cost.h"

enum { NARROW_TOKENS = 64, ARRANGE_BLOCKS_PER_SM = 8 };

extern tlf_image tlf_image_gemm_arrange;

/* These kernels have never been timed, so the cost is the rows that the busiest SM loads. */
static void offer(tlf_search *s, const tlf_variant *v, int tokens) {
    tlf_choice choice = {v, .band = s->request.band, .tokens = tokens};
    int64_t waves = tlf_ceil_div(tlf_gemm_blocks(s->shape, choice, tokens), s->gpu->sms);
    tlf_offer(s, choice, (double)waves * (v->tile.columns + tokens));
}

tlf_status tlf_fp4_price(tlf_search *s, const tlf_variant *v) {
    int asked = s->request.tokens;
    if (asked > v->tile.rows || asked % TLF_GEMM_CHUNK)
        return TLF_REFUSE("exec.variant has tokens=%d; expected a multiple of %d, up to %d", asked,
                          TLF_GEMM_CHUNK, v->tile.rows);
    offer(s, v, asked ? asked : NARROW_TOKENS);
    offer(s, v, asked ? asked : v->tile.rows);
    return TLF_OK;
}

/* A block does one tile. */
void tlf_fp4_lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan) {
    (void)gpu;
    plan->tokens = plan->choice.tokens;
    plan->shared_bytes = plan->choice.variant->shared_bytes;
    plan->blocks = (int)tlf_min(tlf_gemm_blocks(shape, plan->choice, plan->tokens), TLF_MAX_EXTENT);
}

/* An operand as the kernel will read it. */
typedef struct arranged {
    tlf_fp4_copy copy;
    tlf_tensor codes;
    tlf_fp4_operand operand;
    size_t codes_at, scales_at; /* in the workspace, for the parts that are copied */
} arranged;

static int64_t distinct_matrices(const tlf_packed *m) {
    return m->data_batch_stride || m->scale_batch_stride ? m->batch : 1;
}

static void arrange_codes(const tlf_packed *m, size_t *used, arranged *x) {
    x->codes = tlf_gemm_codes_of(m);
    if (!tlf_prepacked(m) && tlf_rows_aligned(&x->codes))
        return;
    int64_t shape[] = {distinct_matrices(m), m->rows, tlf_round_up(m->k / 2, 16)};
    x->codes = tlf_contiguous(NULL, TLF_U8, 3, shape);
    x->copy.code_cells = tlf_make_cells(shape[0], shape[1], shape[2] / 8);
    x->codes_at = tlf_reserve(used, 8 * x->copy.code_cells.count);
}

/* A last slice that is not whole would read the caller's padding, which may hold NaN. */
static bool scales_are_ready(const tlf_packed *m) {
    return m->layout == TLF_BLOCKED && m->k % TLF_FP4_SLICE == 0 &&
           (uintptr_t)m->scales % TLF_SCALE_LINE_BYTES == 0 &&
           m->scale_batch_stride % TLF_SCALE_LINE_BYTES == 0;
}

static void arrange_scales(const tlf_packed *m, bool slides, size_t *used, arranged *x) {
    int64_t slices = tlf_ceil_div(m->k, TLF_FP4_SLICE), matrices = distinct_matrices(m);
    int64_t lines = slides ? m->rows + TLF_SCALE_TILE_LINES - 1
                           : tlf_ceil_div(m->rows, TLF_SCALE_TILE_ROWS) * TLF_SCALE_TILE_LINES;
    x->operand = (tlf_fp4_operand){
        .scales = m->scales,
        .batch_stride = m->scale_batch_stride,
        .start_stride = slides ? TLF_SCALE_LINE_BYTES : slices * TLF_SCALE_TILE_BYTES,
        .slice_stride = slides ? lines * TLF_SCALE_LINE_BYTES : TLF_SCALE_TILE_BYTES,
        .start_bits = slides ? 0 : __builtin_ctz(TLF_SCALE_TILE_ROWS)};
    if (!slides && scales_are_ready(m))
        return;
    x->operand.batch_stride = matrices > 1 ? lines * slices * TLF_SCALE_LINE_BYTES : 0;
    x->copy.slides = slides;
    x->copy.scale_cells = tlf_make_cells(matrices, lines, slices);
    x->scales_at = tlf_reserve(used, TLF_SCALE_LINE_BYTES * x->copy.scale_cells.count);
}

/* The kernels can read a whole tile of scales, or either half. */
static bool tokens_keep_to_scale_tiles(const tlf_gemm_problem *p, int tokens) {
    uint32_t tiles = (uint32_t)tlf_ceil_div(p->m, tokens);
    return !p->ends &&
           (tiles <= 1 || tlf_gemm_width(p->m, tiles, tokens) % (TLF_SCALE_TILE_ROWS / 2) == 0);
}

/* Returns the bytes of workspace. Without a gate, both halves are b, and it is copied once. */
static size_t arrange(const tlf_gemm_problem *p, int tokens, arranged x[TLF_FP4_OPERANDS]) {
    const tlf_packed *given[] = {&p->b, p->gated ? &p->b2 : NULL, &p->a_nvfp4};
    size_t used = 0;
    for (int i = 0; i < TLF_FP4_OPERANDS; i++) {
        x[i] = (arranged){0};
        if (!given[i] || !p->m || !p->n || !p->k)
            continue;
        x[i].copy.from = *given[i];
        arrange_codes(given[i], &used, &x[i]);
        arrange_scales(given[i], i == TLF_FP4_A && !tokens_keep_to_scale_tiles(p, tokens), &used,
                       &x[i]);
        x[i].operand.batched = x[i].codes.shape[0] > 1;
    }
    return used;
}

size_t tlf_fp4_workspace_bytes(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan) {
    arranged x[TLF_FP4_OPERANDS];
    return arrange(problem, plan->tokens, x);
}

tlf_status tlf_fp4_describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                            const tlf_cuda_scope *scope, void *workspace, tlf_fp4_params *p,
                            tlf_arrange_params *first) {
    tlf_tile tile = plan->choice.variant->tile;
    arranged x[TLF_FP4_OPERANDS];
    arrange(problem, plan->tokens, x);
    for (int i = 0; i < TLF_FP4_OPERANDS; i++) {
        if (x[i].copy.code_cells.count)
            x[i].codes.data = x[i].copy.codes = (uint8_t *)workspace + x[i].codes_at;
        if (x[i].copy.scale_cells.count)
            x[i].operand.scales = x[i].copy.scales = (uint8_t *)workspace + x[i].scales_at;
        first->copies[i] = x[i].copy;
    }
    if (!problem->gated)
        x[1] = x[0];
    p->gemm.box = plan->tokens;
    p->slices = (int32_t)tlf_ceil_div(problem->k, TLF_FP4_SLICE);
    for (int i = 0; i < TLF_FP4_OPERANDS; i++) {
        bool is_a = i == TLF_FP4_A;
        const int box[TLF_MAX_DIMS] = {tile.depth / 2, is_a ? plan->tokens : tile.columns / 2, 1};
        p->operands[i] = x[i].operand;
        if (p->slices)
            TLF_TRY(tlf_cuda_map_tensor(scope, &x[i].codes, box[0], box,
                                        is_a ? &p->gemm.a_maps[0] : &p->gemm.code_maps[i]));
    }
    return TLF_OK;
}

tlf_kernel *tlf_fp4_first_pass(const tlf_arrange_params *first, const tlf_gpu *gpu,
                               tlf_grid *grid) {
    static tlf_kernel kernel = {.image = &tlf_image_gemm_arrange, .name = "gemm_arrange"};
    int64_t cells = 0;
    for (const tlf_fp4_copy *c = first->copies; c < first->copies + TLF_FP4_OPERANDS; c++)
        cells = tlf_max(cells, tlf_max(c->code_cells.count, c->scale_cells.count));
    int64_t blocks = tlf_min(tlf_ceil_div(cells, TLF_ARRANGE_THREADS),
                             (int64_t)gpu->sms * ARRANGE_BLOCKS_PER_SM);
    *grid = (tlf_grid){(int)blocks, TLF_ARRANGE_THREADS, 1, 0};
    return &kernel;
}
