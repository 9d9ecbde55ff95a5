/* A validated attention call, in the one form that planners and back ends read. */
#ifndef TLF_ATTENTION_PROBLEM_H
#define TLF_ATTENTION_PROBLEM_H

#include "attention/sequence.h"
#include "call.h"

enum { TLF_MAX_HEAD_DIM = 512, TLF_MAX_LATENT_DIM = 576 };

/* Tensors are as tlf_with_ndim() leaves them. A packed one has a batch dimension of size 1 and
 * stride 0, so sequence b's row i is always at b * strides[0] + (start + i) * its row stride. */
typedef struct tlf_attention_problem {
    tlf_batch batch;
    int32_t heads; /* at least 1, as is kv_heads, unless out is empty */
    int32_t kv_heads;
    int32_t dim, v_dim; /* of q and k, and of v and out */
    float scale;
    float softcap; /* 0 for none */

    tlf_tensor q, k, v, out; /* [batch or pages, rows, heads, dim] */
    tlf_tensor lse;          /* [batch, heads, rows]; this and the rest may be absent */
    tlf_tensor sinks;        /* [heads] */
    tlf_tensor mask;         /* [batch, heads, max_queries, max_keys], with stride 0 to broadcast */
    tlf_tensor q_scale, k_scale, v_scale; /* [kv_heads], or [1] with stride 0 */
    float v_factor;                       /* 1 if none was given */
    tlf_key_blocks key_blocks;
    bool latent;      /* whether v is the first columns of k */
    bool zeroes_rows; /* those of a packed out and lse that belong to no sequence */
} tlf_attention_problem;

/* For a problem whose out is not empty. Fails only for want of memory, before it writes. */
tlf_status tlf_attention_cpu(const tlf_attention_problem *problem, const tlf_call *call);

#endif
