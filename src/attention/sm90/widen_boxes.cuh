// An fp8 kernel's loads where TMA can make them. K goes straight to its ring, and V to one of two
// waiting rooms. While the next block is on its way, three warps widen V to fp16, by turns eight
// rows each.
#pragma once

#include "attention/sm90/boxes.cuh"
#include "attention/sm90/gather.cuh"

template <class S>
class BoxWidener {
    static constexpr int STRIPS = S::V_DIM / 64, ROUND = 8 * GATHERERS;

    const Params &p;
    const Tile &t;
    const int warp;
    unsigned begun = 0; // blocks
    int rows;           // of the latest, which lie within its sequence

    static DEVICE uint32_t room_at(const Ring<2> &ring) {
        return shared_base() + S::WAITING_AT + ring.stage * S::WAITING_BYTES;
    }

    // Eight lanes take one piece of eight rows, which the swizzle spreads over the banks.
    DEVICE void widen_block() {
        Ring<2> rooms(shared_base() + S::ROOM_RING_AT, begun - 1);
        Ring<S::STAGES> v_ring(shared_base() + S::V_RING_AT, begun - 1);
        unsigned lane = fresh_lane_index(), line = (8 * warp + lane % 8) * 128;
        uint32_t from = room_at(rooms) + line + (lane / 8 ^ lane % 8) * 16;
        uint32_t to = shared_base() + S::V_AT + v_ring.stage * S::V_BYTES + line +
                      (lane / 8 * 2 ^ lane % 8) * 16;
        auto fetch = [&](int strip) {
            return load_shared128((from ^ strip % 2 * 64) + strip / 2 * S::KV_STRIP);
        };
        uint4 bytes[STRIPS];
        rooms.wait_full();
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            bytes[strip] = fetch(strip);
        v_ring.wait_empty();
#pragma unroll 1
        for (int row = 8 * warp; row < S::KEYS; row += ROUND, to += ROUND * 128) {
            from += ROUND * 128;
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                uint4 &b = bytes[strip];
                store_shared128(to + strip * S::KV_STRIP, widen_bytes<f16>({b.x, b.y}));
                store_shared128((to ^ 16) + strip * S::KV_STRIP, widen_bytes<f16>({b.z, b.w}));
                if (row + ROUND < S::KEYS)
                    b = fetch(strip);
            }
            // Rows past the sequence may hold NaN, which a weight of 0 would not cancel.
            if (row + (int)lane % 8 >= rows) {
#pragma unroll
                for (int i = 0; i < 2 * STRIPS; i++)
                    store_shared128((to ^ i % 2 * 16) + i / 2 * S::KV_STRIP, {});
            }
        }
        fence_async_proxy();
        barrier_arrive_for_warp_if(true, v_ring.full());
        rooms.release();
    }

  public:
    DEVICE BoxWidener(const Params &params, const Tile &tile, int own)
        : p(params), t(tile), warp(own) {}

    // Starts on one block, and hands over the one before.
    DEVICE void load(int key) {
        if (warp == 1) {
            Ring<S::STAGES> ring(shared_base() + S::K_RING_AT, begun);
            load_block<S, Strips<S::K_STRIPS, 128>>(
                p, t, key, p.k_map, ring, shared_base() + S::K_AT + ring.stage * S::K_BYTES, [] {});
        } else if (warp == 2) {
            Ring<2> ring(shared_base() + S::ROOM_RING_AT, begun);
            load_block<S, Strips<(STRIPS + 1) / 2, 128>>(p, t, key, p.v_map, ring, room_at(ring),
                                                         [] {});
        }
        finish();
        begun++;
        rows = t.keys - key;
    }

    DEVICE void finish() {
        if (begun)
            widen_block();
    }
};
