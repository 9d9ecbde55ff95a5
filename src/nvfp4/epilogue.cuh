// From accumulators to out: the sum over splits, scales, bias or gate, and the transposing store.
//
// sums[a][4j + 2h + c] belongs to token 8j + 2q + c, and to row 8a + g of the warp's rows in half
// h.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "nvfp4/decode.cuh"
#include "nvfp4/schedule.cuh"

// Each warp's rows are finished by one block of the cluster. The same warp of the other blocks
// sends it their sums, which land in its ring once that is idle. Returns whether this warp is the
// one.
template <int WARPS, int ACCS, int COUNT>
DEVICE bool sum_splits(const Params &p, int warp, uint32_t ring, uint32_t barrier,
                       float (&sums)[ACCS][COUNT]) {
    constexpr int PART_BYTES = ACCS * COUNT * 128;
    int splits = p.splits.value, rank = cluster_rank(), owner = warp * splits / WARPS;
    int first_owned = (owner * WARPS + splits - 1) / splits;
    uint32_t inbox = ring + (warp - first_owned) * (splits - 1) * PART_BYTES + lane_index() * 16;
    if (rank == owner && elect_one())
        barrier_expect(barrier, (splits - 1) * PART_BYTES);
    cluster_arrive_relaxed();
    cluster_wait();
    if (rank != owner) {
        uint32_t to = in_block(owner, inbox + (rank - (rank > owner)) * PART_BYTES);
#pragma unroll
        for (int i = 0; i < ACCS * COUNT; i += 4) {
            const float *four = &sums[i / COUNT][i % COUNT];
            send_floats(to + i * 128, {four[0], four[1], four[2], four[3]},
                        in_block(owner, barrier));
        }
        return false;
    }
    barrier_wait(barrier, 0);
#pragma unroll 1
    for (int part = 1; part < splits; part++, inbox += PART_BYTES) {
#pragma unroll
        for (int i = 0; i < ACCS * COUNT; i += 4) {
            float *four = &sums[i / COUNT][i % COUNT];
            float4 got = load_shared_floats(inbox + i * 128);
            four[0] += got.x, four[1] += got.y, four[2] += got.z, four[3] += got.w;
        }
    }
    return true;
}

DEVICE float activate(const Params &p, float x) {
    float exponent = x * fmaf(p.gate_cubic * x, x, p.gate_linear);
    return x * fast_reciprocal(1 + fast_exp2(exponent));
}

// Takes a token's eight columns from each 8 x 8 fragment to one lane. `to` is at the warp's first
// token and column, of which `columns` exist.
template <int ACCS, int COUNT, class Value>
DEVICE void store_by_16_bytes(const Params &p, uint16_t *to, int tokens, int columns, Value value) {
    constexpr int FRAGMENTS = ACCS * COUNT / 4;
    int q = lane_index() % 4, token = q / ACCS * 8 + lane_index() / 4, column = q % ACCS * 8;
    to += token * p.out_row_stride + column;
    tokens = column < columns ? tokens - token : 0;
    auto fragment = [&](int i) {
        return i < FRAGMENTS ? pack_as(p.out_dtype, value(i % ACCS, i / ACCS, 0),
                                       value(i % ACCS, i / ACCS, 1))
                             : 0;
    };
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i += 4) {
        uint4 piece =
            gather_columns({fragment(i), fragment(i + 1), fragment(i + 2), fragment(i + 3)});
        if (i / ACCS * 8 < tokens)
            *(uint4 *)to = piece;
        to += 32 / ACCS * p.out_row_stride;
    }
}

// For fp32, where eight lanes already fill a sector, and for rows that are not aligned.
template <int ACCS, int COUNT, class Value>
DEVICE void store_by_element(const Params &p, int64_t at, int tokens, int columns, Value value) {
    int token = lane_index() % 4 * 2, column = lane_index() / 4;
    at += token * p.out_row_stride + column;
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++) {
#pragma unroll
        for (int a = 0; a < ACCS; a++)
            if (i / 2 * 8 + i % 2 < tokens - token && 8 * a + column < columns)
                store_float(p.out, p.out_dtype, at + 8 * a, value(a, i / 2, i % 2));
        at += (i % 2 ? 7 : 1) * p.out_row_stride;
    }
}

// Read before the main loop, which hides the latency. They are 0 past the last group.
struct Scales {
    float of_half[2] = {0, 0};

    DEVICE Scales(const Params &p, const Tile &t) {
        if (t.l == p.batch)
            return;
        float common = DECODED_TO_TRUE * tlf_nvfp4_global(&p.a_nvfp4, t.l);
        of_half[0] = common * tlf_nvfp4_global(&p.halves[0], t.l);
        of_half[1] = common * tlf_nvfp4_global(&p.halves[1], t.l);
    }
};

// Leaves the finished values of one half, or the gated ones, where half 0's sums were.
template <int ACCS, int COUNT>
DEVICE void finish(const Params &p, const Tile &t, int half, int column, Scales scales,
                   float (&sums)[ACCS][COUNT]) {
#pragma unroll
    for (int a = 0; a < ACCS; a++) {
        int n = column + 8 * a + lane_index() / 4;
        float *s = sums[a];
        if (p.gated) {
#pragma unroll
            for (int i = 0; i < COUNT; i += i % 2 ? 3 : 1)
                s[i] = activate(p, s[i] * scales.of_half[0]) * (s[i + 2] * scales.of_half[1]);
        } else {
            float bias = 0;
            if (p.bias && n < p.n && t.l < p.batch)
                bias =
                    load_float(p.bias, p.bias_dtype, t.l * p.bias_batch_stride + n * p.bias_stride);
#pragma unroll
            for (int i = 0; i < COUNT; i += i % 2 ? 3 : 1)
                s[i] = fmaf(half ? s[i + 2] : s[i], scales.of_half[0], bias);
        }
    }
}

template <int ACCS, int COUNT>
DEVICE void store_tile(const Params &p, const Tile &t, int warp, Scales scales,
                       float (&sums)[ACCS][COUNT]) {
    auto value = [&](int a, int j, int c) { return sums[a][4 * j + c]; };
#pragma unroll 1
    for (int half = 0; half < 2 - p.gated; half++) {
        int column = t.column + half * p.half_offset + warp * ACCS * 8;
        finish(p, t, half, column, scales, sums);
        int64_t at = t.l * p.out_batch_stride + t.token * p.out_row_stride + column;
        if (p.out_by_16_bytes)
            store_by_16_bytes<ACCS, COUNT>(p, (uint16_t *)p.out + at, t.tokens, p.n - column,
                                           value);
        else
            store_by_element<ACCS, COUNT>(p, at, t.tokens, p.n - column, value);
    }
}
