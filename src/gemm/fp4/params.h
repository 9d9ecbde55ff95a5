/* What the host tells the kernels that multiply NVFP4 by NVFP4 on FP4 tensor cores.
 *
 * They take K in slices of 64. Codes come through tensor maps. Scales come in tiles of 512 bytes,
 * for 128 rows and one slice: line i of 32 has four bytes each for rows i, i + 32, i + 64 and i
 * + 96. */
#ifndef TLF_GEMM_FP4_PARAMS_H
#define TLF_GEMM_FP4_PARAMS_H

#include "gemm/params.h"

enum {
    TLF_FP4_SLICE = 64,
    TLF_FP4_TOKENS = 128, /* the most in a tile */
    TLF_SCALE_TILE_ROWS = 128,
    TLF_SCALE_TILE_LINES = 32,
    TLF_SCALE_LINE_BYTES = 16,
    TLF_SCALE_TILE_BYTES = TLF_SCALE_TILE_LINES * TLF_SCALE_LINE_BYTES
};

/* The operands: the two halves of the weights, then a. */
enum { TLF_FP4_A = 2, TLF_FP4_OPERANDS };

/* In the blocked layout, a tile of scales starts on every 128th row. In the sliding one, a slice
 * has a line for every row, so that a tile can start anywhere, as a group's does. Strides are in
 * bytes. */
typedef struct tlf_fp4_operand {
    const uint8_t *scales;
    int64_t batch_stride, start_stride, slice_stride;
    int32_t start_bits; /* row >> start_bits counts the starts before a row */
    int32_t batched;    /* whether the map of codes has more than one matrix */
} tlf_fp4_operand;

/* Codes are in gemm.code_maps and gemm.a_maps[0]. */
typedef struct tlf_fp4_params {
    tlf_gemm_params gemm;
    tlf_fp4_operand operands[TLF_FP4_OPERANDS];
    int32_t slices;
} tlf_fp4_params;

static_assert(sizeof(tlf_fp4_params) == sizeof(tlf_gemm_params) + 128,
              "C and CUDA must agree on the layout");

/* The bytes of a stage, for a tile of so many weight rows and a step of so much K. */
#define TLF_FP4_STAGE_BYTES(rows, depth)                                                           \
    (((rows) + TLF_FP4_TOKENS) * (depth) / 2 +                                                     \
     TLF_FP4_OPERANDS * (depth) / TLF_FP4_SLICE * TLF_SCALE_TILE_BYTES)

/* A kernel's shared memory: its ring, then barriers. */
#define TLF_FP4_SHARED_BYTES(rows, depth, stages) ((stages)*TLF_FP4_STAGE_BYTES(rows, depth) + 128)

/* What the first pass makes of one operand. A part that is read in place has no cells. */
typedef struct tlf_fp4_copy {
    tlf_packed from;
    tlf_cells code_cells;  /* (l, row, 16 codes), where rows are padded to 16 bytes */
    tlf_cells scale_cells; /* (l, line, slice) */
    uint8_t *codes, *scales;
    int32_t slides;
} tlf_fp4_copy;

typedef struct tlf_arrange_params {
    tlf_fp4_copy copies[TLF_FP4_OPERANDS];
} tlf_arrange_params;

enum { TLF_ARRANGE_THREADS = 256 };

#endif
