/* What the cases of the GEMM and of a layer of experts share. */
#ifndef CLI_PRODUCT_H
#define CLI_PRODUCT_H

#include "cases/fp4_matrix.h"
#include "reference/reference.h"

#define PRODUCT_PARAMS(X)                                                                          \
    FORMAT_PARAMS(X)                                                                               \
    X(ENUM, layout, FP4_LAYOUTS, "layout of the weights; mxfp4 and int4 have one prepack")         \
    X(INT, prepacked, 0, 0, 2, "the version of the weights' prepack; replaces --layout")           \
    X(ENUM, precision, "exact|fp8", "fp8 lets the library round both sides to e4m3")               \
    X(ENUM, activation, "silu|gelu|relu2|clamped", "the activation; relu2 is squared ReLU")        \
    X(REAL, slope, 1.702, -1e30, 1e30, "of the clamped gate's sigmoid")                            \
    X(REAL, limit, 7, 0, INFINITY, "where the clamped gate cuts")                                  \
    X(REAL, offset, 1, -1e30, 1e30, "what the clamped gate adds to the other product")

/* These take any parameters that hold PRODUCT_PARAMS. */
#define LAYOUT_OF(p) ((p)->prepacked ? TLF_PREPACKED_V1 - 1 + (p)->prepacked : (p)->layout)
#define GATE_OF(p) gate_of((p)->activation, (p)->slope, (p)->limit, (p)->offset)
tlf_gate gate_of(int64_t activation, double slope, double limit, double offset);
extern const Need product_needs[];

/* [count, cols], where a count of 0 hides the first dimension. NULL if the type is TLF_NONE. */
Array *vector_array(Job *job, const char *name, int64_t dtype, int64_t count, int64_t cols,
                    int64_t pad, int64_t shift);

/* How this device takes exact products, if a GPU's are in `dtype`. */
Arithmetic exact_arithmetic(int dtype);

/* Expects whole rows of `out`, numbered over all its other dimensions, to round these results. */
void expect_estimates(Job *job, const Array *out, const int64_t *rows, int64_t count,
                      const Estimate *results);

#endif
