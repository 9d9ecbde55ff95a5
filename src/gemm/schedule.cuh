// From a tile's number to its rows, columns and part of K. A whole warp does this together.
//
// Tiles are numbered by batch entry or group, then by bands of token tiles. Within a band the token
// tiles vary fastest, so the blocks at work share a few weight tiles and one band of a in L2.
#pragma once

#include "cuda/ptx/global.cuh"
#include "gemm/params.h"

using Params = tlf_gemm_params;

struct Tile {
    int l;              // the batch entry or group. p.batch stands for the rows past the last group
    int token, tokens;  // the first row of a, and how many of the tile's exist
    int column;         // the first of out
    int step, end_step; // this block's part of K
    int split;          // whether the cluster's other blocks have the rest
};

constexpr int CHUNK = TLF_GEMM_CHUNK;

DEVICE int chunks_of(int tokens) {
    return (unsigned)(tokens + CHUNK - 1) / CHUNK;
}

DEVICE int token_tiles(const Params &p, int rows) {
    return tlf_quotient(rows + p.tokens.value - 1, p.tokens);
}

DEVICE int first_row(const Params &p, const Tile &t, int half) {
    return t.column + half * p.half_offset;
}

// Each lane stands for an equal run of groups. A running maximum makes falling ends harmless.
class Groups {
    int first_row, tile_end; // of the lane's run

    static DEVICE int run(const Params &p) { return (unsigned)p.batch / 32 + 1; }

    static DEVICE int end_of(const Params &p, int group) {
        return group < p.batch ? min(p.ends[group], p.m) : p.spare_end;
    }

  public:
    DEVICE void measure(const Params &p) {
        int end = 0, tiles = 0, first = lane_index() * run(p);
#pragma unroll 4
        for (int i = 0; i < run(p); i++)
            end = max(end, end_of(p, first + i));
        end = __shfl_up_sync(ALL_LANES, warp_prefix_max(end), 1);
        first_row = end = lane_index() ? end : 0;
#pragma unroll 1
        for (int i = 0; i < run(p); i++) {
            int start = end;
            end = max(end, end_of(p, first + i));
            tiles += token_tiles(p, end - start);
        }
        tile_end = warp_prefix_sum(tiles);
    }

    DEVICE int tiles() const {
        return __shfl_sync(ALL_LANES, tile_end, 31);
    }

    // Gives `t` the group of a token tile and all its rows. Returns the group's first token tile.
    DEVICE int find(const Params &p, int token_tile, Tile &t) const {
        int owner = __popc(__ballot_sync(ALL_LANES, tile_end <= token_tile));
        int row = __shfl_sync(ALL_LANES, first_row, owner);
        int tile = __shfl_sync(ALL_LANES, tile_end, max(owner - 1, 0)) * (owner > 0);
#pragma unroll 1
        for (t.l = owner * run(p);; t.l += 32) {
            int end = warp_prefix_max(max(end_of(p, t.l + lane_index()), row));
            int below = __shfl_up_sync(ALL_LANES, end, 1), start = lane_index() ? below : row;
            int own = token_tiles(p, end - start), last = tile + warp_prefix_sum(own);
            if (int lane = __popc(__ballot_sync(ALL_LANES, last <= token_tile)); lane < 32) {
                t.l += lane;
                t.token = __shfl_sync(ALL_LANES, start, lane);
                t.tokens = __shfl_sync(ALL_LANES, end, lane) - t.token;
                return __shfl_sync(ALL_LANES, last - own, lane);
            }
            row = __shfl_sync(ALL_LANES, end, 31);
            tile = __shfl_sync(ALL_LANES, last, 31);
        }
    }
};

class Schedule {
    Groups groups;

    // Whether the blocks of a cluster share one tile, each taking a part of K. Only the device
    // knows how many tiles the groups make: if they outnumber the clusters, each block takes its
    // own.
    bool split;

  public:
    DEVICE explicit Schedule(const Params &p) {
        if (p.ends)
            groups.measure(p);
        split = p.splits.value > 1 && (!p.ends || groups.tiles() * (int)p.column_tiles.value <=
                                                      tlf_quotient(gridDim.x, p.splits));
    }

    // Without a queue, a block takes every so many tiles.
    DEVICE int dealt(const Params &p, int round) const {
        if (split)
            return round ? INT32_MAX : tlf_quotient(blockIdx.x, p.splits);
        return blockIdx.x + round * gridDim.x;
    }

    // False past the last.
    DEVICE bool find(const Params &p, int index, Tile &t) const {
        if (p.ends) {
            int token_tile = tlf_quotient(index, p.column_tiles);
            if (index == INT32_MAX || token_tile >= groups.tiles())
                return false;
            index -= groups.find(p, token_tile, t) * p.column_tiles.value;
        } else {
            t.l = index;
            index = tlf_take_digit(&t.l, p.entry_tiles);
            t.token = 0;
            t.tokens = p.m;
            if (t.l >= p.batch)
                return false;
        }
        unsigned tiles = token_tiles(p, t.tokens), column = index;
        if (tiles > 1) {
            int width = tlf_gemm_width(t.tokens, tiles, p.tokens.value);
            int band = tlf_quotient(tlf_quotient(index, p.column_tiles), p.band) * p.band.value;
            unsigned height = min(tiles - band, p.band.value);
            unsigned within = index - band * p.column_tiles.value;
            column = within / height;
            int skipped = (band + within - column * height) * width;
            t.token += skipped;
            t.tokens = min(t.tokens - skipped, width);
        }
        t.column = column * p.tile_columns;

        int cluster = blockIdx.x, part = tlf_take_digit(&cluster, p.splits);
        int steps = t.l < p.batch ? p.steps : 0;
        t.split = split;
        t.step = split ? tlf_quotient(steps * part, p.splits) : 0;
        t.end_step = split ? tlf_quotient(steps * (part + 1), p.splits) : steps;
        return true;
    }
};
