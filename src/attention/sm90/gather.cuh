// Loads K and V row by row, for pages that are too small for TMA. A warp's copies queue behind the
// softmax of the consumer that shares its scheduler, so three warps each take a part of a block.
#pragma once

#include "attention/sm90/shape.cuh"
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/swizzle.cuh"

constexpr int GATHERERS = 3;

// Those of the next block, for a warp whose part of this one begins at `first`.
template <class S>
DEVICE void prefetch_pages(const Params &p, const Tile &t, int key, int first) {
    if (int ahead = first - S::KEYS + 2 * lane_index(); ahead >= 0 && ahead < key)
        prefetch_to_l1(p.batch.block_table + t.sequence * p.batch.table_stride +
                       tlf_quotient(ahead, p.page_size));
}

template <class S>
struct Gatherer {
    using Source = typename S::Source;
    static constexpr int PART = (S::KEYS + 4 * GATHERERS - 1) / (4 * GATHERERS) * 4;
    static constexpr int LAST_PART = S::KEYS - (GATHERERS - 1) * PART, LOOKUPS = (PART + 31) / 32;
    static constexpr uint32_t NOWHERE = ~0u;

    const Params &p;
    const Tile &t;
    const int warp;
    Ring<S::STAGES> k_ring{shared_base() + S::K_RING_AT}; // V's is always at the same stage
    typename Source::Place places[LOOKUPS];               // each lane has one row in 32

    // Eight lanes copy each row. Rows are found as counts of 16 bytes.
    template <int STRIPS>
    DEVICE void copy(const tlf_row_source &source, int dim, const Ring<S::STAGES> &ring,
                     uint32_t stages) const {
        int piece = lane_index() % 8, columns = dim - 8 * piece;
        uint32_t offsets[LOOKUPS];
        bool whole = columns > 64 * (STRIPS - 1);
#pragma unroll
        for (int i = 0; i < LOOKUPS; i++) {
            whole &= places[i].outer >= 0;
            offsets[i] = places[i].outer < 0
                             ? NOWHERE
                             : places[i].outer * (uint32_t)(source.strides.batch >> 3) +
                                   places[i].row * (uint32_t)(source.strides.row >> 3);
        }
        int head = tlf_quotient(t.head, p.group);
        const uint4 *from = (const uint4 *)(source.data + head * source.strides.head) + piece;
        uint32_t to = stages + ring.stage * STRIPS * S::KV_STRIP +
                      swizzled_piece(warp * PART + lane_index() / 8, piece);
        auto copy_rows = [&](bool all) {
#pragma unroll
            for (int row = 0; row < PART && (row < LAST_PART || warp < GATHERERS - 1); row += 4) {
                uint32_t offset =
                    __shfl_sync(ALL_LANES, offsets[row / 32], row % 32 + lane_index() / 8);
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    uint32_t place = (to ^ row % 8 * 16) + row * 128 + strip * S::KV_STRIP;
                    const uint4 *at = from + offset + 8 * strip;
                    all ? copy_async(place, at)
                        : copy_async(place, at, offset != NOWHERE && 64 * strip < columns);
                }
            }
        };
        whole = __all_sync(ALL_LANES, whole);
        ring.wait_empty();
        whole ? copy_rows(true) : copy_rows(false);
        barrier_arrive_after_copies(ring.full());
    }

    DEVICE void load(int key) {
        int first = key + warp * PART, last = min(first + PART, key + S::KEYS) - 1;
#pragma unroll
        for (int i = 0; i < LOOKUPS; i++)
            places[i] = Source::in_pages(p, t, min(first + 32 * i + lane_index(), last));
        prefetch_pages<S>(p, t, key, first);
        copy<S::DIM / 64>(p.k, p.dim, k_ring, shared_base() + S::K_AT);
        Ring<S::STAGES> v_ring = k_ring;
        v_ring.barriers += S::V_RING_AT - S::K_RING_AT;
        if (!S::LATENT)
            copy<S::V_DIM / 64>(p.v, p.v_dim, v_ring, shared_base() + S::V_AT);
        k_ring.advance();
    }
};
