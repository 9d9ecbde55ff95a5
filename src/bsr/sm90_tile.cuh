// A variant's tile: its shape, its map of shared memory, and a block's walk through the schedule.
#pragma once

#include "bsr/params.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ring.cuh"

constexpr int SLICE = TLF_BSR_SLICE, SLICES = TLF_BSR_STEP_SLICES;
constexpr int CHUNK = TLF_BSR_STRIP; // the side of a square of out that is stored as one box
constexpr int CHUNK_BYTES = CHUNK * CHUNK * 2;

template <int HEIGHT_, int STACK_, int COLUMNS_>
struct Shape {
    static constexpr int HEIGHT = HEIGHT_, STACK = STACK_, COLUMNS = COLUMNS_;
    static constexpr int ROWS = HEIGHT * STACK;

    // A consumer warpgroup holds a fragment of 64 x WIDTH. Transposed, that is 64 columns of out by
    // all the tile's rows.
    static constexpr bool TRANSPOSED = ROWS == TLF_BSR_MAX_BAND_ROWS;
    static constexpr int CONSUMERS = TRANSPOSED ? COLUMNS / 64 : ROWS * COLUMNS > 64 * 64 ? 2 : 1;
    static constexpr int WIDTH = ROWS * COLUMNS / (64 * CONSUMERS);
    static constexpr bool SPLITS_ROWS = ROWS == 128;

    static constexpr int PIECE_BYTES = HEIGHT * SLICE * 2;
    static constexpr int B_BYTES = TLF_BSR_STEP_DEPTH * COLUMNS * 2;
    static constexpr int STAGE_BYTES = B_BYTES + STACK * SLICES * PIECE_BYTES;

    // The epilogue gets two chunks per consumer, unless that would leave under three stages.
    static constexpr int ROOM = TLF_BSR_SHARED_BYTES - 1024;
    static constexpr int OUT_BYTES = CONSUMERS * 2 * CHUNK_BYTES;
    static constexpr bool BUFFERS_OUT = ROOM - OUT_BYTES >= 3 * STAGE_BYTES;
    static constexpr int STAGES = (ROOM - BUFFERS_OUT * OUT_BYTES) / STAGE_BYTES;

    static constexpr int OUT_AT = STAGES * STAGE_BYTES;
    static constexpr int BARRIERS_AT = ROOM;
    static constexpr int MASKS_AT = BARRIERS_AT + Ring<STAGES>::BYTES;

    static_assert(STACK == 1 || TRANSPOSED, "only wgmma's N can be a short block's height");
    static_assert(CONSUMERS <= 2 && WIDTH <= 256 && WIDTH % CHUNK == 0, "128 accumulators at most");
    static_assert(STAGE_BYTES % 1024 == 0 && STAGES >= 3, "swizzled tiles start on 1024 bytes");

    static DEVICE uint32_t b_at(uint32_t stage) { return shared_base() + stage * STAGE_BYTES; }
    static DEVICE uint32_t a_at(uint32_t stage) { return b_at(stage) + B_BYTES; }
    static DEVICE uint32_t mask_at(uint32_t stage) { return shared_base() + MASKS_AT + 8 * stage; }
    static DEVICE Ring<STAGES> ring() { return Ring<STAGES>(shared_base() + BARRIERS_AT); }

    // Where a consumer's fragment starts in the tile.
    static DEVICE int row_of(int consumer) { return SPLITS_ROWS ? 64 * consumer : 0; }
    static DEVICE int column_of(int consumer) {
        return SPLITS_ROWS ? 0 : COLUMNS / CONSUMERS * consumer;
    }
};

struct Tile {
    int first_step;
    int steps; // -1 after the block's last tile
    int row, column;
};

// Each lane looks up one of the next 32 tiles, so the warp seldom waits for a band's record.
template <class S>
struct Tiles {
    Tile held;
    int round = 0;

    DEVICE Tile look_up(const tlf_bsr_params &p) const {
        tlf_bsr_unit unit =
            tlf_bsr_unit_at(p.schedule, blockIdx.x >> p.cluster_log2, round + lane_index());
        if (unit.band < 0)
            return {0, -1, 0, 0};
        tlf_bsr_band band = p.bands[unit.band];
        return {band.first_step, band.steps, band.row,
                ((unit.strip << p.cluster_log2) + cluster_rank()) * S::COLUMNS};
    }

    DEVICE Tile next(const tlf_bsr_params &p) {
        if (round % 32 == 0)
            held = look_up(p);
        __syncwarp();
        int lane = round++ % 32;
        return {__shfl_sync(ALL_LANES, held.first_step, lane),
                __shfl_sync(ALL_LANES, held.steps, lane), __shfl_sync(ALL_LANES, held.row, lane),
                __shfl_sync(ALL_LANES, held.column, lane)};
    }
};
