/* The family's functions, for the Hopper GEMM's narrow variants. */
#ifndef TLF_GEMM_SM90_NARROW_PLAN_H
#define TLF_GEMM_SM90_NARROW_PLAN_H

#include "gemm/variants.h"

tlf_status tlf_narrow_price(tlf_search *search, const tlf_variant *v);
void tlf_narrow_lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan);
void tlf_narrow_describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                         const tlf_tensor *a, const tlf_gpu *gpu, tlf_gemm_params *p);

#endif
