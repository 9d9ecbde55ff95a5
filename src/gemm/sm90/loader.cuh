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
    Tile t = {};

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

    // Once its stages are free, each block of the cluster is told where this one's inbox lies.
    DEVICE void open_inbox() {
        uint32_t place = ring.stage * p.ring.stage_bytes;
        uint32_t barrier = shared_base() + S::PLACES_BARRIER_AT,
                 to = shared_base() + S::INBOX_PLACES_AT + 16 * cluster_rank();
#pragma unroll 1
        for (int i = inbox_stages(p, t); i > 0; i--, ring.advance(p.ring.stages))
            ring.wait_empty();
        if (elect_one())
            barrier_expect(barrier, 16 * p.splits.value);
        __syncwarp();
        release_shared_to_cluster();
        if (int rank = lane_index(); rank < p.splits.value)
            send_floats(in_block(rank, to), {__uint_as_float(place)}, in_block(rank, barrier));
        __syncwarp();
    }

    // What a tile's steps have in common.
    struct Copies {
        Half halves[2];
        Boxes boxes;
        int bytes;

        DEVICE Copies(const Params &p, const Tile &t)
            : halves{{p, t, 0, t.step}, {p, t, 1, t.step}}, boxes(p, t.tokens) {
            if (!p.gated) { // the halves are adjacent
                halves[0].bytes += halves[1].bytes;
                halves[1].bytes = 0;
            }
            bytes = boxes.count * boxes.rows * 128 * S::STRIPS +
                    (Format::IN_UNITS ? halves[0].bytes + halves[1].bytes
                                      : p.codes_aligned * 2 * RAW_HALF_BYTES);
        }
    };

    DEVICE void load_steps(Copies &copies, int end_step) {
        auto &[halves, boxes, bytes] = copies;
        int l = p.a_batched ? t.l : 0;
        Keep keep = p.streams ? Keep::BRIEFLY : Keep::NORMAL;
#pragma unroll 1
        for (; t.step < end_step; t.step++, ring.advance(p.ring.stages)) {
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
    }

    // If every block filled its ring at once, one that started late would queue behind them all. So
    // the first lap has only a few steps on their way at a time.
    DEVICE void load_tile(Copies &copies, bool waits) {
        constexpr int FIRST_STEPS = 2;
        int stop = waits ? min(t.step + FIRST_STEPS, t.end_step) : t.end_step;
        if (waits) {
            wait_for_cluster(p);
            wait_for_prior_grid();
        }
#pragma unroll 1
        for (;; stop = ring.parity ? t.end_step : stop + 1) {
            load_steps(copies, stop);
            if (stop == t.end_step)
                break;
            Stages earlier = ring;
            earlier.stage -= FIRST_STEPS;
            if (!ring.parity)
                earlier.wait_full();
        }
        if (inbox_stages(p, t))
            open_inbox();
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
            Copies copies(p, t);
            if (early && round == 0)
                S::meet(p);
            t.tokens = found ? t.tokens : 0;
            tiles.wait_empty();
            if (elect_one())
                S::publish(tiles, t);
            if (!found)
                break;
            load_tile(copies, early && round == 0);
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

// A tile's raw scales, four to a word. One warp must keep up with the consumers, so their addresses
// are worked out once. A lane has one word of a row in each 16, and rows past the matrix get zeros.
template <int ROWS>
struct ScaleWords {
    static constexpr int HALF_ROWS = ROWS / 2;
    const uint8_t *first[2];

    DEVICE ScaleWords(const Params &p, const Tile &t) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            first[half] = tlf_nvfp4_raw_scale_at(&p.halves[half], t.l,
                                                 first_row(p, t, half) + lane_index() / 2,
                                                 t.step * 8 + lane_index() % 2 * 4);
    }

    DEVICE void copy(const Params &p, const Tile &t, uint32_t to) {
        bool inside = t.step * TLF_UNIT_K + lane_index() % 2 * 64 < p.halves[0].k;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const tlf_packed &m = p.halves[half];
            bool plain = m.layout == TLF_PLAIN;
            int top = first_row(p, t, half), rows = inside ? p.n - top - lane_index() / 2 : 0;
            // Blocked scales interleave the four runs of 32 rows in each 128.
            int64_t down_16 = plain ? 16 * m.scale_row_stride : 256,
                    down_32 = plain ? 32 * m.scale_row_stride : 4,
                    into_next_128 = plain ? down_32 : (m.k + 63) / 64 * 512ll - 12;
            const uint8_t *at = first[half];
#pragma unroll
            for (int row = 0; row < HALF_ROWS; row += 32) {
                uint32_t word = to + 64 * ROWS + 8 * (half * HALF_ROWS + row) + 4 * lane_index();
                copy_word(word, at, row < rows);
                copy_word(word + 8 * 16, at + down_16, row + 16 < rows);
                at += 128 % HALF_ROWS && (top + row) % 128 == 96 ? into_next_128 : down_32;
            }
            first[half] += plain ? 8 : 1024;
        }
    }
};

template <class S>
DEVICE void load_raw_rest(const Params &p) {
    Stages ring = S::stages();
    typename S::Tiles tiles = S::tiles();
#pragma unroll 1
    for (Tile t; S::await(tiles, t); tiles.advance()) {
        barrier_arrive(tiles.empty());
        ScaleWords<S::ROWS> words(p, t);
#pragma unroll 1
        for (; t.step < t.end_step + output_stages(p, t); t.step++, ring.advance(p.ring.stages)) {
            if (t.step == t.end_step)
                pass_inbox(p, t, ring);
            uint32_t to = S::weights_at(p, ring.stage);
            ring.wait_empty();
            if (t.step < t.end_step) {
                if (p.scales_by_word)
                    words.copy(p, t, to);
                RawRest<S::ROWS, 32>::gather_unaligned(p, t, t.step, to);
            }
            barrier_arrive_after_copies(ring.full());
            barrier_arrive_for_warp_if(true, ring.full());
        }
    }
    wait_for_copies();
}
