/* Rows times 4-bit weights, as the references of the GEMM and of a layer of experts share them. */
#ifndef CLI_PRODUCTS_H
#define CLI_PRODUCTS_H

#include "reference/reference.h"

/* One side of an inner product: each element is scale * (value +- doubt). */
typedef struct {
    float *values, *doubts;
    bool doubted; /* otherwise the doubts are unset, and count as 0 */
    double scale;
    double spread; /* of the doubts: see scattered_error() */
} Row;

/* Rows of k values, with scales of 1. One free() releases them all. */
Row *rows_create(int64_t count, int64_t k);

/* A row of a tensor that may lack the leading dimension, and then serves every entry. */
void *row_of(const tlf_tensor *view, int64_t matrix, int64_t row);
float global_scale(const tlf_matrix *x, int64_t matrix);
void decode_row(const tlf_matrix *x, int64_t matrix, int64_t row, Arithmetic how, Row *out);

/* Adds to the doubts the most that rounding value / unit to e4m3 can move a value. */
void doubt_as_e4m3(Row *row, int64_t k, double unit);
/* Does to a row of 16-bit values what the arithmetic does before it multiplies. */
void prepare_row(Row *row, int64_t k, Arithmetic how);

/* Row r meets matrix l of the call's weights if ranges[l] holds r. It reads only the weights, the
 * biases and the gate of `args`. Results are [rows, N], and are left alone outside the ranges. */
void multiply_rows(const tlf_gemm_args *args, Arithmetic how, const Row *rows, const Range *ranges,
                   int64_t matrices, Estimate *results);

#endif
