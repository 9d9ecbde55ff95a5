// The 4-bit GEMM on Hopper: plain, gated and grouped, exact and in FP8, from one main loop.
//
// It computes the transpose. Weights are decoded in registers and are wgmma's register operand;
// tokens are its N, and each tile takes the loop of its own width. A thread has two weight rows, so
// in a gated call it holds the gate's and the up projection's sum for the same output.
//
// Warpgroup 0 loads and stores. Each other one owns 64 weight rows, and decodes the next slices
// while the last ones multiply.
#include "cuda/ptx/wgmma.cuh"
#include "gemm/sm90/loader.cuh"
#include "gemm/sm90/output.cuh"

template <class S>
struct Gemm {
    using T = typename S::T;
    using Format = typename S::Format;
    static constexpr int CONSUMERS = S::CONSUMERS, WARPS = S::WARPS;
    static constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP, BLOCKS_PER_SM = 1;
    static constexpr int LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;
    static constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 56 : 32;
    static constexpr int CONSUMER_REGISTERS =
        (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

    using Sums = float[S::TOKENS / 2];

    // Of a consumer warp in a stage. The shuffles keep the main loop from working it out anew.
    struct Place {
        int units[2], offsets[2];

        DEVICE Place(const Params &p, int warp) {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                units[h] = warp_uniform(unit_of<S>(p, warp, h));
                offsets[h] = warp_uniform(S::STRIPS * p.ring.strip_bytes +
                                          units[h] * Format::unit_bytes(p.halves[0]));
            }
        }
    };

    template <int WIDTH>
    struct Loop {
        // A batch of wgmmas covers so many quarters of a step, of one or two slices each.
        static constexpr int QUARTERS = !S::FP8 && CONSUMER_REGISTERS - WIDTH / 2 <= 64 ? 1 : 2;
        static constexpr int BATCHES = 4 / QUARTERS, SLICES = QUARTERS * S::STRIPS;

        // A bf16 scale takes five instructions, so four lanes share out a row's.
        using Share = typename Format::template Share<T, S::ROWS, 4, T::DTYPE == TLF_BF16>;

        // Whether a batch stays in flight from one step to the next. Here two warpgroups cannot
        // fill each other's gaps. ptxas keeps such a loop's operands apart from all others'.
        static constexpr bool OVERLAPS = S::FP8 && CONSUMERS == 2 && WIDTH == 128;

        const Params &p;
        const Place &place;
        Stages &ring;
        float sums[WIDTH / 2];
        Share shares[2];

        DEVICE void load(uint32_t stage) {
            ring.wait_full();
#pragma unroll
            for (int h = 0; h < 2; h++)
                shares[h].load({p.halves[0], stage + place.offsets[h], place.units[h], 0});
        }

        DEVICE void decode(int batch, uint32_t (&operands)[4 * SLICES]) const {
#pragma unroll
            for (int i = 0; i < 2 * QUARTERS; i++) {
                uint32_t row[2 * S::STRIPS];
                shares[i % 2].decode(batch * QUARTERS + i / 2, row);
#pragma unroll
                for (int c = 0; c < 2 * S::STRIPS; c++)
                    operands[i / 2 * 4 * S::STRIPS + 2 * c + i % 2] = row[c];
            }
            pin(operands);
        }

        DEVICE void multiply(int batch, const uint32_t (&operands)[4 * SLICES], Descriptor tokens) {
            wgmma_fence();
#pragma unroll
            for (int i = 0, slice = batch * SLICES; i < SLICES; i++, slice++)
                Mma<WIDTH>::template registers<T, K_MAJOR>(
                    sums, operands + 4 * i,
                    tokens + slice / 4 * p.ring.strip_bytes + slice % 4 * 32, true);
            wgmma_commit();
        }

        static DEVICE void finish_step(uint32_t empty) {
            wgmma_wait<0>();
            barrier_arrive_for_warp_if(true, empty);
        }

        // Each batch is decoded while the one before multiplies. Unless it OVERLAPS, a step ends
        // with none in flight, and other warpgroups fill that gap.
        DEVICE void run(int steps, Sums &result) {
            uint32_t operands[2][4 * SLICES], stage = S::stage_at(p, ring.stage);
            load(stage);
            decode(0, operands[0]);
#pragma unroll
            for (float &sum : sums)
                sum = 0;
            pin(sums);
            uint32_t held = 0; // the `empty` of the last step
#pragma unroll 1
            do {
                Descriptor tokens = describe(stage, 128, 16, p.ring.atom_bytes);
                uint32_t empty = ring.empty();
                ring.advance(p.ring.stages);
                stage = S::stage_at(p, ring.stage);
                multiply(0, operands[0], tokens);
#pragma unroll
                for (int batch = 1; batch < BATCHES; batch++) {
                    if (batch > 1 || OVERLAPS)
                        wgmma_wait<1>();
                    if (batch == 1 && OVERLAPS)
                        barrier_arrive_for_warp_if(held, held);
                    decode(batch, operands[batch % 2]);
                    multiply(batch, operands[batch % 2], tokens);
                }
                held = empty;
                if (--steps > 0) {
                    load(stage);
                    wgmma_wait<1>();
                    decode(0, operands[0]);
                }
                if (!OVERLAPS)
                    finish_step(held);
            } while (steps > 0);
            if (OVERLAPS)
                finish_step(held);
            pin(sums);
#pragma unroll
            for (int i = 0; i < S::TOKENS / 2; i++)
                result[i] = i < WIDTH / 2 ? sums[i] : 0;
        }
    };

