// The 4-bit GEMM on mma.sync, for sm_80 and later: plain, gated and grouped from one main loop.
//
// As on Hopper it computes the transpose, with weights decoded in registers. Each warpgroup covers
// the whole tile for its own part of K, so no weight is decoded twice and one load of the tokens
// serves up to 64 rows. The parts are then summed through shared memory, in a fixed order.
//
// A team of one or two warpgroups takes a run of K, and has its own rings and barrier. Two
// warpgroups each take half of every step. A narrow tile has several teams, to keep DRAM busy.
//
// Shared memory: each team's rings. The weights' ring is one stage
// deeper than the tokens', as they come from further away. A token's step is 256 bytes, in pieces
// of 16 whose index is XORed with token % 8.
#include "core/family.h"
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/weights.cuh"

#include <type_traits>

template <class T, class Format, int TOKENS, int ROWS, int PARTS, int TEAMS, int STAGES>
struct Gemm {
    static constexpr int ACCS = ROWS / 64, CHUNKS = TOKENS / CHUNK, COUNT = TOKENS / 2;
    static constexpr int THREADS = PARTS * WARPGROUP, TEAM_THREADS = THREADS / TEAMS;
    static constexpr int BLOCKS_PER_SM = THREADS <= 256 && ACCS * COUNT <= 32 ? 2 : 1;
    static constexpr int SHARERS = PARTS / TEAMS; // the warpgroups that share a step
    static_assert(SHARERS == 1 || SHARERS == 2, "a warpgroup takes a whole step or half of one");
    static constexpr int WORDS = 4 / SHARERS, SLICES = 2 * WORDS;

    static constexpr int LINE_BYTES = TLF_UNIT_K * 2, TOKEN_BYTES = TOKENS * LINE_BYTES;
    static constexpr int HALF_UNITS = ROWS / 2 / TLF_UNIT_ROWS;
    static constexpr int HALF_BYTES = HALF_UNITS * Format::MOST_UNIT_BYTES,
                         WEIGHT_BYTES = 2 * HALF_BYTES;
    static constexpr int WEIGHTS_AT = STAGES * TOKEN_BYTES;
    static constexpr int TEAM_BYTES = WEIGHTS_AT + (STAGES + 1) * WEIGHT_BYTES;
    static_assert(STAGES >= 2 && TEAM_BYTES % 128 == 0, "the swizzle spans 128 bytes");
    static constexpr int BYTES =
        TLF_GEMM_PORTABLE_BYTES(TOKENS, ROWS, TEAMS, STAGES, Format::MOST_UNIT_BYTES);
    static_assert(TEAMS * TEAM_BYTES == BYTES && BYTES <= TLF_SHARED_BYTES_sm80, "everything fits");

    // Accumulator a of warp w has unit 4a + w of each half.
    using Sums = float[ACCS][COUNT];

    static DEVICE int team_thread() { return threadIdx.x % TEAM_THREADS; }

    static DEVICE void team_sync(int team) {
        TEAMS == 1 ? __syncthreads() : named_sync(1 + team, TEAM_THREADS);
    }

    // Each copier's copy() is one thread's part in fetching the next step, and does nothing after
    // the last. What is not copied keeps old bytes, for sums that are never stored.
    struct TokenCopier {
        static constexpr int LINES = TEAM_THREADS / 16; // that the team copies at once
        const uint16_t *from;
        uint32_t to;
        int tokens, k_left, steps;

        DEVICE TokenCopier(const Params &p, const Tile &t, uint32_t ring) {
            int token = team_thread() / 16, piece = team_thread() % 16;
            int k = t.step * TLF_UNIT_K + 8 * piece;
            from = p.a + t.l * p.a_batch_stride + (t.token + token) * p.a_row_stride + k;
            to = ring + token * LINE_BYTES + (piece ^ token % 8) * 16;
            tokens = t.tokens - token;
            k_left = p.a_k - k;
            steps = t.end_step - t.step;
        }

