/* The GEMM: plain, gated, batched and grouped. */
#include <stdlib.h>

#include "reference/products.h"

void gemm_group_rows(const tlf_tensor *ends, int64_t m, Range *groups) {
    for (int64_t group = 0, begin = 0; group < ends->shape[0]; begin = groups[group++].end)
        groups[group] = (Range){begin, clamp64((int64_t)GET(ends, group), begin, m)};
}

static void load_row(const tlf_gemm_args *args, int64_t entry, int64_t index, Arithmetic how,
                     Row *row) {
    const tlf_tensor *a = &args->a, *scales = &args->a_scale;
    if (args->a_matrix)
        decode_row(args->a_matrix, entry, index, (Arithmetic){.kind = ON_CPU}, row);
    else
        load_floats(row_of(a, entry, index), a->dtype, 1, args->b->k, row->values);
    row->scale = !scales->dtype      ? 1
                 : scales->ndim == 2 ? GET(scales, entry, index)
                                     : GET(scales, index);
    if (a->dtype != TLF_E4M3)
        prepare_row(row, args->b->k, how);
}

void gemm_reference(const tlf_gemm_args *args, Arithmetic how, const int64_t *rows, int64_t count,
                    Estimate *results) {
    const tlf_tensor *out = &args->out;
    int64_t m = out->shape[out->ndim - 2], n = args->b->rows;
    int64_t matrices = args->ends.dtype ? args->ends.shape[0] : out->ndim == 3 ? out->shape[0] : 1;
    Row *a = rows_create(count, args->b->k);
#pragma omp parallel for if (count * args->b->k > PARALLEL_ELEMENTS / 4)
    for (int64_t i = 0; i < count; i++)
        load_row(args, rows[i] / m, rows[i] % m, how, a + i);

    /* Turn each matrix's rows into its share of the sample. What is left is past the last end. */
    Range *ranges = allocate_zeros((size_t)matrices, sizeof *ranges);
    if (args->ends.dtype)
        gemm_group_rows(&args->ends, m, ranges);
    int64_t next = 0;
    for (int64_t matrix = 0; matrix < matrices; matrix++) {
        int64_t begin = next, end = args->ends.dtype ? ranges[matrix].end : (matrix + 1) * m;
        for (; next < count && rows[next] < end; next++)
            a[next].scale *= args->a_matrix ? global_scale(args->a_matrix, matrix) : 1;
        ranges[matrix] = (Range){begin, next};
    }
    for (int64_t i = next * n; i < count * n; i++)
        results[i] = (Estimate){0, 0};
    multiply_rows(args, how, a, ranges, matrices, results);
    free(a);
    free(ranges);
}
