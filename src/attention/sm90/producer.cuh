// The producer warpgroup. One warp finds the block's tiles, and one each loads Q, K and V. Where
// pages are too small for TMA, those three gather K and V together. They also widen an e4m3 cache.
//
// The next tile is found once all three loaders have let go of the last. K's does so only near that
// tile's end, so a block draws its work no earlier than it must.
#pragma once

#include <type_traits>

#include "attention/schedule.cuh"
#include "attention/sm90/widen.cuh"
#include "attention/sm90/widen_boxes.cuh"

constexpr int LEAD = 2; // the blocks of K still to load when the next tile is sought

// Copies land in the order that they were asked for, and the first product needs only Q and one
// block of K. So these named barriers make a block's first copies go Q, K, V. In a general kernel,
// K has a page to look up and Q is first anyway.
constexpr int QUERIES_ASKED = 8, KEYS_ASKED = 9;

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
        if (count)
            ring.wait_empty();
        bool found = schedule.next(p, t);
        t.blocks = found ? t.blocks : 0; // a tile of no blocks ends the work
        if (elect_one()) {
            S::publish(count, t);
            barrier_arrive(ring.full());
        }
        if (count == 0) {
            wait_for_prior_grid();
            release_next_grid();
        }
        if (!found)
            return;
    }
}

// A loader's place among the tiles.
template <class S>
struct TileReader {
    int count = 0;

    DEVICE Ring<1> ring() const { return Ring<1>(shared_base() + S::TILE_RING_AT, count); }
    DEVICE void release_if(bool condition) const {
        barrier_arrive_for_warp_if(condition, ring().empty());
    }

    // A plain kernel's first tile may come before the kernel ahead has ended. `prefetch` may then
    // have L2 fetch its data: L2 stays coherent if the data changes. Loaders wait just before they
    // copy.
    template <class Prefetch>
    DEVICE bool next(const Params &p, Tile &t, Prefetch prefetch) {
        ring().wait_full();
        t = S::published(count);
        if (count++ == 0) {
            if (S::GENERAL)
                wait_for_prior_grid();
            else if (p.prefetches && t.blocks && elect_one())
                prefetch();
        }
        return t.blocks;
    }
};

template <class S>
struct QueryLoader {
    using Row = Strips<S::K_STRIPS, S::FP8 ? 128 : 64>;

    const Params &p;
    const Tile &t;

    DEVICE int outer() const { return S::GENERAL && p.batch.cu_seqlens_q ? 0 : t.sequence; }

    DEVICE void prefetch() const { Row::prefetch(p.q_map, t.head, t.q_start + t.query, outer()); }

    DEVICE void load(int tile) const {
        Ring<S::Q_STAGES> ring(shared_base() + S::Q_RING_AT, tile);
        // With one stage, the consumers wait for this load.
        if (S::Q_STAGES == 1 && !S::WIDENS && tile && elect_one())
            prefetch();
        ring.wait_empty();
        if (elect_one())
            barrier_expect(ring.full(), p.pack.value * p.tile_queries.value * S::K_STRIPS * 128);
        if (!S::GENERAL)
            wait_for_prior_grid();
        if (elect_one())
            Row::load(shared_base() + ring.stage * S::Q_BYTES, S::Q_STRIP, p.q_map, ring.full(),
                      t.head, t.q_start + t.query, outer(), Keep::NORMAL);
        if (!S::GENERAL && tile == 0)
            named_arrive(QUERIES_ASKED, 64);
    }

    DEVICE void finish(int tile) const {
        Ring<S::Q_STAGES> ring(shared_base() + S::Q_RING_AT, tile);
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
        tiles.release_if(!S::gathers(p));
        if (warp == 0)
            queries.load(tiles.count - 1);
#pragma unroll 1
        for (int left = t.blocks - 1; S::gathers(p) && left >= 0; left--) {
            tiles.release_if(left == min(t.blocks - 1, LEAD));
            gatherer.load(S::Source::first_of(S::Source::block(p, t.first + left)));
        }
    }
    if (warp_index() == 0)
        queries.finish(tiles.count - 1);
    if (S::gathers(p))
        wait_for_copies();
}

