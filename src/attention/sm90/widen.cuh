// Loads an e4m3 cache and widens it to 16 bits, in three warps that each take a part of a block.
//
// A block's bytes first land in one of two waiting rooms. While the next block is on its way, each
// thread widens the pieces that it copied itself, so no barrier lies between. An fp8 kernel's K
// goes straight to its ring.
#pragma once

#include "attention/sm90/gather.cuh"

template <class T, class S>
class Widener {
    using Source = typename S::Source;
    using Stages = Ring<S::STAGES>;

    // So many lanes take a row, 16 dims each, and a warp's copy takes so many rows.
    static constexpr int LANES = S::DIM == 64 ? 4 : 8, ROWS = 32 / LANES;
    static constexpr int PART = (S::KEYS + ROWS * GATHERERS - 1) / (ROWS * GATHERERS) * ROWS;
    static constexpr int LAST_PART = S::KEYS - (GATHERERS - 1) * PART, LOOKUPS = (PART + 31) / 32;
    static constexpr int AHEAD = S::CONSUMERS == 3 ? 1 : 3; // the pieces read before their turn
    static constexpr uint32_t NOWHERE = ~0u;
    static_assert(LAST_PART >= 0 && LAST_PART % ROWS == 0, "whole copies");

    template <int DIM>
    static constexpr int STRIPS = (DIM + 127) / 128;

    const Params &p;
    const Tile &t;
    const int warp;
    Stages ring{shared_base() + S::K_RING_AT}; // K's, at the block that is widened next
    int room = 0;                              // of that block
    bool pending = false;
    unsigned lane;

    DEVICE int piece() const { return lane % LANES; }
    DEVICE int first_row() const { return warp * PART + lane / LANES; }

    // From a thread's place in its first row of a swizzled strip to the same so many rows on.
    static DEVICE uint32_t rows_on(uint32_t first, int row) {
        return (first ^ row % 8 * 16) + row * 128;
    }

    DEVICE bool has(int row) const { return row < LAST_PART || warp < GATHERERS - 1; }

    // Each of a warp's copies has 512 bytes of the room.
    template <int DIM>
    DEVICE uint32_t waiting(int which, int at, int row, int strip) const {
        uint32_t own = shared_base() + S::WAITING_AT + which * S::WAITING_BYTES +
                       warp * (PART / ROWS * STRIPS<DIM> * 512) + 16 * lane;
        return own + (at + (row / ROWS * STRIPS<DIM> + strip) * 512);
    }

    // Rows are found as counts of 16 bytes.
    template <int DIM, class Place, class To>
    DEVICE void copy(const tlf_row_source &source, int dim, const Place (&places)[LOOKUPS],
                     To to) const {
        uint32_t offsets[LOOKUPS];
#pragma unroll
        for (int i = 0; i < LOOKUPS; i++)
            offsets[i] = places[i].outer < 0
                             ? NOWHERE
                             : places[i].outer * (uint32_t)(source.strides.batch >> 4) +
                                   places[i].row * (uint32_t)(source.strides.row >> 4);
        int head = tlf_quotient(t.head, p.group), columns = dim - 16 * piece();
        const uint4 *from =
            (const uint4 *)((const uint8_t *)source.data + head * source.strides.head) + piece();
        uint32_t own[PART / ROWS];
#pragma unroll
        for (int row = 0; row < PART; row += ROWS)
            own[row / ROWS] = __shfl_sync(ALL_LANES, offsets[row / 32], row % 32 + lane / LANES);
#pragma unroll
        for (int row = 0; row < PART && has(row); row += ROWS) {
            uint32_t offset = own[row / ROWS];
#pragma unroll
            for (int strip = 0; strip < STRIPS<DIM>; strip++)
                copy_async(to(row, strip), from + offset + 8 * strip,
                           offset != NOWHERE && 128 * strip < columns);
        }
    }

    static DEVICE void widen_piece(uint4 bytes, bool swaps, uint32_t first, uint32_t second) {
        uint2 low = {bytes.x, bytes.y}, high = {bytes.z, bytes.w};
        store_shared128(first, widen_bytes<T>(swaps ? high : low));
        store_shared128(second, widen_bytes<T>(swaps ? low : high));
    }