        DEVICE void copy(const Params &p, int offset) {
            int limit = steps > 0 ? tokens : 0;
#pragma unroll
            for (int token = 0; token < TOKENS; token += LINES)
                copy_async_if(token<limit, to + offset + token * LINE_BYTES,
                                    from + token * p.a_row_stride, k_left> 0);
            from += TLF_UNIT_K;
            k_left -= TLF_UNIT_K;
            steps--;
        }
    };

    // Half of the team's threads copy each half of the weights.
    static constexpr int HALF_THREADS = TEAM_THREADS / 2, PASS_BYTES = 16 * HALF_THREADS;

    struct UnitCopier {
        const uint8_t *from;
        uint32_t to;
        int bytes, steps;

        DEVICE UnitCopier(const Params &p, const Tile &t, uint32_t ring) {
            int half = team_thread() / HALF_THREADS, first = team_thread() % HALF_THREADS * 16;
            Units<Format, ROWS> units(p, t, half, t.step);
            from = units.at + first;
            to = ring + half * HALF_UNITS * Format::unit_bytes(p.halves[0]) + first;
            bytes = (int)units.bytes - first;
            steps = t.end_step - t.step;
        }

        DEVICE void copy(const Params &p, const Tile &, uint32_t, int offset) {
            int limit = steps > 0 ? bytes : 0;
#pragma unroll
            for (int at = 0; at < HALF_BYTES; at += PASS_BYTES)
                copy_async_if(at < limit, to + offset + at, from + at);
            from += p.unit_step_bytes;
            steps--;
        }
    };

    // Old codes past K are harmless: they are finite, and their scales are 0.
    struct RawCopier {
        static constexpr int LINES = HALF_THREADS / 4;
        const uint8_t *from;
        int64_t stride;
        uint32_t to;
        int rows, step;

        DEVICE RawCopier(const Params &p, const Tile &t, uint32_t ring) {
            int half = team_thread() / HALF_THREADS, thread = team_thread() % HALF_THREADS;
            int row = first_row(p, t, half) + thread / 4;
            const tlf_packed &m = p.halves[half];
            from = m.data + t.l * m.data_batch_stride + row * m.data_row_stride +
                   (t.step * (TLF_UNIT_K / 2) + thread % 4 * 16);
            stride = LINES * m.data_row_stride;
            to = ring + half * HALF_UNITS * TLF_UNIT_CODE_BYTES + 16 * thread;
            rows = p.codes_aligned ? p.n - row : 0;
            step = t.step;
        }

        DEVICE void copy(const Params &p, const Tile &t, uint32_t ring, int offset) {
            static_assert(ROWS / 2 % LINES == 0, "the passes cover a half exactly");
            if (step == t.end_step)
                return;
            int limit = step * TLF_UNIT_K + team_thread() % 4 * 32 < p.halves[0].k ? rows : 0;
#pragma unroll
            for (int i = 0; i < ROWS / 2 / LINES; i++)
                copy_async_if(i * LINES < limit, to + offset + i * PASS_BYTES, from + i * stride);
            RawRest<ROWS, TEAM_THREADS>::copy(p, t, step, ring + offset);
            from += TLF_UNIT_K / 2;
            step++;
        }
    };

    using WeightCopier = std::conditional_t<Format::IN_UNITS, UnitCopier, RawCopier>;

    using Share = typename Format::template Share<T, ROWS, WORDS, true>;

    // A thread's place in the rings.
    struct Reader {
        uint32_t tokens, weights;
        int unit, word;
        int token_offset = 0, weight_offset = 0, spent_weight_offset = STAGES * WEIGHT_BYTES;

        DEVICE Reader(uint32_t rings, int warp)
            : weights(rings + WEIGHTS_AT), unit(warp % 4), word(warp / 4 % SHARERS * WORDS) {
            int lane = lane_index();
            tokens = rings + (lane / 16 * 8 + lane % 8) * LINE_BYTES + word * 64 +
                     (lane / 8 % 2 ^ lane % 8) * 16;
        }

