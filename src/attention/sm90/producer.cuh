// The producer warpgroup. One warp finds the block's tiles, and one each loads Q, K and V.
//
// The next tile is found once all three loaders have let go of the last. K's does so only near that
// tile's end, so a block draws its work no earlier than it must.
#pragma once

#include "attention/schedule.cuh"
#include "attention/sm90/shape.cuh"
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/swizzle.cuh"

// A plain tile that is not drawn depends on no memory, so it is found while the kernel ahead ends.
template <class S>
DEVICE void find_tiles(const Params &p) {
    Ring<1> ring(shared_base() + S::TILE_RING_AT);
    if (S::GENERAL || p.draws)
        wait_for_prior_grid();
    Schedule<S::GENERAL, true> schedule(p);
#pragma unroll 1
    for (int count = 0;; count++, ring.advance()) {
        Tile t = {};
        ring.wait_empty();
        bool found = schedule.next(p, t);
        t.blocks = found ? t.blocks : 0; // a tile of no blocks ends the work
        if (elect_one()) {
            S::publish(count, t);
            barrier_arrive(ring.full());
        }
        if (count == 0)
            wait_for_prior_grid(), release_next_grid();
        if (!found)
            return;
    }
}

// A loader's place among the tiles.
template <class S>
struct TileReader : Ring<1> {
    int count = 0;

    DEVICE TileReader() : Ring<1>(shared_base() + S::TILE_RING_AT) {}

    // Before the first tile it waits for the kernel ahead. Until then `prefetch` may have L2 fetch
    // that tile's data: L2 stays coherent if the data changes.
    template <class Prefetch>
    DEVICE bool next(const Params &p, Tile &t, Prefetch prefetch) {
        wait_full();
        t = S::published(count);
        advance();
        if (count++ == 0) {
            if (!S::GENERAL && p.prefetches && t.blocks && elect_one())
                prefetch();
            wait_for_prior_grid();
        }
        return t.blocks;
    }
};

template <int STRIPS>
DEVICE void load_strips(uint32_t to, int strip_bytes, const tlf_tensor_map &map, uint32_t barrier,
                        int head, int row, int outer, Keep keep) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        copy_box(to + strip * strip_bytes, map, barrier, 64 * strip, head, row, outer, keep);
}

template <int STRIPS>
DEVICE void prefetch_strips(const tlf_tensor_map &map, int head, int row, int outer) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        prefetch_box(map, 64 * strip, head, row, outer);
}

template <class S>
DEVICE void load_queries(const Params &p) {
    Ring<S::Q_STAGES> ring(shared_base() + S::Q_RING_AT);
    TileReader<S> tiles;
    Tile t = {};
    auto outer = [&] { return S::GENERAL && p.batch.cu_seqlens_q ? 0 : t.sequence; };
    auto prefetch = [&] {
        prefetch_strips<S::DIM / 64>(p.q_map, t.head, t.q_start + t.query, outer());
    };
#pragma unroll 1
    for (; tiles.next(p, t, prefetch); ring.advance()) {
        tiles.release();
        // With one stage, the consumers wait for this load.
        if (S::Q_STAGES == 1 && tiles.count > 1 && elect_one())
            prefetch();
        ring.wait_empty();
        if (elect_one()) {
            barrier_expect(ring.full(), p.pack.value * p.tile_queries.value * S::DIM * 2);
            load_strips<S::DIM / 64>(shared_base() + ring.stage * S::Q_BYTES, S::Q_STRIP, p.q_map,
                                     ring.full(), t.head, t.q_start + t.query, outer(),
                                     Keep::NORMAL);
        }
    }
    ring.wait_empty();
    if (elect_one())
        barrier_arrive(ring.full());
}

// The warp that loads K, or V. Each way of loading looks its pages up before it waits for a stage.
template <class S, bool VALUES>
struct KeyLoader {
    using Source = typename S::Source;
    static constexpr int BYTES = VALUES ? S::V_BYTES : S::K_BYTES, STRIPS = BYTES / S::KV_STRIP;
    static constexpr int LEAD = 2; // the blocks of K still to load when the next tile is sought

    const Params &p;
    Ring<S::STAGES> ring{shared_base() + (VALUES ? S::V_RING_AT : S::K_RING_AT)};
    Tile t;

    DEVICE const tlf_tensor_map &map() const { return VALUES ? p.v_map : p.k_map; }
    DEVICE int head() const { return tlf_quotient(t.head, p.group); }
    DEVICE Keep keep() const { return t.streams ? Keep::BRIEFLY : Keep::NORMAL; }
    DEVICE uint32_t stage() const {
        return shared_base() + (VALUES ? S::V_AT : S::K_AT) + ring.stage * BYTES;
    }

