// The 4-bit GEMM on Hopper: plain, gated and grouped from one main loop.
//
// It computes the transpose. Weights are decoded in registers and are wgmma's register operand;
// tokens are its N. Of a warp's 16 rows, 8 come from each half of the tile, so a thread holds the
// gate's and the up projection's sum for the same output, from one load of the activations.
//
// Warpgroup 0 produces. Prepacked weights take it one bulk copy per half. Raw ones take a TMA box
// of codes, and its threads gather the scales. The other warpgroups each own 64 or 128 weight rows,
// and decode the next slices while the last ones multiply.
//
// Shared memory: ring | output buffers | barriers | group table. A stage is 128 of K: two 64-wide
// strips of activations with the 128-byte swizzle, and the two halves of the weights.
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/ring.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/weights.cuh"

template <class T, class Format, int TOKENS, int NARROW, int ROWS, int CONSUMERS>
struct Gemm {
    static constexpr int ACCS = ROWS / 64 / CONSUMERS, WARPS = 4 * CONSUMERS;
    static_assert(ACCS == 1 || ACCS == 2, "a warpgroup owns 64 or 128 rows");
    static constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP, BLOCKS_PER_SM = 1;
    static constexpr int LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8, PRODUCER_REGISTERS = 56;
    static constexpr int CONSUMER_REGISTERS =
        (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

    using Weights = WeightTile<Format, ROWS, WARPGROUP>;
    using Units = typename Weights::Units;
    static constexpr int HALF_BYTES = Weights::HALF_BYTES, RAW_CODE_BYTES = Weights::RAW_CODE_BYTES;
    static_assert(HALF_BYTES % 128 == 0, "TMA writes to multiples of 128 bytes");

    static constexpr int STRIP_BYTES = TOKENS * 128;
    static constexpr int STAGE_BYTES = TLF_GEMM_STAGE_BYTES(TOKENS, ROWS);
    using Stages = Ring<TLF_GEMM_MAX_STAGES>;
    static constexpr int BUFFERS_AT = TLF_GEMM_RING_BYTES(ROWS);
    static constexpr int BUFFER_BYTES = TLF_GEMM_STAGED_TOKENS * ROWS / CONSUMERS;
    static constexpr int RING_AT = BUFFERS_AT + CONSUMERS * BUFFER_BYTES;
    static constexpr int INBOX_BARRIERS_AT = RING_AT + Stages::BYTES;
    static constexpr int GROUPS_AT = INBOX_BARRIERS_AT + 8 * WARPS;
    static_assert(GROUPS_AT + GroupTable::BYTES <= TLF_GEMM_SHARED_BYTES, "the control words fit");

    using Sums = float[ACCS][TOKENS / 2];

    static DEVICE GroupTable groups() { return {shared_base() + GROUPS_AT}; }

    static DEVICE uint32_t half_at(int stage, int half) {
        return shared_base() + stage * STAGE_BYTES + 2 * STRIP_BYTES + half * HALF_BYTES;
    }

    // How many of a tile's tokens come in one box. The rest come a chunk at a time, which is slow
    // to issue, so a box may run on into the next group. TMA is slower still outside the tensor.
    static DEVICE int boxed_tokens(const Params &p, const Tile &t) {
        constexpr int FEW = 3 * CHUNK;
        int room = CHUNK * chunks_of(p.m - t.token);
        if (t.tokens <= min(FEW, NARROW - CHUNK) || room < NARROW)
            return 0;
        return t.tokens > NARROW && room >= TOKENS ? TOKENS : NARROW;
    }

    static DEVICE void copy_tokens(const Params &p, const Tile &t, const tlf_tensor_map &map,
                                   int token, const Stages &ring) {
#pragma unroll
        for (int strip = 0; strip < 2; strip++)
            copy_box(shared_base() + ring.stage * STAGE_BYTES + strip * STRIP_BYTES + token * 128,
                     map, ring.full(), t.step * TLF_UNIT_K + 64 * strip, t.token + token,
                     p.a_batched ? t.l : 0);
    }

    static DEVICE void start_copies(const Params &p, const Tile &t, int boxed, const Stages &ring) {
        Units units[2] = {{p, t, 0, t.step}, {p, t, 1, t.step}};
        int raw_bytes = p.codes_aligned ? 2 * RAW_CODE_BYTES : 0;
        int width = max(CHUNK * chunks_of(t.tokens), boxed);
        barrier_expect(ring.full(),
                       width * TLF_UNIT_K * 2 +
                           (Format::IN_UNITS ? units[0].bytes + units[1].bytes : raw_bytes));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t to = half_at(ring.stage, half);
            if (Format::IN_UNITS && units[half].bytes)
                copy_bytes(to, units[half].at, units[half].bytes, ring.full(),
                           p.streams ? Keep::BRIEFLY : Keep::NORMAL);
            if (!Format::IN_UNITS && p.codes_aligned)
                copy_box(to, p.code_maps[half], ring.full(), t.step * (TLF_UNIT_K / 2),
                         first_row(p, t, half), p.halves[half].data_batch_stride ? t.l : 0);
        }
        if (boxed)
            copy_tokens(p, t, boxed == TOKENS ? p.a_map : p.narrow_map, 0, ring);
#pragma unroll 1
        for (int token = boxed; token < width; token += CHUNK)
            copy_tokens(p, t, p.chunk_map, token, ring);
    }