    template <int WIDTH = CHUNK>
    static DEVICE void multiply_tile(const Params &p, const Tile &t, const Place &place,
                                     Stages &ring, Sums &sums) {
        if (WIDTH == S::TOKENS || t.tokens <= WIDTH)
            Loop<WIDTH>{p, place, ring}.run(t.end_step - t.step, sums);
        else if constexpr (WIDTH < S::TOKENS)
            multiply_tile<TLF_GEMM_LOOP_WIDTH(WIDTH + 1)>(p, t, place, ring, sums);
    }

    static DEVICE void consume(const Params &p, int warp) {
        Place place(p, warp);
        Stages ring = S::stages();
        Ring<1> terms = S::terms();
        typename S::Tiles tiles = S::tiles();
#pragma unroll 1
        for (Tile t; S::await(tiles, t); tiles.advance(), terms.advance()) {
            Sums sums = {};
            if (t.step < t.end_step)
                multiply_tile(p, t, place, ring, sums);
            finish_tile<S>(p, S::published(tiles), warp, ring, terms, sums);
        }
    }

    // One barrier takes long to set up, so the consumers share out the ring's.
    static DEVICE void set_up_consumer(const Params &p, int warp) {
        if (elect_one()) {
            barrier_init(shared_base() + S::INBOX_BARRIERS_AT + 8 * warp, 1);
#pragma unroll 1
            for (int stage = warp; stage < p.ring.stages; stage += WARPS)
                S::stages().init_stage(stage, Format::IN_UNITS ? 1 : 2 + 32, WARPS);
        }
        if constexpr (S::FP8)
            if (warp < 8)
                Format::fill_table(32 * warp + lane_index());
    }

    static DEVICE void set_up_helper(const Params &p, int warp) {
        if (warp == 1)
            S::tiles().init(1, 32 * (S::STORERS + !Format::IN_UNITS));
        if (warp == 3 && elect_one())
            barrier_init(shared_base() + S::PLACES_BARRIER_AT, 1);
        if (warp == 2) {
            if (p.steps && elect_one())
                prefetch_map(p.a_maps[0]);
            S::terms().init(32 * S::STORERS, 32 * WARPS);
        }
    }

    // Consumers touch global memory only after the storers, who wait for the kernel ahead.
    static DEVICE void run(const Params &p) {
        int warp = warp_index();
        if (warp >= 4) {
            warm_params<offsetof(Params, ends), WARPS>(p, warp - 4);
            set_up_consumer(p, warp - 4);
            grow_registers<CONSUMER_REGISTERS>();
            S::meet(p);
            wait_for_cluster(p);
            return consume(p, warp - 4);
        }
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0)
            return Loader<S>{p}.run();
        set_up_helper(p, warp);
        S::meet(p);
        wait_for_cluster(p);
        if (warp > S::STORERS && Format::IN_UNITS)
            return prefetch_first_weights<S>(p);
        wait_for_prior_grid();
        release_next_grid();
        if (warp <= S::STORERS)
            store_tiles<S>(p, warp - 1);
        else
            load_raw_rest<S>(p);
    }
};

// An image holds either the exact kernels of one 16-bit type, or the FP8 ones.
#ifdef TLF_ELEMENT
#define VARIANT(tokens, rows, weights, cycles)                                                     \
    TLF_KERNEL(gemm_sm90_t##tokens##_r##rows##_##weights, Params,                                  \
               Gemm<Shape<TLF_ELEMENT, Format_##weights, rows, tokens>>)
#define FP8_VARIANT(...)
#else
#define VARIANT(...)
#define FP8_VARIANT(tokens, rows, weights, cycles)                                                 \
    TLF_KERNEL(gemm_sm90_t##tokens##_r##rows##_##weights##_fp8, Params,                            \
               Gemm<Shape<e4m3, Rounded<Format_##weights>, rows, tokens>>)
#endif
#define NARROW_VARIANT(...)
#include "gemm/sm90/variants.def"
