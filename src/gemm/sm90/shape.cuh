// A variant's shape, its map of shared memory, and the tiles that its warps pass along.
//
// Shared memory: the table of an FP8 kernel | barriers, tiles and the epilogue's terms | ring |
// inboxes, when K is split. A stage is 128 of K: one or two strips of tokens, each row 128 bytes
// with that swizzle, and then the weights. After its steps a tile takes stages for inboxes that are
// too large to lie beside the ring, and then for its output, in which each consumer warpgroup has a
// region.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ring.cuh"
#include "gemm/sm90/layout.h"
#include "gemm/weights.cuh"

using Stages = Ring<TLF_GEMM_MAX_STAGES>;

template <class T_, class Format_, int ROWS_, int TOKENS_>
struct Shape {
    using T = T_;
    using Format = Format_;
    static constexpr int ROWS = ROWS_, TOKENS = TOKENS_, CONSUMERS = ROWS / 64,
                         WARPS = 4 * CONSUMERS;
    static constexpr bool FP8 = T::DTYPE == TLF_E4M3;
    static constexpr int STRIPS = FP8 ? 1 : 2, STORERS = 2, TILE_SLOTS = 4;
    using Tiles = Ring<TILE_SLOTS>;

    static constexpr int TERMS_AT = FP8 ? TLF_GEMM_TABLE_BYTES : 0;
    static constexpr int TOKEN_SCALES_AT = TERMS_AT + 8 * ROWS,
                         TILES_AT = TOKEN_SCALES_AT + 4 * TOKENS;
    static constexpr int INBOX_PLACES_AT = TILES_AT + 32 * TILE_SLOTS;
    static constexpr int TILE_RING_AT = INBOX_PLACES_AT + 16 * TLF_GEMM_MAX_SPLITS;
    static constexpr int TERMS_RING_AT = TILE_RING_AT + Tiles::BYTES;
    static constexpr int STAGE_RING_AT = TERMS_RING_AT + Ring<1>::BYTES;
    static constexpr int PLACES_BARRIER_AT = STAGE_RING_AT + Stages::BYTES;
    static constexpr int INBOX_BARRIERS_AT = PLACES_BARRIER_AT + 8;
    static constexpr int STAGES_AT = TERMS_AT + TLF_GEMM_CONTROL_BYTES;
    static_assert(INBOX_BARRIERS_AT + 8 * WARPS <= STAGES_AT, "the control words fit");

    static DEVICE Stages stages() { return Stages(shared_base() + STAGE_RING_AT); }
    static DEVICE Tiles tiles() { return Tiles(shared_base() + TILE_RING_AT); }

    // Full when a tile's terms are there, and empty when its output is ready to leave. Every
    // lane arrives on these barriers and on a tile's `empty`, or racecheck would not see the order.
    static DEVICE Ring<1> terms() { return Ring<1>(shared_base() + TERMS_RING_AT); }

    static DEVICE uint32_t stage_at(const Params &p, int stage) {
        return shared_base() + STAGES_AT + stage * p.ring.stage_bytes;
    }
    static DEVICE uint32_t weights_at(const Params &p, int stage) {
        return stage_at(p, stage) + STRIPS * p.ring.strip_bytes;
    }

    // `ring` stands at the first of the tile's output stages.
    static DEVICE uint32_t region_at(const Params &p, const Stages &ring, int consumer) {
        int within = tlf_take_digit(&consumer, p.ring.regions), stage = ring.stage + consumer;
        return stage_at(p, stage < p.ring.stages ? stage : stage - p.ring.stages) +
               within * p.ring.region_bytes;
    }

    // Every warp comes here once, before it uses a barrier, and then calls wait_for_cluster().
    static DEVICE void meet(const Params &p) {
        barrier_init_fence();
        sync_roles((CONSUMERS + 1) * WARPGROUP);
        if (p.splits.value > 1)
            cluster_arrive_relaxed();
    }

    // A tile of no tokens ends the work.
    static DEVICE void publish(const Tiles &ring, const Tile &t) {
        uint32_t slot = shared_base() + TILES_AT + 32 * ring.stage;
        store_shared128(
            slot, {(unsigned)t.tokens, (unsigned)t.step, (unsigned)t.end_step, (unsigned)t.split});
        store_shared128(slot + 16, {(unsigned)t.l, (unsigned)t.token, (unsigned)t.column, 0});
        barrier_arrive(ring.full());
    }

    static DEVICE Tile published(const Tiles &ring) {
        uint32_t slot = shared_base() + TILES_AT + 32 * ring.stage;
        uint4 a = load_shared128(slot), b = load_shared128(slot + 16);
        return {(int)b.x,
                (int)b.y,
                warp_uniform((int)a.x),
                (int)b.z,
                warp_uniform((int)a.y),
                warp_uniform((int)a.z),
                warp_uniform((int)a.w)};
    }

    static DEVICE bool await(const Tiles &ring, Tile &t) {
        ring.wait_full();
        t = published(ring);
        return t.tokens;
    }
};

DEVICE void wait_for_cluster(const Params &p) {
    if (p.splits.value > 1)
        cluster_wait();
}

DEVICE int inbox_stages(const Params &p, const Tile &t) {
    return t.split ? p.inbox_stages : 0;
}

// A block that splits has no further tile, so nobody waits for these stages to fill.
DEVICE void pass_inbox(const Params &p, const Tile &t, Stages &ring) {
#pragma unroll 1
    for (int i = inbox_stages(p, t); i > 0; i--)
        ring.advance(p.ring.stages);
}

// One chunk is quicker to store directly.
DEVICE int output_stages(const Params &p, const Tile &t) {
    return t.tokens > CHUNK ? p.ring.output_stages : 0;
}

// The chunks that this block finishes. Those of a split tile are dealt out in turn.
DEVICE uint32_t own_chunks(const Params &p, const Tile &t) {
    uint32_t all = (1 << chunks_of(t.tokens)) - 1, every = 1 | 1 << p.splits.value;
    every |= every << 2 * p.splits.value;
    every |= p.splits.value < 4 ? every << 4 * p.splits.value : 0;
    return t.split ? all & every << cluster_rank() : all;
}

// The chunks that TMA stores. It stops at the end of out, but not at the end of a group.
DEVICE uint32_t boxed_chunks(const Params &p, const Tile &t) {
    return !output_stages(p, t) ? 0 : p.ends ? (1 << t.tokens / CHUNK) - 1 : ~0u;
}
