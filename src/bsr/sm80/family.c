/* Portable block-sparse products: the variants, their costs, and the pointers that they take. */
#include "bsr/variants.h"

#include <math.h>

/* One multiprocessor, estimated from its peaks. */
TLF_COST(FLOPS_PER_NS, 4200);
TLF_COST(BYTES_PER_NS, 50);
TLF_COST(TILE_NS, 600);
TLF_COST(OUTPUTS_PER_NS, 20);

TLF_DECLARE_IMAGES(bsr_sm80);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(name, height, columns, block_threads, stages, blocks)                              \
    {#name,                                                                                        \
     TLF_FAMILY_sm80,                                                                              \
     {height, columns, TLF_BSR_STEP_DEPTH, height},                                                \
     .features = TLF_BSR_SPARSE_B,                                                                 \
     .choices = TLF_CHOICE_BAND,                                                                   \
     .threads = (block_threads),                                                                   \
     .shared_bytes = (stages) * ((height) + (columns)) * TLF_BSR_STAGE_DEPTH * 2,                  \
     .blocks_per_sm = (blocks),                                                                    \
     TLF_16_BIT_KERNELS(bsr_sm80, "tlf_bsr_" #name)},
#include "bsr/sm80/variants.def"
};

static double step_ns(tlf_bsr_work w, int64_t clusters) {
    (void)clusters;
    return fmax(tlf_bsr_step_flops(w) / FLOPS_PER_NS, tlf_bsr_step_bytes(w) / BYTES_PER_NS);
}

static double epilogue_ns(tlf_tile t) {
    return TILE_NS + t.rows * t.columns / OUTPUTS_PER_NS;
}

static double product_ns(tlf_bsr_work w, const tlf_gpu *gpu, double tiles) {
    (void)w, (void)gpu;
    return tiles;
}

static tlf_status point_at_b(const tlf_bsr_dense *b, int columns, const tlf_cuda_scope *scope,
                             tlf_bsr_params *p) {
    (void)columns, (void)scope;
    p->b_layout = b->column_major ? TLF_BSR_B_COLUMNS : TLF_BSR_B_ROWS;
    p->b = b->data;
    p->b_stride = b->stride;
    p->b_end = (int32_t)(b->column_major ? b->length : b->lines);
    return TLF_OK;
}

static tlf_status point_at_pieces(const tlf_bsr_product *product, const uint16_t *pieces,
                                  const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    (void)scope;
    int64_t cells = product->b->own.format.height / TLF_BSR_SLICE;
    p->b = pieces;
    p->b_stride = cells * TLF_BSR_CELL;
    p->b_end = (int32_t)(product->b_pieces * cells);
    return TLF_OK;
}

const tlf_bsr_family tlf_bsr_sm80 = {{variants, TLF_COUNT(variants)},
                                     .step_ns = step_ns,
                                     epilogue_ns,
                                     product_ns,
                                     point_at_b,
                                     point_at_pieces};
