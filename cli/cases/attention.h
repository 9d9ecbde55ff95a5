/* An attention case's parameters, shared by the file that builds a case and the one that draws. */
#ifndef CLI_CASES_ATTENTION_H
#define CLI_CASES_ATTENTION_H

#include "cases/cases.h"

#define ATTENTION_PARAMS(X)                                                                        \
    X(INT, batch, 1, 0, MAX_SIZE, "sequences")                                                     \
    X(INT, heads, 8, 1, MAX_SIZE, "query heads")                                                   \
    X(INT, seq_q, 512, 0, MAX_SIZE, "queries in the longest sequence")                             \
    X(INT, seq_k, 512, 0, MAX_SIZE, "keys in the longest sequence")                                \
    X(INT, dim, 64, 1, 4096, "head dimension")                                                     \
    X(INT, kv_heads, 0, 0, MAX_SIZE, "KV heads; 0 is as many as --heads")                          \
    X(INT, v_dim, 0, 0, 4096, "head dimension of v and out; 0 is --dim, up to 512")                \
    X(BOOL, latent, "make v the first columns of k, as in MLA")                                    \
    X(ENUM, dtype, HALF_TYPES "|e4m3", "type of q")                                                \
    X(ENUM, kv_dtype, "same|e4m3", "type of k and v")                                              \
    X(ENUM, out_dtype, "same|" HALF_TYPES, "type of out under an e4m3 q, where same is bf16")      \
    X(ENUM, scales, "none|one|kv-heads|mixed",                                                     \
      "scales of e4m3 operands; mixed: each has its own kind")                                     \
    X(ENUM, odd_scales, "none|negative|zero|tiny", "what about half of those scales are")          \
    X(REAL, v_factor, NAN, -1e30, 1e30, "a scale of an e4m3 v that the host knows")                \
    X(BOOL, causal, "hide later keys")                                                             \
    X(BOOL, top_left, "align causal and window with the first key")                                \
    X(INT, window_left, -1, -1, MAX_SIZE, "keys shown before the query; -1 is all")                \
    X(INT, window_right, -1, -1, MAX_SIZE, "keys shown after the query; -1 is all")                \
    X(REAL, scale, NAN, -1e30, 1e30, "logit scale; the default is 1 / sqrt(dim)")                  \
    X(REAL, q_gain, 1, 0, 1e30, "what q's random values are multiplied by")                        \
    X(REAL, softcap, 0, 0, 1e30, "logit cap; 0 is none")                                           \
    X(ENUM, sinks, "none|same|f32", "type of the per-head sinks")                                  \
    X(ENUM, mask, "none|same|f32|bool", "type of a random mask with one row all hidden")           \
    X(INT, mask_broadcast, 0, 0, 15, "mask sizes that are 1: batch 8 + heads 4 + q 2 + k 1")       \
    X(ENUM, mask_layout, "dense|padded|transposed|expanded", "expanded broadcasts by stride 0")    \
    X(BOOL, mask_blocks, "make runs of the mask's keys all hidden or all shown")                   \
    X(INT, key_block, 0, 0, 4096, "keys in a block of random block-sparse lists; 0 is no lists")   \
    X(INT, query_block, 128, 1, 4096, "queries in a block of those lists")                         \
    X(REAL, density, 0.4, 0, 1, "the share of the key blocks that a list names")                   \
    X(ENUM, lists, "heads|kv-heads|shared", "what has lists of its own")                           \
    X(BOOL, lse, "also ask for the log-sum-exp")                                                   \
    X(ENUM, varlen, "none|q|k|both", "sides that are packed, with random lengths")                 \
    X(REAL, decodes, 0, 0, 1, "the share of packed sequences that have one query")                 \
    X(BOOL, zero_rows, "zero the rows that belong to no sequence")                                 \
    X(ENUM, max_seqlen, "exact|zero|cut", "the longest length that a packed call declares")        \
    X(INT, page, 0, 0, MAX_SIZE, "tokens per shuffled KV page; 0 is not paged")                    \
    X(INT, pool, 0, 0, MAX_SIZE, "pages that all sequences pick theirs from; 0 is none shared")    \
    X(ENUM, kv_lengths, "none|full|random|skewed", "pass kv_lengths; NaN lies past them")          \
    X(BOOL, ragged, "make a packed sequence empty, and leave tokens to no sequence")               \
    X(BOOL, bad_indices, "put lengths, offsets and indices out of range")                          \
    X(BOOL, nan_neighbour, "fill the second sequence's keys and values with NaN")                  \
    X(ENUM, layout, "dense|heads-first|padded|mixed|packed|far",                                   \
      "mixed: k alone is strided; packed: one qkv tensor; far: batch stride 2^30")                 \
    X(ENUM, repeat, "none|q|kv-batch|kv-heads", "inputs that repeat through a stride of 0")        \
    X(ENUM, data, "normal|outliers|large|negative|rising|needle",                                  \
      "what the logits look like; needle: one key has half the weight")

typedef struct {
    ATTENTION_PARAMS(PARAM_FIELD)
} AttentionParams;

enum { Q_E4M3 = 2 };
enum { SCALES_NONE, SCALES_ONE, SCALES_KV_HEADS, SCALES_MIXED };
enum { ODD_NONE, ODD_NEGATIVE, ODD_ZERO, ODD_TINY };
enum { TYPE_NONE, TYPE_SAME, TYPE_F32, TYPE_BOOL };
enum { MASK_DENSE, MASK_PADDED, MASK_TRANSPOSED, MASK_EXPANDED };
enum { VARLEN_Q = 1, VARLEN_K = 2 };
enum { MAX_SEQLEN_EXACT, MAX_SEQLEN_ZERO, MAX_SEQLEN_CUT };
enum { LENGTHS_NONE, LENGTHS_FULL, LENGTHS_RANDOM, LENGTHS_SKEWED };
enum { LISTS_HEADS, LISTS_KV_HEADS, LISTS_SHARED };
enum { LAYOUT_DENSE, LAYOUT_HEADS_FIRST, LAYOUT_PADDED, LAYOUT_MIXED, LAYOUT_PACKED, LAYOUT_FAR };
enum { REPEAT_NONE, REPEAT_Q, REPEAT_KV_BATCH, REPEAT_KV_HEADS };
enum {
    LOGITS_NORMAL,
    LOGITS_OUTLIERS,
    LOGITS_LARGE,
    LOGITS_NEGATIVE,
    LOGITS_RISING,
    LOGITS_NEEDLE
};

enum { MAX_V_DIM = 512, LATENT_DIM = 576 };

typedef struct {
    Array *q, *k, *v, *out, *lse, *sinks, *mask, *kv_lengths, *block_table, *cu_q, *cu_k;
    Array *indices, *counts, *q_scale, *k_scale, *v_scale;
    int64_t *q_starts, *k_starts; /* [batch + 1], for a packed side */
    int64_t q_tokens, k_tokens, max_seqlen_q, max_seqlen_k;
} AttentionState;

tlf_attention_args attention_args(const Job *job, int set);
void attention_fill(Job *job);

extern const char *const attention_fixed[];
extern const ListedCase attention_tiny[];
bool attention_needs_hopper(const void *params);
void attention_draw(void *params, Size size, Rng *rng);
void attention_draw_choice(Text *variant, Rng *rng);

#endif
