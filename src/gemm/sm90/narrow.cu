// The 4-bit GEMM on Hopper for a few tokens, where the weights' bytes are nearly all the work.
//
// A tile is as many pairs of units as spread the matrix over all SMs, with the whole of K, so
// blocks exchange nothing. Its tokens stay in shared memory. Each of 16 worker warps takes one pair
// and every so many steps, and has a ring of its own.
//
// Four helper warps prefetch weights to L2 while the kernel ahead ends, fetch the tokens, and exit.
// An SM's registers hold 36 warps of this size. So two whole blocks never crowd onto one SM, but a
// block of the next launch can join the workers, and keeps DRAM busy between the two.
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/narrow.h"
#include "gemm/weights.cuh"

// Keeps ptxas from putting any part of a value in a uniform register. With such a part in its
// shared address, a cp.async that has a cache policy is assembled wrongly.
DEVICE uint32_t per_lane(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, lane_index());
}

template <class T, class Format>
struct Narrow {
    static constexpr int WORKERS = TLF_NARROW_WORKERS, FETCHERS = 3, REGISTERS = 56,
                         STAGES = TLF_NARROW_STAGES;
    static constexpr int UNIT_BYTES = Format::MOST_UNIT_BYTES, RING_BYTES = STAGES * 2 * UNIT_BYTES;
    static constexpr int STEP_BYTES = 2 * TLF_UNIT_K; // of a token

    static constexpr int BEGUN_AT = 8 * TLF_NARROW_PARTS, TILE_AT = BEGUN_AT + 16,
                         TOKEN_SCALES_AT = TILE_AT + 32,
                         TERMS_AT = TOKEN_SCALES_AT + 4 * TLF_NARROW_TOKENS;
    static constexpr int TOKENS_AT = TLF_NARROW_BYTES(UNIT_BYTES);
    static_assert(TERMS_AT + 8 * TLF_NARROW_ROWS <= TLF_NARROW_RINGS_AT, "the control words fit");
    static_assert(16 * TLF_NARROW_TOKENS * 4 <= RING_BYTES, "a ring can hold its worker's sums");

    static DEVICE uint32_t part_barrier(int part) { return shared_base() + 8 * part; }
    static DEVICE uint32_t ring_of(int worker) {
        return shared_base() + TLF_NARROW_RINGS_AT + worker * RING_BYTES;
    }
    static DEVICE uint32_t terms_at(int row) { return shared_base() + TERMS_AT + 16 * row; }

    // A tile of no tokens means that there is none for this block.
    static DEVICE void find_tile(const Params &p) {
        if (p.ends)
            wait_for_prior_grid();
        Tile t = {};
        bool found = Schedule(p).find(p, blockIdx.x, t);
        if (elect_one())
            store_shared128(shared_base() + TILE_AT, {(unsigned)t.l, (unsigned)t.token,
                                                      found ? t.tokens : 0u, (unsigned)t.column});
    }

    static DEVICE Tile found_tile(const Params &p) {
        uint4 v = load_shared128(shared_base() + TILE_AT);
        int l = warp_uniform(v.x);
        return {l, warp_uniform((int)v.y),   warp_uniform((int)v.z), warp_uniform((int)v.w),
                0, l < p.batch ? p.steps : 0};
    }

    // One barrier takes long to set up, so the workers share them out. Each also clears the end of
    // a token's last step, since a weight of zero would not cancel a NaN there.
    static DEVICE void set_up(const Params &p, int worker) {
        static_assert(TLF_NARROW_PARTS == WORKERS && TLF_NARROW_TOKENS <= WORKERS);
        if (elect_one())
            barrier_init(part_barrier(worker), FETCHERS);
        int at = 2 * p.a_k + 16 * lane_index();
        if (worker < p.tokens.value && at < p.steps * STEP_BYTES)
            store_shared128(shared_base() + TOKENS_AT + worker * p.narrow.pitch + at, {});
    }

