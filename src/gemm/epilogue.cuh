// From accumulators to out: the sum over splits, scales, bias or gate, and the transposing store.
//
// sums[a][4j + 2h + c] belongs to token 8j + 2q + c, and to row 8a + g of the warp's rows in half
// h.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/number.cuh"
#include "gemm/schedule.cuh"

// Tokens are finished in chunks of 16: eight sums of each accumulator. A set of chunks is a bit
// mask.
constexpr int CHUNK_SUMS = CHUNK / 2;

// Block r of the cluster finishes chunks r, r + splits and so on, and the others send it their
// sums. They go warp to warp, into the ring once that is idle. Returns this block's chunks.
template <int ACCS, int COUNT>
DEVICE uint32_t sum_splits(const Params &p, int chunks, int warp, uint32_t ring, uint32_t barrier,
                           float (&sums)[ACCS][COUNT]) {
    constexpr int CHUNKS = COUNT / CHUNK_SUMS, QUADS = 2 * ACCS, CHUNK_BYTES = QUADS * 512;
    auto quad = [&](int chunk, int i) { return sums[i / 2] + chunk * CHUNK_SUMS + i % 2 * 4; };
    int splits = p.splits.value, rank = cluster_rank();
    int part_bytes = tlf_quotient(chunks + splits - 1, p.splits) * CHUNK_BYTES;
    int owned = tlf_quotient(chunks - rank + splits - 1, p.splits);
    uint32_t inbox = ring + warp * (splits - 1) * part_bytes + lane_index() * 16, mine = 0;
    if (elect_one())
        barrier_expect(barrier, (splits - 1) * owned * CHUNK_BYTES);
    release_shared_to_cluster(); // this warp's reads of the ring
    cluster_arrive_relaxed();
    cluster_wait();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        if (chunk == chunks)
            break;
        int slot = chunk, owner = tlf_take_digit(&slot, p.splits);
        uint32_t to = inbox + (rank - (rank > owner)) * part_bytes + slot * CHUNK_BYTES;
        mine |= (owner == rank) << chunk;
        if (owner == rank)
            continue;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            const float *x = quad(chunk, i);
            send_floats(in_block(owner, to) + i * 512, {x[0], x[1], x[2], x[3]},
                        in_block(owner, barrier));
        }
    }
    barrier_wait_in_cluster(barrier, 0);
#pragma unroll 1
    for (int part = 1; part < splits; part++, inbox += part_bytes) {
        uint32_t from = inbox;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (!(mine >> chunk & 1))
                continue;
#pragma unroll
            for (int i = 0; i < QUADS; i++, from += 512) {
                float *x = quad(chunk, i);
                float4 got = load_shared_floats(from);
                x[0] += got.x, x[1] += got.y, x[2] += got.z, x[3] += got.w;
            }
        }
    }
    return mine;
}

DEVICE float activate(const Params &p, float x) {
    float exponent = x * fmaf(p.gate_cubic * x, x, p.gate_linear);
    return x * fast_reciprocal(1 + fast_exp2(exponent));
}

// Read before the main loop, which hides the latency. They are 0 past the last group.
struct Scales {
    float of_half[2] = {0, 0};

    DEVICE Scales(const Params &p, const Tile &t, float decoded_to_true) {
        if (t.l == p.batch)
            return;
        float common = decoded_to_true * tlf_nvfp4_global(&p.a_nvfp4, t.l);
        of_half[0] = common * tlf_nvfp4_global(&p.halves[0], t.l);
        of_half[1] = common * tlf_nvfp4_global(&p.halves[1], t.l);
    }
};

// Finishes one half of a tile, or its gated product, for one warp of a warpgroup.
template <int ACCS, int COUNT>
struct Finisher {
    static constexpr int CHUNKS = COUNT / CHUNK_SUMS;
    static constexpr int LINE_BYTES = 64 * ACCS, PIECES = LINE_BYTES / 16; // of one token
    static constexpr int ROUND = TLF_GEMM_STAGED_TOKENS / CHUNK;

    const Params &p;
    const Tile &t;
    const float (&sums)[ACCS][COUNT];
    Scales scales;
    uint32_t chunks;
    int warp, half;

    int column = t.column + half * p.half_offset + warp / 4 * 32 * ACCS; // the warpgroup's first
    int own_column = warp % 4 * 8 * ACCS + lane_index() / 4;
    int64_t origin = t.l * p.out_batch_stride + t.token * p.out_row_stride + column;
    int64_t row_stride = p.out_row_stride;
    float bias[ACCS] = {};

    DEVICE void load_bias() {
#pragma unroll
        for (int a = 0; a < ACCS; a++) {
            int n = column + own_column + 8 * a;
            if (p.bias && n < p.n && t.l < p.batch)
                bias[a] =
                    load_float(p.bias, p.bias_dtype, t.l * p.bias_batch_stride + n * p.bias_stride);
        }
    }

