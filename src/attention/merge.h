/* Joining attention results over disjoint sets of keys. */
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

#endif
