// The warp that finds a block's tiles and fills its ring, and the one that helps with raw weights.
//
// The loader shares a scheduler with a warp of each consumer, and with few tokens they are short of
// issue slots. So whatever a tile's steps have in common is worked out ahead of its loop.
#pragma once

#include "gemm/sm90/shape.cuh"

DEVICE bool knows_tiles(const Params &p) {
    return !p.ends && !p.counter;
}

template <class S>
struct Loader {
    using Format = typename S::Format;
    using Half = Units<Format, S::ROWS>;
    static constexpr int HALF_UNITS = S::ROWS / 2 / TLF_UNIT_ROWS,
                         RAW_HALF_BYTES = S::ROWS / 2 * 64;

    const Params &p;
    Stages ring = S::stages();
    Tile t;

    // A tile's tokens come in boxes of one size. Those of a narrow tile may bring rows that it
    // ignores.
    struct Boxes {
        const tlf_tensor_map *map;
        int rows, count;

        DEVICE Boxes(const Params &p, int tokens) {
            int middles = (unsigned)(tokens + TLF_GEMM_MIDDLE_BOX - 1) / TLF_GEMM_MIDDLE_BOX;
            int size = tokens <= 2 * CHUNK && chunks_of(tokens) * CHUNK < p.box
                           ? 2
                           : middles * TLF_GEMM_MIDDLE_BOX < p.box;
            map = p.a_maps + size;
            rows = size == 0 ? p.box : size == 1 ? TLF_GEMM_MIDDLE_BOX : CHUNK;
            count = size == 0 ? 1 : size == 1 ? middles : chunks_of(tokens);
        }
    };

    DEVICE void copy_weights(uint32_t to, int half, const Half &units, Keep keep) const {
        if (Format::IN_UNITS && (half == 0 || units.bytes))
            copy_bytes(to + half * HALF_UNITS * Format::unit_bytes(p.halves[0]), units.at,
                       units.bytes, ring.full(), keep);
        if (!Format::IN_UNITS && p.codes_aligned)
            copy_box(to + half * RAW_HALF_BYTES, p.code_maps[half], ring.full(),
                     t.step * (TLF_UNIT_K / 2), first_row(p, t, half),
                     p.halves[half].data_batch_stride ? t.l : 0);
    }

    DEVICE void copy_tokens(uint32_t to, const Boxes &boxes, int row, int l) const {
#pragma unroll
        for (int strip = 0; strip < S::STRIPS; strip++)
            copy_box(to + strip * p.ring.strip_bytes, *boxes.map, ring.full(),
                     t.step * TLF_UNIT_K + 64 * strip, row, l);
    }

    DEVICE void load_tile(bool waits) {
        Half halves[2] = {{p, t, 0, t.step}, {p, t, 1, t.step}};
        if (!p.gated) { // the halves are adjacent
            halves[0].bytes += halves[1].bytes;
            halves[1].bytes = 0;
        }
        Boxes boxes(p, t.tokens);
        int bytes = boxes.count * boxes.rows * 128 * S::STRIPS +
                    (Format::IN_UNITS ? halves[0].bytes + halves[1].bytes
                                      : p.codes_aligned * 2 * RAW_HALF_BYTES);
        int l = p.a_batched ? t.l : 0;
        Keep keep = p.streams ? Keep::BRIEFLY : Keep::NORMAL;
        if (waits) {
            wait_for_cluster(p);
            wait_for_prior_grid();
        }
#pragma unroll 1
        for (; t.step < t.end_step; t.step++, ring.advance(p.ring.stages)) {
            uint32_t stage = S::stage_at(p, ring.stage), weights = S::weights_at(p, ring.stage);
            ring.wait_empty();
            if (elect_one()) {
                fence_async_proxy(); // consumers read the weights with ordinary loads
                barrier_expect(ring.full(), bytes);
                copy_weights(weights, 0, halves[0], keep);
                copy_weights(weights, 1, halves[1], keep);
                copy_tokens(stage, boxes, t.token, l);
#pragma unroll 1
                for (int i = 1; i < boxes.count; i++)
                    copy_tokens(stage + i * boxes.rows * 128, boxes, t.token + i * boxes.rows, l);
            }
            halves[0].at += p.unit_step_bytes;
            halves[1].at += p.unit_step_bytes;
        }
#pragma unroll 1
        for (int i = output_stages(p, t); i > 0; i--, ring.advance(p.ring.stages)) {
            ring.wait_empty();
            barrier_arrive_for_warp_if(true, ring.full());
        }
    }

    // A first tile that depends on no memory always exists. All that can be worked out about it
    // comes ahead of the waits for other warps, blocks and kernels.
    DEVICE void run() {
        bool early = knows_tiles(p);
        if (!early) {
            S::meet(p);
            wait_for_cluster(p);
            wait_for_prior_grid();
        }
        Schedule schedule(p);
        typename S::Tiles tiles = S::tiles();
#pragma unroll 1
        for (int round = 0;; round++, tiles.advance()) {
            bool found =
                schedule.find(p, p.counter ? draw_number(p.counter) : schedule.dealt(p, round), t);
            if (early && round == 0)
                S::meet(p);
            t.tokens = found ? t.tokens : 0;
            tiles.wait_empty();
            if (elect_one())
                S::publish(tiles, t);
            if (!found)
                break;
            load_tile(early && round == 0);
        }
    }
};

// While the kernel ahead is still ending, L2 can already fetch the first weights: it stays coherent
// even if that kernel writes them. More steps would hold up the copies that follow.
template <class S>
DEVICE void prefetch_first_weights(const Params &p) {
    constexpr int STEPS = 2;
    if (!knows_tiles(p))
        return;
    Schedule schedule(p);
    Tile t;
    if (!schedule.find(p, schedule.dealt(p, 0), t))
        return;
    int step = t.step + lane_index() / 2;
    Units<typename S::Format, S::ROWS> units(p, t, lane_index() % 2, step);
    if (step < min(t.end_step, t.step + STEPS) && units.bytes)
        prefetch_bytes(units.at, units.bytes);
}

template <class S>
DEVICE void load_raw_rest(const Params &p) {
    Stages ring = S::stages();
    typename S::Tiles tiles = S::tiles();
#pragma unroll 1
    for (Tile t; S::await(tiles, t); tiles.advance()) {
        tiles.release();
#pragma unroll 1
        for (; t.step < t.end_step + output_stages(p, t); t.step++, ring.advance(p.ring.stages)) {
            ring.wait_empty();
            if (t.step < t.end_step)
                RawRest<S::ROWS, 32>::copy(p, t, t.step, S::weights_at(p, ring.stage));
            barrier_arrive_after_copies(ring.full());
            barrier_arrive_for_warp_if(true, ring.full());
        }
    }
    wait_for_copies();
}
