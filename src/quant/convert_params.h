/* A validated conversion to, from or within NVFP4, as the CPU and the kernels take it. */
#ifndef TLF_QUANT_CONVERT_PARAMS_H
#define TLF_QUANT_CONVERT_PARAMS_H

#include "core/cells.h"
#include "quant/nvfp4.h"

#include <assert.h>

enum {
    TLF_CONVERT_THREADS = 256,

    /* The values along K in one cell of work. Quantising takes a block. */
    TLF_DEQUANTIZE_VALUES = 8, /* one 16-byte store of a 16-bit type */
    TLF_REPACK_VALUES = 32     /* the two blocks that share prepacked words */
};

/* [L, rows, K] of fp16, bf16 or fp32. Strides are in elements. */
typedef struct tlf_dense_matrix {
    void *data;
    int64_t batch_stride;
    int64_t row_stride;
    int32_t dtype;
} tlf_dense_matrix;

typedef struct tlf_convert_params {
    tlf_cells cells;        /* [L, rows, cells of a row] of the output, with its padding */
    tlf_nvfp4_matrix from;  /* unless quantising */
    tlf_nvfp4_matrix to;    /* unless dequantising */
    tlf_dense_matrix dense; /* unless repacking */

    /* Finding global scales. Each covers a run of cells, which on a GPU is cut into parts. */
    int64_t cells_per_global;
    uint32_t *maxima; /* [globals, parts], as fp32 bits */
    int32_t globals;  /* 0 if they are given */
    int32_t parts;
} tlf_convert_params;

static_assert(sizeof(tlf_convert_params) == 264, "C and CUDA must agree on the layout");

#endif
