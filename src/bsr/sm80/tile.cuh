// A portable variant's tile: its shape, its map of shared memory, and a block's tiles in order.
//
// A stage is half a step, so that four of the largest fit any GPU. It holds B's two slices and then
// A's two pieces as they are stored. B keeps the lines that it has in global memory:
//   row-major     each slice is strips of 64 columns, with a swizzled line of 128 bytes per k
//   column-major  each column is a swizzled line of 64 bytes, with both slices
//   block-sparse  each slice is a row of cells
#pragma once

#include "bsr/params.h"
#include "cuda/ptx/shared.cuh"
#include "cuda/swizzle.cuh"

constexpr int SLICE = TLF_BSR_SLICE, STRIP = TLF_BSR_STRIP;
constexpr int STAGE_SLICES = TLF_BSR_STAGE_DEPTH / SLICE;
constexpr int STEP_STAGES = TLF_BSR_STEP_DEPTH / TLF_BSR_STAGE_DEPTH;
constexpr int CELL_BYTES = TLF_BSR_CELL * 2, STRIP_BYTES = STRIP * SLICE * 2;

template <int HEIGHT_, int COLUMNS_, int THREADS_, int STAGES_>
struct Shape {
    static constexpr int HEIGHT = HEIGHT_, COLUMNS = COLUMNS_, THREADS = THREADS_, STAGES = STAGES_;

    // A warp's part is as near to square as it can be, which takes the fewest loads.
    static constexpr int WARPS = THREADS / 32, WARP_AREA = HEIGHT * COLUMNS / WARPS;
    static constexpr int WARP_COLUMNS = WARP_AREA > 32 * 32 ? 64 : 32;
    static constexpr int WARP_ROWS = WARP_AREA / WARP_COLUMNS;

    static constexpr int PIECE_BYTES = HEIGHT * SLICE * 2, B_SLICE_BYTES = COLUMNS * SLICE * 2;
    static constexpr int A_AT = STAGE_SLICES * B_SLICE_BYTES;
    static constexpr int STAGE_BYTES = A_AT + STAGE_SLICES * PIECE_BYTES;

    static_assert(STAGE_SLICES == 2 && STAGES >= 3, "the loop alternates two sets of fragments");
    static_assert(THREADS == 128 || THREADS == 256, "128 threads copy one strip of a slice");
    static_assert(COLUMNS % STRIP == 0 && WARP_ROWS % 16 == 0 && HEIGHT % WARP_ROWS == 0);

    // Where this thread's warp starts in the tile.
    static DEVICE int warp_row() { return threadIdx.x / 32 / (COLUMNS / WARP_COLUMNS) * WARP_ROWS; }
    static DEVICE int warp_column() {
        return threadIdx.x / 32 % (COLUMNS / WARP_COLUMNS) * WARP_COLUMNS;
    }
};

DEVICE bool b_is_sparse(const tlf_bsr_params &p) {
    return p.b_layout == TLF_BSR_B_PIECES;
}

using Tile = tlf_bsr_tile; // `steps` is -1 after the block's last

// Every warp follows the block's tiles for itself. Registers are scarce, so each lane holds one
// field of one tile.
template <class S>
struct Tiles {
    static constexpr int FIELDS = 4, HELD = 32 / FIELDS;

    int round = -1, held = 0;

    static DEVICE Tile look_up(const tlf_bsr_params &p, int round) {
        const Tile none = {0, -1, 0, 0};
        if (b_is_sparse(p)) {
            tlf_bsr_list list = p.lists[blockIdx.x];
            return round < list.end_tile - list.first_tile ? p.tiles[list.first_tile + round]
                                                           : none;
        }
        int units = p.schedule.bands * p.schedule.strips;
        if ((int64_t)round * p.schedule.clusters >= units)
            return none;
        int index = tlf_bsr_dealt(p.schedule, blockIdx.x, round);
        if (index >= units)
            return none;
        tlf_bsr_unit unit = tlf_bsr_unit_at(p.schedule, index);
        tlf_bsr_band band = p.bands[unit.band];
        return {band.first_step, band.steps, band.row, unit.strip * S::COLUMNS};
    }

    DEVICE void advance(const tlf_bsr_params &p) {
        if (++round % HELD)
            return;
        Tile t = look_up(p, round + lane_index() / FIELDS);
        int field = lane_index() % FIELDS;
        held = field == 0 ? t.first_step : field == 1 ? t.steps : field == 2 ? t.row : t.column;
    }

    DEVICE Tile front() const {
        auto field = [&](int i) { return __shfl_sync(ALL_LANES, held, round % HELD * FIELDS + i); };
        return {field(0), field(1), field(2), field(3)};
    }
};
