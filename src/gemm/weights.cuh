// One step of a tile's weights on its way to shared memory. There it lies as prepacked units, or
// else as 64 bytes of codes for each row and then 8 of scales. The first half's rows come first.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "gemm/formats.cuh"
#include "gemm/schedule.cuh"
#include "quant/nvfp4_codes.h"

// The prepacked unit that holds a row of one half.
template <class Format>
DEVICE const uint8_t *unit_at(const Params &p, const Tile &t, int half, int row, int step) {
    const tlf_packed &m = p.halves[half];
    return m.data + t.l * m.data_batch_stride + step * p.unit_step_bytes +
           (int64_t)(row / TLF_UNIT_ROWS) * Format::unit_bytes(m);
}

// Of those of `count` rows that exist, in one step.
template <class Format>
DEVICE uint32_t unit_bytes_of(const Params &p, int half, int row, int count) {
    return (unsigned)(min(max(p.n - row, 0), count) + TLF_UNIT_ROWS - 1) / TLF_UNIT_ROWS *
           Format::unit_bytes(p.halves[half]);
}

// Those of a half's units that exist. The rest of its stage keeps old bytes, for rows never stored.
template <class Format, int ROWS>
struct Units {
    const uint8_t *at;
    uint32_t bytes;

    DEVICE Units(const Params &p, const Tile &t, int half, int step) {
        int row = first_row(p, t, half);
        at = unit_at<Format>(p, t, half, row, step);
        bytes = unit_bytes_of<Format>(p, half, row, ROWS / 2);
    }
};

// All of a raw step but its aligned codes, which each kernel copies in its own way. THREADS
// consecutive threads, from a multiple of that number, do this together.
template <int ROWS, int THREADS>
struct RawRest {
    static constexpr int HALF_ROWS = ROWS / 2, SCALES_AT = ROWS * 64;

    static DEVICE unsigned thread() { return threadIdx.x % THREADS; }

    // Rows past the matrix repeat its last, and are never stored.
    static DEVICE void copy_scale_words(const Params &p, const Tile &t, int step, int half,
                                        uint32_t to) {
        int block = step * 8 + thread() % 2 * 4;
#pragma unroll
        for (int pass = 0; pass < HALF_ROWS; pass += THREADS / 2) {
            int row = pass + thread() / 2;
            if (HALF_ROWS % (THREADS / 2) == 0 || row < HALF_ROWS)
                copy_word(to + SCALES_AT + (half * HALF_ROWS + pass) * 8 + 4 * thread(),
                          tlf_nvfp4_raw_scale_at(&p.halves[half], t.l,
                                                 min(first_row(p, t, half) + row, p.n - 1), block),
                          block * TLF_NVFP4_BLOCK < p.halves[0].k);
        }
    }

    // Whatever is too ill aligned for the faster ways. Outside the matrix are zeros.
    static DEVICE void gather_bytes(const Params &p, const Tile &t, int step, int half,
                                    uint32_t to) {
        const tlf_packed &m = p.halves[half];
#pragma unroll 1
        for (int i = thread(); i < 8 * HALF_ROWS; i += THREADS) {
            int r = first_row(p, t, half) + i / 8, block = step * 8 + i % 8,
                place = half * 8 * HALF_ROWS + i;
            bool inside = r < p.n && block * TLF_NVFP4_BLOCK < m.k;
            if (!p.scales_by_word)
                store_shared8(to + SCALES_AT + place,
                              inside ? *tlf_nvfp4_raw_scale_at(&m, t.l, r, block) : 0);
            if (!p.codes_aligned) {
                const uint8_t *at = m.data + t.l * m.data_batch_stride + r * m.data_row_stride;
                uint64_t codes = inside ? tlf_load_bytes8(at + block * 8) : 0;
                store_shared32(to + 8 * place, codes);
                store_shared32(to + 8 * place + 4, codes >> 32);
            }
        }
    }

    static DEVICE void gather_unaligned(const Params &p, const Tile &t, int step, uint32_t to) {
#pragma unroll 1
        for (int half = 0; half < 2 && !(p.scales_by_word && p.codes_aligned); half++)
            gather_bytes(p, t, step, half, to);
    }

    static DEVICE void copy(const Params &p, const Tile &t, int step, uint32_t to) {
        if (p.scales_by_word) {
            copy_scale_words(p, t, step, 0, to);
            copy_scale_words(p, t, step, 1, to);
        }
        gather_unaligned(p, t, step, to);
    }
};