        DEVICE void advance() {
            spent_weight_offset = weight_offset;
            token_offset =
                token_offset == WEIGHTS_AT - TOKEN_BYTES ? 0 : token_offset + TOKEN_BYTES;
            weight_offset =
                weight_offset == STAGES * WEIGHT_BYTES ? 0 : weight_offset + WEIGHT_BYTES;
        }

        DEVICE void load(const Params &p, Share (&shares)[ACCS][2]) const {
#pragma unroll
            for (int i = 0; i < 2 * ACCS; i++) {
                int own = unit + i % 2 * HALF_UNITS + i / 2 * 4;
                shares[i / 2][i % 2].load(
                    {p.halves[0], weights + weight_offset + own * Format::unit_bytes(p.halves[0]),
                     own, word});
            }
        }

        // Both registers of a chunk's first eight tokens, then of its last.
        DEVICE void load(int slice, uint32_t (&chunks)[CHUNKS][4]) const {
            uint32_t at = (tokens ^ slice % 4 * 32) + token_offset + slice / 4 * 128;
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++)
                load_matrices<false>(chunks[chunk], at + chunk * CHUNK * LINE_BYTES);
        }
    };

    // The operands of two slices, for each accumulator.
    using Decoded = uint32_t[ACCS][8];

    static DEVICE void decode(const Share (&shares)[ACCS][2], int word, Decoded &decoded) {
#pragma unroll
        for (int i = 0; i < 2 * ACCS; i++) {
            uint32_t pairs[4];
            shares[i / 2][i % 2].decode(word, pairs);
#pragma unroll
            for (int c = 0; c < 4; c++)
                decoded[i / 2][2 * c + i % 2] = pairs[c];
        }
    }

    static DEVICE void multiply_slice(const Decoded &decoded, int slice,
                                      const uint32_t (&chunks)[CHUNKS][4], Sums &sums) {
#pragma unroll
        for (int a = 0; a < ACCS; a++)
#pragma unroll
            for (int j = 0; j < 2 * CHUNKS; j++) {
                const uint32_t *b = chunks[j / 2] + j % 2 * 2;
                mma_16x8x16<T>(sums[a] + 4 * j, decoded[a] + slice % 2 * 4, b[0], b[1]);
            }
    }

    // Operands are fetched a slice ahead. So the barrier comes before a step's last slice, whose
    // products then hide the next step's first loads. A step starts the copies of the one STAGES
    // later as one group: its weights at once, and its tokens when the barrier has freed their
    // place.
    static DEVICE void multiply_run(const Params &p, const Tile &t, int team, int warp,
                                    Sums &sums) {
        uint32_t rings = shared_base() + team * TEAM_BYTES, chunks[2][CHUNKS][4];
        TokenCopier tokens(p, t, rings);
        WeightCopier weights(p, t, rings + WEIGHTS_AT);
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++) {
            weights.copy(p, t, rings + WEIGHTS_AT, stage * WEIGHT_BYTES);
            tokens.copy(p, stage * TOKEN_BYTES);
            async_commit();
        }
        Reader reader(rings, warp);
        Share shares[ACCS][2];
        Decoded decoded;
        async_wait<STAGES - 1>();
        team_sync(team);
        reader.load(p, shares);
        reader.load(0, chunks[0]);
