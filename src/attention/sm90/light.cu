// Attention over an e4m3 cache for tiles of up to 16 rows, where reading the keys is all the work.
//
// Each warp takes its own keys of every block through a ring of its own, and keeps its own softmax,
// so the warps meet only at the tile's end. Bytes are widened in registers, on their way to
// mma.sync: K to fp16, which takes one instruction for two, and V to the type of the weights. They
// come through ldmatrix as if in pairs, which permutes the dims: Q is read in the same order, and
// the merge puts the output's columns back. One kernel serves every type of q.
#include "attention/logits.cuh"
#include "attention/schedule.cuh"
#include "attention/sm90/light_load.cuh"
#include "attention/sm90/light_merge.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"

template <int DIM, int BLOCK_KEYS, int STAGES, int BLOCKS>
struct LightAttention {
    static constexpr int WARPS = TLF_LIGHT_WARPS, KEYS = BLOCK_KEYS / WARPS;
    static constexpr int THREADS = 32 * WARPS, BLOCKS_PER_SM = BLOCKS;
    static constexpr int WARP_BYTES = TLF_LIGHT_WARP_BYTES(DIM, BLOCK_KEYS, STAGES);

    using Loader = WarpLoader<DIM, KEYS, WARPS>;
    using Merge = LightMerge<DIM, WARPS, WARP_BYTES>;
    static constexpr int STAGE_BYTES = 2 * Loader::K_BYTES, RING_BYTES = STAGES * STAGE_BYTES;
    static_assert(TLF_LIGHT_TILE_ROWS * Merge::ROW_BYTES <= WARP_BYTES, "a warp's rows fit");

    // Gives `use` each 16 dims of each 16 keys, as the matrices of the first and the last 8 keys.
    template <bool TRANSPOSE, class Use>
    static DEVICE void walk_bytes(uint32_t tile, Use use) {
        uint32_t own = Loader::piece_at(lane_index() % 16, lane_index() / 16);
#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            uint32_t m[DIM / 32][4];
#pragma unroll
            for (int i = 0; i < DIM / 32; i++)
                load_matrices<TRANSPOSE>(m[i], tile + (own ^ 32 * i) + group * 16 * DIM);
#pragma unroll
            for (int slice = 0; slice < DIM / 16; slice++)
                use(group, slice, m[slice / 2][slice % 2 * 2], m[slice / 2][slice % 2 * 2 + 1]);
        }
    }

    struct Warp {
        const Params &p;
        const Tile &t;
        Queries<DIM> q;
        Softmax<true> softmax;
        float o[DIM / 2] = {};

        template <class T>
        DEVICE void add_values(float (&s)[KEYS / 2], uint32_t values) {
            uint32_t weights[KEYS / 4];
            softmax.template absorb<T>(p, s, weights, o, false);
            // A lane gets two dims of one key and then of the next, and needs two keys of one dim.
            walk_bytes<true>(values, [&](int group, int slice, uint32_t first, uint32_t last) {
                uint2 x = widen_four<T>(__byte_perm(first, 0, 0x3120));
                uint2 y = widen_four<T>(__byte_perm(last, 0, 0x3120));
                mma_16x8x16<T>(o + 8 * slice, weights + 4 * group, x.x, y.x);
                mma_16x8x16<T>(o + 8 * slice + 4, weights + 4 * group, x.y, y.y);
            });
        }

        DEVICE void absorb(int key, uint32_t stage) {
            float s[KEYS / 2] = {};
            walk_bytes<false>(stage, [&](int group, int slice, uint32_t first, uint32_t last) {
                uint2 x = widen_four<f16>(first), y = widen_four<f16>(last);
                mma_16x8x16<f16>(s + 8 * group, q.slices[slice], x.x, x.y);
                mma_16x8x16<f16>(s + 8 * group + 4, q.slices[slice], y.x, y.y);
            });
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                s[i] *= q.factors[i / 2 % 2];
            // No mask is served, and clearing the bit drops its code.
            finish_logits<f16, true>(
                p, softmax, [&] { return t; }, lane_index() / 4, key & ~MASKED, t.clear_first,
                t.clear_end, s);
            // Under a bf16 q, weights that are too small for fp16 still count.
            p.q_dtype == TLF_BF16 ? add_values<bf16>(s, stage + Loader::K_BYTES)
                                  : add_values<f16>(s, stage + Loader::K_BYTES);
        }

        DEVICE void run(int warp) {
            uint32_t ring = shared_base() + warp * WARP_BYTES;
            Loader loader(p, t, warp, ring + RING_BYTES);
            q.load(p, t);
            float2 scales = scales_of(p, t);
#pragma unroll 1
            for (int step = 0; step < STAGES; step++) {
                __syncwarp();
                loader.load(step, ring + step * STAGE_BYTES);
            }
            q.convert(p, t);
            softmax.set(p, scales);
#pragma unroll 1
            for (int step = 0, at = 0; step < t.blocks; step++) {
                async_wait<STAGES - 1>();
                __syncwarp();
                absorb(loader.key_of(step), ring + at);
                __syncwarp();
                loader.load(step + STAGES, ring + at);
                at = at == RING_BYTES - STAGE_BYTES ? 0 : at + STAGE_BYTES;
            }
            Merge merge = {p, t};
            merge.leave(warp, softmax, o);
            __syncthreads();
            merge.run();
        }
    };

    static DEVICE void run(const Params &p) {
        int warp = warp_index();
        warm_params<offsetof(Params, batch), WARPS>(p, warp);
        if (p.cluster > 1)
            Merge::open_inbox();
        wait_for_prior_grid();
        release_next_grid();
        Schedule<true, false> schedule(p);
#pragma unroll 1
        for (Tile t = {}; schedule.next(p, t);) {
            Warp{p, t}.run(warp);
            __syncthreads(); // before the next tile's loads
        }
    }
};

#define LIGHT_VARIANT(dim, keys, stages, blocks)                                                   \
    TLF_KERNEL(attention_sm90_d##dim##_q16_k##keys##_light, Params,                                \
               LightAttention<dim, keys, stages, blocks>)
#include "attention/sm90/light.def"
