// Merges the partial results of the tiles whose keys were split or cut.
//
// Each split, or each cut, has a block that takes a slice of its tile. So a block's work does not
// grow with the number of parts. Tall tiles have several such blocks.
//
// It starts only after the main kernel has seen every earlier one end. So it can find its tile
// before it waits, and only the partial results come afterwards.
#include "attention/merge.cuh"
#include "attention/schedule.cuh"

constexpr int THREADS = TLF_JOIN_THREADS;

struct Joint {
    Tile t;
    int parts;
    int first_slot, second_slot, slot_step;
    int slice, slices;
};

DEVICE bool find_split(const Params &p, FixedOrder<true> &order, int unit, Joint &j) {
    int second = 0;
    if (!order.find(p, unit, second, j.t))
        return false;
    j.parts = j.slices = p.splits.value;
    j.slice = j.t.split;
    j.slot_step = p.slot_rows;
    j.first_slot = j.t.slot - j.slice * j.slot_step;
    j.second_slot = j.first_slot + j.slot_step;
    return true;
}

// False unless the share begins within a tile.
DEVICE bool find_cut(const Params &p, const Line &line, int share, Joint &j) {
    int cut = share, head_tile = tlf_take_digit(&cut, p.head_tiles), point = cut * line.share;
    Spot spot = line.find(p, point);
    if (point == spot.start || point >= spot.start + spot.length)
        return false;
    int first = (unsigned)spot.start / line.share;
    int first_share = first * p.head_tiles.value + head_tile;
    j.t = tile_at<true>(p, spot.sequence, tlf_sequence_of(&p.batch, spot.sequence), head_tile,
                        spot.query_tile);
    j.slices = (unsigned)(spot.start + spot.length - 1) / line.share - first;
    j.parts = j.slices + 1;
    j.slice = cut - first - 1;
    j.first_slot = slot_of(p, first_share, true);
    j.second_slot = slot_of(p, first_share + p.head_tiles.value, false);
    j.slot_step = 2 * p.head_tiles.value * slot_rows(p);
    return true;
}

struct SlotParts {
    struct Raw {
        float4 low, high;
    };
    const Params &p;
    const Joint &j;
    int row, dim;

    DEVICE void load(int part, float &lse, Raw &raw) const {
        int64_t at = row + (part ? j.second_slot + (part - 1) * j.slot_step : j.first_slot);
        const float4 *values = (const float4 *)(p.partials + at * p.v_dim + dim);
        lse = __ldcg(p.partial_lses + at);
        raw = {__ldcg(values), __ldcg(values + 1)};
    }
    DEVICE void widen(Raw raw, float *x) const {
        x[0] = raw.low.x, x[1] = raw.low.y, x[2] = raw.low.z, x[3] = raw.low.w;
        x[4] = raw.high.x, x[5] = raw.high.y, x[6] = raw.high.z, x[7] = raw.high.w;
    }
};

// The loop is the same for all of the block's threads, as shuffles need.
DEVICE void join_slice(const Params &p, const Joint &j, int slice, int slices) {
    unsigned columns = p.v_dim / DIMS, cells = j.t.queries * p.pack.value * columns;
    int lane_bits = min(32 - __clz((j.parts - 1) / DEPTH), 5), lanes = 1 << lane_bits;
    unsigned groups = THREADS >> lane_bits, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (unsigned first = slice * groups; first < cells; first += slices * groups) {
        unsigned own = first + (threadIdx.x >> lane_bits), cell = min(own, cells - 1),
                 row = cell / columns;
        SlotParts source = {p, j, (int)row, (int)(cell - row * columns) * DIMS};
        RowPlace place(p, j.t, row);
        uint16_t *out = (uint16_t *)p.out + place.offset(j.t, p.out_strides) + source.dim;
        float *lse = p.lse && !source.dim ? p.lse + place.offset(j.t, p.lse_strides) : nullptr;
        wait_for_prior_grid();
        release_next_grid(); // any sooner, and its blocks would crowd onto the first idle SMs
        Sums sums = sum_lane(source, lane, lanes, j.parts);
        sum_group(sums, lanes);
        if (own == cell && lane == 0)
            store_cell(sums, p.dtype, out, lse);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_join(const __grid_constant__ Params p) {
    Line line;
    unsigned units = p.units, bands = tlf_join_bands(slot_rows(p), p.v_dim);
    if (p.balanced) {
        line.measure(p);
        units = (line.length + line.share - 1) / (unsigned)line.share * p.head_tiles.value;
    }
    FixedOrder<true> order;
#pragma unroll 1
    for (unsigned job = blockIdx.x; job < units * bands; job += gridDim.x) {
        unsigned unit = job / bands, band = job - unit * bands;
        Joint j;
        if (p.balanced ? find_cut(p, line, unit, j) : find_split(p, order, unit, j))
            join_slice(p, j, j.slice * bands + band, j.slices * bands);
    }
    // The next kernel takes this one's end for the end of the whole call.
    if (blockIdx.x == 0)
        wait_for_prior_grid();
}
