/* Choosing how an attention problem runs on a GPU, and launching it.
 *
 * A variant's tile has `rows` of queries and heads, `columns` keys in a block, and `depth` dims. */
#ifndef TLF_ATTENTION_PLAN_H
#define TLF_ATTENTION_PLAN_H

#include "attention/params.h"
#include "attention/problem.h"
#include "core/planner.h"
#include "cuda/launch.h"

/* Features. A variant serves one range of head dims, and a general one all the rest. */
enum {
    TLF_ATTENTION_DIM_64 = 1 << 0,
    TLF_ATTENTION_DIM_128 = 1 << 1,
    TLF_ATTENTION_DIM_256 = 1 << 2,
    TLF_ATTENTION_LENGTHS = 1 << 3,
    TLF_ATTENTION_PAGES = 1 << 4,
    TLF_ATTENTION_WINDOW = 1 << 5,
    TLF_ATTENTION_SINKS = 1 << 6,
    TLF_ATTENTION_TRANSFORM = 1 << 7,
    TLF_ATTENTION_plain = 0,
    TLF_ATTENTION_general = TLF_ATTENTION_LENGTHS | TLF_ATTENTION_PAGES | TLF_ATTENTION_WINDOW |
                            TLF_ATTENTION_SINKS | TLF_ATTENTION_TRANSFORM
};

extern const tlf_variants tlf_attention_variants;

typedef struct tlf_attention_family {
    tlf_variant_table table;
    bool persistent; /* whether blocks stay for several tiles, and the smallest merge on chip */
    double (*slowdown)(int64_t others); /* of a block that shares its SM with others */
    double (*pull)(void);               /* the bytes a cycle that one block can draw from DRAM */
    tlf_status (*describe)(const tlf_attention_problem *problem, const tlf_cuda_scope *scope,
                           tlf_attention_params *p);
} tlf_attention_family;

static inline const tlf_attention_family *tlf_attention_family_of(const tlf_variant *v) {
    return (const tlf_attention_family *)tlf_attention_variants.families[v->family];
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
