/* Portable attention: its variants, their costs, and how they find q, k and v. */
#include "attention/plan.h"

TLF_DECLARE_IMAGES(attention_sm80);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(dim, rows, keys, stages, q_stages, kind, cycles)                                   \
    {"sm80_d" #dim "_q" #rows "_k" #keys "_" #kind,                                                \
     TLF_FAMILY_sm80,                                                                              \
     {rows, keys, dim, rows},                                                                      \
     .features = TLF_ATTENTION_DIM_##dim | TLF_ATTENTION_##kind,                                   \
     .choices = TLF_CHOICE_SPLITS,                                                                 \
     .threads = TLF_ATTENTION_SM80_THREADS(dim, rows),                                             \
     .shared_bytes = TLF_ATTENTION_SHARED_BYTES(dim, rows, keys, stages, q_stages),                \
     .blocks_per_sm = TLF_ATTENTION_SM80_BLOCKS_PER_SM(dim, rows),                                 \
     .cost = (cycles),                                                                             \
     TLF_16_BIT_KERNELS(attention_sm80, "attention_sm80_d" #dim "_q" #rows "_k" #keys "_" #kind)},
#include "attention/sm80/variants.def"
};

/* Estimates. */
TLF_COST(SLOWDOWN_PER_BLOCK, 0.7);
TLF_COST(BLOCK_BYTES_PER_CYCLE, 10);

static double slowdown(int64_t others) {
    return 1 + SLOWDOWN_PER_BLOCK * (double)tlf_max(others, 0);
}

static double pull(void) {
    return BLOCK_BYTES_PER_CYCLE;
}

static tlf_row_source source_of(const tlf_tensor *t) {
    return (tlf_row_source){t->data, {0, t->strides[0], t->strides[1], t->strides[2]}};
}

static tlf_status point_at_rows(const tlf_attention_problem *problem, const tlf_cuda_scope *scope,
                                tlf_attention_params *p) {
    (void)scope;
    p->q = source_of(&problem->q);
    p->k = source_of(&problem->k);
    p->v = source_of(&problem->v);
    return TLF_OK;
}

const tlf_attention_family tlf_attention_sm80 = {
    {variants, TLF_COUNT(variants)}, false, slowdown, pull, point_at_rows};
