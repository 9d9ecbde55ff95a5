// Which tiles a thread block works on. The order is static, so it needs no counter in memory.
//
// Block b takes units b, b + blocks, and so on. Neighbouring units read the same K and V, which
// keeps those in L2. Under a causal mask a unit is a long tile and the matching short one, so that
// all of a sequence's units cost the same.
#pragma once

#include "attention/params.h"
#include "cuda/ptx/thread.cuh"

using Params = tlf_attention_params;

struct Tile {
    // Key blocks run from the last to the first, so the ragged and the diagonal one come first.
    int blocks;
    int last_block;             // the first key of the last block
    int clear_first, clear_end; // every row sees the keys in this range

    int position; // the key position of the first query
    int keys;     // 0 if no row sees any: then one block of zeros stands in
    int query;    // the first, within its sequence
    int queries;  // how many of the tile's exist

    int sequence, head, q_start, split;
    int k_start;
    int first_key; // no row sees a key before this one
};

// A whole warp walks this together.
template <int BLOCK_KEYS, bool GENERAL>
class Schedule {
    int unit = blockIdx.x;
    int second = false; // a bool would not stay in a uniform register
    // For a packed q: the sequences already passed, and their query units.
    int passed = 0, passed_units = 0;

    static DEVICE int tiles_of(const Params &p, int queries) {
        return tlf_quotient(queries + p.tile_queries.value - 1, p.tile_queries);
    }
    static DEVICE int units_of(const Params &p, int queries) {
        return (tiles_of(p, queries) + p.paired) >> p.paired;
    }

    // Finds the packed sequence that holds `index`, 32 sequences at a time, and makes `index`
    // relative to it. Returns -1 past the last.
    DEVICE int find_sequence(const Params &p, int &index) {
        int target = tlf_quotient(index, p.head_tiles);
        for (; passed < p.batch.size; passed += 32) {
            int b = passed + lane_index(), start;
            int own = b < p.batch.size ? units_of(p, tlf_queries_of(&p.batch, b, &start)) : 0;
            int end = passed_units + warp_prefix_sum(own);
            if (unsigned beyond = __ballot_sync(ALL_LANES, end > target)) {
                int lane = __ffs(beyond) - 1;
                index -= __shfl_sync(ALL_LANES, end - own, lane) * p.head_tiles.value;
                return passed + lane;
            }
            passed_units = __shfl_sync(ALL_LANES, end, 31);
        }
        return -1;
    }

    static DEVICE void choose_keys(const Params &p, Tile &t) {
        int last_position = t.position + t.queries - 1;
        t.first_key = GENERAL ? tlf_first_key(&p.batch, t.position) : 0;
        t.clear_first = GENERAL ? tlf_first_key(&p.batch, last_position) : 0;
        t.clear_end = tlf_end_key(&p.batch, t.position, t.keys);
        int end_key = tlf_end_key(&p.batch, last_position, t.keys);
        int first = (unsigned)t.first_key / BLOCK_KEYS;
        int end = end_key > t.first_key ? (unsigned)(end_key + BLOCK_KEYS - 1) / BLOCK_KEYS : first;
        int share = tlf_quotient(end - first + p.splits.value - 1, p.splits);
        first += t.split * share;
        end = min(end, first + share);
        t.blocks = end - first;
        t.last_block = (end - 1) * BLOCK_KEYS;
        if (t.blocks <= 0) {
            t.blocks = 1;
            t.last_block = t.keys = t.clear_end = 0;
        }
    }

  public:
    DEVICE bool next(const Params &p, Tile &t) {
        if (unit >= p.units)
            return false;
        int index = unit;
        t.split = tlf_take_digit(&index, p.splits);
        bool packed = GENERAL && p.batch.cu_seqlens_q;
        int queries = p.batch.max_queries;
        if (packed) {
            t.sequence = find_sequence(p, index);
            if (t.sequence < 0)
                return false;
            queries = tlf_queries_of(&p.batch, t.sequence, &t.q_start);
        }
        int units = units_of(p, queries), head_tile = (unsigned)index / (unsigned)units;
        int shorter = index - head_tile * units, longer = tiles_of(p, queries) - 1 - shorter;
        if (!packed) {
            t.sequence = head_tile;
            head_tile = tlf_take_digit(&t.sequence, p.head_tiles);
        }
        tlf_sequence s = {0, queries, 0, p.batch.max_keys,
                          p.batch.top_left ? 0 : p.batch.max_keys - queries};
        if (GENERAL)
            s = tlf_sequence_of(&p.batch, t.sequence);
        t.head = head_tile * p.pack.value;
        t.query = (second ? shorter : longer) * p.tile_queries.value;
        t.queries = min(queries - t.query, (int)p.tile_queries.value);
        t.position = t.query + s.diagonal;
        t.q_start = s.q_start;
        t.k_start = s.k_start;
        t.keys = s.keys;
        choose_keys(p, t);

        second = p.paired && !second && shorter != longer;
        unit += second ? 0 : gridDim.x;
        return true;
    }
};
