/* A validated GEMM, in the one form that planners and back ends read. */
#ifndef TLF_GEMM_PROBLEM_H
#define TLF_GEMM_PROBLEM_H

#include "call.h"
#include "quant/layout.h"

/* Tensors are as tlf_with_ndim() leaves them, so one that lacks L has stride 0 there. Batch entry
 * or group l takes matrix l of b, b2 and the biases, and global scale l of a_nvfp4, b and b2. */
typedef struct tlf_gemm_problem {
    int32_t batch; /* L: the batch entries, or the groups. A grouped call has at least one */
    int32_t m, n, k;
    int32_t precision;
    bool gated;
    bool activated; /* if gated, and otherwise if asked */
    tlf_gate gate;
    const int32_t *ends; /* NULL unless grouped */

    /* A layer of experts sets these. */
    int32_t usual_m;  /* the rows that the groups are expected to hold, or 0 for all */
    bool keeps_spare; /* whether the rows past the last group are left unread and unwritten */
    bool interleaved; /* whether a is e4m3 as round_row() leaves it, in whole steps of k */
    int32_t *counter; /* one that a kernel ahead zeroes, or NULL */

    tlf_tensor a;           /* [L, M, K], or absent */
    tlf_tensor a_scale;     /* [L, M], or absent */
    tlf_packed a_nvfp4;     /* if a is absent; otherwise zero, with a global scale of 1 */
    tlf_packed b, b2;       /* b2 only if gated. Their formats, blocks and scales' types agree */
    tlf_tensor bias, bias2; /* [L, N], or absent */
    tlf_tensor out;         /* [L, M, N] */
} tlf_gemm_problem;

/* How many matrices a holds: L, or 1 if all batch entries share one. */
static inline int tlf_gemm_a_batch(const tlf_gemm_problem *p) {
    return tlf_present(&p->a) ? (int)p->a.shape[0] : p->a_nvfp4.batch;
}

/* The type in which exact products are taken. */
static inline int32_t tlf_gemm_dtype(const tlf_gemm_problem *p) {
    if (TLF_TYPE(p->a.dtype) & TLF_TYPES_16)
        return p->a.dtype;
    return p->b.format == TLF_FORMAT_NVFP4 || p->b.scale_dtype == TLF_F16 ? TLF_F16 : TLF_BF16;
}

/* For a problem whose out is not empty; k may be 0. Fails only for want of memory, before it
 * writes. */
tlf_status tlf_gemm_cpu(const tlf_gemm_problem *problem, const tlf_call *call);

#endif
