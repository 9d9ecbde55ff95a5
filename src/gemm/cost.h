/* The model of a GEMM's time that the families share. */
#ifndef TLF_GEMM_COST_H
#define TLF_GEMM_COST_H

#include "gemm/variants.h"

/* The tiles, or for groups a bound on them. */
int64_t tlf_gemm_tiles(const tlf_gemm_shape *shape, const tlf_variant *v);

/* The blocks that run at once, in whole clusters of `splits`. */
static inline int64_t tlf_gemm_slots(const tlf_gpu *gpu, int splits) {
    return tlf_max(gpu->clusters[splits], 1) * splits;
}

/* In SM cycles at 1.75 GHz. `restart` is what a tile of this family costs beyond a Hopper one. */
double tlf_gemm_cycles(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_choice choice,
                       double restart);

#endif