    // values[a][2j + c] is for the chunk's token 8j + 2q + c.
    DEVICE void values_of(bool gated, int chunk, float (&values)[ACCS][4]) const {
        auto each = [&](auto finish) {
#pragma unroll
            for (int i = 0; i < 4 * ACCS; i++) {
                const float *s = sums[i / 4] + chunk * CHUNK_SUMS + i % 4 / 2 * 4 + i % 2;
                values[i / 4][i % 4] = finish(s[0], s[2], bias[i / 4]);
            }
        };
        if (gated)
            each([&](float gate, float up, float) {
                return activate(p, gate * scales.of_half[0]) * (up * scales.of_half[1]);
            });
        else
            each([&](float first, float second, float b) {
                return fmaf(half ? second : first, scales.of_half[0], b);
            });
    }

    // For fp32, where eight lanes already fill a sector, and for rows that are not aligned.
    DEVICE void store_elements(int chunk, const float (&values)[ACCS][4]) const {
#pragma unroll
        for (int i = 0; i < 4 * ACCS; i++) {
            int token = chunk * CHUNK + i % 4 / 2 * 8 + lane_index() % 4 * 2 + i % 2;
            int n = own_column + i / 4 * 8;
            if (token < t.tokens && column + n < p.n)
                store_float(p.out, p.out_dtype, origin + token * row_stride + n,
                            values[i / 4][i % 4]);
        }
    }

    // The swizzle spreads eight tokens' pieces over all the banks.
    static DEVICE uint32_t staged_at(int token, int piece) {
        return token * LINE_BYTES + (piece ^ token * PIECES / 8 % PIECES) * 16;
    }

    // With one accumulator there are only two matrices, which are then stored twice.
    DEVICE uint4 matrices_of(bool gated, int chunk) const {
        float values[ACCS][4];
        values_of(gated, chunk, values);
        auto pair = [&](int i) {
            const float *two = values[i / 2 % ACCS] + i % 2 * 2;
            return pack_as(p.out_dtype, two[0], two[1]);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    // A thread holds single columns, so aligned 16-bit output is transposed through the warpgroup's
    // buffer, a round of chunks at a time, and leaves in whole lines. The code runs once per tile
    // from a cold instruction cache, so it has few branches.
    template <bool GATED>
    DEVICE void store_lines(uint32_t buffer) const {
        constexpr int LINES = WARPGROUP / PIECES; // that the warpgroup stores at once
        int thread = threadIdx.x % WARPGROUP, piece = thread % PIECES, line = thread / PIECES;
        uint32_t stage_at =
            buffer + staged_at(lane_index() % CHUNK, warp % 4 * ACCS + lane_index() / CHUNK % ACCS);
        uint32_t line_at = buffer + staged_at(line, piece), mine = chunks >> line / CHUNK;
        int lines = column + 8 * piece < p.n ? t.tokens - line : 0;
        uint16_t *to = (uint16_t *)p.out + origin + line * row_stride + 8 * piece;
        asm volatile("" : "+r"(stage_at), "+r"(line_at));
#pragma unroll
        for (int first = 0; first < CHUNKS; first += ROUND) {
            if (!(chunks >> first))
                return;
            uint4 matrices[ROUND];
#pragma unroll
            for (int i = 0; i < ROUND; i++)
                matrices[i] =
                    first + i < CHUNKS ? matrices_of(GATED, (first + i) % CHUNKS) : uint4{};
            named_sync(1 + warp / 4, WARPGROUP);
#pragma unroll
            for (int i = 0; i < ROUND && first + i < CHUNKS; i++)
                store_matrices<true>(stage_at + i * CHUNK * LINE_BYTES, matrices[i]);
            named_sync(1 + warp / 4, WARPGROUP);
#pragma unroll
            for (int at = 0; at < ROUND * CHUNK; at += LINES, to += LINES * row_stride)
                store_global128_if(first * CHUNK + at < lines && mine >> (first + at / CHUNK) & 1,
                                   to, load_shared128(line_at + at * LINE_BYTES));
        }
    }

    DEVICE void store(uint32_t buffer) {
        // Or the compiler lifts the rows' offsets and the gate out of the loops around this call.
        asm volatile("" : "+l"(row_stride), "+f"(scales.of_half[0]), "+f"(scales.of_half[1]));
        load_bias();
        if (p.out_by_16_bytes)
            return p.gated ? store_lines<true>(buffer) : store_lines<false>(buffer);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunks >> chunk & 1) {
                float values[ACCS][4];
                values_of(p.gated, chunk, values);
                store_elements(chunk, values);
            }
        }
    }
};
