// Attention on mma.sync, for sm_80 and later. A block takes a tile of 64 or 128 query rows.
//
// Each warp owns one or two slabs of 16 rows; with two, a fragment of K or V feeds twice the
// products. All warps fill a ring of stages, each a block of K and its block of V, and meet at one
// barrier per stage. Between barriers they drift apart, and other blocks share the SM, which puts
// one warp's softmax under another's products. A warp whose rows see nothing of a block only loads.
// Where a row has 512 outputs, two warps take the same 16 rows, and each keeps half of them.
//
// Shared memory: the ring | Q. A Q that is kept in registers passes through the ring's last stages.
#include "attention/logits.cuh"
#include "attention/schedule.cuh"
#include "attention/sm80/layout.h"
#include "attention/sm80/load.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"

template <class T, int DIM, int ROWS, int KEYS, int STAGES, int Q_STAGES, int KIND>
struct Attention {
    static constexpr bool GENERAL = KIND != TLF_KIND_plain, WIDENS = KIND == TLF_KIND_widening;
    static constexpr int WIDE = TLF_IS_WIDE(DIM), OUTPUTS = WIDE ? 256 : DIM;
    static constexpr int THREADS = TLF_ATTENTION_SM80_THREADS(DIM, ROWS);
    static constexpr int BLOCKS_PER_SM = TLF_ATTENTION_SM80_BLOCKS_PER_SM(DIM, ROWS);
    static constexpr int WARP_ROWS = ROWS / (THREADS / 32 >> WIDE), SLABS = WARP_ROWS / 16;
    static constexpr bool HOLDS_Q = Q_STAGES == 0;

    static constexpr int Q_BYTES = 2 * ROWS * DIM, K_BYTES = 2 * KEYS * DIM;
    static constexpr int V_AT = TLF_IS_LATENT(DIM) ? 0 : K_BYTES, STAGE_BYTES = V_AT + K_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static constexpr int Q_AT = HOLDS_Q ? RING_BYTES - Q_BYTES : RING_BYTES;
    // The blocks that are loaded ahead of the one in use, and those of them that fit beside Q.
    static constexpr int AHEAD = STAGES - 1, EARLY = HOLDS_Q ? Q_AT / STAGE_BYTES : AHEAD;
    static_assert(AHEAD >= 1 && EARLY >= 1, "loads overlap products");

    using Loader = KeyLoader<DIM, KEYS, THREADS, GENERAL, WIDENS>;

    // A lane's offset for the ldmatrix of a tile's first 16 x 16 square. Its four matrices run down
    // first for Q and V, and across first for K.
    static DEVICE uint32_t down() { return swizzled_piece(lane_index() % 16, lane_index() / 16); }
    static DEVICE uint32_t across() {
        return swizzled_piece(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
    }

    // From a lane's address in the first square to the same in another.
    template <int TILE_ROWS>
    static DEVICE uint32_t square(uint32_t first, int row, int column) {
        return (first ^ column % 64 * 2) + (column / 64 * TILE_ROWS + row) * 128;
    }

    static DEVICE void rotate(uint32_t (&ring)[STAGES]) {
        uint32_t first = ring[0];
#pragma unroll
        for (int i = 0; i < STAGES; i++)
            ring[i] = i < AHEAD ? ring[i + 1] : first;
    }

    // Reads each square of K or V a step before its products.
    template <int STEPS, class Read, class Use>
    static DEVICE void walk_squares(Read read, Use use) {
        constexpr int LEAD = 1;
        uint32_t b[LEAD + 1][4];
#pragma unroll
        for (int step = 0; step < LEAD; step++)
            read(step, b[step]);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            if (step + LEAD < STEPS)
                read(step + LEAD, b[(step + LEAD) % (LEAD + 1)]);
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                use(step, slab, b[step % (LEAD + 1)]);
        }
    }

    struct Warp {
        const Params &p;
        const Tile &t;
        const int first_row = (warp_index() >> WIDE) * WARP_ROWS;
        const int first_column = WIDE ? warp_index() % 2 * OUTPUTS : 0;
        // The shuffle keeps ptxas from reading the base's special register again in every block.
        const uint32_t q_at = warp_uniform(shared_base() + Q_AT + first_row * 128) + down();
        uint32_t q[HOLDS_Q ? DIM / 16 : 2][SLABS][4];
        float o[SLABS][OUTPUTS / 2] = {};
        Softmax<WIDENS> softmax[SLABS];

        DEVICE Warp(const Params &params, const Tile &tile) : p(params), t(tile) {}

        DEVICE int row_of(int slab) const { return first_row + 16 * slab + lane_index() / 4; }

        DEVICE int end_key_of(int row) const {
            return tlf_end_key(&p.batch, t.position + tlf_quotient(row, p.pack), t.keys);
        }

        // Slice i is dims 16i to 16i + 15.
        DEVICE auto &q_slice(int i) { return q[HOLDS_Q ? i : i % 2]; }

        DEVICE void read_q_slice(int i) {
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                load_matrices<false>(q_slice(i)[slab], square<ROWS>(q_at, 16 * slab, 16 * i));
        }