    // Half of the lanes store their second half first, so that no two share a bank. Those are the
    // ones that write the other strip, or where there is none, the odd rows' own swizzle does it.
    template <int DIM>
    DEVICE void widen(int at, const Stages &stages, uint32_t to) const {
        bool swaps = piece() >= 4;
        to += swaps * S::KV_STRIP + swizzled_piece(first_row(), piece() % 4 * 2 + swaps);
        constexpr int PIECES = PART / ROWS * STRIPS<DIM>;
        uint4 bytes[AHEAD + 1];
        auto fetch = [&](int i) {
            if (i < PIECES && has(i / STRIPS<DIM> * ROWS))
                bytes[i % (AHEAD + 1)] =
                    load_shared128(waiting<DIM>(room, at, i / STRIPS<DIM> * ROWS, i % STRIPS<DIM>));
        };
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            fetch(i);
        stages.wait_empty();
#pragma unroll
        for (int i = 0; i < PIECES && has(i / STRIPS<DIM> * ROWS); i++) {
            int row = i / STRIPS<DIM> * ROWS, strip = i % STRIPS<DIM>,
                across = 2 * strip * S::KV_STRIP;
            fetch(i + AHEAD);
            if (128 * strip + 64 != DIM || !swaps)
                widen_piece(bytes[i % (AHEAD + 1)], swaps, rows_on(to, row) + across,
                            rows_on(to ^ 16, row) + across);
        }
        barrier_arrive(stages.full());
    }

    DEVICE void widen_block() {
        lane = fresh_lane_index();
        Stages v_ring = ring;
        v_ring.barriers += S::V_RING_AT - S::K_RING_AT;
        if constexpr (!S::FP8)
            widen<S::DIM>(0, ring, shared_base() + S::K_AT + ring.stage * S::K_BYTES);
        if constexpr (!S::LATENT)
            widen<S::V_DIM>(S::WAITING_K_BYTES, v_ring,
                            shared_base() + S::V_AT + ring.stage * S::V_BYTES);
        ring.advance();
        room ^= 1;
    }

  public:
    DEVICE Widener(const Params &params, const Tile &tile, int own)
        : p(params), t(tile), warp(own) {}

    // Starts on one block, and hands over the one before.
    DEVICE void load(int key) {
        lane = fresh_lane_index();
        typename Source::Place places[LOOKUPS];
        int first = key + warp * PART, last = min(first + PART, key + S::KEYS) - 1,
            next = room ^ pending;
#pragma unroll
        for (int i = 0; i < LOOKUPS; i++)
            places[i] = Source::in_either(p, t, min(first + 32 * i + (int)lane, last));
        if (Source::paged(p))
            prefetch_pages<S>(p, t, key, first);
        if constexpr (!S::FP8)
            copy<S::DIM>(p.k, p.dim, places,
                         [&](int row, int strip) { return waiting<S::DIM>(next, 0, row, strip); });
        if constexpr (!S::LATENT)
            copy<S::V_DIM>(p.v, p.v_dim, places, [&](int row, int strip) {
                return waiting<S::V_DIM>(next, S::WAITING_K_BYTES, row, strip);
            });
        if constexpr (S::FP8) {
            Stages ahead = ring;
            if (pending)
                ahead.advance();
            uint32_t to = shared_base() + S::K_AT + ahead.stage * S::K_BYTES +
                          swizzled_piece(first_row(), piece());
            ahead.wait_empty();
            copy<S::DIM>(p.k, p.dim, places, [&](int row, int strip) {
                return rows_on(to, row) + strip * S::KV_STRIP;
            });
            barrier_arrive_after_copies(ahead.full());
        }
        async_commit();
        if (pending) {
            async_wait<1>();
            widen_block();
        }
        pending = true;
    }

    DEVICE void finish() {
        async_wait<0>();
        if (pending)
            widen_block();
    }
};
