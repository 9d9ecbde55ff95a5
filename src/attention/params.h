/* What the host tells the attention kernels. */
#ifndef TLF_ATTENTION_PARAMS_H
#define TLF_ATTENTION_PARAMS_H

#include "attention/sequence.h"
#include "cuda/tensor_map.h"

/* In elements. For paged keys, `batch` leads to the next page. */
struct tlf_row_strides {
    int64_t batch, row, head;
};

typedef struct tlf_row_source {
    const uint16_t *data; /* or bytes, in e4m3 */
    struct tlf_row_strides strides;
} tlf_row_source;

/* One for each KV head. */
typedef struct tlf_head_scales {
    const float *data; /* NULL for 1 */
    int64_t stride;
} tlf_head_scales;

/* A tile is light if so few of its rows exist that reading the keys is all its work. A kernel
 * for such tiles alone has the fewest rows that tensor cores take. */
enum { TLF_LIGHT_ROWS = 32, TLF_LIGHT_TILE_ROWS = 16 };

/* The most shares that each running block draws, where only light tiles are cut. */
enum { TLF_LIGHT_ROUNDS = 4 };

/* The head of the workspace, which the first pass writes. schedule.cuh explains it. */
typedef struct tlf_attention_work {
    int32_t tiles, whole_sequences;
    int32_t share; /* in blocks of keys */
    int32_t slot_rows;
    int32_t queued[2]; /* the units in the main queue, and the shares in the early one */
    int32_t drawn[2];  /* their counters */
} tlf_attention_work;

/* A sequence's first tiles, which lie on the line, and the length that each has there. */
typedef struct tlf_cut {
    int32_t tiles, length;
} tlf_cut;

typedef struct tlf_attention_params {
    tlf_tensor_map q_map, k_map, v_map; /* with TMA: (dim, head, row, batch or page) */
    tlf_batch batch;

    /* A tile's row r is query r / pack and head r % pack. */
    tlf_divisor splits;
    tlf_divisor head_tiles;
    tlf_divisor pack;
    tlf_divisor group;        /* query heads per KV head */
    tlf_divisor tile_queries; /* rows / pack */
    tlf_divisor block_keys;
    tlf_divisor page_size;
    int32_t units;         /* in the fixed order; an upper bound when q is packed */
    int32_t paired;        /* see tlf_attention_plan */
    int32_t cluster;       /* likewise */
    int32_t prefetches;    /* likewise */
    int32_t section_tiles; /* if not 0, about so many tiles at a time go longest first */
    int32_t slot_rows;     /* in a split's partial result */
    int32_t draws;         /* whether blocks take their units from work->drawn */
    int32_t balanced;      /* whether the units follow from the lengths */
    int32_t segment;       /* the keys in one TMA box, or 0 to gather them row by row */
    int32_t dim, v_dim;

    /* The softmax takes exp(to_logit * s). Usually s is q . k itself, and to_logit the scale. With
     * `transform`, s first becomes the finished logit, and to_logit is 1. */
    int32_t transform;
    float to_logit;
    float to_log2; /* to_logit * log2(e) */
    float scale;   /* with a softcap, divided by it */
    float softcap;

    int32_t dtype, mask_dtype, sinks_dtype;
    int32_t mask_aligned; /* whether its rows can be read 16 bytes at a time */
    void *out;
    float *lse;
    const void *mask;
    const void *sinks;
    struct tlf_row_strides out_strides, lse_strides;
    int64_t mask_strides[4];
    int64_t sinks_stride;
    tlf_row_source q, k, v;

    /* In the workspace; each may be NULL. A partial result is normalised, with a natural lse. */
    tlf_attention_work *work;
    tlf_cut *cuts;                         /* [batch] */
    int32_t *whole_ends, *whole_sequences; /* [batch] */
    int32_t *lists;                        /* see lists.cu */
    float *partials, *partial_lses;        /* [rows of all slots, v_dim], and [the same] */
    int32_t list_strides[3];               /* by sequence, head tile and query tile */

    /* For a balanced order. */
    int32_t workers;     /* the blocks that run at once */
    int32_t most_cuts;   /* in one round of shares; 0 if no tile may be cut */
    int32_t light_share; /* the blocks of keys that a share should not exceed */

    /* Of q, k and v in e4m3. */
    float v_factor;
    int32_t q_dtype; /* `dtype` is the output's */
    tlf_head_scales scales[3];
} tlf_attention_params;

typedef struct tlf_lists_params {
    tlf_attention_params attention;
    tlf_key_blocks key_blocks;
    tlf_divisor query_tiles, head_tiles; /* that have a list each */
} tlf_lists_params;

static_assert(sizeof(tlf_attention_params) == 1024 && sizeof(tlf_lists_params) == 1152,
              "C and CUDA must agree on the layout");

enum { TLF_PREPARE_THREADS = 256, TLF_LISTS_THREADS = 1024, TLF_JOIN_THREADS = 128 };

/* The blocks that join a tile, for each split or cut: one for every two rounds of its threads. */
TLF_INLINE int tlf_join_bands(int slot_rows, int v_dim) {
    return (slot_rows * v_dim + 16 * TLF_JOIN_THREADS - 1) / (16 * TLF_JOIN_THREADS);
}

/* The kinds of kernel.cu. All but the first serve every option. A widening kernel turns an e4m3
 * cache into q's 16 bits. An fp8 one takes q in e4m3 too, and widens only v, to fp16. */
enum { TLF_KIND_plain, TLF_KIND_general, TLF_KIND_widening, TLF_KIND_fp8 };

/* X(its name in a variant's, the dims of k, those of v). In the last, v is a part of k. */
#define TLF_ATTENTION_DIMS(X)                                                                      \
    X(64, 64, 64)                                                                                  \
    X(128, 128, 128)                                                                               \
    X(192v128, 192, 128) X(192, 192, 192) X(256, 256, 256) X(512, 512, 512) X(576, 576, 512)

enum {
#define X(name, k, v) TLF_K_DIM_##name = (k), TLF_V_DIM_##name = (v),
    TLF_ATTENTION_DIMS(X)
#undef X
};

/* Two sets of warps share a row of so many dims. */
#define TLF_IS_WIDE(dim) ((dim) > 256)
#define TLF_IS_LATENT(dim) ((dim) > 512)

#endif
