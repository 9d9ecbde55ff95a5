// Merging attention results, each weighted by the exponential of its lse.
//
// A cell is eight dims of one head of one query. A group of 1 to 32 neighbouring lanes shares it:
// lane i takes parts i, i + lanes and so on, DEPTH at a time, and issues all their loads before it
// uses one. The group then adds up its lanes in a fixed butterfly. There is no shared memory.
//
// A Source has the parts of one cell. Its load() only reads, so nothing waits on it until widen().
#pragma once

#include "core/formats.h"
#include "cuda/ptx/number.cuh"

constexpr int DIMS = 8, DEPTH = 4;

// The sums of weights and of weighted values, with weights relative to exp(top).
struct Sums {
    float top = -INFINITE;
    float total = 0;
    float values[DIMS] = {};

    DEVICE float weight_of(float lse) const {
        return lse == -INFINITE ? 0 : fast_exp2((lse - top) * LOG2_E);
    }
    DEVICE void raise_top(float higher) {
        float old = top;
        top = higher;
        float factor = weight_of(old);
        total *= factor;
#pragma unroll
        for (int d = 0; d < DIMS; d++)
            values[d] *= factor;
    }
    // A part that saw no key may hold NaN, which a weight of 0 would not remove.
    DEVICE void add(float lse, const float *x) {
        float weight = weight_of(lse);
        total += weight;
#pragma unroll
        for (int d = 0; d < DIMS; d++)
            values[d] += weight * (lse == -INFINITE ? 0 : x[d]);
    }
};

template <class Source>
DEVICE Sums sum_lane(const Source &source, int lane, int lanes, int parts) {
    Sums sums;
#pragma unroll 1
    for (int first = lane; first - lane < parts; first += DEPTH * lanes) {
        float lses[DEPTH];
        typename Source::Raw raws[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            lses[i] = -INFINITE;
            if (first + i * lanes < parts)
                source.load(first + i * lanes, lses[i], raws[i]);
        }
        float top = sums.top;
#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            top = fmaxf(top, lses[i]);
        sums.raise_top(top);
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            float x[DIMS];
            source.widen(raws[i], x);
            sums.add(lses[i], x);
        }
    }
    return sums;
}

// The whole warp takes part, and every lane ends with its group's sums.
DEVICE void sum_group(Sums &sums, int lanes) {
    float top = sums.top;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2)
        top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
    sums.raise_top(top);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
        sums.total += __shfl_xor_sync(ALL_LANES, sums.total, step);
#pragma unroll
        for (int d = 0; d < DIMS; d++)
            sums.values[d] += __shfl_xor_sync(ALL_LANES, sums.values[d], step);
    }
}

// `lse` may be NULL.
DEVICE void store_cell(Sums sums, int dtype, uint16_t *out, float *lse) {
    float inverse = sums.total == 0 ? 0 : fast_reciprocal(sums.total);
#pragma unroll
    for (int d = 0; d < DIMS; d++)
        sums.values[d] *= inverse;
    *(uint4 *)out = tlf_pack_eight(dtype, sums.values);
    if (lse)
        *lse = sums.top + fast_log2(sums.total) * LN_2;
}
