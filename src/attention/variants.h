/* The attention kernels that a plan can choose from, and what each family says about its own.
 *
 * A variant's tile has `rows` of queries and heads, `columns` keys in a block, and `depth` dims. */
#ifndef TLF_ATTENTION_VARIANTS_H
#define TLF_ATTENTION_VARIANTS_H

#include "attention/params.h"
#include "attention/problem.h"
#include "core/planner.h"
#include "cuda/launch.h"

/* X(feature, what a variant without it does not serve) */
#define TLF_ATTENTION_FEATURES(X)                                                                  \
    X(DIM_64, "a head dim of up to 64")                                                            \
    X(DIM_128, "a head dim from 72 to 128")                                                        \
    X(DIM_192, "a head dim from 136 to 192")                                                       \
    X(DIM_256, "a head dim from 200 to 256")                                                       \
    X(DIM_512, "a head dim from 264 to 512")                                                       \
    X(DIM_576, "a head dim over 512")                                                              \
    X(V_OVER_128, "a head dim for v of over 128")                                                  \
    X(OWN_VALUES, "a v that is no part of k")                                                      \
    X(CACHE_16, "k and v of 16 bits")                                                              \
    X(CACHE_8, "k and v in e4m3")                                                                  \
    X(OWN_V_DIM, "a head dim for v that is not k's")                                               \
    X(LENGTHS, "lengths or packed sequences")                                                      \
    X(PAGES, "pages")                                                                              \
    X(WINDOW, "a window")                                                                          \
    X(SINKS, "sinks")                                                                              \
    X(MASK, "a mask")                                                                              \
    X(TRANSFORM, "a softcap or an unusual scale")                                                  \
    X(FAR_PAGES, "a cache of over 64 GiB in e4m3, or whose page size is no multiple of 16")        \
    X(KEY_BLOCKS_64, "key blocks of 64")                                                           \
    X(KEY_BLOCKS_128, "key blocks of 128")                                                         \
    X(QUERY_BLOCKS_64, "query blocks of 64")                                                       \
    X(QUERY_BLOCKS_128, "query blocks of 128")

enum {
#define X(name, text) TLF_ATTENTION_BIT_##name,
    TLF_ATTENTION_FEATURES(X)
#undef X
};

#define TLF_SERVES(name) (1u << TLF_ATTENTION_BIT_##name)

/* A variant serves one range of head dims. A general one serves every option, and those blocks of
 * block-sparse attention that its tile divides. */
#define TLF_SERVES_DIMS(k, v)                                                                      \
    (((k) == 64) * TLF_SERVES(DIM_64) | ((k) == 128) * TLF_SERVES(DIM_128) |                       \
     ((k) == 192 || (k) == 256) * TLF_SERVES(DIM_192) | ((k) == 256) * TLF_SERVES(DIM_256) |       \
     TLF_IS_WIDE(k) * TLF_SERVES(DIM_512) |                                                        \
     (TLF_IS_LATENT(k) ? TLF_SERVES(DIM_576) : TLF_SERVES(OWN_VALUES)) |                           \
     ((v) > 128) * TLF_SERVES(V_OVER_128) | ((k) != (v)) * TLF_SERVES(OWN_V_DIM))
#define TLF_SERVES_plain(rows, keys) TLF_SERVES(CACHE_16)
#define TLF_SERVES_general(rows, keys) (TLF_SERVES(CACHE_16) | TLF_SERVES_OPTIONS(rows, keys))
#define TLF_SERVES_widening(rows, keys) (TLF_SERVES(CACHE_8) | TLF_SERVES_OPTIONS(rows, keys))
#define TLF_SERVES_fp8 TLF_SERVES_widening
#define TLF_SERVES_light (TLF_SERVES(CACHE_8) | TLF_SERVES_UNMASKED)
#define TLF_SERVES_UNMASKED                                                                        \
    (TLF_SERVES(OWN_V_DIM) | TLF_SERVES(LENGTHS) | TLF_SERVES(PAGES) | TLF_SERVES(WINDOW) |        \
     TLF_SERVES(SINKS) | TLF_SERVES(TRANSFORM))
#define TLF_SERVES_OPTIONS(rows, keys)                                                             \
    (TLF_SERVES_UNMASKED | TLF_SERVES(MASK) | (64 % (keys) ? 0 : TLF_SERVES(KEY_BLOCKS_64)) |      \
     (128 % (keys) ? 0 : TLF_SERVES(KEY_BLOCKS_128)) |                                             \
     (64 % (rows) ? 0 : TLF_SERVES(QUERY_BLOCKS_64)) |                                             \
     (128 % (rows) ? 0 : TLF_SERVES(QUERY_BLOCKS_128)))
#define TLF_CHOICES(kind)                                                                          \
    (TLF_CHOICE_SPLITS | (TLF_KIND_##kind != TLF_KIND_plain) * TLF_CHOICE_BALANCE)

extern const tlf_variants tlf_attention_variants;

/* All that a pick depends on. */
typedef struct tlf_attention_shape {
    int32_t batch, queries, keys; /* the last two are the most in a sequence */
    int32_t q_tokens;             /* 0 unless q is packed */
    int32_t heads, kv_heads, dim, v_dim;
    int32_t left, right, top_left;
    int32_t ragged; /* whether lengths are read on the device */

    /* With a mask or key blocks: whether these differ by sequence and by head, and the query heads
     * whose key blocks are the same. Otherwise all 0. */
    int32_t list_batch, list_heads, list_group;
    int32_t listed_keys; /* with key blocks, the most that a query sees; otherwise 0 */
    int32_t frugal;      /* whether to use no workspace */
} tlf_attention_shape;

static inline bool tlf_attention_is_light(const tlf_variant *v) {
    return v->tile.rows == TLF_LIGHT_TILE_ROWS;
}

/* The bytes of k and v that a variant reads for a block of keys. */
static inline int tlf_attention_block_bytes(const tlf_variant *v, int dim, int v_dim) {
    return (v->features & TLF_SERVES(CACHE_8) ? 1 : 2) * v->tile.columns *
           (dim + (TLF_IS_LATENT(v->tile.depth) ? 0 : v_dim));
}

typedef struct tlf_attention_family {
    tlf_variant_table table;

    /* The shared memory that a block needs to merge splits within a cluster, or 0 if it cannot. */
    int (*merge_bytes)(const tlf_variant *v);
    double (*slowdown)(int64_t others); /* of a block that shares its SM with others */
    double (*pull)(void);               /* the bytes a cycle that one block can draw from DRAM */

    /* Adds what the kernel needs to find q, k and v. Optional. */
    tlf_status (*describe)(const tlf_attention_problem *problem, const tlf_cuda_scope *scope,
                           tlf_attention_params *p);
} tlf_attention_family;

static inline const tlf_attention_family *tlf_attention_family_of(const tlf_variant *v) {
    return (const tlf_attention_family *)tlf_attention_variants.families[v->family];
}

#endif
