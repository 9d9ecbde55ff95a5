/* How long the block-sparse kernels are expected to take, in nanoseconds on an H100. */
#ifndef TLF_BSR_COST_H
#define TLF_BSR_COST_H

#include "bsr/variants.h"

int64_t tlf_bsr_strips(tlf_bsr_work work);

double tlf_bsr_mean_tile_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* All the tiles, if L2 held their operands. */
double tlf_bsr_tiles_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* A whole product with a dense B. */
double tlf_bsr_product_ns(tlf_bsr_work work, const tlf_gpu *gpu);

/* A pass that copies so many cells to the workspace. */
double tlf_bsr_staging_ns(int64_t cells);

#endif
