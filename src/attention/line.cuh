// The line of a balanced order: tiles laid end to end, and cut into equal shares. Each tile has the
// length of its sequence's longest, in blocks of keys, and then a little for its start and its end.
//
// The first pass says which tiles lie on it. Where all are light there may be no such pass: then
// every tile does, and each warp that needs the line measures it from the lengths.
#pragma once

#include "attention/tile.cuh"

constexpr int TILE_OVERHEAD = 1;

DEVICE int length_of(const Params &p, int b, const tlf_sequence &s, int query_tile) {
    return max(tile_at<true>(p, b, s, 0, query_tile).blocks, 1) + TILE_OVERHEAD;
}

DEVICE int share_of(int length, unsigned cuts, int least) {
    return max((length + cuts - 1) / cuts, least);
}

constexpr int LEAST_LIGHT_SHARE = 2;

// The tile that covers a point of the line.
struct Spot {
    int sequence, query_tile;
    int start, length; // without the overhead
};

// A whole warp holds this together. Each lane stands for an equal run of sequences.
class Line {
    int lane_end;

    static DEVICE int run(const Params &p) { return (unsigned)(p.batch.size + 31) / 32; }

    static DEVICE tlf_cut cut_of(const Params &p, int b) {
        if (b >= p.batch.size)
            return {0, 0};
        if (p.cuts)
            return p.cuts[b];
        tlf_sequence s = tlf_sequence_of(&p.batch, b);
        return {s.queries > 0, length_of(p, b, s, 0)};
    }

  public:
    int length, share;

    DEVICE void measure(const Params &p) {
        int own = 0;
#pragma unroll 1
        for (int i = 0; i < run(p); i++) {
            tlf_cut cut = cut_of(p, lane_index() * run(p) + i);
            own += cut.tiles * cut.length;
        }
        lane_end = warp_prefix_sum(own);
        length = __shfl_sync(ALL_LANES, lane_end, 31);
        share = p.cuts ? p.work->share : share_of(length, p.most_cuts, LEAST_LIGHT_SHARE);
    }

    DEVICE Spot find(const Params &p, int point) const {
        int owner = __popc(__ballot_sync(ALL_LANES, lane_end <= point));
        int start = __shfl_sync(ALL_LANES, lane_end, max(owner - 1, 0)) * (owner > 0);
#pragma unroll 1
        for (int first = owner * run(p);; first += 32) {
            tlf_cut cut = cut_of(p, first + lane_index());
            int own = cut.tiles * cut.length, end = start + warp_prefix_sum(own);
            int lane = __popc(__ballot_sync(ALL_LANES, end <= point));
            start = __shfl_sync(ALL_LANES, lane < 32 ? end - own : end, min(lane, 31));
            if (lane == 32)
                continue;
            unsigned step = __shfl_sync(ALL_LANES, cut.length, lane), within = point - start;
            int query_tile = within < step ? 0 : within / step;
            return {first + lane, query_tile, start + query_tile * (int)step,
                    (int)step - TILE_OVERHEAD};
        }
    }
};

DEVICE int slot_rows(const Params &p) {
    return p.cuts ? p.work->slot_rows : p.slot_rows;
}

// A share has a slot for the tile that an earlier share began, and one for the tile that it begins
// and leaves unfinished.
DEVICE int slot_of(const Params &p, int share, bool begins) {
    return (2 * share + begins) * slot_rows(p);
}
