/* Portable attention: its variants and their costs. */
#include "attention/sm80/layout.h"
#include "attention/variants.h"

TLF_DECLARE_IMAGES(attention_sm80);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(dim, rows, keys, stages, q_stages, kind, cycles)                                   \
    {"sm80_d" #dim "_q" #rows "_k" #keys "_" #kind,                                                \
     TLF_FAMILY_sm80,                                                                              \
     {rows, keys, dim, rows},                                                                      \
     .features = TLF_SERVES_DIMS(dim, TLF_V_DIM_##dim) | TLF_SERVES(FAR_PAGES) |                   \
                 TLF_SERVES_##kind(rows, keys),                                                    \
     .choices = TLF_CHOICES(kind),                                                                 \
     .threads = TLF_ATTENTION_SM80_THREADS(dim, rows),                                             \
     .shared_bytes = TLF_ATTENTION_SM80_SHARED_BYTES(dim, rows, keys, stages, q_stages),           \
     .blocks_per_sm = TLF_ATTENTION_SM80_BLOCKS_PER_SM(dim, rows),                                 \
     .cost = (cycles),                                                                             \
     TLF_16_BIT_KERNELS(attention_sm80, "attention_sm80_d" #dim "_q" #rows "_k" #keys "_" #kind)},
#include "attention/sm80/variants.def"
};

/* Estimates. */
TLF_COST(SLOWDOWN_PER_BLOCK, 0.7);
TLF_COST(BLOCK_BYTES_PER_CYCLE, 10);

static int merge_bytes(const tlf_variant *v) {
    (void)v;
    return 0;
}

static double slowdown(int64_t others) {
    return 1 + SLOWDOWN_PER_BLOCK * (double)tlf_max(others, 0);
}

static double pull(void) {
    return BLOCK_BYTES_PER_CYCLE;
}

const tlf_attention_family tlf_attention_sm80 = {
    {variants, TLF_COUNT(variants)}, merge_bytes, slowdown, pull, NULL};