// The same over an e4m3 cache. A tile's Q may have to wait for the last tile's last block, which
// only the next load hands over.
template <class S, class Widener>
DEVICE void load_queries_and_widen(const Params &p, int warp) {
    TileReader<S> tiles;
    Tile t = {};
    QueryLoader<S> queries = {p, t};
    Widener widener(p, t, warp);
    auto reread = [&] { // there are too few registers to keep the tile, or what follows from it
        asm volatile("" : "+r"(tiles.count));
        if (S::FP8)
            t = S::published(tiles.count - 1);
    };
#pragma unroll 1
    while (tiles.next(p, t, [] {})) {
#pragma unroll 1
        for (int done = 0; done < t.blocks; done++) {
            reread();
            int left = t.blocks - 1 - done;
            tiles.release_if(left == min(t.blocks - 1, LEAD));
            widener.load(S::Source::first_of(S::Source::block(p, t.first + left)));
            reread();
            if (warp == 0 && done == 0)
                queries.load(tiles.count - 1);
        }
    }
    widener.finish();
    if (warp == 0)
        queries.finish(tiles.count - 1);
}

// The warp that loads K, or V.
template <class S, class Strips>
DEVICE void load_keys(const Params &p, bool values) {
    using Source = typename S::Source;
    const tlf_tensor_map &map = values ? p.v_map : p.k_map;
    Ring<S::STAGES> ring(shared_base() + (values ? S::V_RING_AT : S::K_RING_AT));
    TileReader<S> tiles;
    Tile t = {};
    auto prefetch = [&] {
#pragma unroll 1
        for (int i = 1; i <= min(t.blocks, S::STAGES) && t.keys; i++)
            Strips::prefetch(map, tlf_quotient(t.head, p.group), (t.first + t.blocks - i) * S::KEYS,
                             t.sequence);
    };
#pragma unroll 1
    while (tiles.next(p, t, prefetch)) {
        int lets_go = values ? t.blocks - 1 : min(t.blocks - 1, LEAD);
#pragma unroll 1
        for (int left = t.blocks - 1; left >= 0; left--, ring.advance()) {
            tiles.release_if(left == lets_go);
            if (S::LATENT && values)
                continue;
            uint32_t to =
                values ? S::V_AT + ring.stage * S::V_BYTES : S::K_AT + ring.stage * S::K_BYTES;
            bool first = tiles.count == 1 && left == t.blocks - 1;
            int key = Source::first_of(Source::block(p, t.first + left));
            load_block<S, Strips>(p, t, key, map, ring, shared_base() + to, [&] {
                if (first && (values || !S::GENERAL))
                    named_sync(values ? KEYS_ASKED : QUERIES_ASKED, 64);
                // Out of L2, the second block comes in time even if it waits for Q to land.
                if (!S::GENERAL && p.prefetches && !values && tiles.count == 1 &&
                    left == t.blocks - 2)
                    Ring<S::Q_STAGES>(shared_base() + S::Q_RING_AT).wait_full();
            });
            if (first && !values && !S::LATENT)
                named_arrive(KEYS_ASKED, 64);
        }
    }
}

template <class T, class S>
DEVICE void load_tiles(const Params &p, int warp) {
    using K = Strips<S::K_STRIPS>;
    using V = Strips<S::V_BYTES / S::KV_STRIP>;
    if constexpr (S::WIDENS) {
        if constexpr (S::FP8)
            if (!S::gathers(p))
                return load_queries_and_widen<S, BoxWidener<S>>(p, warp);
        load_queries_and_widen<S, Widener<T, S>>(p, warp);
    } else if (warp == 0 || S::gathers(p))
        load_queries_or_gather<S>(p, warp);
    else if (warp == 1 || std::is_same_v<K, V>)
        load_keys<S, K>(p, warp == 2);
    else
        load_keys<S, V>(p, true);
}
