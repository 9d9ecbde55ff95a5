/* The vector routines that every CPU operator is built from, as one table per instruction set.
 *
 * An operator packs its operands into fp32 tiles, multiplies them, and stores the result. A tile is
 * row-major, with any alignment, and its stride counts floats. Except for pack and store, routines
 * work on whole vectors: they round `cols` up to a multiple of `lanes`, so rows need that much
 * room, and what the extra columns hold never reaches another column. An element's bits do not
 * depend on where in a tile it lies, so work may be cut up in any way along rows and columns. */
#ifndef TLF_CPU_KERNELS_H
#define TLF_CPU_KERNELS_H

#include "core/tensor.h"
#include "core/types.h"
#include "cpu/isa.h"

enum { TLF_CPU_MAX_LANES = 16 };

/* A stride with room for `cols` in any variant. It is an odd number of cache lines, so that a
 * column of the tile spreads over all cache sets. */
#define TLF_CPU_STRIDE(cols)                                                                       \
    ((((cols) + TLF_CPU_MAX_LANES - 1) / TLF_CPU_MAX_LANES | 1) * TLF_CPU_MAX_LANES)

typedef struct tlf_cpu_tile {
    float *data;
    int64_t rows, cols;
    int64_t stride;
} tlf_cpu_tile;

/* The caller's memory, seen as a matrix of fp16, bf16 or fp32, or of e4m3 if it is only read.
 * Strides count elements. */
typedef struct tlf_cpu_view {
    void *data;
    int32_t dtype;
    int64_t row_stride, col_stride;
} tlf_cpu_view;

/* The view whose first element is `offset` elements into a tensor. */
static inline tlf_cpu_view tlf_cpu_view_of(const tlf_tensor *t, int64_t offset, int64_t row_stride,
                                           int64_t col_stride) {
    char *first = (char *)t->data + offset * tlf_dtype_bytes(t->dtype);
    return (tlf_cpu_view){first, t->dtype, row_stride, col_stride};
}

/* One range of k in a product: `depth` columns of a and as many rows of b. */
typedef struct tlf_cpu_term {
    const float *a; /* element (i, k) is a[i * a_row_stride + k * a_k_stride] */
    const float *b; /* element (k, j) is b[k * b_stride + j] */
    int64_t depth;
} tlf_cpu_term;

/* The sum of a b over a list of terms, which stays in registers from the first term to the last.
 * With no terms it is zero. It is fastest with a total depth of 100 to 400, so that a strip of b
 * stays in the first-level cache. */
typedef struct tlf_cpu_product {
    const tlf_cpu_term *terms;
    int64_t count;
    int64_t a_row_stride, a_k_stride;
    int64_t b_stride;
    bool accumulate; /* add to c, instead of replacing it */
} tlf_cpu_product;

/* Where a 4-bit code lies in a column of 32-bit words. */
typedef struct tlf_cpu_code_place {
    uint8_t row;
    uint8_t sign_bit;
    uint8_t magnitude_bit; /* the lowest of three */
} tlf_cpu_code_place;

typedef struct tlf_cpu_kernels {
    int lanes;

    /* Each touches exactly rows x cols elements on both sides. Stores round to nearest even. */
    void (*pack)(const tlf_cpu_view *from, const tlf_cpu_tile *to);
    void (*store)(const tlf_cpu_tile *from, const tlf_cpu_view *to);

    void (*multiply)(const tlf_cpu_product *product, const tlf_cpu_tile *c);

    /* x[i][j] = x[i][j] * factors[j] + addends[j], where `addends` may be NULL. */
    void (*scale_columns)(const tlf_cpu_tile *x, const float *factors, const float *addends);

    /* x = limit * tanh(x / limit) */
    void (*soft_limit)(const tlf_cpu_tile *x, float limit);

    /* x = x * sigmoid(linear * x + cubic * x^3) * y, where y has x's stride or is NULL for 1. */
    void (*gate)(const tlf_cpu_tile *x, const float *y, float linear, float cubic);

    /* One step of a running softmax down each column. Raises peaks[j] to cover the column, replaces
     * x by exp(x - peak), and brings totals[j], the sum of all such terms so far, up to date.
     * decays[j] gets the factor that moves earlier terms to the new peak. -inf weighs nothing. */
    void (*softmax_step)(const tlf_cpu_tile *x, float *peaks, float *totals, float *decays);

    /* to[i][j] = scales[j] * the e2m1 code that places[i] finds in column j of `words`. */
    void (*expand_e2m1)(const uint32_t *words, int64_t word_stride,
                        const tlf_cpu_code_place *places, const float *scales,
                        const tlf_cpu_tile *to);

    /* to[i][j] = scales[j] * (the code - zeros[j]), for codes that are whole nibbles. */
    void (*expand_int4)(const uint32_t *words, int64_t word_stride,
                        const tlf_cpu_code_place *places, const float *scales, const float *zeros,
                        const tlf_cpu_tile *to);
} tlf_cpu_kernels;

/* `isa` is one that this machine runs, such as a resolved call's. */
const tlf_cpu_kernels *tlf_cpu_kernels_for(tlf_cpu_isa isa);

#endif
