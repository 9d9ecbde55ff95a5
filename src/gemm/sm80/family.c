/* The portable GEMM: its variants, their grids, and the pointers that they take. */
#include "gemm/cost.h"

TLF_COST(REFILL_CYCLES, 2500); /* an estimate: each tile starts on empty rings */

TLF_DECLARE_IMAGES(gemm_sm80);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(tokens, rows, parts, teams, stages, weights, cycles)                               \
    {"sm80_t" #tokens "_r" #rows "_" #weights,                                                     \
     TLF_FAMILY_sm80,                                                                              \
     {tokens, rows, TLF_UNIT_K, tokens},                                                           \
     .features = TLF_READS(weights),                                                               \
     .choices = TLF_CHOICE_SPLITS | TLF_CHOICE_BAND,                                               \
     .threads = 128 * (parts),                                                                     \
     .shared_bytes = TLF_GEMM_PORTABLE_BYTES(tokens, rows, teams, stages, TLF_UNIT_##weights),     \
     .cost = (cycles),                                                                             \
     TLF_16_BIT_KERNELS(gemm_sm80, "gemm_sm80_t" #tokens "_r" #rows "_" #weights)},
#include "gemm/sm80/variants.def"
};

static tlf_gemm_pace pace(const tlf_gemm_shape *shape, tlf_choice choice, int width, double busy) {
    (void)shape, (void)width, (void)busy;
    return (tlf_gemm_pace){choice.variant->cost, REFILL_CYCLES};
}

static tlf_status price(tlf_search *s, const tlf_variant *v) {
    if (s->request.splits > 1)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is 1", s->request.splits);
    tlf_choice choice = {v, .splits = 1, .band = s->request.band};
    tlf_offer(s, choice, tlf_gemm_cycles(s->shape, s->gpu, choice, v->tile.rows, pace));
    return TLF_OK;
}

/* Blocks gain nothing by staying, except to read the groups once. Up to two share an SM. */
static void lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan) {
    plan->choice.splits = 0; /* a request may say 1, but there is no choice */
    plan->tokens = plan->choice.variant->tile.rows;
    plan->shared_bytes = plan->choice.variant->shared_bytes;
    plan->blocks =
        (int)tlf_min(tlf_gemm_blocks(shape, plan->choice, plan->tokens),
                     shape->grouped ? 2 * tlf_gemm_slots(gpu, plan->choice) : TLF_MAX_EXTENT);
}

static tlf_status describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_tensor *a, const tlf_tensor codes[2],
                           const tlf_cuda_scope *scope, tlf_gemm_params *p) {
    (void)problem, (void)plan, (void)scope;
    tlf_gemm_point_at(a, p);
    /* Unlike TMA, cp.async would read past a row that ends within its 16 bytes. */
    p->codes_aligned = p->codes_aligned && codes[0].shape[2] % 16 == 0;
    return TLF_OK;
}

const tlf_gemm_family tlf_gemm_sm80 = {{variants, TLF_COUNT(variants)}, price, lay_out, describe};
