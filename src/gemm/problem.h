/* A validated NVFP4 GEMM, in the one form that planners and back ends read. */
#ifndef TLF_GEMM_PROBLEM_H
#define TLF_GEMM_PROBLEM_H

#include "call.h"
#include "quant/nvfp4.h"

enum { TLF_MAX_GROUPS = 512 };

/* Tensors are as tlf_with_ndim() leaves them, so one that lacks L has stride 0 there. Batch entry
 * or group l takes matrix l of b, b2 and bias, and global scale l of a_nvfp4, b and b2. */
typedef struct tlf_gemm_problem {
    int32_t batch; /* L: the batch entries, or the groups. A grouped call has at least one */
    int32_t m, n, k;
    int32_t activation;
    bool gated;
    const int32_t *ends; /* NULL unless grouped */

    tlf_tensor a;             /* [L, M, K], or absent */
    tlf_nvfp4_matrix a_nvfp4; /* if a is absent; otherwise zero, with a global scale of 1 */
    tlf_nvfp4_matrix b, b2;   /* b2 only if gated */
    tlf_tensor bias;          /* [L, N], or absent */
    tlf_tensor out;           /* [L, M, N] */
} tlf_gemm_problem;

/* How many matrices a holds: L, or 1 if all batch entries share one. */
static inline int tlf_gemm_a_batch(const tlf_gemm_problem *p) {
    return tlf_present(&p->a) ? (int)p->a.shape[0] : p->a_nvfp4.batch;
}

/* The type in which the products are taken. */
static inline int32_t tlf_gemm_dtype(const tlf_gemm_problem *p) {
    return tlf_present(&p->a) ? p->a.dtype : TLF_F16;
}

/* For a problem whose out is not empty; k may be 0. Fails only for want of memory, before it
 * writes. */
tlf_status tlf_gemm_cpu(const tlf_gemm_problem *problem, const tlf_call *call);

#endif
