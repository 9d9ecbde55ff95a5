/* What the block-sparse kernels take, as both C and the kernels see it. */
#ifndef TLF_BSR_PARAMS_H
#define TLF_BSR_PARAMS_H

#include "bsr/format.h"
#include "bsr/schedule.h"
#include "cuda/tensor_map.h"

enum {
    TLF_BSR_THREADS = 384,            /* in the Hopper kernels */
    TLF_BSR_SHARED_BYTES = 227 << 10, /* likewise */
    TLF_BSR_STAGE_DEPTH = 32,         /* the k in a stage of the portable kernels */
    TLF_BSR_STRIP = 64,               /* the elements in a swizzled row of 128 bytes */
    TLF_BSR_MAX_BOX = 256,            /* the longest side of a TMA box */
    TLF_BSR_PASS_THREADS = 256        /* in the copying kernels */
};

/* How B lies, and the coordinates of b_map. */
enum {
    TLF_BSR_B_COLUMNS, /* column-major: (k, n, 0) */
    TLF_BSR_B_ROWS,    /* row-major: (n, k, 0), a strip at a time */
    TLF_BSR_B_STRIPS,  /* row-major and made of whole strips: (0, k, n / 64), a tile at a time */
    TLF_BSR_B_PIECES   /* block-sparse: (0, piece, its row / 8), a tile at a time */
};

typedef struct tlf_bsr_params {
    tlf_tensor_map b_map;
    tlf_tensor_map out_map; /* boxes of 64 x 64; set only with out_aligned */

    const uint16_t *pieces;

    /* With a dense B. */
    const tlf_bsr_band *bands;
    const tlf_bsr_step *steps;
    int32_t *counter; /* if not NULL it holds 0, and clusters draw their units from it */
    tlf_bsr_schedule schedule;
    int32_t cluster_log2;

    /* With a block-sparse B. */
    int32_t b_cells_log2; /* in a piece */
    const tlf_bsr_list *lists;
    const tlf_bsr_tile *tiles;
    const tlf_bsr_pair_step *pair_steps;
    const uint16_t *zeros;

    int32_t b_layout;
    int32_t box;         /* the k in one box of b_map */
    int32_t box_columns; /* and the columns */

    void *out;
    int64_t out_stride; /* between rows, or between columns if column-major */
    int32_t rows, n;
    int32_t out_dtype;
    int32_t out_column_major;
    int32_t out_aligned; /* 16-bit, in lines made of whole, aligned 16 bytes */

    int32_t streams_a, streams_out; /* whether L2 should drop them first */

    /* What the portable kernels have in place of b_map. A dense B's lines are whole 16 bytes. */
    int32_t b_end; /* the rows of a dense B, or the cells of a sparse one */
    const uint16_t *b;
    int64_t b_stride; /* between its lines, or its pieces */
} tlf_bsr_params;

static_assert(sizeof(tlf_bsr_params) == 512, "C and the kernels must agree");
static_assert(sizeof(tlf_bsr_step) == 32 && sizeof(tlf_bsr_band) == 16, "read 16 bytes at a time");

/* Copies lines of 16-bit elements to aligned ones, and zeroes the counter if there is one. */
typedef struct tlf_bsr_align_params {
    const uint16_t *from;
    uint16_t *to;
    int64_t from_stride, to_stride;
    int64_t lines, length;
    int32_t *counter;
} tlf_bsr_align_params;

/* Copies cells: the first `a_count` from a, and the rest from b. A source of -1 gives zeros. */
typedef struct tlf_bsr_stage_params {
    const uint16_t *a, *b;
    const int32_t *sources;
    uint16_t *to;
    int32_t a_count, count;
} tlf_bsr_stage_params;

#endif
