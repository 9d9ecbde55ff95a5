/* A validated layer of experts, in the one form that planners and back ends read. */
#ifndef TLF_MOE_PROBLEM_H
#define TLF_MOE_PROBLEM_H

#include "gemm/problem.h"

/* A slot is one of a token's top_k choices. There are at most 2^30 of them. Tensors are as
 * tlf_with_ndim() leaves them; ids and weights have any strides, and rows any alignment. */
typedef struct tlf_moe_problem {
    int32_t tokens, top_k;
    int32_t first_expert;
    int32_t total_experts; /* at least first_expert + E */
    bool weights_first;

    tlf_tensor x;       /* [tokens, H] */
    tlf_tensor ids;     /* [tokens, top_k] */
    tlf_tensor weights; /* [tokens, top_k] */
    tlf_tensor out;     /* [tokens, H] */

    /* The two grouped products, with batch = E and keeps_spare. `up` has n = I and k = H, and if it
     * is gated its b is the gate. The back end fills in a, out, ends, m and usual_m. */
    tlf_gemm_problem up, down;
} tlf_moe_problem;

/* For a problem whose out is not empty; top_k and I may be 0. Fails only for want of memory, before
 * it writes. */
tlf_status tlf_moe_cpu(const tlf_moe_problem *problem, const tlf_call *call);

#endif
