/* Block-sparse times dense, straight from the blocks as they were given: in any order, with
 * duplicates, and overhanging the matrix. A strip of b's columns is widened once for many rows. */
#include <stdlib.h>

#include "reference/reference.h"

enum { STRIP = 32 };

/* Columns `first` to `first + width` of b, as [k, STRIP] floats padded with zeros. */
static float *load_strip(const tlf_tensor *b, int64_t first, int64_t width) {
    float *strip = allocate_zeros((size_t)b->shape[0] * STRIP, sizeof *strip);
    for (int64_t row = 0; row < b->shape[0]; row++)
        load_floats(AT(b, row, first), b->dtype, b->strides[1], width, strip + row * STRIP);
    return strip;
}

VECTORISED static void add_products(const float *a, const float *strip, int64_t depth,
                                    double *restrict values, double *restrict magnitudes) {
    for (int64_t k = 0; k < depth; k++) {
        for (int col = 0; col < STRIP; col++) {
            double product = (double)a[k] * strip[k * STRIP + col];
            values[col] += product;
            magnitudes[col] += fabs(product);
        }
    }
}

/* Adds one row's products to the sums, and returns how many terms each has. */
static int64_t multiply_row(const tlf_bsr_create_args *a, int64_t row, const float *strip,
                            float *scratch, double *values, double *magnitudes) {
    int64_t height = a->values.shape[1], width = a->values.shape[2], terms = 0;
    int64_t end = (int64_t)GET(&a->row_offsets, row / height + 1);
    for (int64_t block = (int64_t)GET(&a->row_offsets, row / height); block < end; block++) {
        int64_t first = (int64_t)GET(&a->col_indices, block) * width;
        int64_t depth = min64(width, a->cols - first);
        load_floats(AT(&a->values, block, row % height), a->values.dtype, a->values.strides[2],
                    depth, scratch);
        add_products(scratch, strip + first * STRIP, depth, values, magnitudes);
        terms += depth;
    }
    return terms;
}

void bsr_reference(const tlf_bsr_create_args *a, const tlf_tensor *b, int out_dtype,
                   const int64_t *rows, int64_t count, double *want, double *tolerance) {
    int64_t n = b->shape[1], strips = ceil_div(n, STRIP);
    int64_t parts = min64(count, ceil_div(32, max64(strips, 1))); /* enough tasks for any N */
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < strips * parts; task++) {
        int64_t first = task / parts * STRIP, width = min64(STRIP, n - first);
        float *strip = load_strip(b, first, width);
        float *scratch = allocate((size_t)a->values.shape[2] * sizeof *scratch);
        for (int64_t i = task % parts; i < count; i += parts) {
            double values[STRIP] = {0}, magnitudes[STRIP] = {0};
            int64_t terms = multiply_row(a, rows[i], strip, scratch, values, magnitudes);
            for (int64_t col = 0; col < width; col++) {
                double error = accumulation_error(magnitudes[col], terms);
                want[i * n + first + col] = values[col];
                tolerance[i * n + first + col] =
                    terms ? error + rounding_error(out_dtype, fabs(values[col]) + error) : 0;
            }
        }
        free(scratch);
        free(strip);
    }
}