    static DEVICE void fetch_tokens(const Params &p, const Tile &t, int fetcher) {
        int bytes = t.end_step ? 2 * p.a_k : 0, part_bytes = STEP_BYTES << p.narrow.part_bits;
        int rows = (unsigned)(t.tokens + FETCHERS - 1 - fetcher) / FETCHERS;
        const uint16_t *first = p.a + t.l * p.a_batch_stride + (t.token + fetcher) * p.a_row_stride;
        wait_for_prior_grid();
        if (!elect_one())
            return;
#pragma unroll 1
        for (int at = 0, part = 0; at < bytes; at += part_bytes, part++) {
            int size = min(part_bytes, bytes - at);
            barrier_expect(part_barrier(part), rows * size);
#pragma unroll 1
            for (int i = 0; i < rows; i++)
                copy_bytes(
                    shared_base() + TOKENS_AT + (fetcher + i * FETCHERS) * p.narrow.pitch + at,
                    first + i * FETCHERS * p.a_row_stride + at / 2, size, part_barrier(part));
        }
    }

    static DEVICE void fetch_terms(const Params &p, const Tile &t, int thread) {
#pragma unroll 1
        for (int row = thread; row < 8 * p.narrow.pairs.value; row += 32 * FETCHERS) {
            RowTerms low = terms_of<Format>(p, t, 0, row), high = terms_of<Format>(p, t, 1, row);
            store_shared_floats(terms_at(row), {low.scale, low.bias, high.scale, high.bias});
        }
        if (thread < TLF_NARROW_TOKENS)
            store_shared32(shared_base() + TOKEN_SCALES_AT + 4 * thread,
                           __float_as_uint(p.a_scale.data ? token_scale(p, t, thread) : 1));
    }

    // Until the workers begin. L2 stays coherent even if the kernel ahead writes the weights. It is
    // asked no faster than DRAM serves, since a backlog would hold up every other load.
    static DEVICE void prefetch_weights(const Params &p, const Tile &t) {
        int half = lane_index() % 2, row = first_row(p, t, half);
        int end = min(t.end_step, p.narrow.lead_steps);
        uint32_t bytes = unit_bytes_of<Format>(p, half, row, TLF_UNIT_ROWS * p.narrow.pairs.value);
        uint32_t due = clock();
#pragma unroll 1
        for (int next = 0; next < end;) {
            int step = next + lane_index() / 2;
            next += p.narrow.burst_steps;
            if (step < min(next, end) && bytes)
                prefetch_bytes(unit_at<Format>(p, t, half, row, step), bytes);
            due += p.narrow.burst_cycles;
            while (next < end && (int)(clock() - due) < 0)
                __nanosleep(100);
            if (__any_sync(ALL_LANES, barrier_has_ended(shared_base() + BEGUN_AT, 0)))
                return;
        }
    }

    struct Worker {
        const Params &p;
        int step, end_step;
        uint32_t ring, tokens;
        float sums[4] = {};

        // A lane copies 16 bytes of each unit's codes, and the first lanes 16 of what follows them.
        const uint8_t *codes[2], *rest;
        uint32_t codes_to, rest_to;
        int rest_end_step;

        // Units past the matrix repeat its last, and are never stored.
        DEVICE Worker(const Params &p, const Tile &t, int pair, int way, uint32_t ring)
            : p(p), step(per_lane(way)), end_step(t.end_step), ring(ring) {
            int lane = lane_index(), rest_at = TLF_UNIT_CODE_BYTES + lane / 2 * 16;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                int row = min(first_row(p, t, h) + TLF_UNIT_ROWS * pair, p.n - 1);
                codes[h] = unit_at<Format>(p, t, h, row, 0) + 16 * lane;
            }
            rest = (lane % 2 ? codes[1] : codes[0]) + (rest_at - 16 * lane);
            codes_to = per_lane(ring + 16 * lane);
            rest_to = per_lane(ring + lane % 2 * UNIT_BYTES + rest_at);
            rest_end_step = per_lane(rest_at < Format::unit_bytes(p.halves[0]) ? end_step : 0);
            tokens = shared_base() + TOKENS_AT + lane / 8 * 16 +
                     min(lane % 8, t.tokens - 1) * p.narrow.pitch;
            // Has the addresses worked out while the kernel ahead is still running.
            asm volatile("" : "+l"(codes[0]), "+l"(codes[1]), "+l"(rest), "+r"(tokens));
        }

