/* Choosing how a GEMM runs on a GPU, and launching it. */
#ifndef TLF_GEMM_PLAN_H
#define TLF_GEMM_PLAN_H

#include "gemm/variants.h"

/* Pure: it reads only shapes, alignments and `gpu`. An empty problem gets a plan too. */
tlf_status tlf_gemm_plan_for(const tlf_gemm_problem *problem, const tlf_gpu *gpu,
                             tlf_choice request, tlf_gemm_plan *plan);

/* For a problem whose out is not empty; k may be 0. */
tlf_status tlf_gemm_launch(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_cuda_scope *scope, void *workspace);

#endif
