/* Choosing how a layer of experts runs on a GPU, and launching it. */
#ifndef TLF_MOE_PLAN_H
#define TLF_MOE_PLAN_H

#include "gemm/plan.h"
#include "moe/problem.h"

typedef struct tlf_moe_plan {
    tlf_gemm_plan up, down;
    bool gathers_fp8; /* whether the tokens are rounded as they are gathered */

    /* The workspace begins with the products' two counters. */
    size_t ends_at, rows_at, scales_at, states_at, hidden_at, products_at, workspace_bytes;
} tlf_moe_plan;

/* Pure: it reads only shapes and the call's GPU. An empty problem gets a plan too. */
tlf_status tlf_moe_plan_for(const tlf_moe_problem *problem, const tlf_call *call,
                            tlf_choice request, tlf_moe_plan *plan);

/* The two products, with their operands in the workspace. */
void tlf_moe_products(const tlf_moe_problem *problem, const tlf_moe_plan *plan, char *workspace,
                      tlf_gemm_problem *up, tlf_gemm_problem *down);

/* For a problem whose out is not empty; top_k and I may be 0. */
tlf_status tlf_moe_launch(const tlf_moe_problem *problem, const tlf_moe_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace);

#endif
