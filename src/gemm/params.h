/* What the host tells the GEMM kernels. */
#ifndef TLF_GEMM_PARAMS_H
#define TLF_GEMM_PARAMS_H

#include "core/cells.h"
#include "cuda/tensor_map.h"
#include "quant/layout.h"

/* Tokens are loaded and finished in chunks, and on Hopper also loaded in these larger boxes. */
enum { TLF_GEMM_CHUNK = 16, TLF_GEMM_MIDDLE_BOX = 64 };

/* Strides are in elements. */
typedef struct tlf_gemm_vector {
    const void *data; /* may be NULL */
    int64_t batch_stride, stride;
    int32_t dtype;
} tlf_gemm_vector;

/* activation(x) = g / (1 + exp2(linear g + cubic g^3)), or g^2, where g is x within floor and
 * limit. The gate's other side is kept within +-limit, and gains the offset. */
typedef struct tlf_gemm_gate {
    int32_t squares;
    float linear, cubic, floor, limit, offset;
} tlf_gemm_gate;

/* How a Hopper kernel's shared memory is cut up; see sm90/shape.cuh. */
typedef struct tlf_gemm_ring {
    int32_t stages, stage_bytes, strip_bytes;
    int32_t region_bytes; /* one warpgroup's output; 0 if TMA cannot store it */
    tlf_divisor regions;  /* in a stage */
    uint32_t atom_bytes; /* of the swizzle. Were it a constant, ptxas would set it for each wgmma */
    int32_t output_stages; /* that hold them all */
} tlf_gemm_ring;

/* How the Hopper kernel for few tokens shares out a tile; see sm90/narrow.cu. */
typedef struct tlf_gemm_narrow {
    tlf_divisor pairs;  /* of units, one from each half */
    int32_t ways;       /* the warps that take turns at a pair's steps */
    int32_t pitch;      /* the bytes from one token to the next in shared memory */
    int32_t part_bits;  /* the tokens arrive in parts of 2^part_bits steps */
    int32_t lead_steps; /* the most that are prefetched while the kernel ahead runs */
    int32_t burst_steps, burst_cycles; /* those prefetched at once, and DRAM's time for them */
} tlf_gemm_narrow;

/* A tile's weight rows come in two halves. When gated they are the same rows of b and of b2;
 * otherwise both are b's, the second `half_offset` rows after the first. */
typedef struct tlf_gemm_params {
    tlf_tensor_map a_maps[3];    /* (k, row, l), in boxes of `box`, middle size and one chunk */
    tlf_tensor_map out_map;      /* (column, row, l), in boxes of one warpgroup's chunk */
    tlf_tensor_map code_maps[2]; /* (byte, row, l), for raw weights with `codes_aligned` */

    const int32_t *ends; /* NULL unless grouped */
    int32_t *counter;    /* if not NULL it holds 0, and blocks draw their tiles from it */
    int32_t batch;       /* L: the batch entries, or the groups */
    int32_t m, n;
    int32_t spare_end; /* the end of the rows that follow the last group: m, or 0 to leave them */
    int32_t steps;     /* K in steps of TLF_UNIT_K */
    int32_t tile_columns;
    int32_t box;
    tlf_divisor tokens; /* the most in a tile */
    tlf_divisor band;
    tlf_divisor column_tiles;
    tlf_divisor entry_tiles; /* the tiles of one batch entry, unless grouped */
    tlf_divisor splits;      /* the blocks of a cluster that may share K */
    union {
        tlf_gemm_ring ring;
        tlf_gemm_narrow narrow;
    };

    int32_t half_offset;
    int32_t codes_aligned;  /* whether raw codes can be read 16 bytes at a time */
    int32_t scales_by_word; /* whether raw scales can be read four at a time */
    int32_t a_batched;
    int32_t streams; /* whether each weight is read by one tile only */
    int32_t gated, activated;
    tlf_gemm_gate gate;

    /* Strides are in elements. */
    int32_t out_dtype;
    int32_t out_by_16_bytes;
    void *out;
    int64_t out_batch_stride, out_row_stride;
    tlf_gemm_vector biases[2], a_scale;
    tlf_packed halves[2];
    tlf_packed a_nvfp4; /* only its global scale is read */

    /* For kernels that have no tensor maps. */
    const uint16_t *a;
    int64_t a_batch_stride, a_row_stride;
    int64_t unit_step_bytes; /* from a prepacked unit to that of the next step */
    int32_t a_k;

    int32_t inbox_stages; /* of the ring, if a split tile's inboxes lie there */
} tlf_gemm_params;

static_assert(sizeof(tlf_gemm_params) == 1536, "C and CUDA must agree on the layout");

/* For each kind of weights in variants.def, the most bytes in a unit. */
enum {
    TLF_UNIT_raw = 576,
    TLF_UNIT_prepacked = 576,
    TLF_UNIT_nvfp4 = 576,
    TLF_UNIT_mxfp4 = 544,
    TLF_UNIT_int4 = 608
};

/* A portable kernel's shared memory: each team's rings of tokens and of weights. */
#define TLF_GEMM_PORTABLE_BYTES(tokens, rows, teams, stages, unit_bytes)                           \
    ((teams) * ((stages) * (tokens)*TLF_UNIT_K * 2 +                                               \
                ((stages) + 1) * (rows) / TLF_UNIT_ROWS * (unit_bytes)))

/* A first pass zeroes the counter, if there is one, and rewrites a. Strides are in elements. */
typedef struct tlf_stage_params {
    tlf_cells cells; /* (l, row, eight values), or for rounding (l, row, 1). Rows of `to` are
                        padded to whole steps of K */
    tlf_packed a_nvfp4;
    const void *a; /* NULL if a_nvfp4 is the source */
    int64_t batch_stride, row_stride;
    void *to;
    float *scales;       /* of rounded rows */
    int32_t *counter;    /* may be NULL */
    const int32_t *rows; /* if not NULL, only so many are read */
    int32_t k;
    int32_t dtype, to_dtype;
    int32_t for_raw; /* whether to put each step's k in the order that raw weights decode to */
} tlf_stage_params;

static_assert(sizeof(tlf_stage_params) == 232, "C and CUDA must agree on the layout");

enum { TLF_STAGE_THREADS = 256, TLF_STAGE_SHARED_BYTES = 128 /* at least: a word for each warp */ };

/* The tiles of `rows` tokens are all as wide as this, which evens them out, but for the last. */
TLF_INLINE int32_t tlf_gemm_width(uint32_t rows, uint32_t tiles, uint32_t most) {
    uint32_t width = ((rows + tiles - 1) / tiles + 31) / 32 * 32;
    return (int32_t)(width < most ? width : most);
}

#endif
