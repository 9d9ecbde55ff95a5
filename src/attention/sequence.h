/* Where each sequence of a batch lies, and which keys a query sees. The CPU and the kernels share
 * these rules, and they are the only code that reads lengths from the caller's memory. */
#ifndef TLF_ATTENTION_SEQUENCE_H
#define TLF_ATTENTION_SEQUENCE_H

#include "core/integers.h"

/* A window side that hides nothing, since no sequence is longer. */
#define TLF_OPEN_SIDE ((int32_t)1 << 30)

typedef struct tlf_batch {
    const int32_t *cu_seqlens_q; /* each of the four may be NULL */
    const int32_t *cu_seqlens_k;
    const int32_t *kv_lengths;
    const int32_t *block_table;
    int64_t table_stride;
    int32_t size;
    int32_t max_queries; /* in one sequence */
    int32_t max_keys;
    int32_t q_tokens; /* the rows of a packed q, and of a packed k */
    int32_t k_tokens;
    int32_t pages;     /* paged only */
    int32_t page_size; /* 0 unless paged */

    /* Query i sees keys i + diagonal - left to i + diagonal + right. Causal is right = 0. */
    int32_t left;
    int32_t right;
    int32_t top_left;
} tlf_batch;

typedef struct tlf_sequence {
    int32_t q_start; /* the first row in a packed tensor, otherwise 0 */
    int32_t queries;
    int32_t k_start;
    int32_t keys;
    int32_t diagonal; /* the key position of query 0 */
} tlf_sequence;

TLF_INLINE int32_t tlf_clamp32(int32_t x, int32_t low, int32_t high) {
    return x < low ? low : x > high ? high : x;
}

/* Returns the length of packed sequence b, kept inside `tokens` rows and `longest`. */
TLF_INLINE int32_t tlf_packed_span(const int32_t *offsets, int32_t b, int32_t tokens,
                                   int32_t longest, int32_t *start) {
    *start = tlf_clamp32(offsets[b], 0, tokens);
    return tlf_clamp32(tlf_clamp32(offsets[b + 1], 0, tokens) - *start, 0, longest);
}

TLF_INLINE int32_t tlf_queries_of(const tlf_batch *batch, int32_t b, int32_t *start) {
    *start = 0;
    return batch->cu_seqlens_q
               ? tlf_packed_span(batch->cu_seqlens_q, b, batch->q_tokens, batch->max_queries, start)
               : batch->max_queries;
}

TLF_INLINE tlf_sequence tlf_sequence_of(const tlf_batch *batch, int32_t b) {
    tlf_sequence s = {0, 0, 0, batch->max_keys, 0};
    s.queries = tlf_queries_of(batch, b, &s.q_start);
    if (batch->cu_seqlens_k)
        s.keys =
            tlf_packed_span(batch->cu_seqlens_k, b, batch->page_size ? INT32_MAX : batch->k_tokens,
                            batch->max_keys, &s.k_start);
    if (batch->page_size)
        s.k_start = 0;
    if (batch->kv_lengths)
        s.keys = tlf_clamp32(batch->kv_lengths[b], 0, s.keys);
    s.diagonal = batch->top_left ? 0 : s.keys - s.queries;
    return s;
}

/* A query at key position `position` sees keys from tlf_first_key() up to, but not including,
 * tlf_end_key(). The range may be empty or reversed. */
TLF_INLINE int32_t tlf_first_key(const tlf_batch *batch, int32_t position) {
    return position > batch->left ? position - batch->left : 0;
}

TLF_INLINE int32_t tlf_end_key(const tlf_batch *batch, int32_t position, int32_t keys) {
    return position < keys - batch->right ? position + batch->right + 1 : keys;
}

/* The lists of block-sparse attention. Strides are in elements, and 0 to broadcast. */
typedef struct tlf_key_blocks {
    const int32_t *indices, *counts;
    int64_t index_strides[4], count_strides[3];
    int32_t queries, keys; /* in a block; 0 if there are no lists */
    int32_t most;
    int32_t group; /* the query heads that share a list */
} tlf_key_blocks;

/* A query's list and its length. The entries lie index_strides[3] apart, and may be out of range.
 */
TLF_INLINE const int32_t *tlf_key_list(const tlf_key_blocks *k, int32_t b, int32_t head,
                                       int32_t query, int32_t *count) {
    const int64_t *at = k->count_strides, h = head / k->group, block = query / k->queries;
    *count = tlf_clamp32(k->counts[b * at[0] + h * at[1] + block * at[2]], 0, k->most);
    at = k->index_strides;
    return k->indices + (b * at[0] + h * at[1] + block * at[2]);
}

/* The page that holds a sequence's keys from slot * page_size on, or -1 for a bad index. */
TLF_INLINE int32_t tlf_page_of(const tlf_batch *batch, int32_t b, int32_t slot) {
    int32_t page = batch->block_table[b * batch->table_stride + slot];
    return (uint32_t)page < (uint32_t)batch->pages ? page : -1;
}

#endif