        DEVICE void multiply_keys(float (&s)[SLABS][KEYS / 2], uint32_t k) {
            constexpr int GROUPS = KEYS / 16;
            walk_squares<DIM / 16 * GROUPS>(
                [&](int step, uint32_t(&b)[4]) {
                    int slice = step / GROUPS, group = step % GROUPS;
                    if (!HOLDS_Q && group == 0)
                        read_q_slice(slice);
                    load_matrices<false>(b, square<KEYS>(k, 16 * group, 16 * slice));
                },
                [&](int step, int slab, const uint32_t(&b)[4]) {
                    multiply(s[slab] + step % GROUPS * 8, q_slice(step / GROUPS)[slab], b);
                });
        }

        DEVICE void multiply_values(const uint32_t (&weights)[SLABS][KEYS / 4], uint32_t v) {
            constexpr int SLICES = OUTPUTS / 16;
            walk_squares<KEYS / 16 * SLICES>(
                [&](int step, uint32_t(&b)[4]) {
                    load_matrices<true>(b, square<KEYS>(v, step / SLICES * 16, step % SLICES * 16));
                },
                [&](int step, int slab, const uint32_t(&b)[4]) {
                    multiply(o[slab] + step % SLICES * 8, weights[slab] + step / SLICES * 4, b);
                });
        }

        static DEVICE void multiply(float *d, const uint32_t *a, const uint32_t (&b)[4]) {
            mma_16x8x16<T>(d, a, b[0], b[1]);
            mma_16x8x16<T>(d + 4, a, b[2], b[3]);
        }

        DEVICE void absorb(int block, uint32_t stage, int clear_end) {
            float s[SLABS][KEYS / 2] = {};
            uint32_t weights[SLABS][KEYS / 4];
            multiply_keys(s, stage + across());
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) {
                // No block is negative, but ptxas cannot know. So it holds no registers for what
                // follows from the rows, which only a few blocks need.
                finish_logits<T, GENERAL>(
                    p, softmax[slab], [&] { return t; }, row_of(slab) + (block >> 31), block,
                    t.clear_first, clear_end, s[slab]);
                softmax[slab].template absorb<T>(p, s[slab], weights[slab], o[slab], false);
            }
            multiply_values(weights, stage + V_AT + first_column * 2 * KEYS + down());
        }

        DEVICE void fill_ring(const Loader &loader, int first, int end) {
#pragma unroll 1
            for (int i = first; i < end; i++)
                loader.load(p, t, i, shared_base() + i * STAGE_BYTES);
        }

        DEVICE void begin(const Loader &loader) {
            load_queries<DIM, ROWS, THREADS, GENERAL>(p, t, shared_base() + Q_AT);
            fill_ring(loader, 0, EARLY);
            if constexpr (HOLDS_Q) {
                async_wait<EARLY>();
                __syncthreads();
#pragma unroll
                for (int i = 0; i < DIM / 16; i++)
                    read_q_slice(i);
            }
            if constexpr (EARLY < AHEAD) {
                __syncthreads();
                fill_ring(loader, EARLY, AHEAD);
            }
        }

        DEVICE void run() {
            Loader loader(p, t);
            begin(loader);
            if constexpr (WIDENS)
                for (auto &slab : softmax)
                    slab.set(p, scales_of(p, t));
            // No row of this warp sees a key from `seen_end` on, and none ends before `clear_end`.
            bool has_rows = RowPlace(p, t, first_row).exists;
            int seen_end = has_rows ? end_key_of(first_row + WARP_ROWS - 1) : 0;
            int clear_end = end_key_of(first_row);
            uint32_t ring[STAGES]; // from the stage in use to the one that was spent last
#pragma unroll
            for (int i = 0; i < STAGES; i++)
                ring[i] = shared_base() + i * STAGE_BYTES;
#pragma unroll 1
            for (int i = 0; i < t.blocks; i++) {
                int block = Loader::block(p, t, i);
                async_wait<AHEAD - 1>();
                if (WIDENS)
                    Loader::template widen<T>(ring[0]);
                __syncthreads();
                loader.load(p, t, i + AHEAD, ring[AHEAD]);
                if (Keys<KEYS, GENERAL>::first_of(block) < seen_end)
                    absorb(block, ring[0], clear_end);
                rotate(ring);
            }
            if (!has_rows)
                return;
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++)
                store_tile<T, GENERAL>(p, t, row_of(slab), softmax[slab], o[slab], first_column);
        }
    };

    static DEVICE void run(const Params &p) {
        Schedule<GENERAL, false> schedule(p);
#pragma unroll 1
        for (Tile t = {}; schedule.next(p, t);) {
            Warp(p, t).run();
            __syncthreads(); // before the next tile's loads
        }
    }
};

#define VARIANT(dim, rows, keys, stages, q_stages, kind, cycles)                                   \
    TLF_KERNEL(attention_sm80_d##dim##_q##rows##_k##keys##_##kind, Params,                         \
               Attention<TLF_ELEMENT, dim, rows, keys, stages, q_stages, TLF_KIND_##kind>)
#include "attention/sm80/variants.def"
