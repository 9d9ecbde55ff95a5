/* What the merge kernel takes. For C and for kernels. */
#ifndef TLF_ATTENTION_MERGE_PARAMS_H
#define TLF_ATTENTION_MERGE_PARAMS_H

#include "core/cells.h"
#include "tilefish.h"

#include <assert.h>

enum {
    TLF_MERGE_THREADS = 128,
    TLF_MERGE_DIMS = 8 /* of one head, which a thread merges */
};

/* An out or an lse. Strides are in elements. */
typedef struct tlf_merge_view {
    void *data;
    int64_t batch_stride;
    int64_t row_stride;
    int64_t head_stride;
} tlf_merge_view;

typedef struct tlf_merge_part {
    tlf_merge_view out;
    tlf_merge_view lse;
} tlf_merge_part;

TLF_INLINE int64_t tlf_merge_offset(const tlf_merge_view *view, int64_t b, int64_t row,
                                    int64_t head) {
    return b * view->batch_stride + row * view->row_stride + head * view->head_stride;
}

/* Parts of the result's type, each with its own strides. */
typedef struct tlf_merge_params {
    tlf_merge_part result; /* its lse may be NULL */
    tlf_cells cells;       /* of one batch entry: [queries, heads, dim / TLF_MERGE_DIMS] */
    int64_t count;         /* the cells of all */
    int32_t lane_bits;     /* 2^lane_bits neighbouring lanes share the parts of a cell */
    int32_t part_count;
    int32_t dtype;
    tlf_merge_part parts[TLF_MAX_MERGE_PARTS];
} tlf_merge_params;

static_assert(sizeof(tlf_merge_params) == 2168, "C and CUDA must agree on the layout");

#endif