        DEVICE void copy(int stage, int which) const {
            uint32_t at = stage * 2 * UNIT_BYTES, bytes = p.unit_step_bytes;
            copy_step_async(codes_to + at, codes[0], which, end_step, bytes);
            copy_step_async(codes_to + at + UNIT_BYTES, codes[1], which, end_step, bytes);
            copy_step_async(rest_to + at, rest, which, rest_end_step, bytes);
            async_commit();
        }

        // The next kernel starts once there is no more to copy. Sooner, its set-up and prefetches
        // would only slow this one.
        DEVICE void take_turn(int stage) {
            typename Format::template Share<T, 16, 4, T::DTYPE == TLF_BF16> shares[2];
            async_wait<STAGES - 1>();
            __syncwarp();
#pragma unroll
            for (int h = 0; h < 2; h++)
                shares[h].load({p.halves[0], ring + (2 * stage + h) * UNIT_BYTES, 0, 0});
            __syncwarp();
            int coming = step + STAGES * p.narrow.ways;
            copy(stage, coming);
            if (coming >= end_step)
                release_next_grid();
            barrier_wait(part_barrier(step >> p.narrow.part_bits), 0);
#pragma unroll
            for (int j = 0; j < 4; j++) {
                uint32_t low[4], high[4], b[4];
                load_matrices<false>(b, tokens + step * STEP_BYTES + 64 * j);
                shares[0].decode(j, low);
                shares[1].decode(j, high);
#pragma unroll
                for (int c = 0; c < 4; c += 2) {
                    uint32_t a[] = {low[c], high[c], low[c + 1], high[c + 1]};
                    mma_16x8x16<T>(sums, a, b[c], b[c + 1]);
                }
            }
            step += p.narrow.ways;
        }

