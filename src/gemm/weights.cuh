// One step of a tile's weights on its way to shared memory, where it lies as two halves.
//
// A half holds prepacked units, or else 64 bytes of codes for each row and then 8 of scales.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "gemm/schedule.cuh"
#include "quant/nvfp4.cuh"
#include "quant/nvfp4_codes.h"

DEVICE int first_row(const Params &p, const Tile &t, int half) {
    return t.column + half * p.half_offset;
}

// THREADS consecutive threads, from a multiple of that number, fetch raw weights together.
template <class Format, int ROWS, int THREADS>
struct WeightTile {
    static constexpr int HALF_ROWS = ROWS / 2;
    static constexpr int HALF_BYTES = HALF_ROWS / TLF_UNIT_ROWS * Format::UNIT_BYTES;
    static constexpr int RAW_CODE_BYTES = HALF_ROWS * 64;

    static DEVICE unsigned thread() { return threadIdx.x % THREADS; }

    // The units of a half that exist. The rest of its stage keeps old bytes, for rows never stored.
    struct Units {
        const uint8_t *at;
        uint32_t bytes;

        DEVICE Units(const Params &p, const Tile &t, int half, int step) {
            const tlf_nvfp4_matrix &m = p.halves[half];
            int row = first_row(p, t, half);
            at = m.data + t.l * m.data_batch_stride + tlf_unit_offset(p.n, row, step * TLF_UNIT_K);
            bytes = (unsigned)(min(max(p.n - row, 0), HALF_ROWS) + TLF_UNIT_ROWS - 1) /
                    TLF_UNIT_ROWS * Format::UNIT_BYTES;
        }
    };

    // One thread's part in fetching raw scales four at a time: a word of one row in every pass.
    struct ScaleWords {
        static constexpr int PASS_ROWS = THREADS / 2;
        static constexpr int PER_HALF = (HALF_ROWS + PASS_ROWS - 1) / PASS_ROWS;
        const uint8_t *next[2][PER_HALF];

        // Rows past the matrix repeat its last, and are never stored.
        DEVICE ScaleWords(const Params &p, const Tile &t) {
#pragma unroll
            for (int i = 0; i < 2 * PER_HALF; i++) {
                int row = first_row(p, t, i % 2) + i / 2 * PASS_ROWS + thread() / 2;
                next[i % 2][i / 2] = tlf_nvfp4_raw_scale_at(
                    &p.halves[i % 2], t.l, min(row, p.n - 1), t.step * 8 + thread() % 2 * 4);
            }
        }

        DEVICE void copy(const Params &p, int step, uint32_t to) {
            bool inside = step * TLF_UNIT_K + (int)thread() % 2 * 64 < p.halves[0].k;
#pragma unroll
            for (int i = 0; i < 2 * PER_HALF; i++) {
                int half = i % 2, word = i / 2 * THREADS + thread();
                if (HALF_ROWS % PASS_ROWS == 0 || word < 2 * HALF_ROWS)
                    copy_word(to + half * HALF_BYTES + RAW_CODE_BYTES + 4 * word, next[half][i / 2],
                              inside);
                next[half][i / 2] += p.halves[half].layout == TLF_NVFP4_PLAIN ? 8 : 1024;
            }
        }
    };

    // Whatever of a raw half is too ill aligned for the faster ways. Outside the matrix are zeros.
    static DEVICE void gather_bytes(const Params &p, const Tile &t, int step, int half,
                                    uint32_t to) {
        const tlf_nvfp4_matrix &m = p.halves[half];
#pragma unroll 1
        for (int i = thread(); i < 8 * HALF_ROWS; i += THREADS) {
            int r = first_row(p, t, half) + i / 8, block = step * 8 + i % 8;
            bool inside = r < p.n && block * TLF_NVFP4_BLOCK < m.k;
            if (!p.scales_by_word)
                store_shared8(to + RAW_CODE_BYTES + i,
                              inside ? *tlf_nvfp4_raw_scale_at(&m, t.l, r, block) : 0);
            if (!p.codes_aligned) {
                const uint8_t *at = m.data + t.l * m.data_batch_stride + r * m.data_row_stride;
                uint64_t codes = inside ? tlf_load_bytes8(at + block * 8) : 0;
                store_shared32(to + 8 * i, codes);
                store_shared32(to + 8 * i + 4, codes >> 32);
            }
        }
    }

    // All of a raw step but its aligned codes, which each kernel copies in its own way. Steps must
    // come in order, from the one that `words` began at.
    static DEVICE void copy_raw_rest(const Params &p, const Tile &t, int step, ScaleWords &words,
                                     uint32_t to) {
        if (p.scales_by_word)
            words.copy(p, step, to);
        if (!p.scales_by_word || !p.codes_aligned) {
#pragma unroll 1
            for (int half = 0; half < 2; half++)
                gather_bytes(p, t, step, half, to + half * HALF_BYTES);
        }
    }
};
