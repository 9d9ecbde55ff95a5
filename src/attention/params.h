/* What the host tells the attention kernels. */
#ifndef TLF_ATTENTION_PARAMS_H
#define TLF_ATTENTION_PARAMS_H

#include "attention/sequence.h"
#include "cuda/tensor_map.h"

/* In elements. For paged keys, `batch` leads to the next page. */
struct tlf_row_strides {
    int64_t split, batch, row, head;
};

typedef struct tlf_row_source {
    const uint16_t *data;
    struct tlf_row_strides strides;
} tlf_row_source;

typedef struct tlf_attention_params {
    union {
        struct {
            tlf_tensor_map q_map, k_map, v_map; /* sm90: (dim, head, row, batch or page) */
        };
        struct {
            tlf_row_source q, k, v; /* sm80 */
        };
    };
    tlf_batch batch;

    /* A unit of work is numbered by (sequence, head tile, query tile or pair, split). A tile's row
     * r is query r / pack and head r % pack. */
    tlf_divisor splits;
    tlf_divisor head_tiles;
    tlf_divisor pack;
    tlf_divisor group;        /* query heads per KV head */
    tlf_divisor tile_queries; /* rows / pack */
    tlf_divisor page_size;
    int32_t units;   /* an upper bound when q is packed */
    int32_t paired;  /* see tlf_attention_plan */
    int32_t cluster; /* likewise */
    int32_t segment; /* the keys in one TMA box: a divisor of the block, and of the page */
    int32_t dim;
    int32_t streams;    /* whether each key is read by one tile only */
    int32_t prefetches; /* see tlf_attention_plan */

    /* The softmax takes exp(to_logit * s). Usually s is q . k itself, and to_logit the scale. With
     * `transform`, s first becomes the finished logit, and to_logit is 1. */
    int32_t transform;
    float to_logit;
    float to_log2; /* to_logit * log2(e) */
    float scale;   /* with a softcap, divided by it */
    float softcap;

    /* Strides are in elements. With splits that do not merge on chip, out and lse are the fp32
     * partial results in the workspace. */
    int32_t mask_dtype, sinks_dtype;
    void *out;
    float *lse;
    const void *mask;
    const void *sinks;
    struct tlf_row_strides out_strides, lse_strides;
    int64_t mask_strides[4];
    int64_t sinks_stride;
} tlf_attention_params;

static_assert(sizeof(tlf_attention_params) == 768, "C and CUDA must agree on the layout");

enum { TLF_KIND_plain, TLF_KIND_general };

#define TLF_ATTENTION_BLOCKS_PER_SM(dim, rows) ((rows) == 64 && (dim) <= 128 ? 2 : 1)

/* A warp has 32 rows where their accumulators fit, and otherwise 16. Registers set the blocks. */
#define TLF_ATTENTION_SM80_THREADS(dim, rows) ((dim) <= 128 ? 128 : 2 * (rows))
#define TLF_ATTENTION_SM80_BLOCKS_PER_SM(dim, rows)                                                \
    ((dim) == 64 ? 3 : 256 / TLF_ATTENTION_SM80_THREADS(dim, rows))

/* Shared memory: Q, the K ring, the V ring, control words, and the inbox of an on-chip merge. */
enum { TLF_ATTENTION_CONTROL_BYTES = 512 };

#define TLF_ATTENTION_SHARED_BYTES(dim, rows, keys, stages, q_stages)                              \
    (2 * (dim) * ((q_stages) * (rows) + 2 * (stages) * (keys)) + TLF_ATTENTION_CONTROL_BYTES)

/* For each of four warps: its accumulators and its rows' lse, as 16 bytes a lane. */
#define TLF_ATTENTION_WARP_INBOX_BYTES(dim) (((dim) / 8 + 1) * 512)

#endif
