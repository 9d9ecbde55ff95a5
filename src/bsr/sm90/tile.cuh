// A variant's tile: its shape, its map of shared memory, and the queue of a block's tiles.
#pragma once

#include "bsr/params.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/queue.cuh"
#include "cuda/ring.cuh"

constexpr int SLICE = TLF_BSR_SLICE, SLICES = TLF_BSR_STEP_SLICES;
constexpr int CHUNK = TLF_BSR_STRIP; // the side of a square of out that is stored as one box
constexpr int CHUNK_BYTES = CHUNK * CHUNK * 2;
constexpr int PRODUCERS = 3; // warps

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
    static constexpr int RING_BYTES = ROOM - BUFFERS_OUT * OUT_BYTES;

    // A stack's steps seldom have all their pieces, so its stages are packed one after another.
    // Each has a header with its mask and its offset.
    static constexpr bool PACKED = STACK > 1;
    static constexpr int STAGES = PACKED ? 8 : RING_BYTES / STAGE_BYTES;

    static constexpr int OUT_AT = PACKED ? RING_BYTES : STAGES * STAGE_BYTES;
    static constexpr int BARRIERS_AT = ROOM;
    static constexpr int HEADERS_AT = BARRIERS_AT + Ring<STAGES>::BYTES;
    static constexpr int MAIL_AT = HEADERS_AT + 16 * STAGES;
    static constexpr int QUEUE_AT = MAIL_AT + ClusterQueue::BYTES;

    static_assert(STACK == 1 || TRANSPOSED, "only wgmma's N can be a short block's height");
    static_assert(CONSUMERS <= 2 && WIDTH <= 256 && WIDTH % CHUNK == 0, "128 accumulators at most");
    static_assert(STAGE_BYTES % 1024 == 0 && OUT_AT % 1024 == 0,
                  "swizzled tiles start on 1024 bytes");

    static DEVICE uint32_t b_at(uint32_t stage) { return shared_base() + stage * STAGE_BYTES; }
    static DEVICE uint32_t a_at(uint32_t stage) { return b_at(stage) + B_BYTES; }
    static DEVICE uint32_t header_at(uint32_t stage) {
        return shared_base() + HEADERS_AT + 16 * stage;
    }
    static DEVICE Ring<STAGES> ring() { return Ring<STAGES>(shared_base() + BARRIERS_AT); }
    static DEVICE ClusterQueue units(const tlf_bsr_params &p) {
        return {shared_base() + MAIL_AT, 1 << p.cluster_log2};
    }

    // Where a consumer's fragment starts in the tile.
    static DEVICE int row_of(int consumer) { return SPLITS_ROWS ? 64 * consumer : 0; }
    static DEVICE int column_of(int consumer) {
        return SPLITS_ROWS ? 0 : COLUMNS / CONSUMERS * consumer;
    }
};

DEVICE Keep keep_unless(bool streamed) {
    return streamed ? Keep::BRIEFLY : Keep::NORMAL;
}

template <class S>
DEVICE bool b_is_sparse(const tlf_bsr_params &p) {
    return S::STACK == 1 && p.b_layout == TLF_BSR_B_PIECES;
}

using Tile = tlf_bsr_tile; // `steps` is -1 after the block's last

// Carries tiles from the scheduler warp to the producer and consumer warps. Whole warps call it.
template <class S>
struct TileQueue {
    static constexpr int DEPTH = 8;
    static_assert(S::QUEUE_AT + Ring<DEPTH>::BYTES + DEPTH * sizeof(Tile) <= TLF_BSR_SHARED_BYTES);

    Ring<DEPTH> ring{shared_base() + S::QUEUE_AT};

    DEVICE void init(bool producers_read) const {
        ring.init(1, producers_read * PRODUCERS + 4 * S::CONSUMERS);
    }
    DEVICE uint32_t slot() const { return ring.barriers + Ring<DEPTH>::BYTES + 16 * ring.stage; }

    DEVICE void push(Tile tile) {
        ring.wait_empty();
        if (elect_one()) {
            store_shared128(slot(), {(uint32_t)tile.first_step, (uint32_t)tile.steps,
                                     (uint32_t)tile.row, (uint32_t)tile.column});
            barrier_arrive(ring.full());
        }
        __syncwarp();
        ring.advance();
    }

    DEVICE Tile pop() {
        ring.wait_full();
        uint4 v = load_shared128(slot());
        Tile tile = {warp_uniform((int)v.x), warp_uniform((int)v.y), warp_uniform((int)v.z),
                     warp_uniform((int)v.w)};
        ring.release();
        ring.advance();
        return tile;
    }
};
