/* The GEMM kernels that a plan can choose from, and what each family says about its own.
 *
 * A variant's tile has `rows` tokens, `columns` rows of weights and `depth` of K in a step. One of
 * at most `part_rows` tokens is quicker. */
#ifndef TLF_GEMM_VARIANTS_H
#define TLF_GEMM_VARIANTS_H

#include "core/planner.h"
#include "cuda/launch.h"
#include "gemm/params.h"
#include "gemm/problem.h"

/* A variant's features are the ways of storing weights that it reads. */
enum { TLF_GEMM_raw = 1, TLF_GEMM_prepacked = 2 };

extern const tlf_variants tlf_gemm_variants;

/* All that a pick depends on. */
typedef struct tlf_gemm_shape {
    int32_t batch, m, n, k;
    int32_t gated, grouped;
} tlf_gemm_shape;

typedef struct tlf_gemm_plan {
    tlf_choice choice;
    size_t workspace_bytes;
    bool staged; /* whether a first pass rewrites a into the workspace */
    int blocks;
} tlf_gemm_plan;

typedef struct tlf_gemm_family {
    tlf_variant_table table;
    tlf_status (*price)(tlf_search *search, const tlf_variant *v);

    /* Sets the blocks, and the choices that are the family's own. */
    void (*lay_out)(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan);

    /* Says how the kernel finds the 16-bit [L, M, K] `a`, and raw codes. K is not 0. */
    tlf_status (*describe)(const tlf_variant *v, const tlf_tensor *a, const tlf_tensor codes[2],
                           const tlf_cuda_scope *scope, tlf_gemm_params *p);
} tlf_gemm_family;

static inline const tlf_gemm_family *tlf_gemm_family_of(const tlf_variant *v) {
    return (const tlf_gemm_family *)tlf_gemm_variants.families[v->family];
}

/* The columns of out in a tile. */
static inline int tlf_gemm_tile_columns(const tlf_variant *v, bool gated) {
    return v->tile.columns >> gated;
}

#endif
