/* Choosing how an attention problem runs on a GPU, and launching it. */
#ifndef TLF_ATTENTION_PLAN_H
#define TLF_ATTENTION_PLAN_H

#include "attention/params.h"
#include "attention/problem.h"

extern const tlf_variant_names tlf_attention_names;

/* A row of variants.def. */
typedef struct tlf_attention_variant {
    int arch, dim, rows, keys, stages, q_stages;
    bool general;
    int cycles;
} tlf_attention_variant;

extern const tlf_attention_variant tlf_attention_variants[];

TLF_INLINE int tlf_attention_variant_bytes(const tlf_attention_variant *v) {
    return tlf_attention_shared_bytes(v->dim, v->rows, v->keys, v->stages, v->q_stages);
}

/* Whether scores need more than a positive scale of ordinary size before the softmax. */
bool tlf_attention_transforms(const tlf_attention_problem *problem);

typedef struct tlf_attention_plan {
    tlf_choice choice;
    size_t workspace_bytes;
    int pack;        /* the query heads that share a tile, all of one KV head */
    bool paired;     /* whether a unit of work is a long tile and a short one */
    int cluster;     /* choice.splits where the splits merge on chip, otherwise 1 */
    bool prefetches; /* whether L2 fetches the first loads while the kernel ahead ends */
    int blocks;
    int64_t units;
} tlf_attention_plan;

/* Pure: it reads only shapes and `gpu`. An empty problem gets a plan too. */
tlf_status tlf_attention_plan_for(const tlf_attention_problem *problem, const tlf_gpu *gpu,
                                  tlf_choice request, tlf_attention_plan *plan);

/* For a problem whose out is not empty. */
tlf_status tlf_attention_launch(const tlf_attention_problem *problem,
                                const tlf_attention_plan *plan, const tlf_cuda_scope *scope,
                                void *workspace);

#endif
