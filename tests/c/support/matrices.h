/* Matrices of any format in the arena's memory, and small valid calls that take them. */
#ifndef TESTS_MATRICES_H
#define TESTS_MATRICES_H

#include "support/calls.h"

#define NVFP4_FORMAT ((tlf_matrix){.format = TLF_FORMAT_NVFP4})
#define MXFP4_FORMAT ((tlf_matrix){.format = TLF_FORMAT_MXFP4})
#define INT4_FORMAT(length, zeros)                                                                 \
    ((tlf_matrix){.format = TLF_FORMAT_INT4,                                                       \
                  .block = (length),                                                               \
                  .scale_dtype = TLF_F16,                                                          \
                  .has_zeros = (zeros)})

/* Plain or prepacked, in the format of `like`. With `batch` 0, it has no L dimension. Both of these
 * last for the next 255 such calls. */
tlf_matrix *matrix_like(tlf_matrix like, tlf_layout layout, int64_t batch, int64_t rows, int64_t k);
/* Points a call at a copy of its matrix, and returns that to be changed. */
tlf_matrix *edited(const tlf_matrix **matrix);

/* A GEMM is 3 x 5 x 64, and a conversion 5 x 64. A layer has 3 tokens with 2 slots each, for 4
 * gated experts with H 64 and I 32. Weights are prepacked, and so is a repack's output. */
call sample_in_format(entry entry, tlf_matrix like);

#endif
