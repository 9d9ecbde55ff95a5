/* Launching the block-sparse kernels. */
#ifndef TLF_BSR_LAUNCH_H
#define TLF_BSR_LAUNCH_H

#include "bsr/plan.h"

/* For a matrix that has steps. */
tlf_status tlf_bsr_launch_gather(const tlf_bsr_gather *gather, const tlf_cuda_scope *scope);

/* Both are for an out that is not empty. */
tlf_status tlf_bsr_launch(const tlf_bsr_problem *problem, const tlf_bsr_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace);
tlf_status tlf_bsr_launch_product(const tlf_bsr_product *product, const tlf_bsr_dense *out,
                                  const tlf_cuda_scope *scope, void *workspace);

#endif
