// What the kernels on FP4 tensor cores share: a ring's stages, the thread that fills them, and the
// way from sums to results.
//
// A stage holds the swizzled codes of both halves of the weights and of the tokens, and then a tile
// of scales for each of the three and each slice.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ring.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/fp4/params.h"

// A half that lies past the weights has no scales to load, so it repeats the first.
DEVICE int first_row_loaded(const Params &p, const Tile &t, int operand) {
    if (operand == TLF_FP4_A)
        return t.token;
    return first_row(p, t, operand) < p.n ? first_row(p, t, operand) : t.column;
}

// The rows in an operand's tile of scales that come before its first: 0 or 64.
DEVICE int scale_rows_skipped(const tlf_fp4_params &p, const Tile &t, int operand) {
    return first_row_loaded(p.gemm, t, operand) & ((1 << p.operands[operand].start_bits) - 1);
}

// The rows past the last group have none.
DEVICE int slices_of(const tlf_fp4_params &p, const Tile &t) {
    return t.l < p.gemm.batch ? p.slices : 0;
}

template <int ROWS, int DEPTH, int STAGES>
struct Fp4Stages {
    static constexpr int LINE_BYTES = DEPTH / 2, SLICES = DEPTH / TLF_FP4_SLICE;
    static constexpr int HALF_BYTES = ROWS / 2 * LINE_BYTES;
    static constexpr int SCALES_AT = (ROWS + TLF_FP4_TOKENS) * LINE_BYTES;
    static constexpr int BYTES = TLF_FP4_STAGE_BYTES(ROWS, DEPTH);
    static constexpr int RING_END = STAGES * BYTES + Ring<STAGES>::BYTES;
    static_assert(BYTES % 1024 == 0 && HALF_BYTES % 1024 == 0, "the swizzle spans 1024 bytes");
    static_assert(RING_END <= TLF_FP4_SHARED_BYTES(ROWS, DEPTH, STAGES), "the barriers fit");

    static DEVICE Ring<STAGES> ring() { return Ring<STAGES>(shared_base() + STAGES * BYTES); }

    static DEVICE uint32_t codes_at(int stage, int operand) {
        return shared_base() + stage * BYTES + operand * HALF_BYTES;
    }

    static DEVICE uint32_t scales_at(int stage, int operand, int slice) {
        return shared_base() + stage * BYTES + SCALES_AT +
               (operand * SLICES + slice) * TLF_SCALE_TILE_BYTES;
    }

    static DEVICE void load_operand(const tlf_fp4_params &p, const Tile &t, int operand,
                                    const Ring<STAGES> &ring, int first, int slices) {
        const tlf_fp4_operand &x = p.operands[operand];
        int row = first_row_loaded(p.gemm, t, operand);
        copy_box(codes_at(ring.stage, operand),
                 operand == TLF_FP4_A ? p.gemm.a_maps[0] : p.gemm.code_maps[operand], ring.full(),
                 first * (TLF_FP4_SLICE / 2), row, x.batched ? t.l : 0);
        const uint8_t *from = x.scales + t.l * x.batch_stride +
                              (row >> x.start_bits) * x.start_stride + first * x.slice_stride;
        int together = x.slice_stride == TLF_SCALE_TILE_BYTES ? slices : 1;
#pragma unroll 1
        for (int i = 0; i < slices; i += together)
            copy_bytes(scales_at(ring.stage, operand, i), from + i * x.slice_stride,
                       together * TLF_SCALE_TILE_BYTES, ring.full());
    }

    // One thread does this. A box counts in full, also where it leaves its matrix.
    static DEVICE void load(const tlf_fp4_params &p, const Tile &t) {
        Ring<STAGES> stages = ring();
#pragma unroll 1
        for (int first = 0; first < slices_of(p, t); first += SLICES, stages.advance()) {
            int slices = min(p.slices - first, SLICES);
            stages.wait_empty();
            barrier_expect(stages.full(), (ROWS + p.gemm.box) * LINE_BYTES +
                                              TLF_FP4_OPERANDS * slices * TLF_SCALE_TILE_BYTES);
#pragma unroll
            for (int operand = 0; operand < TLF_FP4_OPERANDS; operand++)
                load_operand(p, t, operand, stages, first, slices);
        }
    }
};

// The terms of a warp's eight rows in each half, from `row` on, and the way to store their sums.
class Fp4Rows {
    struct AsGiven {
        static constexpr float DECODED_TO_TRUE = 1;
        static DEVICE float row_scale(const tlf_packed &, int, int) { return 1; }
    };

    int row;
    RowTerms terms[2];

  public:
    DEVICE Fp4Rows(const Params &p, const Tile &t, int first)
        : row(first), terms{terms_of<AsGiven>(p, t, 0, first + lane_index() / 4),
                            terms_of<AsGiven>(p, t, 1, first + lane_index() / 4)} {}

    // `sums` are those of the tile's tokens from `token` on. A 4-bit a has no scales for its rows.
    template <int COUNT>
    DEVICE void finish(const Params &p, Tile t, int token, float (&sums)[COUNT]) const {
        t.token += token;
        t.tokens = min(t.tokens - token, 2 * COUNT);
        uint32_t chunks = (1 << chunks_of(t.tokens)) - 1;
        finish_sums(
            p, chunks, terms,
            [](int) {
                return float2{1, 1};
            },
            sums);
        if (p.out_by_16_bytes)
            store_pieces(p, t, chunks, row, sums);
        else
            store_elements(p, t, chunks, t.column + row + lane_index() / 4, p.half_offset, sums);
    }
};
