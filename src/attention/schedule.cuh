// Which tiles a thread block works on. Block b takes units b, b + blocks and so on, or else draws
// each from a counter. No result depends on which block takes a unit.
//
// In the fixed order, shapes alone say what a unit is: a tile, or one split of its keys. Neighbours
// read the same K and V, which keeps those in L2. Under a causal mask, a block that draws takes the
// longest tiles first; one that does not takes a long tile and the matching short one as a unit.
//
// A balanced order follows from the lengths. Its first units are whole tiles, from the sequences
// with long ones to those with short. The other tiles lie on a line, and a share of that, for one
// tile of heads, is a unit too. A tile that a cut falls in leaves a partial result for each share,
// and join.cu merges them.
#pragma once

#include "attention/line.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/search.cuh"

// From a number among `lanes` runs of `tiles` tiles to a lane, which it returns, and a rank in it.
// A section of lanes goes rank by rank. The short section is the first, so that the last can even
// out the blocks' work.
DEVICE int take_lane(const Params &p, int &index, unsigned lanes, unsigned tiles) {
    unsigned lane = (unsigned)index / tiles, rank = index - lane * tiles;
    if (p.section_tiles) {
        unsigned width = min((p.section_tiles + tiles - 1) / tiles, lanes), rest = lanes % width;
        unsigned first = lane < rest ? 0 : lane - (lane - rest) % width;
        unsigned within = index - first * tiles;
        width = lane < rest ? rest : width;
        rank = within / width;
        lane = first + within - rank * width;
    }
    index = rank;
    return lane;
}

// A whole warp walks this together, through rising units.
template <bool GENERAL>
class FixedOrder {
    // For a packed q: the sequences already passed, and their query units.
    int passed = 0, passed_units = 0;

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

  public:
    // Finds the unit's first tile or its `second`, which it then sets if one is still to come.
    DEVICE bool find(const Params &p, int unit, int &second, Tile &t) {
        if (unit >= p.units)
            return false;
        int index = unit, split = tlf_take_digit(&index, p.splits), sequence, start;
        bool packed = GENERAL && p.batch.cu_seqlens_q;
        int queries = p.batch.max_queries;
        if (packed) {
            sequence = find_sequence(p, index);
            if (sequence < 0)
                return false;
            queries = tlf_queries_of(&p.batch, sequence, &start);
        }
        int head_tile = take_lane(p, index, (packed ? 1 : p.batch.size) * p.head_tiles.value,
                                  units_of(p, queries));
        int longer = tiles_of(p, queries) - 1 - index;
        if (!packed) {
            sequence = head_tile;
            head_tile = tlf_take_digit(&sequence, p.head_tiles);
        }
        tlf_sequence s = {0, queries, 0, p.batch.max_keys,
                          p.batch.top_left ? 0 : p.batch.max_keys - queries};
        if (GENERAL)
            s = tlf_sequence_of(&p.batch, sequence);
        t = listed_tile_at<GENERAL>(p, sequence, s, head_tile, second ? index : longer);
        int share = tlf_quotient(t.blocks + p.splits.value - 1, p.splits);
        keep_blocks(t, split * share, (split + 1) * share);
        t.split = split;
        t.slot = p.partials ? unit * p.slot_rows : -1;
        second = p.paired && !second && index != longer;
        return true;
    }
};

// A whole warp walks this together. DRAWS says whether the kernel can share what one warp draws.
template <bool GENERAL, bool DRAWS>
class Schedule {
    FixedOrder<GENERAL> fixed;
    Line line;
    int unit = blockIdx.x - gridDim.x;
    int resume = 0; // if the unit has more: 1 for a pair, or the next point of the line

    // Light shares are bound by memory and whole tiles by arithmetic. So some shares have an early
    // queue, which three blocks in eight prefer: enough to keep memory busy beside the tiles.
    static DEVICE int draw_balanced(const Params &p) {
        int main = p.work->queued[0], shares = p.work->queued[1];
        bool early = blockIdx.x % 8 < 3 && shares;
#pragma unroll 1
        for (int tries = shares ? 2 : 1; tries > 0; tries--, early = !early) {
            int number = draw_number(p.work->drawn + early);
            if (number < (early ? shares : main))
                return early ? main + number : number;
        }
        return main + shares;
    }

    DEVICE void take_unit(const Params &p) {
        if (!DRAWS || !p.draws)
            unit += gridDim.x;
        else
            unit = GENERAL && p.balanced ? draw_balanced(p) : draw_number(p.work->drawn);
    }

    static DEVICE Tile whole_tile(const Params &p, int index) {
        int entry = find_end(p.whole_ends, p.work->whole_sequences, index);
        int sequence = p.whole_sequences[entry], start = entry ? p.whole_ends[entry - 1] : 0;
        tlf_sequence s = tlf_sequence_of(&p.batch, sequence);
        index -= start;
        int head_tile = take_lane(p, index, p.head_tiles.value,
                                  tlf_quotient(p.whole_ends[entry] - start, p.head_tiles));
        Tile t =
            listed_tile_at<true>(p, sequence, s, head_tile, tiles_of(p, s.queries) - 1 - index);
        keep_blocks(t, 0, t.blocks);
        return t;
    }

    // The next piece of a share that begins at `first`. False if that is only a tile's overhead.
    DEVICE bool next_piece(const Params &p, int share, int first, int head_tile, Tile &t) {
        int point = resume ? resume : first, end = min(first + line.share, line.length);
        Spot spot = line.find(p, point);
        resume = spot.start + spot.length + TILE_OVERHEAD;
        resume = resume < end ? resume : 0;
        int from = point - spot.start, to = end - spot.start;
        if (from >= spot.length)
            return false;
        t = listed_tile_at<true>(p, spot.sequence, tlf_sequence_of(&p.batch, spot.sequence),
                                 head_tile, spot.query_tile);
        // A tile may have fewer blocks than its length. Both sides of a cut round alike.
        float ratio = __fdividef(t.blocks, spot.length);
        keep_blocks(t, __float2int_rn(from * ratio),
                    to < spot.length ? __float2int_rn(to * ratio) : t.blocks);
        t.split = from;
        t.slot = from || to < spot.length ? slot_of(p, share, !from) : -1;
        return true;
    }

  public:
    DEVICE explicit Schedule(const Params &p) {
        if (GENERAL && p.balanced)
            line.measure(p);
    }

    DEVICE bool next(const Params &p, Tile &t) {
#pragma unroll 1
        for (;;) {
            if (!resume)
                take_unit(p);
            if (!GENERAL || !p.balanced)
                return fixed.find(p, unit, resume, t);
            int share = unit - (p.cuts ? p.work->tiles : 0), cut = share;
            if (share < 0) {
                t = whole_tile(p, unit);
                return true;
            }
            int head_tile = tlf_take_digit(&cut, p.head_tiles);
            if ((int64_t)cut * line.share >= line.length)
                return false;
            if (next_piece(p, share, cut * line.share, head_tile, t))
                return true;
        }
    }
};
