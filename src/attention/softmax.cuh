// Online softmax for the two rows that a thread shares with its quad.
//
// Weights are exp(to_logit * (s - reference)), where the reference is a row's maximum as it once
// stood. A block is weighed against the old references with no search for a maximum. Its sums,
// which are needed anyway, then show whether some weight came near the end of its type's range;
// only then does that row's reference move, and the block is weighed again.
//
// A row's bits never depend on what the other rows make the warp do.
#pragma once

#include "attention/scales.cuh"

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

DEVICE bool quad_any(bool x) {
    return __ballot_sync(ALL_LANES, x) >> (lane_index() & ~3) & 0xf;
}

template <bool SCALES_BY_TILE>
struct Softmax : Scales<SCALES_BY_TILE> {
    using Scales<SCALES_BY_TILE>::to_log2;

    float reference[2] = {-INFINITE, -INFINITE};
    float sum[2] = {0, 0}; // of this thread's columns only

    // Turns a block's scores into weights. `o` is the output so far, unless the block is `fresh`.
    // `failed` has the rows that an attempt() at this block found stale.
    template <class T, int COUNT, int OUTPUTS>
    DEVICE void absorb(const Params &p, float (&s)[COUNT], uint32_t (&weights)[COUNT / 2],
                       float (&o)[OUTPUTS], bool fresh, const bool (&failed)[2] = {}) {
        float bias[2] = {bias_of(p, 0), bias_of(p, 1)}, added[2];
        bool stale[2] = {failed[0] || is_large(bias[0]), failed[1] || is_large(bias[1])};
#pragma unroll 1
        do {
            if (__any_sync(ALL_LANES, stale[0] || stale[1]))
                move_references(p, stale, s, bias, o, fresh);
            weigh<T>(p, s, bias, weights, added);
            stale[0] = added[0] > LARGEST_SUM<T>;
            stale[1] = added[1] > LARGEST_SUM<T>;
        } while (__any_sync(ALL_LANES, stale[0] || stale[1]));
        sum[0] += added[0];
        sum[1] += added[1];
    }

    DEVICE float bias_of(const Params &p, int h) const {
        return -reference[h] * to_log2(p);
    }

    // The same with no branch, where no reference must move. If a row of the warp is `stale`, it
    // returns false and leaves the block to absorb().
    template <class T, int COUNT>
    DEVICE bool attempt(const Params &p, const float (&s)[COUNT], const float (&bias)[2],
                        uint32_t (&weights)[COUNT / 2], bool (&stale)[2]) {
        float added[2];
        weigh<T>(p, s, bias, weights, added);
        stale[0] = is_large(bias[0]) || added[0] > LARGEST_SUM<T>;
        stale[1] = is_large(bias[1]) || added[1] > LARGEST_SUM<T>;
        if (__any_sync(ALL_LANES, stale[0] || stale[1]))
            return false;
        sum[0] += added[0];
        sum[1] += added[1];
        return true;
    }

    // Takes the state that another thread reached by absorbing the same rows' next block.
    template <int OUTPUTS>
    DEVICE void adopt(const Params &p, const float (&references)[2], const float (&sums)[2],
                      float (&o)[OUTPUTS], bool fresh) {
        float factor[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            factor[h] = references[h] > reference[h]
                            ? fast_exp2((reference[h] - references[h]) * to_log2(p))
                            : 1;
            reference[h] = references[h];
            sum[h] = sums[h];
        }
        if (!fresh && __any_sync(ALL_LANES, factor[0] != 1 || factor[1] != 1)) {
#pragma unroll
            for (int i = 0; i < OUTPUTS; i++)
                o[i] *= factor[i / 2 % 2];
        }
    }

  private:
    // bf16 has fp32's range, of which this leaves 2^68 to the values.
    template <class T>
    static constexpr float LARGEST_SUM = T::DTYPE == TLF_BF16 ? 0x1p60f : 0x1p13f;

    // Folding the reference into one FMA rounds it, by 2^-16 of a weight at this size. A larger one
    // is subtracted first, and follows the maximum in every block.
    static DEVICE bool is_large(float bias) {
        return fabsf(bias) > 256;
    }

    template <class T, int COUNT>
    DEVICE void weigh(const Params &p, const float (&s)[COUNT], const float (&bias)[2],
                      uint32_t (&weights)[COUNT / 2], float (&added)[2]) const {
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float low = fast_exp2(fmaf(s[2 * i], to_log2(p), bias[i % 2]));
            float high = fast_exp2(fmaf(s[2 * i + 1], to_log2(p), bias[i % 2]));
            weights[i] = T::pack(low, high);
            added[i % 2] = i < 2 ? low + high : added[i % 2] + (low + high);
        }
    }

    template <int COUNT>
    static DEVICE float row_max(const float (&s)[COUNT], int h) {
        float even = s[2 * h], odd = s[2 * h + 1];
#pragma unroll
        for (int j = 1; j < COUNT / 4; j++) {
            even = fmaxf(even, s[4 * j + 2 * h]);
            odd = fmaxf(odd, s[4 * j + 2 * h + 1]);
        }
        return quad_max(fmaxf(even, odd));
    }

    // Afterwards no weight of a stale row is above 1, so no row is stale twice in one block.
    template <int COUNT, int OUTPUTS>
    DEVICE void move_references(const Params &p, const bool (&stale)[2], float (&s)[COUNT],
                                float (&bias)[2], float (&o)[OUTPUTS], bool fresh) {
        float factor[2], shift[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float peak = row_max(s, h);
            bool looks = quad_any(stale[h]), moves = looks && peak > reference[h];
            factor[h] = moves ? fast_exp2((reference[h] - peak) * to_log2(p)) : 1;
            reference[h] = moves ? peak : reference[h];
            sum[h] *= factor[h];

            float finite = reference[h] == -INFINITE ? 0 : reference[h];
            bool large = is_large(finite * to_log2(p));
            bias[h] = large ? 0 : -finite * to_log2(p);
            shift[h] = large && looks ? finite : 0;
        }
        if (__any_sync(ALL_LANES, shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                s[i] -= shift[i / 2 % 2];
        }
        if (!fresh) {
#pragma unroll
            for (int i = 0; i < OUTPUTS; i++)
                o[i] *= factor[i / 2 % 2];
        }
    }
};