    static DEVICE void produce(const Params &p, int warp) {
        if (Format::IN_UNITS && warp > 0)
            return;
        Stages ring(shared_base() + RING_AT);
        Schedule schedule(p, groups());
        for (Tile t; schedule.next(p, t);) {
            typename Weights::ScaleWords words(p, t);
            int boxed = boxed_tokens(p, t);
#pragma unroll 1
            for (; t.step < t.end_step; t.step++, ring.advance(p.stages)) {
                ring.wait_empty();
                if (warp == 0 && elect_one()) {
                    fence_async_proxy(); // consumers read the weights with ordinary loads
                    start_copies(p, t, boxed, ring);
                }
                if (Format::IN_UNITS)
                    continue;
                Weights::copy_raw_rest(p, t, t.step, words, half_at(ring.stage, 0));
                barrier_arrive_after_copies(ring.full());
                barrier_arrive_for_warp_if(true, ring.full());
            }
        }
        if (!Format::IN_UNITS)
            wait_for_copies();
    }

    // A bf16 scale takes five instructions, which counts where there are few tokens to multiply.
    using Share = typename Format::template Share<T, T::DTYPE == TLF_BF16 && TOKENS <= 64>;

    // A consumer thread's place in the ring. The addresses are stepped, since working them out anew
    // would put several long latencies at the start of every stage.
    struct Reader {
        uint32_t codes, scales, full = shared_base() + RING_AT, parity = 0, stage = 0;
        Descriptor tokens = describe_strips(shared_base());

        DEVICE explicit Reader(int warp) {
            codes = half_at(0, 0) + warp * ACCS * Format::CODE_STRIDE + lane_index() * 16;
            scales = half_at(0, 0) + warp * ACCS * Format::SCALE_STRIDE +
                     (Share::ALL_SCALES ? lane_index() / 4 * 8 : lane_index() * 2) +
                     Format::scales_at(ROWS / 2);
        }

        DEVICE uint32_t empty() const { return full + 8; }

        DEVICE void advance(const Params &p) {
            bool wraps = stage == p.stages - 1;
            int move = wraps ? -stage : 1, bytes = move * STAGE_BYTES;
            stage += move;
            parity ^= wraps;
            full += move * 16;
            codes += bytes;
            scales += bytes;
            tokens.low += bytes >> 4;
        }

        DEVICE void load(Share (&shares)[ACCS][2]) const {
            barrier_wait(full, parity);
#pragma unroll
            for (int i = 0; i < 2 * ACCS; i++)
                shares[i / 2][i % 2].load(codes + i % 2 * HALF_BYTES + i / 2 * Format::CODE_STRIDE,
                                          scales + i % 2 * HALF_BYTES +
                                              i / 2 * Format::SCALE_STRIDE);
        }
    };

    // A batch is four wgmmas: 64 of K for one accumulator, or 32 for each of two.
    static constexpr int BATCHES = 2 * ACCS;

