// Merges attention results, each weighted by the exponential of its lse.
//
// A cell is eight dims of one head of one query. A group of 1 to 32 neighbouring lanes shares it:
// lane i takes parts i, i + lanes and so on, DEPTH at a time, and issues all their loads before it
// uses one. The group then adds up its lanes in a fixed butterfly. There is no shared memory.
#include "attention/merge_params.h"
#include "core/formats.h"
#include "cuda/ptx/number.cuh"

constexpr int DIMS = TLF_MERGE_DIMS;
constexpr int DEPTH = 4;

struct Place {
    int b, row, head, dim;

    DEVICE int64_t in(const tlf_merge_view &view) const {
        return tlf_merge_offset(&view, b, row, head);
    }
};

// The two sources of a cell's parts. load() only reads, so that nothing waits on it until widen().
struct CallerParts {
    using Raw = uint4;
    const tlf_merge_params &p;
    Place at;

    DEVICE CallerParts(const tlf_merge_params &p, Place at) : p(p), at(at) {}
    DEVICE void load(int part, float &lse, Raw &raw) const {
        const tlf_merge_part &from = p.parts[part];
        lse = ((const float *)from.lse.data)[at.in(from.lse)];
        raw = *(const uint4 *)((const uint16_t *)from.out.data + at.in(from.out) + at.dim);
    }
    DEVICE void widen(Raw raw, float *x) const { tlf_unpack_eight(raw, p.target.dtype, x); }
};

struct SplitParts {
    struct Raw {
        float4 low, high;
    };
    const tlf_join_params &p;
    const float *lses, *outs;

    DEVICE SplitParts(const tlf_join_params &p, Place at)
        : p(p), lses((const float *)p.first.lse.data + at.in(p.first.lse)),
          outs((const float *)p.first.out.data + at.in(p.first.out) + at.dim) {}
    DEVICE void load(int part, float &lse, Raw &raw) const {
        lse = lses[part * p.lse_part_stride];
        raw = *(const Raw *)(outs + part * p.out_part_stride);
    }
    DEVICE void widen(Raw raw, float *x) const {
        x[0] = raw.low.x, x[1] = raw.low.y, x[2] = raw.low.z, x[3] = raw.low.w;
        x[4] = raw.high.x, x[5] = raw.high.y, x[6] = raw.high.z, x[7] = raw.high.w;
    }
};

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
    for (int first = lane; first < parts; first += DEPTH * lanes) {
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

DEVICE void store_cell(const tlf_merge_target &target, Place at, Sums sums) {
    const tlf_merge_view &out = target.result.out, &lse = target.result.lse;
    float inverse = sums.total == 0 ? 0 : fast_reciprocal(sums.total);
#pragma unroll
    for (int d = 0; d < DIMS; d++)
        sums.values[d] *= inverse;
    *(uint4 *)((uint16_t *)out.data + at.in(out) + at.dim) =
        tlf_pack_eight(target.dtype, sums.values);
    if (lse.data && at.dim == 0)
        ((float *)lse.data)[at.in(lse)] = sums.top + fast_log2(sums.total) * LN_2;
}

// Called as late as possible, so that the index arithmetic overlaps the kernel ahead. Calling it
// again changes nothing.
DEVICE void follow_prior_grid() {
    wait_for_prior_grid();
    release_next_grid();
}

// This block's share of sequence b. The loop is the same for all its threads, as shuffles need.
template <class Source, class Params>
DEVICE void merge_slice(const Params &p, int b, int slice) {
    const tlf_merge_target &target = p.target;
    if (target.batch.cu_seqlens_q)
        follow_prior_grid();
    int start, queries = tlf_queries_of(&target.batch, b, &start);
    int64_t cells = (int64_t)queries * target.cells.rows.value * target.cells.columns.value;
    int lanes = 1 << target.lane_bits, lane = threadIdx.x & (lanes - 1);
    int groups = TLF_MERGE_THREADS >> target.lane_bits;
    for (int64_t first = slice * groups; first < cells; first += target.slices.value * groups) {
        int64_t index = first + (threadIdx.x >> target.lane_bits);
        bool inside = index < cells;
        tlf_cell cell = tlf_cell_at(&target.cells, index);
        Place at = {b, start + cell.layer, cell.row, cell.column * DIMS};
        Source source(p, at);
        follow_prior_grid();
        Sums sums = sum_lane(source, lane, lanes, inside ? target.parts : 0);
        sum_group(sums, lanes);
        if (inside && lane == 0)
            store_cell(target, at, sums);
    }
}

template <class Source, class Params>
DEVICE void merge(const Params &p) {
    const tlf_merge_target &target = p.target;
    int slices = target.batch.size * (int)target.slices.value;
    for (int index = blockIdx.x; index < slices; index += gridDim.x) {
        int b = index, slice = tlf_take_digit(&b, target.slices);
        merge_slice<Source>(p, b, slice);
    }
}

extern "C" __global__ void __launch_bounds__(TLF_MERGE_THREADS)
    tlf_merge_parts(const __grid_constant__ tlf_merge_params p) {
    merge<CallerParts>(p);
}

extern "C" __global__ void __launch_bounds__(TLF_MERGE_THREADS)
    tlf_join_splits(const __grid_constant__ tlf_join_params p) {
    merge<SplitParts>(p);
}
