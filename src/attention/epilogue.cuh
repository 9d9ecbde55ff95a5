// From a finished tile's accumulators to out and lse: directly, or as a partial result.
#pragma once

#include "attention/softmax.cuh"
#include "cuda/fragment.cuh"
#include "cuda/ptx/global.cuh"

struct RowTotal {
    float lse;
    float inverse; // turns the accumulator into the output
};

template <bool GENERAL, class Softmax>
DEVICE RowTotal total_of(const Params &p, const Tile &t, const Softmax &softmax, int h, int head) {
    float sum = quad_sum(softmax.sum[h]);
    RowTotal total = {fmaf(fast_log2(sum), LN_2, softmax.reference[h] * softmax.to_logit(p)),
                      sum == 0 ? 0 : fast_reciprocal(sum) * softmax.of_values()};
    if (GENERAL && p.sinks && t.split == 0) {
        float sink = load_float(p.sinks, p.sinks_dtype, head * p.sinks_stride);
        float peak = fmaxf(sink, total.lse);
        if (sink != -INFINITE) {
            float kept = fast_exp2((total.lse - peak) * LOG2_E);
            float both = kept + fast_exp2((sink - peak) * LOG2_E);
            total = {fmaf(fast_log2(both), LN_2, peak),
                     total.inverse * kept * fast_reciprocal(both)};
        }
    }
    return total;
}

template <class T, int COUNT>
DEVICE void store_output_row(const Params &p, const float (&o)[COUNT], int h, float inverse,
                             int64_t offset, int first, bool exists) {
    auto pair = [&](int j) {
        return T::pack(o[4 * j + 2 * h] * inverse, o[4 * j + 2 * h + 1] * inverse);
    };
    int column = first + lane_index() % 4 * 8;
    uint16_t *to = (uint16_t *)p.out + offset + column;
#pragma unroll
    for (int j = 0; j < COUNT / 4; j += 4) {
        uint4 piece = gather_rows({pair(j), pair(j + 1), pair(j + 2), pair(j + 3)});
        store_global128_if(exists && 8 * j + column < p.v_dim, to + 8 * j, piece);
    }
}

template <int COUNT>
DEVICE void store_partial_row(const Params &p, const float (&o)[COUNT], int h, float inverse,
                              int64_t slot_row, int first, bool exists) {
    float *to = p.partials + slot_row * p.v_dim + first + lane_index() % 4 * 2;
#pragma unroll
    for (int j = 0; j < COUNT / 4; j++)
        if (exists && first + 8 * j < p.v_dim)
            *(float2 *)(to + 8 * j) = {o[4 * j + 2 * h] * inverse, o[4 * j + 2 * h + 1] * inverse};
}

// `o` holds the columns from `first` on.
template <class T, bool GENERAL, class Softmax, int COUNT>
DEVICE void store_tile(const Params &p, const Tile &t, int row, const Softmax &softmax,
                       const float (&o)[COUNT], int first = 0) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        RowPlace place(p, t, row + 8 * h);
        RowTotal total = total_of<GENERAL>(p, t, softmax, h, place.head);
        bool leads = place.exists && lane_index() % 4 == 0 && !first;
        if (t.slot < 0) {
            if (p.lse && leads)
                p.lse[place.offset(t, p.lse_strides)] = total.lse;
            store_output_row<T>(p, o, h, total.inverse, place.offset(t, p.out_strides), first,
                                place.exists);
        } else {
            if (leads)
                p.partial_lses[t.slot + row + 8 * h] = total.lse;
            store_partial_row(p, o, h, total.inverse, t.slot + row + 8 * h, first, place.exists);
        }
    }
}