    DEVICE void load_rows(int key) const {
        auto at = Source::in_rows(p, t, key);
        ring.wait_empty();
        if (elect_one()) {
            barrier_expect(ring.full(), BYTES);
            load_strips<STRIPS>(stage(), S::KV_STRIP, map(), ring.full(), head(), at.row, at.outer,
                                keep());
        }
    }

    // Each lane loads one segment.
    DEVICE void load_segments(int key) const {
        int row = lane_index() * p.segment;
        typename Source::Place at = {};
        if (row < S::KEYS)
            at = Source::in_pages(p, t, key + row, p.segment);
        ring.wait_empty();
        if (elect_one())
            barrier_expect(ring.full(), BYTES);
        __syncwarp();
        if (row < S::KEYS)
            load_strips<STRIPS>(stage() + row * 128, S::KV_STRIP, map(), ring.full(), head(),
                                at.row, at.outer, keep());
        __syncwarp();
    }

    // Each lane finds one row in 32, as a count of 16 bytes. Then eight lanes copy each row.
    DEVICE void gather(int key) const {
        constexpr uint32_t NOWHERE = ~0u;
        const tlf_row_source &source = VALUES ? p.v : p.k;
        uint32_t offsets[(S::KEYS + 31) / 32];
        bool found = true;
#pragma unroll
        for (int row = 0; row < S::KEYS; row += 32) {
            auto at = Source::in_pages(p, t, key + min(row + lane_index(), S::KEYS - 1));
            found &= at.outer >= 0;
            offsets[row / 32] = at.outer < 0 ? NOWHERE
                                             : at.outer * (uint32_t)(source.strides.batch >> 3) +
                                                   at.row * (uint32_t)(source.strides.row >> 3);
        }
        if (int ahead = key - S::KEYS + 32 * lane_index(); ahead >= 0 && ahead < key)
            prefetch_to_l1(p.batch.block_table + t.sequence * p.batch.table_stride +
                           tlf_quotient(ahead, p.page_size));
        int piece = lane_index() % 8, columns = (VALUES ? p.v_dim : p.dim) - 8 * piece;
        const uint4 *from = (const uint4 *)(source.data + head() * source.strides.head) + piece;
        uint32_t to = stage() + swizzled_piece(lane_index() / 8, piece);
        ring.wait_empty();
        auto copy_rows = [&](bool all) {
#pragma unroll
            for (int row = 0; row < S::KEYS; row += 4) {
                uint32_t offset =
                    __shfl_sync(ALL_LANES, offsets[row / 32], row % 32 + lane_index() / 8);
                const uint4 *at; // the compiler would take four instructions
                asm("mad.wide.u32 %0, %1, 16, %2;" : "=l"(at) : "r"(offset), "l"(from));
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    uint32_t place = (to ^ row % 8 * 16) + row * 128 + strip * S::KV_STRIP;
                    all ? copy_async(place, at + 8 * strip)
                        : copy_async(place, at + 8 * strip,
                                     offset != NOWHERE && 64 * strip < columns);
                }
            }
        };
        __all_sync(ALL_LANES, found && columns > 64 * (STRIPS - 1)) ? copy_rows(true)
                                                                    : copy_rows(false);
        barrier_arrive_after_copies(ring.full());
    }

    DEVICE void run() {
        TileReader<S> tiles;
        auto prefetch = [&] {
            for (int i = 1; i <= min(t.blocks, S::STAGES) && t.keys; i++)
                prefetch_strips<STRIPS>(map(), head(), (t.first + t.blocks - i) * S::KEYS,
                                        t.sequence);
        };
#pragma unroll 1
        while (tiles.next(p, t, prefetch)) {
            int lets_go = VALUES ? t.blocks - 1 : min(t.blocks - 1, LEAD);
#pragma unroll 1
            for (int left = t.blocks - 1; left >= 0; left--, ring.advance()) {
                barrier_arrive_for_warp_if(left == lets_go, tiles.empty());
                int key = Source::first_of(Source::block(p, t.first + left));
                if (!Source::paged(p))
                    load_rows(key);
                else if (!S::gathers(p))
                    load_segments(key);
                else
                    gather(key);
            }
        }
        if (S::gathers(p))
            wait_for_copies();
    }
};

template <class S>
DEVICE void produce(const Params &p, int warp) {
    if (warp == 0)
        load_queries<S>(p);
    else if (warp == 1)
        KeyLoader<S, false>{p}.run();
    else if (warp == 2)
        KeyLoader<S, true>{p}.run();
    else
        find_tiles<S>(p);
}
