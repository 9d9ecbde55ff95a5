/* How long the block-sparse kernels are expected to take, in nanoseconds on an H100. */
#ifndef TLF_BSR_COST_H
#define TLF_BSR_COST_H

#include "bsr/matrix.h"
#include "bsr/variants.h"

typedef struct tlf_bsr_b_shape {
    int64_t k, n;
    bool row_major;
} tlf_bsr_b_shape;

/* A variant's work on one listing, of which only the format and the counts are read. */
typedef struct tlf_bsr_work {
    tlf_bsr_variant variant;
    const tlf_bsr_listing *listing;
    int cluster;
    tlf_bsr_b_shape b;
} tlf_bsr_work;

int64_t tlf_bsr_strips(tlf_bsr_work work);

double tlf_bsr_mean_tile_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* All the tiles, if L2 held their operands. */
double tlf_bsr_tiles_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* A whole product with a dense B. */
double tlf_bsr_product_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* A pass that copies so many cells to the workspace. */
double tlf_bsr_staging_ns(int64_t cells);

#endif
