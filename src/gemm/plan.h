/* Choosing how a GEMM runs on a GPU, and launching it. */
#ifndef TLF_GEMM_PLAN_H
#define TLF_GEMM_PLAN_H

#include "gemm/fp4/params.h"
#include "gemm/variants.h"

/* Pure: it reads only shapes, alignments and the call's GPU. An empty problem gets a plan too. */
tlf_status tlf_gemm_plan_for(const tlf_gemm_problem *problem, const tlf_call *call,
                             tlf_choice request, tlf_gemm_plan *plan);

/* A GEMM's kernels, loaded and ready to start. */
typedef struct tlf_gemm_launches {
    union {
        tlf_gemm_params params;
        tlf_fp4_params fp4_params; /* begins with the other */
    };
    union {
        tlf_stage_params first_params;
        tlf_arrange_params arrange_params;
    };
    tlf_kernel *kernel, *first_kernel; /* the second may be NULL */
    tlf_grid grid, first_grid;
} tlf_gemm_launches;

/* For a problem whose out is not empty; k may be 0. It writes nothing on the device. */
tlf_status tlf_gemm_get_ready(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                              const tlf_cuda_scope *scope, void *workspace,
                              tlf_gemm_launches *launches);

tlf_status tlf_gemm_start(const tlf_gemm_launches *launches, const tlf_cuda_scope *scope);

#endif