    static DEVICE void decode_batch(int batch, const Share (&shares)[ACCS][2],
                                    uint32_t (&operands)[16]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t pairs[4];
            shares[i / 2 % ACCS][i % 2].decode((2 * batch + i / 2) / ACCS, pairs);
#pragma unroll
            for (int c = 0; c < 4; c++)
                operands[i / 2 * 8 + 2 * c + i % 2] = pairs[c];
        }
        pin(operands);
    }

    template <int WIDTH>
    static DEVICE void multiply_batch(int batch, const uint32_t (&operands)[16], Descriptor tokens,
                                      Sums &sums) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int slice = (2 * batch + i / 2) / ACCS * 2 + i % 2;
            Mma<WIDTH>::template registers<T, K_MAJOR>(
                *(float(*)[WIDTH / 2]) sums[i / 2 % ACCS], operands + 4 * i,
                tokens + (slice / 4 * STRIP_BYTES + slice % 4 * 32), true);
        }
        wgmma_commit();
    }

    // The next stage's codes are fetched before this stage's last batch is issued, so that there is
    // always a batch to hide the wait behind.
    template <int WIDTH>
    static DEVICE void multiply_tile(const Params &p, int steps, Reader &reader, Sums &sums) {
        uint32_t operands[2][16], held = 0; // the empty barrier of the stage still being multiplied
        Share shares[ACCS][2];
        reader.load(shares);
#pragma unroll
        for (int a = 0; a < ACCS; a++)
            pin(sums[a]);
#pragma unroll 1
        do {
            Descriptor tokens = reader.tokens;
#pragma unroll
            for (int batch = 0; batch < BATCHES; batch++) {
                decode_batch(batch, shares, operands[batch % 2]);
                if (batch == BATCHES - 1) {
                    held = reader.empty();
                    reader.advance(p);
                    if (--steps > 0)
                        reader.load(shares);
                }
                multiply_batch<WIDTH>(batch, operands[batch % 2], tokens, sums);
                wgmma_wait<1>();
                if (batch == 0)
                    barrier_arrive_for_warp_if(held, held);
            }
        } while (steps > 0);
        wgmma_wait<0>();
#pragma unroll
        for (int a = 0; a < ACCS; a++)
            pin(sums[a]);
        barrier_arrive_for_warp_if(held, held);
    }

    static DEVICE uint32_t inbox_barrier(int warp) {
        return shared_base() + INBOX_BARRIERS_AT + 8 * warp;
    }

    static DEVICE void consume(const Params &p, int warp) {
        Reader reader(warp);
        Schedule schedule(p, groups());
        for (Tile t; schedule.next(p, t);) {
            Scales scales(p, t, Format::DECODED_TO_TRUE);
            Sums sums = {};
            int count = chunks_of(t.tokens);
            int steps = t.end_step - t.step;
            if (steps > 0 && NARROW < TOKENS && t.tokens <= NARROW)
                multiply_tile<NARROW>(p, steps, reader, sums);
            else if (steps > 0)
                multiply_tile<TOKENS>(p, steps, reader, sums);
            uint32_t chunks = schedule.split ? sum_splits(p, count, warp, shared_base(),
                                                          inbox_barrier(warp), sums)
                                             : (1 << count) - 1;
#pragma unroll 1
            for (int half = 0; chunks && half < 2 - p.gated; half++)
                Finisher<ACCS, TOKENS / 2>{p, t, sums, scales, chunks, warp, half}.store(
                    shared_base() + BUFFERS_AT + warp / 4 * BUFFER_BYTES);
        }
    }

    // While the kernel ahead is still ending, L2 can already fetch the first weights: it stays
    // coherent even if that kernel writes them.
    static DEVICE void prefetch_weights(const Params &p) {
        Tile t;
        if (!Format::IN_UNITS || p.ends || !Schedule(p, groups()).next(p, t))
            return;
        int step = t.step + lane_index() / 2;
        Units units(p, t, lane_index() % 2, step);
        if (step < min(t.end_step, t.step + p.stages) && units.bytes)
            prefetch_bytes(units.at, units.bytes);
    }

    static DEVICE void run(const Params &p) {
        int warp = warp_index();
        if (warp == 0 && p.steps && elect_one())
            prefetch_map(p.a_map);
        if (warp == 1)
            Stages(shared_base() + RING_AT).init(Format::IN_UNITS ? 1 : 1 + WARPGROUP + 4, WARPS);
        if (warp >= 4 && elect_one())
            barrier_init(inbox_barrier(warp - 4), 1);
        barrier_init_fence();
        __syncthreads();
        if (warp == 2)
            prefetch_weights(p);
        wait_for_prior_grid();
        release_next_grid();
        if (p.ends)
            groups().build(p, warp);
        if (warp < 4) {
            shrink_registers<PRODUCER_REGISTERS>();
            produce(p, warp);
        } else {
            grow_registers<CONSUMER_REGISTERS>();
            consume(p, warp - 4);
        }
    }
};

#define VARIANT(tokens, narrow, rows, consumers, weights, cycles)                                  \
    TLF_KERNEL(nvfp4_sm90_t##tokens##_r##rows##_##weights, Params,                                 \
               Gemm<TLF_ELEMENT, Format_##weights, tokens, narrow, rows, consumers>)
#include "gemm/sm90/variants.def"