#pragma unroll 1
        for (int step = t.step; step < t.end_step; step++) {
            weights.copy(p, t, rings + WEIGHTS_AT, reader.spent_weight_offset);
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                if (slice % 2 == 0)
                    decode(shares, slice / 2, decoded);
                if (slice < SLICES - 1) {
                    reader.load(slice + 1, chunks[(slice + 1) % 2]);
                } else {
                    async_wait<STAGES - 2>();
                    team_sync(team);
                    tokens.copy(p, reader.token_offset);
                    async_commit();
                    reader.advance();
                    reader.load(p, shares);
                    reader.load(0, chunks[0]);
                }
                multiply_slice(decoded, slice, chunks[slice % 2], sums);
            }
        }
        async_wait<0>();
    }

    // Warpgroup a % PARTS finishes accumulator a. The others leave their sums for it in the idle
    // rings: `other` counts them from 0.
    static DEVICE uint32_t inbox(int a, int other) {
        static_assert(ACCS * (PARTS - 1) * COUNT * 4 * WARPGROUP <= BYTES, "the sums fit");
        return shared_base() + (a * (PARTS - 1) + other) * COUNT * 4 * WARPGROUP +
               threadIdx.x % WARPGROUP * 16;
    }

    static DEVICE void send_sums(int part, const Sums &sums) {
#pragma unroll
        for (int a = 0; a < ACCS; a++) {
            if (part == a % PARTS)
                continue;
            uint32_t to = inbox(a, part - (part > a % PARTS));
#pragma unroll
            for (int i = 0; i < COUNT; i += 4) {
                auto bits = [&](int c) { return __float_as_uint(sums[a][i + c]); };
                store_shared128(to + i * 4 * WARPGROUP, {bits(0), bits(1), bits(2), bits(3)});
            }
        }
    }

    // Registers cannot be indexed at run time, so accumulator a is picked by comparisons.
    static DEVICE void collect_sums(int a, const Sums &sums, float (&total)[COUNT]) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            total[i] = sums[0][i];
#pragma unroll
            for (int candidate = 1; candidate < ACCS; candidate++)
                total[i] = a == candidate ? sums[candidate][i] : total[i];
        }
#pragma unroll
        for (int other = 0; other < PARTS - 1; other++)
#pragma unroll
            for (int i = 0; i < COUNT; i += 4) {
                float4 got = load_shared_floats(inbox(a, other) + i * 4 * WARPGROUP);
                total[i] += got.x, total[i + 1] += got.y;
                total[i + 2] += got.z, total[i + 3] += got.w;
            }
    }

    static DEVICE void finish(const Params &p, const Tile &t, int warp, const Sums &sums) {
        int part = warp / 4;
        uint32_t chunks = (1 << chunks_of(t.tokens)) - 1;
        __syncthreads();
        send_sums(part, sums);
        __syncthreads();
#pragma unroll 1
        for (int a = part; a < ACCS; a += PARTS) {
            int unit_row = (4 * a + warp % 4) * TLF_UNIT_ROWS, row = unit_row + lane_index() / 4;
            RowTerms terms[] = {terms_of<Format>(p, t, 0, row), terms_of<Format>(p, t, 1, row)};
            float total[COUNT];
            collect_sums(a, sums, total);
            finish_sums(
                p, chunks, terms,
                [&](int token) {
                    return float2{token_scale(p, t, token), token_scale(p, t, token + 1)};
                },
                total);
            if (p.out_by_16_bytes)
                store_pieces(p, t, chunks, unit_row, total);
            else
                store_elements(p, t, chunks, t.column + row, p.half_offset, total);
        }
        __syncthreads();
    }

    static DEVICE void run(const Params &p) {
        int warp = warp_index(), team = TEAMS == 1 ? 0 : warp / (4 * SHARERS);
        Schedule schedule(p);
        Tile t;
        for (int index = blockIdx.x; schedule.find(p, index, t); index += gridDim.x) {
            Sums sums = {};
            int steps = t.end_step;
            t.step = steps * team / TEAMS;
            t.end_step = steps * (team + 1) / TEAMS;
            if (t.step < t.end_step)
                multiply_run(p, t, team, warp, sums);
            finish(p, t, warp, sums);
        }
    }
};

#define VARIANT(tokens, rows, parts, teams, stages, weights, cycles)                               \
    TLF_KERNEL(gemm_sm80_t##tokens##_r##rows##_##weights, Params,                                  \
               Gemm<TLF_ELEMENT, Format_##weights, tokens, rows, parts, teams, stages>)
#include "gemm/sm80/variants.def"
