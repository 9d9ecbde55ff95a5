/* Checks on the block-sparse calls' arguments. The indices are checked as the pattern is read. */
#ifndef TLF_BSR_VALIDATE_H
#define TLF_BSR_VALIDATE_H

#include "bsr/problem.h"

tlf_status tlf_bsr_check_create(const tlf_bsr_create_args *args);
tlf_status tlf_bsr_check_update(const tlf_bsr_update_args *args);
tlf_status tlf_bsr_check_matmul(const tlf_bsr_matmul_args *args, tlf_bsr_problem *problem);

/* Resolves a call on an existing plan, which fixes its device and may fix its variant. */
tlf_status tlf_bsr_resolve(const tlf_bsr *a, const tlf_exec *exec, tlf_call *call);

/* These two also resolve the call, in full. */
tlf_status tlf_bsr_check_product_create(const tlf_bsr_product_create_args *args, tlf_call *call);
tlf_status tlf_bsr_check_product_matmul(const tlf_bsr_product_matmul_args *args, tlf_bsr_dense *out,
                                        tlf_call *call);

#endif
