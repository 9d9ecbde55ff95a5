/* Joining attention results over disjoint sets of keys: the caller's, or those of a split call. */
#ifndef TLF_ATTENTION_MERGE_H
#define TLF_ATTENTION_MERGE_H

#include "attention/merge_params.h"
#include "attention/problem.h"

/* A validated tlf_attention_merge(). */
typedef struct tlf_merge_problem {
    tlf_tensor out; /* [batch, rows, heads, dim], as tlf_with_ndim() leaves it */
    tlf_tensor lse; /* [batch, heads, rows], or absent */
    int32_t count;
    tlf_merge_part parts[TLF_MAX_MERGE_PARTS];
} tlf_merge_problem;

/* Takes a packed pair or a batched one. `lse` may be absent. */
static inline tlf_merge_part tlf_merge_part_of(const tlf_tensor *out, const tlf_tensor *lse) {
    tlf_tensor o = tlf_with_ndim(out, 4), l = tlf_with_ndim(lse, 3);
    return (tlf_merge_part){{o.data, o.strides[0], o.strides[1], o.strides[2]},
                            {l.data, l.strides[0], l.strides[2], l.strides[1]}};
}

/* Both are for a problem whose out is not empty. */
void tlf_merge_cpu(const tlf_merge_problem *problem, int threads);
tlf_status tlf_merge_launch(const tlf_merge_problem *problem, const tlf_cuda_scope *scope);

/* Loads the kernel of tlf_attention_join_splits(), so that a call fails before it writes. */
tlf_status tlf_attention_prepare_join(const tlf_cuda_scope *scope);

/* Writes the problem's out and lse, in the rows that belong to a sequence, and reads no others.
 * With B and rows as in problem->out, `outs` is dense [splits, B, rows, heads, dim], normalised and
 * 16-byte aligned, and `lses` is dense [splits, B, rows, heads], in natural logs. Where an lse is
 * -inf its out may hold anything. */
tlf_status tlf_attention_join_splits(const tlf_attention_problem *problem, int splits,
                                     const float *outs, const float *lses,
                                     const tlf_cuda_scope *scope);

#endif
