/* Choosing how an NVFP4 GEMM runs on a GPU, and launching it. */
#ifndef TLF_NVFP4_PLAN_H
#define TLF_NVFP4_PLAN_H

#include "nvfp4/problem.h"

extern const tlf_variant_names tlf_nvfp4_names;

#define TLF_NVFP4_NAME(arch, tokens, rows, weights) #arch "_t" #tokens "_r" #rows "_" #weights

/* A row of variants.def. */
typedef struct tlf_nvfp4_variant {
    int tokens, narrow, rows;
    bool prepacked;
    int cycles;
    int arch;
    int threads, shared_bytes;
} tlf_nvfp4_variant;

extern const tlf_nvfp4_variant tlf_nvfp4_variants[];

/* How many matrices a holds: L, or 1 if all batch entries share one. */
int tlf_nvfp4_a_batch(const tlf_nvfp4_problem *problem);

typedef struct tlf_nvfp4_plan {
    tlf_choice choice;
    size_t workspace_bytes;
    bool staged;      /* whether a first pass rewrites a into the workspace */
    int tile_columns; /* of out */
    int blocks;
} tlf_nvfp4_plan;

/* Pure: it reads only shapes, alignments and `gpu`. An empty problem gets a plan too. */
tlf_status tlf_nvfp4_plan_for(const tlf_nvfp4_problem *problem, const tlf_gpu *gpu,
                              tlf_choice request, tlf_nvfp4_plan *plan);

/* For a problem whose out is not empty; k may be 0. */
tlf_status tlf_nvfp4_launch(const tlf_nvfp4_problem *problem, const tlf_nvfp4_plan *plan,
                            const tlf_cuda_scope *scope, void *workspace);

#endif
