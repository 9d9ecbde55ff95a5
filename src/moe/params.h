/* What the host tells the kernels around a layer's two products. */
#ifndef TLF_MOE_PARAMS_H
#define TLF_MOE_PARAMS_H

#include "core/cells.h"
#include "tilefish.h"

#include <assert.h>

/* A [tokens, columns] view. Strides are in elements. */
typedef struct tlf_moe_view {
    void *data;
    int64_t row_stride, column_stride;
    int32_t dtype;
} tlf_moe_view;

/* Each slot of this shard gets a row of `states`. Rows are in the order of experts, and then of
 * slots. They hold the gathered tokens, and later the experts' results. */
typedef struct tlf_moe_params {
    tlf_moe_view x, ids, weights, out;
    void *states;
    float *scales;     /* if not NULL, tokens are gathered as e4m3 with these */
    int32_t *rows;     /* of each slot, or -1 */
    int32_t *ends;     /* of each expert's rows */
    int32_t *counters; /* two, which the sort zeroes */
    tlf_cells pieces;  /* (1, token, eight columns) */
    tlf_divisor top_k; /* at least 1, even if there are no slots */
    int32_t slots;
    int32_t first_expert, experts;
    int32_t weights_first;
    int32_t
        run; /* the slots of a block that sorts ahead, or 0 if the blocks that gather sort too */
} tlf_moe_params;

static_assert(sizeof(tlf_moe_params) == 232, "C and CUDA must agree on the layout");

enum { TLF_MOE_SORT_THREADS = 1024, TLF_MOE_COMBINE_THREADS = 128 };

#endif