        template <int STAGE = 0>
        DEVICE bool take_lap() {
            if (!__any_sync(ALL_LANES, step < end_step))
                return false;
            take_turn(STAGE);
            if constexpr (STAGE + 1 < STAGES)
                return take_lap<STAGE + 1>();
            return true;
        }
    };

    // Leaves a worker's sums in its ring: for each token and row, that of either half.
    static DEVICE void work(const Params &p, const Tile &t, int warp) {
        int way = warp, pair = tlf_take_digit(&way, p.narrow.pairs);
        if (warp_uniform(way) >= p.narrow.ways)
            return;
        Worker worker(p, t, pair, way, ring_of(warp));
        wait_for_prior_grid();
#pragma unroll
        for (int i = 0; i < STAGES; i++)
            worker.copy(i, worker.step + i * p.narrow.ways);
        barrier_arrive_if(threadIdx.x == 0, shared_base() + BEGUN_AT);
#pragma unroll 1
        while (worker.take_lap()) {
        }
#pragma unroll
        for (int c = 0; c < 2; c++) {
            int token = lane_index() % 4 * 2 + c;
            store_shared_pair(ring_of(warp) + 8 * (8 * token + lane_index() / 4),
                              {worker.sums[c], worker.sums[c + 2]});
        }
    }

    // A row of both halves for one token, which one thread finishes.
    struct Result {
        int token;
        uint32_t sums_at, terms;
        int columns_left;
        int64_t to;

        DEVICE Result(const Params &p, const Tile &t, int index) : token(index / 8) {
            int row = index % 8, pair = tlf_take_digit(&token, p.narrow.pairs);
            int column = t.column + 8 * pair + row;
            sums_at = ring_of(pair) + 8 * (8 * token + row);
            terms = terms_at(8 * pair + row);
            columns_left = p.n - column;
            to = t.l * p.out_batch_stride + (t.token + token) * p.out_row_stride + column;
            // Has the first one worked out while the kernel ahead is still running.
            asm volatile(""
                         : "+r"(token), "+r"(sums_at), "+r"(terms), "+r"(columns_left), "+l"(to));
        }

        // The ways are added in their order.
        DEVICE void finish(const Params &p) const {
            float4 both = load_shared_floats(terms);
            float scale =
                __uint_as_float(load_shared32(shared_base() + TOKEN_SCALES_AT + 4 * token));
            float low = 0, high = 0;
#pragma unroll 1
            for (int first = 0; first < p.narrow.ways; first += 8) {
                float2 parts[8];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    parts[i] = load_shared_pair(sums_at + min(first + i, p.narrow.ways - 1) *
                                                              p.narrow.pairs.value * RING_BYTES);
#pragma unroll
                for (int i = 0; i < 8; i++)
                    if (first + i < p.narrow.ways)
                        low += parts[i].x, high += parts[i].y;
            }
            low = fmaf(low * scale, both.x, both.y);
            high = fmaf(high * scale, both.z, both.w);
            if (p.gated)
                low = activate(p.gate, low) *
                      (clamp(high, -p.gate.limit, p.gate.limit) + p.gate.offset);
            else if (p.activated)
                low = activate(p.gate, low), high = activate(p.gate, high);
            bool wanted[] = {columns_left > 0, columns_left > p.half_offset && !p.gated};
            if (p.out_dtype == TLF_F32) {
                store_if(wanted[0], (float *)p.out + to, low);
                store_if(wanted[1], (float *)p.out + to + p.half_offset, high);
            } else {
                uint32_t pair = pack_as(p.out_dtype, low, high);
                store_if(wanted[0], (uint16_t *)p.out + to, pair);
                store_if(wanted[1], (uint16_t *)p.out + to + p.half_offset, pair >> 16);
            }
        }
    };

    static DEVICE void run(const Params &p) {
        constexpr int FINISHERS = 32 * (WORKERS + FETCHERS);
        int warp = warp_index();
        shrink_registers<REGISTERS>(); // keeps ptxas from using fewer
        if (warp < WORKERS) {
            warm_params<offsetof(Params, ends), WORKERS>(p, warp);
            set_up(p, warp);
        } else if (warp == WORKERS + FETCHERS) {
            find_tile(p);
        } else if (warp == WORKERS && elect_one()) {
            barrier_init(shared_base() + BEGUN_AT, 1);
        }
        barrier_init_fence();
        named_sync(0, TLF_NARROW_THREADS);
        Tile t = found_tile(p);
        if (!t.tokens)
            return;
        if (warp == WORKERS + FETCHERS)
            return prefetch_weights(p, t);
        if (warp >= WORKERS) {
            fetch_tokens(p, t, warp - WORKERS);
            __syncwarp();
            fetch_terms(p, t, threadIdx.x - 32 * WORKERS);
            return named_arrive(1, FINISHERS);
        }
        Result result(p, t, threadIdx.x);
        work(p, t, warp);
        named_sync(1, FINISHERS);
#pragma unroll 1
        for (int i = threadIdx.x; result.token < t.tokens; result = Result(p, t, i += 32 * WORKERS))
            result.finish(p);
    }
};

#define VARIANT(...)
#define FP8_VARIANT(...)
#define NARROW_VARIANT(weights, cycles)                                                            \
    using Narrow_##weights = Narrow<TLF_ELEMENT, Format_##weights>;                                \
    static_assert(Narrow_##weights::UNIT_BYTES == TLF_UNIT_##weights, "the planner makes room");   \
    extern "C" __global__ void __maxnreg__(Narrow_##weights::REGISTERS)                            \
        gemm_sm90_t8_narrow_##weights(const __grid_constant__ Params p) {                          \
        Narrow_##weights::run(p);                                                                  \
    }
#include "gemm/sm90/variants.def"
