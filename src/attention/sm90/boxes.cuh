// Loads by TMA: boxes of 128 bytes a row, which land as swizzled strips.
#pragma once

#include "attention/sm90/shape.cuh"
#include "cuda/ptx/copy.cuh"

// So many strips of some rows.
template <int COUNT_, int COLUMNS = 64>
struct Strips {
    static constexpr int COUNT = COUNT_;

    static DEVICE void load(uint32_t to, int strip_bytes, const tlf_tensor_map &map,
                            uint32_t barrier, int head, int row, int outer, Keep keep) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            copy_box(to + i * strip_bytes, map, barrier, COLUMNS * i, head, row, outer, keep);
    }

    static DEVICE void prefetch(const tlf_tensor_map &map, int head, int row, int outer) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            prefetch_box(map, COLUMNS * i, head, row, outer);
    }
};

// A warp loads these strips of a block into a ring's stage, which lies at `to`. With pages each
// lane takes one segment, which it looks up before it waits for the stage, and then its turn.
template <class S, class Strips, int STAGES, class Wait>
DEVICE void load_block(const Params &p, const Tile &t, int key, const tlf_tensor_map &map,
                       const Ring<STAGES> &ring, uint32_t to, Wait wait_turn) {
    using Source = typename S::Source;
    int head = tlf_quotient(t.head, p.group);
    Keep keep = t.streams ? Keep::BRIEFLY : Keep::NORMAL;
    if (!Source::paged(p)) {
        auto at = Source::in_rows(p, t, key);
        ring.wait_empty();
        if (!S::GENERAL)
            wait_for_prior_grid();
        wait_turn();
        if (elect_one()) {
            barrier_expect(ring.full(), Strips::COUNT * S::KV_STRIP);
            Strips::load(to, S::KV_STRIP, map, ring.full(), head, at.row, at.outer, keep);
        }
        return;
    }
    int row = lane_index() * p.segment;
    typename Source::Place at = {};
    if (row < S::KEYS)
        at = Source::in_pages(p, t, key + row, p.segment);
    ring.wait_empty();
    wait_turn();
    if (elect_one())
        barrier_expect(ring.full(), Strips::COUNT * S::KV_STRIP);
    __syncwarp();
    if (row < S::KEYS)
        Strips::load(to + row * 128, S::KV_STRIP, map, ring.full(), head, at.row, at.outer, keep);
    __syncwarp();
}
