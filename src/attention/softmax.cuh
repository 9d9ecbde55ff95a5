// Online softmax for the two rows that a thread shares with its quad.
//
// Weights are exp(to_logit * (s - reference)). The reference is a row's maximum as it once stood,
// and moves only when the maximum has passed it by a factor of 2^8. So most blocks need no row
// maximum, no shuffle and no rescaling: only proof that no score is too large.
// A row's bits never depend on which path the other rows make the warp take.
#pragma once

#include "attention/schedule.cuh"
#include "cuda/ptx/number.cuh"

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

struct Softmax {
    float reference[2] = {-INFINITE, -INFINITE};
    float sum[2] = {0, 0}; // of this thread's columns only

    // Replaces scores with weights. Returns true, for the whole warp, if what was accumulated
    // before must be multiplied by `factor`.
    template <int COUNT>
    DEVICE bool absorb(const Params &p, float (&s)[COUNT], float (&factor)[2]) {
        float bias[2] = {-reference[0] * p.to_log2, -reference[1] * p.to_log2};
        bool calm = is_calm(p, s, 0, bias[0]) & is_calm(p, s, 1, bias[1]);
        bool moved = !__all_sync(ALL_LANES, calm) && move_references(p, s, bias, factor);
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            s[i] = fast_exp2(fmaf(s[i], p.to_log2, bias[i / 2 % 2]));
            sum[i / 2 % 2] += s[i];
        }
        return moved;
    }

  private:
    // Folding the reference into one FMA rounds it, by 2^-16 of a weight at this size. Past it, the
    // reference is subtracted first.
    static constexpr float LARGEST_BIAS = 256;

    // Rounded down, since it can lie between two huge floats.
    DEVICE float limit(const Params &p, int h) const {
        return __fadd_rd(reference[h], p.slack);
    }

    // Against a limit that is not negative, floats compare as integers do, and the integer maximum
    // takes three operands.
    template <int COUNT>
    DEVICE bool is_calm(const Params &p, const float (&s)[COUNT], int h, float bias) const {
        int peaks[2] = {0, 0};
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++)
            peaks[j % 2] = __vimax3_s32(peaks[j % 2], __float_as_int(s[4 * j + 2 * h]),
                                        __float_as_int(s[4 * j + 2 * h + 1]));
        return (max(peaks[0], peaks[1]) <= __float_as_int(limit(p, h))) & (bias >= -LARGEST_BIAS);
    }

    template <int COUNT>
    DEVICE bool move_references(const Params &p, float (&s)[COUNT], float (&bias)[2],
                                float (&factor)[2]) {
        float shift[2];
        bool moved = false;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float even = s[2 * h], odd = s[2 * h + 1];
#pragma unroll
            for (int j = 1; j < COUNT / 4; j++) {
                even = fmaxf(even, s[4 * j + 2 * h]);
                odd = fmaxf(odd, s[4 * j + 2 * h + 1]);
            }
            float peak = quad_max(fmaxf(even, odd));
            bool moves = peak > limit(p, h);
            factor[h] = moves ? fast_exp2((reference[h] - peak) * p.to_log2) : 1;
            reference[h] = moves ? peak : reference[h];
            sum[h] *= factor[h];
            moved |= moves;

            float finite = reference[h] == -INFINITE ? 0 : reference[h];
            bool large = fabsf(finite * p.to_log2) > LARGEST_BIAS;
            bias[h] = large ? 0 : -finite * p.to_log2;
            shift[h] = large ? finite : 0;
        }
        if (__any_sync(ALL_LANES, shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                s[i] -= shift[i / 2 % 2];
        }
        return __any_sync(ALL_LANES, moved);
    }
};
