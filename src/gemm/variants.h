/* The GEMM kernels that a plan can choose from, and what each family says about its own.
 *
 * A variant's tile has at most `rows` tokens, `columns` rows of weights and `depth` of K in a step.
 * Its type is that of the tokens which it reads. */
#ifndef TLF_GEMM_VARIANTS_H
#define TLF_GEMM_VARIANTS_H

#include "core/planner.h"
#include "cuda/launch.h"
#include "gemm/params.h"
#include "gemm/problem.h"

/* A variant's one feature is the kind of weights that it reads. X(kind, its name in a refusal) */
#define TLF_GEMM_WEIGHTS(X)                                                                        \
    X(raw, "plain or blocked weights")                                                             \
    X(prepacked, "weights of prepack 1")                                                           \
    X(nvfp4, "NVFP4 weights of prepack 2")                                                         \
    X(mxfp4, "MXFP4 weights")                                                                      \
    X(int4, "INT4 weights")

enum {
#define X(kind, text) TLF_GEMM_BIT_##kind,
    TLF_GEMM_WEIGHTS(X)
#undef X
};

#define TLF_READS(kind) (1u << TLF_GEMM_BIT_##kind)

/* The type of tokens that stay NVFP4, for FP4 tensor cores. */
enum { TLF_GEMM_CODES = TLF_U8 };

extern const tlf_variants tlf_gemm_variants;

/* All that a pick depends on. */
typedef struct tlf_gemm_shape {
    int32_t batch, m, n, k;
    int32_t gated, grouped;
    int32_t usual_m; /* the rows that the groups are expected to hold */
    int32_t unit_bytes;
    int32_t lines;   /* whether out can be written 16 bytes at a time */
    int32_t staged;  /* the matrices of a that a first pass rewrites */
    int32_t counted; /* whether a kernel ahead zeroes a counter in any case */
    int32_t frugal;  /* whether to spend no workspace on one */
} tlf_gemm_shape;

typedef struct tlf_gemm_plan {
    tlf_choice choice;
    int32_t precision; /* the tlf_precision that it computes in */
    int32_t dtype;     /* of the tokens that the main kernel reads */
    bool staged;       /* whether a first pass rewrites a into the workspace */
    bool rounds;       /* whether that pass rounds it to e4m3, and gives each row a scale */
    int blocks, shared_bytes;
    int tokens; /* the most in a tile */
    int rows;   /* of weights in a tile: the variant's, unless its family sets fewer */
    tlf_gemm_ring ring;
    int inbox_stages; /* of the ring; 0 if the inboxes lie beside it */

    /* The workspace begins with the counter, if the plan has one of its own. */
    size_t scales_at, rows_at, workspace_bytes;
} tlf_gemm_plan;

typedef struct tlf_gemm_family {
    tlf_variant_table table;
    tlf_status (*price)(tlf_search *search, const tlf_variant *v);

    /* Sets the grid, the tokens and the choices that are the family's own. */
    void (*lay_out)(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan);

    /* Says how the kernel finds the [L, M, K] `a`, raw codes and out. */
    tlf_status (*describe)(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_tensor *a, const tlf_tensor codes[2],
                           const tlf_cuda_scope *scope, tlf_gemm_params *p);
} tlf_gemm_family;

static inline const tlf_gemm_family *tlf_gemm_family_of(const tlf_variant *v) {
    return (const tlf_gemm_family *)tlf_gemm_variants.families[v->family];
}

static inline bool tlf_gemm_in_fp8(const tlf_variant *v) {
    return v->types == TLF_TYPE(TLF_E4M3);
}

static inline bool tlf_gemm_in_fp4(const tlf_variant *v) {
    return v->types == TLF_TYPE(TLF_GEMM_CODES);
}

/* The columns of out in a tile. */
static inline int tlf_gemm_tile_columns(const tlf_variant *v, bool gated) {
    return v->tile.columns >> gated;
}

/* For kernels that read the [L, M, K] `a` with no tensor map. */
static inline void tlf_gemm_point_at(const tlf_tensor *a, tlf_gemm_params *p) {
    p->a = a->data;
    p->a_batch_stride = p->a_batched ? a->strides[0] : 0;
    p->a_row_stride = a->strides[1];
    p->a_k = (int32_t)a->shape[2];
}

static inline tlf_tensor tlf_gemm_codes_of(const tlf_packed *m) {
    return (tlf_tensor){m->data,
                        TLF_U8,
                        3,
                        {m->data_batch_stride ? m->batch : 1, m->rows, m->k / 2},
                        {m->data_batch_stride, m->data_row_stride, 1}};
}

static inline bool tlf_gemm_stores_lines(const tlf_gemm_problem *p) {
    return p->out.dtype != TLF_F32 && p->n % 8 == 0 && tlf_rows_aligned(&p->out);
}

#endif
