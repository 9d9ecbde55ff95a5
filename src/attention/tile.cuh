// A tile of queries and heads, and the blocks of keys that it reads.
#pragma once

#include "attention/params.h"
#include "cuda/ptx/thread.cuh"

using Params = tlf_attention_params;

struct Tile {
    // Its blocks are numbers `first` and on, for Keys::block(). They run from the last to the
    // first, so the ragged and the diagonal one come first.
    int blocks, first;
    int clear_first, clear_end; // every row sees the keys in this range, but for a mask

    int position; // the key position of the first query
    int keys;     // 0 if no row sees any: then one block of zeros stands in
    int query;    // the first, within its sequence
    int queries;  // how many of the tile's exist

    int sequence, head, q_start;
    int split; // 0 for the first or only part of the tile's keys

    int slot; // the first row of its partial result, or -1 if it writes the output
    int k_start;
    int first_key; // no row sees a key before this one
    int streams;   // whether no other tile reads its keys
};

DEVICE int tiles_of(const Params &p, int queries) {
    return tlf_quotient(queries + p.tile_queries.value - 1, p.tile_queries);
}

// A whole tile, with the range of blocks that lengths, causality and the window leave it, if any.
template <bool GENERAL>
DEVICE Tile tile_at(const Params &p, int sequence, const tlf_sequence &s, int head_tile,
                    int query_tile) {
    Tile t;
    t.sequence = sequence;
    t.head = head_tile * p.pack.value;
    t.query = query_tile * p.tile_queries.value;
    t.queries = min(s.queries - t.query, (int)p.tile_queries.value);
    t.position = t.query + s.diagonal;
    t.q_start = s.q_start;
    t.k_start = s.k_start;
    t.keys = s.keys;
    t.split = 0;
    t.slot = -1;
    t.streams = p.pack.value == p.group.value && t.queries == s.queries;

    int last_position = t.position + t.queries - 1;
    t.first_key = GENERAL ? tlf_first_key(&p.batch, t.position) : 0;
    t.clear_first = GENERAL ? tlf_first_key(&p.batch, last_position) : 0;
    t.clear_end = tlf_end_key(&p.batch, t.position, t.keys);
    int end_key = tlf_end_key(&p.batch, last_position, t.keys);
    t.first = tlf_quotient(t.first_key, p.block_keys);
    t.blocks = end_key > t.first_key ? tlf_quotient(end_key - 1, p.block_keys) + 1 - t.first : 0;
    return t;
}

// Where a tile's list lies in p.lists.
DEVICE int list_of(const Params &p, int sequence, int head_tile, int query_tile) {
    return 1 + sequence * p.list_strides[0] + head_tile * p.list_strides[1] +
           query_tile * p.list_strides[2];
}

// The same tile with only the blocks that its list has, if there are lists.
template <bool GENERAL>
DEVICE Tile listed_tile_at(const Params &p, int sequence, const tlf_sequence &s, int head_tile,
                           int query_tile) {
    Tile t = tile_at<GENERAL>(p, sequence, s, head_tile, query_tile);
    if (GENERAL && p.lists) {
        t.first = list_of(p, sequence, head_tile, query_tile) + 1;
        t.blocks = p.lists[t.first - 1];
    }
    return t;
}

// Keeps the tile's blocks from `begin` up to `end`. Every tile passes through this before it runs.
DEVICE void keep_blocks(Tile &t, int begin, int end) {
    t.first += begin;
    t.blocks = min(t.blocks, end) - begin;
    if (t.blocks <= 0) {
        t.blocks = 1;
        t.first = t.keys = t.clear_end = 0;
    }
}

// Where a row of a tile lies in q or goes in the output.
struct RowPlace {
    int query, head;
    bool exists;

    DEVICE RowPlace(const Params &p, const Tile &t, int row) : query(row) {
        head = t.head + tlf_take_digit(&query, p.pack);
        exists = query < t.queries;
    }

    DEVICE int64_t offset(const Tile &t, const tlf_row_strides &strides) const {
        return t.sequence * strides.batch + (t.q_start + t.query + query) * strides.row +
               head * strides.head;
    }
};
