// A variant's shape, its map of shared memory, and the tiles that its warps pass along.
//
// layout.h lists the parts of shared memory. Q, K and V are stored as strips of 128 bytes with that
// swizzle. Where V is a part of K, the two rings are one.
#pragma once

#include "attention/keys.cuh"
#include "attention/sm90/layout.h"
#include "cuda/ptx/shared.cuh"
#include "cuda/ring.cuh"

template <int DIM_, int V_DIM_, int ROWS_, int KEYS_, int STAGES_, int Q_STAGES_, int KIND>
struct Shape {
    static constexpr int DIM = DIM_, V_DIM = V_DIM_, ROWS = ROWS_, KEYS = KEYS_;
    static constexpr int STAGES = STAGES_, Q_STAGES = Q_STAGES_, CONSUMERS = ROWS / 64;
    static constexpr bool GENERAL = KIND != TLF_KIND_plain, WIDENS = KIND >= TLF_KIND_widening;
    static constexpr bool FP8 = KIND == TLF_KIND_fp8, WIDE = TLF_IS_WIDE(DIM),
                          LATENT = TLF_IS_LATENT(DIM);
    static_assert(!WIDE || (CONSUMERS == 1 && GENERAL), "one warpgroup leads, and one follows");
    static_assert(DIM % 64 == 0 && V_DIM % 64 == 0 && ROWS % 64 == 0 && KEYS % 16 == 0,
                  "whole strips and wgmmas");
    using Source = Keys<KEYS, GENERAL>;

    static constexpr int K_STRIPS = TLF_ATTENTION_K_BYTES(DIM, KIND) / 128;
    static constexpr int Q_STRIP = ROWS * 128, Q_BYTES = K_STRIPS * Q_STRIP;
    static constexpr int KV_STRIP = KEYS * 128;
    static constexpr int K_BYTES = K_STRIPS * KV_STRIP,
                         V_BYTES = LATENT ? K_BYTES : V_DIM / 64 * KV_STRIP;
    static constexpr int K_AT = Q_STAGES * Q_BYTES, V_AT = K_AT + !LATENT * STAGES * K_BYTES;
    static constexpr int WAITING_AT = V_AT + STAGES * V_BYTES;
    static constexpr int WAITING_K_BYTES = KEYS * TLF_WAITING_K_BYTES(DIM, KIND);
    static constexpr int WAITING_BYTES =
        WAITING_K_BYTES + KEYS * TLF_WAITING_V_BYTES(DIM, V_DIM, KIND);

    // Tile n is published once Q of n - 2 is on its way. That took the place of the Q of
    // n - 2 - Q_STAGES, before whose release only the tile ahead of it may lack its epilogue.
    static constexpr int TILES_AT = WAITING_AT + 2 * WAITING_BYTES, TILE_SLOTS = 8;
    static_assert(TILE_SLOTS >= Q_STAGES + 4, "a published tile lasts until its epilogue");
    static constexpr int TILE_RING_AT = TILES_AT + TILE_SLOTS * sizeof(Tile);
    static constexpr int Q_RING_AT = TILE_RING_AT + Ring<1>::BYTES;
    static constexpr int K_RING_AT = Q_RING_AT + Ring<Q_STAGES>::BYTES;
    static constexpr int V_RING_AT = K_RING_AT + !LATENT * Ring<STAGES>::BYTES;
    static constexpr int INBOX_BARRIERS_AT = V_RING_AT + Ring<STAGES>::BYTES;
    static constexpr int MAIL_RING_AT = INBOX_BARRIERS_AT + 4 * 8;
    static constexpr int ROOM_RING_AT = MAIL_RING_AT + Ring<1>::BYTES;
    static constexpr int INBOXES_AT = TILES_AT + TLF_ATTENTION_CONTROL_BYTES, MAIL_AT = INBOXES_AT;
    static_assert(ROOM_RING_AT + Ring<2>::BYTES <= INBOXES_AT, "the control words fit");

    // Pages that are too small for TMA, and an e4m3 cache under a q of 16 bits, are copied by every
    // lane of a warp.
    static DEVICE bool gathers(const Params &p) {
        return (WIDENS && !FP8) || (GENERAL && !p.segment);
    }

    static DEVICE uint32_t tile_slot(int count) {
        return shared_base() + TILES_AT + (unsigned)count % TILE_SLOTS * sizeof(Tile);
    }

    static DEVICE void publish(int count, const Tile &t) {
        auto store = [&](int i, unsigned x, unsigned y, unsigned z, unsigned w) {
            store_shared128(tile_slot(count) + 16 * i, {x, y, z, w});
        };
        store(0, t.blocks, t.first, t.clear_first, t.clear_end);
        store(1, t.position, t.keys, t.query, t.queries);
        store(2, t.sequence, t.head, t.q_start, t.split);
        store(3, t.slot, t.k_start, t.first_key, t.streams);
    }

    // Consumers read a tile again wherever they need it, and so keep little of it in registers.
    static DEVICE Tile published(int count) {
        uint4 a = load_shared128(tile_slot(count)), b = load_shared128(tile_slot(count) + 16),
              c = load_shared128(tile_slot(count) + 32), d = load_shared128(tile_slot(count) + 48);
        return {(int)a.x, (int)a.y, (int)a.z, (int)a.w, (int)b.x, (int)b.y, (int)b.z, (int)b.w,
                (int)c.x, (int)c.y, (int)c.z, (int)c.w, (int)d.x, (int)d.y, (int)d.z, (int)d.w};
    }
};
