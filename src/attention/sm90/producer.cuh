// The producer warpgroup. One warp finds the block's tiles, and one each loads Q, K and V. Where
// pages are too small for TMA, or the cache is e4m3, those three gather K and V together.
//
// The next tile is found once all three loaders have let go of the last. K's does so only near that
// tile's end, so a block draws its work no earlier than it must.
#pragma once

#include "attention/schedule.cuh"
#include "attention/sm90/widen.cuh"
#include "cuda/ptx/copy.cuh"

constexpr int LEAD = 2; // the blocks of K still to load when the next tile is sought

// A plain tile that is not drawn depends on no memory. So it is found before `meet`, which waits
// for the block's barriers to be set up, and while the kernel ahead ends.
template <class S, class Meet>
DEVICE void find_tiles(const Params &p, Meet meet) {
    Ring<1> ring(shared_base() + S::TILE_RING_AT);
    bool early = !S::GENERAL && !p.draws;
    ring.init(1, 3);
    __syncwarp();
    if (!early)
        meet(), wait_for_prior_grid();
    Schedule<S::GENERAL, true> schedule(p);
#pragma unroll 1
    for (int count = 0;; count++, ring.advance()) {
        Tile t = {};
        if (count)
            ring.wait_empty();
        bool found = schedule.next(p, t);
        t.blocks = found ? t.blocks : 0; // a tile of no blocks ends the work
        if (elect_one()) {
            S::publish(count, t);
            barrier_arrive(ring.full());
        }
        if (count == 0) {
            if (early)
                meet(), wait_for_prior_grid();
            release_next_grid();
        }
        if (!found)
            return;
    }
}

// A loader's place among the tiles.
template <class S>
struct TileReader : Ring<1> {
    int count = 0;

    DEVICE TileReader() : Ring<1>(shared_base() + S::TILE_RING_AT) {}

    // A plain kernel's first tile may come before the kernel ahead has ended. `prefetch` may then
    // have L2 fetch its data: L2 stays coherent if the data changes. Loaders wait just before they
    // copy.
    template <class Prefetch>
    DEVICE bool next(const Params &p, Tile &t, Prefetch prefetch) {
        wait_full();
        t = S::published(count);
        advance();
        if (count++ == 0) {
            if (S::GENERAL)
                wait_for_prior_grid();
            else if (p.prefetches && t.blocks && elect_one())
                prefetch();
        }
        return t.blocks;
    }
};

template <int STRIPS, int COLUMNS = 64>
DEVICE void load_strips(uint32_t to, int strip_bytes, const tlf_tensor_map &map, uint32_t barrier,
                        int head, int row, int outer, Keep keep) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        copy_box(to + strip * strip_bytes, map, barrier, COLUMNS * strip, head, row, outer, keep);
}

template <int STRIPS, int COLUMNS = 64>
DEVICE void prefetch_strips(const tlf_tensor_map &map, int head, int row, int outer) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; strip++)
        prefetch_box(map, COLUMNS * strip, head, row, outer);
}

template <class S>
struct QueryLoader {
    static constexpr int COLUMNS = S::FP8 ? 128 : 64;

    const Params &p;
    const Tile &t;
    Ring<S::Q_STAGES> ring{shared_base() + S::Q_RING_AT};

    DEVICE int outer() const { return S::GENERAL && p.batch.cu_seqlens_q ? 0 : t.sequence; }

    DEVICE void prefetch() const {
        prefetch_strips<S::K_STRIPS, COLUMNS>(p.q_map, t.head, t.q_start + t.query, outer());
    }

    DEVICE void load(bool first) {
        // With one stage, the consumers wait for this load.
        if (S::Q_STAGES == 1 && !first && elect_one())
            prefetch();
        ring.wait_empty();
        if (!S::GENERAL)
            wait_for_prior_grid();
        if (elect_one()) {
            barrier_expect(ring.full(), p.pack.value * p.tile_queries.value * S::K_STRIPS * 128);
            load_strips<S::K_STRIPS, COLUMNS>(shared_base() + ring.stage * S::Q_BYTES, S::Q_STRIP,
                                              p.q_map, ring.full(), t.head, t.q_start + t.query,
                                              outer(), Keep::NORMAL);
        }
        ring.advance();
    }

    DEVICE void finish() const {
        ring.wait_empty();
        if (elect_one())
            barrier_arrive(ring.full());
    }
};

