/* A validated conversion to, from or within a 4-bit format, as the CPU and the kernels take it.
 *
 * Both run the same code for each cell, so they give the same bits. No product there feeds a sum,
 * which leaves a compiler nothing to fuse; and nvcc divides as IEEE does and keeps subnormals, as
 * long as it is not asked for fast maths. */
#ifndef TLF_QUANT_CONVERT_PARAMS_H
#define TLF_QUANT_CONVERT_PARAMS_H

#include "core/cells.h"
#include "quant/layout.h"

#include <assert.h>

enum {
    TLF_CONVERT_THREADS = 256,

    /* The values along K in one cell of work: one 16-byte store of a 16-bit type. Quantising takes
     * a block, and repacking a step. */
    TLF_DEQUANTIZE_VALUES = 8,

    TLF_TOP_LANES = 8 /* the threads that look for a row's top */
};

/* [L, rows, K] of fp16, bf16 or fp32. Strides are in elements. */
typedef struct tlf_dense_matrix {
    void *data;
    int64_t batch_stride;
    int64_t row_stride;
    int32_t dtype;
} tlf_dense_matrix;

TLF_INLINE int64_t tlf_dense_offset(const tlf_dense_matrix *m, tlf_cell cell, int values) {
    return cell.layer * m->batch_stride + cell.row * m->row_stride + (int64_t)cell.column * values;
}

typedef struct tlf_convert_params {
    tlf_cells cells;        /* [L, rows, cells of a row] of the output, with its padding */
    tlf_cells tops;         /* [L, stored tops, 1], when prepacking MXFP4 */
    tlf_packed from;        /* unless quantising */
    tlf_packed to;          /* unless dequantising */
    tlf_dense_matrix dense; /* unless repacking */

    /* Finding global scales. Each covers a run of cells, which on a GPU is cut into parts. */
    int64_t cells_per_global;
    uint32_t *maxima; /* [globals, parts], as fp32 bits */
    int32_t globals;  /* 0 if they are given */
    int32_t parts;
} tlf_convert_params;

static_assert(sizeof(tlf_convert_params) == 376, "C and CUDA must agree on the layout");

#endif
