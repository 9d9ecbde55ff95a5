/* What the host tells the NVFP4 GEMM kernels. */
#ifndef TLF_GEMM_PARAMS_H
#define TLF_GEMM_PARAMS_H

#include "core/cells.h"
#include "cuda/tensor_map.h"
#include "quant/nvfp4.h"

/* A tile's weight rows come in two halves. When gated they are the same rows of b and of b2;
 * otherwise both are b's, the second `half_offset` rows after the first. */
typedef struct tlf_gemm_params {
    tlf_tensor_map a_map;        /* (k, row, l), in boxes of a whole tile's tokens */
    tlf_tensor_map narrow_map;   /* the same in boxes of `narrow` tokens, if that is fewer */
    tlf_tensor_map chunk_map;    /* and in boxes of one chunk */
    tlf_tensor_map code_maps[2]; /* (byte, row, l), for raw weights with `codes_aligned` */
    tlf_nvfp4_matrix halves[2];
    tlf_nvfp4_matrix a_nvfp4; /* only its global scale is read */
    int32_t half_offset;
    int32_t codes_aligned;  /* whether raw codes can be read 16 bytes at a time */
    int32_t scales_by_word; /* whether raw scales can be read four at a time */
    int32_t a_batched;
    int32_t streams; /* whether each weight is read by one tile only */
    int32_t stages;

    /* Portable kernels have no tensor maps. These strides of a are in elements. */
    const uint16_t *a;
    int64_t a_batch_stride, a_row_stride;
    int64_t unit_step_bytes; /* from a prepacked unit to that of the next step */
    int32_t a_k;

    const int32_t *ends; /* NULL unless grouped */
    int32_t batch;       /* L: the batch entries, or the groups */
    int32_t m, n;
    int32_t steps; /* K in steps of TLF_UNIT_K */
    int32_t tile_columns;
    int32_t narrow;     /* a tile of at most so many tokens is quicker */
    tlf_divisor tokens; /* in a whole tile */
    tlf_divisor band;
    tlf_divisor column_tiles;
    tlf_divisor entry_tiles; /* the tiles of one batch entry, unless grouped */
    tlf_divisor splits;      /* the cluster size */

    int32_t gated;
    float gate_linear, gate_cubic; /* activation(x) = x / (1 + exp2(linear x + cubic x^3)) */

    /* Strides are in elements. */
    int32_t out_dtype, bias_dtype;
    int32_t out_by_16_bytes;
    void *out;
    const void *bias;
    int64_t out_batch_stride, out_row_stride;
    int64_t bias_batch_stride, bias_stride;
} tlf_gemm_params;

static_assert(sizeof(tlf_gemm_params) == 1152, "C and CUDA must agree on the layout");

/* A tile's width is a whole number of chunks. The epilogue stages two chunks at a time. */
enum { TLF_GEMM_CHUNK = 16, TLF_GEMM_STAGED_TOKENS = 32, TLF_GEMM_MAX_STAGES = 16 };

/* Shared memory is the ring, the epilogue's buffers, and then barriers and the table of groups. */
enum { TLF_GEMM_SHARED_BYTES = 227 << 10, TLF_GEMM_CONTROL_BYTES = 4608 };
#define TLF_GEMM_RING_BYTES(rows)                                                                  \
    (TLF_GEMM_SHARED_BYTES - TLF_GEMM_CONTROL_BYTES - TLF_GEMM_STAGED_TOKENS * (rows))

#define TLF_GEMM_STAGE_BYTES(tokens, rows)                                                         \
    (((tokens)*TLF_UNIT_K * 2 + (rows) / TLF_UNIT_ROWS * TLF_UNIT_BYTES + 1023) / 1024 * 1024)

/* A portable kernel's: the teams' rings, a buffer for each warpgroup, and the table of groups. */
#define TLF_GEMM_PORTABLE_BYTES(tokens, rows, parts, teams, stages)                                \
    ((teams) * ((stages) * (tokens)*TLF_UNIT_K * 2 +                                               \
                ((stages) + 1) * (rows) / TLF_UNIT_ROWS * TLF_UNIT_BYTES) +                        \
     (parts)*TLF_GEMM_STAGED_TOKENS * 64 + TLF_GEMM_CONTROL_BYTES)

/* The pass that rewrites a as dense 16-bit rows, padded with zeros to whole steps of K. */
typedef struct tlf_stage_params {
    tlf_cells cells; /* (l, row, eight values) */
    tlf_nvfp4_matrix a_nvfp4;
    const uint16_t *a; /* NULL if a_nvfp4 is the source */
    int64_t batch_stride, row_stride;
    uint16_t *to;
    int32_t k;
    int32_t aligned; /* whether a's rows start on 16 bytes */
    int32_t for_raw; /* whether to put each step's k in the order that raw weights decode to */
} tlf_stage_params;

static_assert(sizeof(tlf_stage_params) == 168, "C and CUDA must agree on the layout");

enum { TLF_STAGE_THREADS = 256 };

#endif
