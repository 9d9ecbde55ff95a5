/* What a tile of the Hopper GEMM costs one block. */
#ifndef TLF_GEMM_SM90_PACE_H
#define TLF_GEMM_SM90_PACE_H

#include "gemm/cost.h"

tlf_gemm_pace tlf_gemm_sm90_pace(const tlf_gemm_shape *shape, tlf_choice choice, int width,
                                 double busy);

#endif