// Warp 0 loads Q. Any warp that gathers does so here too.
template <class S>
DEVICE void load_queries_or_gather(const Params &p, int warp) {
    TileReader<S> tiles;
    Tile t = {};
    QueryLoader<S> queries = {p, t};
    Gatherer<S> gatherer = {p, t, warp};
#pragma unroll 1
    while (tiles.next(p, t, [&] { queries.prefetch(); })) {
        if (!S::gathers(p))
            tiles.release();
        if (warp == 0)
            queries.load(tiles.count == 1);
#pragma unroll 1
        for (int left = t.blocks - 1; S::gathers(p) && left >= 0; left--) {
            barrier_arrive_for_warp_if(left == min(t.blocks - 1, LEAD), tiles.empty());
            gatherer.load(S::Source::first_of(S::Source::block(p, t.first + left)));
        }
    }
    if (warp_index() == 0)
        queries.finish();
    if (S::gathers(p))
        wait_for_copies();
}

// The same over an e4m3 cache. A tile's Q may have to wait for the last tile's last block, which
// only the next load hands over.
template <class T, class S>
DEVICE void load_queries_and_widen(const Params &p, int warp) {
    TileReader<S> tiles;
    Tile t = {};
    QueryLoader<S> queries = {p, t};
    Widener<T, S> widener(p, t, warp);
#pragma unroll 1
    while (tiles.next(p, t, [] {})) {
#pragma unroll 1
        for (int left = t.blocks - 1; left >= 0; left--) {
            barrier_arrive_for_warp_if(left == min(t.blocks - 1, LEAD), tiles.empty());
            widener.load(S::Source::first_of(S::Source::block(p, t.first + left)));
            if (warp == 0 && left == t.blocks - 1)
                queries.load(true);
        }
    }
    widener.finish();
    if (warp == 0)
        queries.finish();
}

// The warp that loads K, or V. It looks its pages up before it waits for a stage.
template <class S, int BYTES>
struct KeyLoader {
    using Source = typename S::Source;
    static constexpr int STRIPS = BYTES / S::KV_STRIP;

    const Params &p;
    const bool values;
    Ring<S::STAGES> ring{shared_base() + (values ? S::V_RING_AT : S::K_RING_AT)};
    Tile t;

    DEVICE const tlf_tensor_map &map() const { return values ? p.v_map : p.k_map; }
    DEVICE int head() const { return tlf_quotient(t.head, p.group); }
    DEVICE Keep keep() const { return t.streams ? Keep::BRIEFLY : Keep::NORMAL; }
    DEVICE uint32_t stage() const {
        return shared_base() + (values ? S::V_AT : S::K_AT) + ring.stage * BYTES;
    }

    DEVICE void load_rows(int key) const {
        auto at = Source::in_rows(p, t, key);
        ring.wait_empty();
        if (!S::GENERAL)
            wait_for_prior_grid();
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

    DEVICE void run() {
        TileReader<S> tiles;
        auto prefetch = [&] {
            for (int i = 1; i <= min(t.blocks, S::STAGES) && t.keys; i++)
                prefetch_strips<STRIPS>(map(), head(), (t.first + t.blocks - i) * S::KEYS,
                                        t.sequence);
        };
#pragma unroll 1
        while (tiles.next(p, t, prefetch)) {
            int lets_go = values ? t.blocks - 1 : min(t.blocks - 1, LEAD);
#pragma unroll 1
            for (int left = t.blocks - 1; left >= 0; left--, ring.advance()) {
                barrier_arrive_for_warp_if(left == lets_go, tiles.empty());
                if (S::LATENT && values)
                    continue;
                int key = Source::first_of(Source::block(p, t.first + left));
                Source::paged(p) ? load_segments(key) : load_rows(key);
            }
        }
    }
};

template <class T, class S>
DEVICE void load_tiles(const Params &p, int warp) {
    if constexpr (S::WIDENS)
        load_queries_and_widen<T, S>(p, warp);
    else if (warp == 0 || S::gathers(p))
        load_queries_or_gather<S>(p, warp);
    else if (warp == 1 || S::K_BYTES == S::V_BYTES)
        KeyLoader<S, S::K_BYTES>{p, warp == 2}.run();
    else
        KeyLoader<S, S::V_BYTES>{p, true}.run();
}
