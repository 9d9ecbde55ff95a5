/* Valid calls in the arena's memory: of a given shape, small samples, and random ones. */
#ifndef TESTS_PROBLEMS_H
#define TESTS_PROBLEMS_H

#include "support/calls.h"

call attention_call(tlf_dtype dtype, int64_t batch, int64_t queries, int64_t keys, int64_t heads,
                    int64_t kv_heads, int64_t dim);
call merge_call(int parts, int64_t batch, int64_t queries, int64_t heads, int64_t dim);
call norm_call(int64_t rows, int64_t width);
call append_call(int64_t tokens, int64_t heads, int64_t dim);

/* With `batch` 0, the matrix has no L dimension. */
tlf_nvfp4 nvfp4_matrix(tlf_nvfp4_layout layout, int64_t batch, int64_t rows, int64_t k);
call gemm_call(tlf_dtype dtype, tlf_nvfp4_layout layout, int64_t m, int64_t n, int64_t k);

/* About `percent` of the blocks, and at least one. The indices last for the next 31 such calls. */
call create_call(tlf_dtype dtype, int64_t rows, int64_t cols, int64_t height, int64_t width,
                 int percent);
call matmul_call(const tlf_bsr *plan, int64_t n);

/* A small call. On a GPU it takes the entry's longest path, and so needs a workspace if any does.
 */
call sample_call(entry entry);

/* A row- or column-major matrix, now and then padded or off alignment. */
tlf_tensor random_order(tlf_dtype dtype, int64_t rows, int64_t columns);

/* Gives an attention_call() any options, types and head dims. */
void vary_attention(tlf_attention_args *a);

/* Any size and any options, so only for a GPU. Each names its shape with note(). */
call random_attention(tlf_dtype dtype);
call random_gemm(tlf_dtype dtype);
call random_create(tlf_dtype dtype);
call random_matmul(const tlf_bsr *plan);
call random_conversion(void); /* or another call that has no variants */

#endif
