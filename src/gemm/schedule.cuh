// Which tiles a thread block works on. Block b takes tiles b, b + blocks, and so on.
//
// Tiles are numbered by batch entry or group, then by bands of token tiles. Within a band the token
// tiles vary fastest, so the blocks at work share a few weight tiles and one band of a in L2.
#pragma once

#include "cuda/ptx/shared.cuh"
#include "gemm/params.h"

using Params = tlf_gemm_params;

struct Tile {
    int l;              // the batch entry or group. p.batch stands for the rows past the last group
    int token, tokens;  // the first row of a, and how many of the tile's exist
    int column;         // the first of out
    int step, end_step; // this block's part of K
};

constexpr int CHUNK = TLF_GEMM_CHUNK;

DEVICE int chunks_of(int tokens) {
    return (unsigned)(tokens + CHUNK - 1) / CHUNK;
}

DEVICE int token_tiles(const Params &p, int rows) {
    return tlf_quotient(rows + p.tokens.value - 1, p.tokens);
}

// In shared memory, for each group: the row and the token tile that it starts at. Entry L is the
// rows past the last group, and entry L + 1 the totals.
struct GroupTable {
    static constexpr int BYTES = (512 + 2) * 8;
    uint32_t address;

    DEVICE int2 at(int group) const {
        uint2 entry = load_shared64(address + 8 * group);
        return {(int)entry.x, (int)entry.y};
    }

    // Called by the whole block.
    DEVICE void build(const Params &p, int warp) const {
        for (int g = threadIdx.x; g <= p.batch; g += blockDim.x)
            store_shared32(address + 8 * (g + 1), g < p.batch ? min(p.ends[g], p.m) : p.m);
        __syncthreads();
        if (warp == 0)
            accumulate(p);
        __syncthreads();
    }

  private:
    // A running maximum makes falling ends harmless.
    DEVICE void accumulate(const Params &p) const {
        int rows = 0, tiles = 0;
        for (int first = 0; first <= p.batch; first += 32) {
            uint32_t entry = address + 8 * (first + lane_index() + 1);
            bool exists = first + lane_index() <= p.batch;
            int end = max(exists ? (int)load_shared32(entry) : 0, rows);
#pragma unroll
            for (int step = 1; step < 32; step *= 2)
                end = max(end, __shfl_up_sync(ALL_LANES, end, step));
            int below = __shfl_up_sync(ALL_LANES, end, 1), start = lane_index() ? below : rows;
            int tile_end = tiles + warp_prefix_sum(token_tiles(p, end - start));
            if (exists) {
                store_shared32(entry, end);
                store_shared32(entry + 4, tile_end);
            }
            rows = __shfl_sync(ALL_LANES, end, 31);
            tiles = __shfl_sync(ALL_LANES, tile_end, 31);
        }
        if (lane_index() < 2)
            store_shared32(address + 4 * lane_index(), 0);
    }
};

class Schedule {
    GroupTable groups;
    int next_index;

    // Finds the group of a tile by bisection, and makes `index` relative to it.
    DEVICE bool find_group(const Params &p, int &index, Tile &t) const {
        int token_tile = tlf_quotient(index, p.column_tiles), low = 0, high = p.batch + 1;
        if (token_tile >= groups.at(high).y)
            return false;
        while (high - low > 1) {
            int middle = (low + high) / 2;
            bool before = token_tile < groups.at(middle).y;
            low = before ? low : middle;
            high = before ? middle : high;
        }
        int2 start = groups.at(low);
        index -= start.y * p.column_tiles.value;
        t.l = low;
        t.token = start.x;
        t.tokens = groups.at(high).x - start.x;
        return true;
    }

  public:
    // Whether the blocks of a cluster share one tile, each taking a part of K. Only the device
    // knows how many tiles the groups make: if they outnumber the clusters, each block takes its
    // own.
    bool split;

    DEVICE Schedule(const Params &p, GroupTable table) : groups(table) {
        split = p.splits.value > 1 &&
                (!p.ends || groups.at(p.batch + 1).y * (int)p.column_tiles.value <=
                                tlf_quotient(gridDim.x, p.splits));
        next_index = split ? tlf_quotient(blockIdx.x, p.splits) : blockIdx.x;
    }

    DEVICE bool next(const Params &p, Tile &t) {
        int index = next_index;
        if (index < 0)
            return false;
        next_index = split ? -1 : index + (int)gridDim.x;
        if (p.ends) {
            if (!find_group(p, index, t))
                return false;
        } else {
            t.l = index;
            index = tlf_take_digit(&t.l, p.entry_tiles);
            t.token = 0;
            t.tokens = p.m;
            if (t.l >= p.batch)
                return false;
        }
        unsigned tiles = token_tiles(p, t.tokens);
        // Narrow tiles are quicker, so they are used wherever it takes no more of them.
        int width = TLF_HOPPER && t.tokens <= tiles * p.narrow ? p.narrow : p.tokens.value;
        int band = tlf_quotient(tlf_quotient(index, p.column_tiles), p.band) * p.band.value;
        unsigned height = min(tiles - band, p.band.value);
        unsigned within = index - band * p.column_tiles.value, column = within / height;
        int skipped = (band + within - column * height) * width;
        t.token += skipped;
        t.tokens = min(t.tokens - skipped, width);
        t.column = column * p.tile_columns;

        int cluster = blockIdx.x, part = tlf_take_digit(&cluster, p.splits);
        int steps = t.l < p.batch ? p.steps : 0;
        t.step = split ? tlf_quotient(steps * part, p.splits) : 0;
        t.end_step = split ? tlf_quotient(steps * (part + 1), p.splits) : steps;
        return true;
    }
};
