/* The objects behind tlf_bsr and tlf_bsr_product, and a checked call on one. */
#ifndef TLF_BSR_PROBLEM_H
#define TLF_BSR_PROBLEM_H

#include "bsr/gather.h"
#include "bsr/layout.h"
#include "bsr/storage.h"
#include "call.h"

/* One listing of a matrix's pieces, in the memory of its device. */
typedef struct tlf_bsr_listing {
    tlf_bsr_format format;
    tlf_bsr_counts counts;
    const tlf_bsr_band *bands;
    const tlf_bsr_step *steps;
} tlf_bsr_listing;

struct tlf_bsr {
    _Atomic int64_t owners; /* the caller, and each product */
    const tlf_gpu *gpu;     /* NULL on the CPU */
    tlf_choice bound;       /* what the plan was made for; it has no variant if it is free */
    int64_t rows, cols;
    int32_t dtype;
    int64_t values_shape[3]; /* as given */

    tlf_bsr_listing own;
    tlf_bsr_listing stacked; /* a second one, for products with a dense B; all zero if none */
    bool merged;
    tlf_bsr *narrow;          /* a second copy, whose format suits few columns; may be NULL */
    tlf_bsr_step *host_steps; /* for planning products */

    /* One allocation on the plan's device, and its parts. */
    tlf_bsr_storage storage;
    uint16_t *pieces;
    const int64_t *starts, *sources; /* the caller's pattern, for updates */
    const int32_t *columns;
};

/* A dense operand as `lines` runs of `length` contiguous elements. */
typedef struct tlf_bsr_dense {
    void *data;
    int32_t dtype;
    bool column_major; /* whether a line is a column */
    int64_t lines, length;
    int64_t stride; /* between lines, in elements */
} tlf_bsr_dense;

typedef struct tlf_bsr_problem {
    const tlf_bsr *a;
    tlf_bsr_dense b, out;
    int64_t n;
} tlf_bsr_problem;

struct tlf_bsr_product {
    tlf_bsr *a, *b;   /* retained */
    tlf_choice bound; /* on the CPU, it has no variant unless one was given */

    int32_t height, columns; /* of a tile */
    int32_t box;             /* a step's slices come in runs of this many consecutive k */
    int64_t b_pieces;        /* in the memory that b is read from */
    int64_t list_count, tile_count, step_count;

    /* The cells that are copied to the workspace, a's first. One with none is read in place. */
    int64_t staged_a, staged_b;

    /* One allocation on the plans' device, and its parts. */
    tlf_bsr_storage storage;
    const tlf_bsr_list *lists;
    const tlf_bsr_tile *tiles;
    const tlf_bsr_pair_step *steps;
    const int32_t *staged_sources;
    const uint16_t *zeros; /* a box of pieces of a */
};

static inline size_t tlf_bsr_product_workspace(const tlf_bsr_product *product) {
    return (size_t)(product->staged_a + product->staged_b) * TLF_BSR_CELL * sizeof(uint16_t);
}

#endif
