// NVFP4 by NVFP4 on the tensor cores of sm_100: plain, gated and grouped, a block to a tile.
//
// As elsewhere it computes the transpose. Each half of the weights is the 128 rows of a product,
// and both multiply one copy of the tokens. A product is only as wide as the tile's tokens.
//
// One thread of warp 4 loads. One of warp 5 copies scales to tensor memory and starts the products.
// Warps 0 to 3 then each finish 32 rows of both halves.
//
// Tensor memory: each half's sums, then each stage's scales. A copy is not ordered after an earlier
// product, so it may only overwrite the scales of a stage that a commit has freed.
#include "core/family.h"
#include "cuda/ptx/tcgen05.cuh"
#include "gemm/fp4/tile.cuh"
#include "gemm/sm100/layout.h"

template <int ROWS, int DEPTH, int STAGES>
struct Gemm {
    using Stages = Fp4Stages<ROWS, DEPTH, STAGES>;
    static_assert(ROWS == 256 && Stages::LINE_BYTES == 128, "the descriptors say so");

    static constexpr int THREADS = TLF_GEMM_SM100_THREADS, BLOCKS_PER_SM = 1;
    static constexpr int LOADER = 4, MULTIPLIER = 5;

    static constexpr int SUMMED_AT = Stages::RING_END, SLOT_AT = SUMMED_AT + 8;
    static constexpr int BYTES = TLF_FP4_SHARED_BYTES(ROWS, DEPTH, STAGES);
    static_assert(SLOT_AT + 4 <= BYTES && BYTES <= TLF_SHARED_BYTES_sm100, "everything fits");

    static constexpr int COLUMNS = 512, TILE_COLUMNS = 4, SCALES_COLUMN = 2 * TLF_FP4_TOKENS;
    static constexpr int SLICE_COLUMNS = TLF_FP4_OPERANDS * TILE_COLUMNS;
    static_assert(SCALES_COLUMN + STAGES * Stages::SLICES * SLICE_COLUMNS <= COLUMNS, "they fit");

    static DEVICE void meet() {
        __syncwarp();
        tensor_fence_before_sync();
        named_sync(1, THREADS);
        tensor_fence_after_sync();
    }

    static DEVICE void multiply_slice(uint32_t memory, int stage, int slice, uint32_t product,
                                      int skipped_columns, bool adds) {
        uint32_t scales = memory + SCALES_COLUMN + (stage * Stages::SLICES + slice) * SLICE_COLUMNS;
        auto codes = [&](int operand) {
            return tlf_sm100_codes(Stages::codes_at(stage, operand) + slice * TLF_FP4_SLICE / 2);
        };
#pragma unroll
        for (int operand = 0; operand < TLF_FP4_OPERANDS; operand++)
            tensor_copy_scales(scales + operand * TILE_COLUMNS,
                               tlf_sm100_scales(Stages::scales_at(stage, operand, slice)));
#pragma unroll
        for (int half = 0; half < 2; half++)
            tensor_multiply(memory + half * TLF_FP4_TOKENS, codes(half), codes(TLF_FP4_A), product,
                            scales + half * TILE_COLUMNS,
                            scales + TLF_FP4_A * TILE_COLUMNS + skipped_columns, adds);
    }

    // A stage is freed only if it will be filled again, so no arrival can outlive the block.
    static DEVICE void multiply(const tlf_fp4_params &p, const Tile &t, uint32_t memory) {
        uint32_t product = tlf_sm100_product(chunks_of(t.tokens) * CHUNK);
        int skipped_columns = scale_rows_skipped(p, t, TLF_FP4_A) / TLF_SCALE_TILE_LINES;
        Ring<STAGES> ring = Stages::ring();
#pragma unroll 1
        for (int first = 0; first < p.slices; first += Stages::SLICES, ring.advance()) {
            ring.wait_full();
            tensor_fence_after_sync();
#pragma unroll
            for (int slice = 0; slice < Stages::SLICES; slice++)
                if (first + slice < p.slices)
                    multiply_slice(memory, ring.stage, slice, product, skipped_columns,
                                   first + slice > 0);
            if (first + STAGES * Stages::SLICES < p.slices)
                tensor_commit(ring.empty());
        }
        tensor_commit(shared_base() + SUMMED_AT);
    }

    // One load gives a thread rows g and g + 8 of one half. The epilogue takes one row of both.
    static DEVICE void finish_rows(const Params &p, const Tile &t, uint32_t from, bool summed,
                                   const Fp4Rows *rows) {
#pragma unroll 1
        for (int token = 0; token < t.tokens; token += CHUNK) {
            float halves[2][CHUNK_SUMS] = {};
            __syncwarp();
            if (summed) {
                tensor_load(halves[0], from + token);
                tensor_load(halves[1], from + token + TLF_FP4_TOKENS);
                tensor_wait_for(halves);
            }
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float sums[CHUNK_SUMS];
#pragma unroll
                for (int i = 0; i < CHUNK_SUMS; i++)
                    sums[i] = halves[i / 2 % 2][i / 4 * 4 + 2 * h + i % 2];
                rows[h].finish(p, t, token, sums);
            }
        }
    }

    static DEVICE void finish(const Params &p, const Tile &t, int warp, uint32_t memory,
                              bool summed) {
        int row = 32 * warp;
        const Fp4Rows rows[] = {{p, t, row}, {p, t, row + 8}, {p, t, row + 16}, {p, t, row + 24}};
        if (summed) {
            barrier_wait(shared_base() + SUMMED_AT, 0);
            tensor_fence_after_sync();
        }
        finish_rows(p, t, memory + (row << 16), summed, rows);
        finish_rows(p, t, memory + ((row + 16) << 16), summed, rows + 2);
    }

    static DEVICE void run(const tlf_fp4_params &p) {
        Tile t;
        if (!Schedule(p.gemm).find(p.gemm, blockIdx.x, t))
            return;
        int warp = warp_index();
        if (warp == LOADER) {
            Stages::ring().init(1, 1);
            if (elect_one())
                barrier_init(shared_base() + SUMMED_AT, 1);
            barrier_init_fence();
        }
        if (warp == MULTIPLIER)
            tensor_allocate(shared_base() + SLOT_AT, COLUMNS);
        meet();
        uint32_t memory = warp_uniform(load_shared32(shared_base() + SLOT_AT));
        bool summed = slices_of(p, t) > 0;
        if (warp < LOADER)
            finish(p.gemm, t, warp, memory, summed);
        else if (summed && elect_one())
            warp == LOADER ? Stages::load(p, t) : multiply(p, t, memory);
        meet();
        if (warp == MULTIPLIER)
            tensor_free(memory, COLUMNS);
    }
};

#define VARIANT(rows, depth, stages)                                                               \
    TLF_KERNEL(gemm_sm100_t128_r##rows##_fp4, tlf_fp4_params, Gemm<rows, depth, stages>)
#include "gemm/sm100/variants.def"
