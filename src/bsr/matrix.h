/* The object behind tlf_bsr, and a checked product with it. */
#ifndef TLF_BSR_MATRIX_H
#define TLF_BSR_MATRIX_H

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
    tlf_choice bound;       /* what the plan was made for; TLF_ANY_VARIANT if it is free */
    int64_t rows, cols;
    int32_t dtype;
    int64_t values_shape[3]; /* as given */

    tlf_bsr_listing own;
    tlf_bsr_listing stacked; /* a second one, for products with a dense B; all zero if none */
    bool merged;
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

/* Plans and fills a zeroed matrix. After a failure it still needs tlf_bsr_destroy(). */
tlf_status tlf_bsr_build(const tlf_bsr_create_args *args, const tlf_call *call, tlf_bsr *a);

/* Adds an owner, whom tlf_bsr_destroy() takes away. */
tlf_bsr *tlf_bsr_retain(tlf_bsr *a);

/* The pass that replaces the stored values. */
tlf_bsr_gather tlf_bsr_gather_of(const tlf_bsr *a, const tlf_tensor *values);

#endif
