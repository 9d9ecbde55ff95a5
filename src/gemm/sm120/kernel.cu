// NVFP4 by NVFP4 on the block-scaled mma.sync of sm_120: plain, gated and grouped, a block to a
// tile.
//
// As elsewhere it computes the transpose. One thread of the last warp loads. Each other warp has
// eight rows of both halves of the weights as the 16 of its products, and all of the tile's tokens.
#include "core/family.h"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma_fp4.cuh"
#include "cuda/swizzle.cuh"
#include "gemm/fp4/tile.cuh"
#include "gemm/sm120/layout.h"

template <int ROWS, int DEPTH, int STAGES>
struct Gemm {
    using Stages = Fp4Stages<ROWS, DEPTH, STAGES>;
    static constexpr int THREADS = TLF_GEMM_SM120_THREADS(ROWS), BLOCKS_PER_SM = 1;
    static constexpr int LOADER = ROWS / 16, LINE_BYTES = Stages::LINE_BYTES;
    static_assert(TLF_FP4_SHARED_BYTES(ROWS, DEPTH, STAGES) <= TLF_SHARED_BYTES_sm120, "it fits");

    using Sums = float[TLF_FP4_TOKENS / 2];

    // What a thread reads of the first slice, as offsets from the first operand's in a stage.
    struct Place {
        uint32_t weights, tokens, weight_scales, token_scales;

        static DEVICE uint32_t codes(int operand, int row, int piece) {
            return operand * Stages::HALF_BYTES +
                   swizzled(row * LINE_BYTES + 16 * piece, LINE_BYTES);
        }

        static DEVICE uint32_t scales(const tlf_fp4_params &p, const Tile &t, int operand,
                                      int row) {
            row += scale_rows_skipped(p, t, operand);
            return operand * Stages::SLICES * TLF_SCALE_TILE_BYTES +
                   row % TLF_SCALE_TILE_LINES * TLF_SCALE_LINE_BYTES +
                   row / TLF_SCALE_TILE_LINES * 4;
        }

        DEVICE Place(const tlf_fp4_params &p, const Tile &t, int warp) {
            int lane = lane_index(), matrix = lane / 8;
            weights = codes(matrix % 2, 8 * warp + lane % 8, matrix / 2);
            tokens = codes(TLF_FP4_A, matrix / 2 * 8 + lane % 8, matrix % 2);
            weight_scales = scales(p, t, lane % 2, 8 * warp + lane / 4);
            token_scales = scales(p, t, TLF_FP4_A, lane / 4);
        }
    };

    // A line of scales serves tokens 32 apart, so one load gives those of two products.
    template <int WIDTH>
    static DEVICE void multiply_slice(const Place &place, int stage, int slice, Sums &sums) {
        uint32_t codes = Stages::codes_at(stage, 0), scales = Stages::scales_at(stage, 0, slice);
        uint32_t weights[4], weight_scales = load_shared32(scales + place.weight_scales);
        load_matrices<false>(weights, codes + (place.weights ^ 32 * slice));
        uint2 token_scales[4];
#pragma unroll
        for (int chunk = 0; chunk < WIDTH / CHUNK; chunk++) {
            uint32_t tokens[4];
            load_matrices<false>(tokens,
                                 codes + (place.tokens ^ 32 * slice) + chunk * CHUNK * LINE_BYTES);
#pragma unroll
            for (int j = 2 * chunk; j < 2 * chunk + 2; j++) {
                uint2 &pair = token_scales[j % 4];
                if (j / 4 % 2 == 0)
                    pair = load_shared64(scales + place.token_scales +
                                         j % 4 * 8 * TLF_SCALE_LINE_BYTES + j / 8 * 8);
                mma_16x8x64(sums + 4 * j, weights, tokens[j % 2 * 2], tokens[j % 2 * 2 + 1],
                            weight_scales, j / 4 % 2 ? pair.y : pair.x);
            }
        }
    }

    // Tokens past the tile's are old bytes, for sums that are never stored.
    template <int WIDTH>
    static DEVICE void multiply(const Place &place, int slices, Sums &sums) {
        Ring<STAGES> ring = Stages::ring();
#pragma unroll 1
        for (int first = 0; first < slices; first += Stages::SLICES, ring.advance()) {
            ring.wait_full();
            __syncwarp();
#pragma unroll
            for (int slice = 0; slice < Stages::SLICES; slice++)
                if (slice == 0 || first + slice < slices)
                    multiply_slice<WIDTH>(place, ring.stage, slice, sums);
            fence_async_proxy();
            ring.release();
        }
    }

    static DEVICE void run(const tlf_fp4_params &p) {
        Tile t;
        if (!Schedule(p.gemm).find(p.gemm, blockIdx.x, t))
            return;
        int warp = warp_index();
        if (warp == LOADER) {
            Stages::ring().init(1, LOADER);
            barrier_init_fence();
        }
        __syncthreads();
        if (warp == LOADER) {
            if (elect_one())
                Stages::load(p, t);
            return;
        }
        Place place(p, t, warp);
        Fp4Rows rows(p.gemm, t, 8 * warp);
        Sums sums = {};
        if (t.tokens <= 32)
            multiply<32>(place, slices_of(p, t), sums);
        else if (t.tokens <= 64)
            multiply<64>(place, slices_of(p, t), sums);
        else
            multiply<TLF_FP4_TOKENS>(place, slices_of(p, t), sums);
        rows.finish(p.gemm, t, 0, sums);
    }
};

#define VARIANT(rows, depth, stages)                                                               \
    TLF_KERNEL(gemm_sm120_t128_r##rows##_fp4, tlf_fp4_params, Gemm<rows, depth, stages>)
#include "gemm/sm120/variants.def"
