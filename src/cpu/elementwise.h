/* The exponential, and the routines that map a tile in place. Every use of the exponential is
 * arranged to have an argument of at most 0, so nothing overflows. NaN passes through. */
#ifndef TLF_CPU_ELEMENTWISE_H
#define TLF_CPU_ELEMENTWISE_H

#include "cpu/kernels.h"
#include "cpu/vector.h"

#include <math.h>

/* Below this, exp(x) is about to be subnormal, which is slow to compute with. It counts as 0. */
#define LOWEST_EXPONENT (-87.0f)

/* For x <= 0, finds a power of two and the `excess` in exp(x) = power * (1 + excess). */
INLINE floats split_exp(floats x, floats *excess) {
    const float log2_e = 1.44269504f;
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f; /* n * ln2_high is exact */
    const float rounder = 0x1.8p23f + 127; /* leaves the biased exponent in the sum's low bits */

    words vanishes = (words)(x < LOWEST_EXPONENT);
    x = larger(splat(LOWEST_EXPONENT), x);
    floats biased = multiply_add(x, splat(log2_e), splat(rounder)), n = biased - rounder;
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));

    /* With |r| <= ln(2) / 2, six terms of the series are within 2e-7 of exp(r). */
    floats series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(r, series, splat(1.0f / 24));
    series = multiply_add(r, series, splat(1.0f / 6));
    series = multiply_add(r, series, splat(1.0f / 2));
    *excess = r * multiply_add(r, series, splat(1));
    return (floats)((words)biased << 23 & ~vanishes);
}

INLINE floats exp_of(floats x) {
    floats excess, power = split_exp(x, &excess);
    return multiply_add(power, excess, power);
}

/* Built on exp(x) - 1, so that it keeps its relative accuracy near 0. */
INLINE floats tanh_of(floats x) {
    floats excess, power = split_exp(-2 * absolute(x), &excess);
    floats less_one = multiply_add(power, excess, power - 1);
    return with_sign(absolute(less_one / (less_one + 2)), (words)x);
}

INLINE floats sigmoid_of(floats x) {
    floats e = exp_of(-absolute(x));
    return choose((words)(x < 0), e, splat(1)) / (e + 1);
}

ROUTINE void scale_columns(const tlf_cpu_tile *tile, const float *factors, const float *addends) {
    const tlf_cpu_tile x = *tile;
    for (int64_t j = 0; j < x.cols; j += LANES) {
        floats factor = load(factors + j), addend = addends ? load(addends + j) : splat(0);
        for (int64_t i = 0; i < x.rows; i++) {
            float *at = x.data + i * x.stride + j;
            save(at, multiply_add(load(at), factor, addend));
        }
    }
}

ROUTINE void soft_limit(const tlf_cpu_tile *tile, float limit) {
    const tlf_cpu_tile x = *tile;
    for (int64_t i = 0; i < x.rows; i++) {
        for (int64_t j = 0; j < x.cols; j += LANES) {
            float *at = x.data + i * x.stride + j;
            save(at, limit * tanh_of(load(at) / limit));
        }
    }
}

ROUTINE void gate(const tlf_cpu_tile *tile, const float *y, float linear, float cubic) {
    const tlf_cpu_tile x = *tile;
    for (int64_t i = 0; i < x.rows; i++) {
        for (int64_t j = 0; j < x.cols; j += LANES) {
            int64_t at = i * x.stride + j;
            floats value = load(x.data + at);
            /* The sigmoid is flat long before the cap, which keeps 0 * infinity out of it. */
            floats square = smaller(splat(1e30f), value * value);
            floats slope = multiply_add(square, splat(cubic), splat(linear));
            save(x.data + at, value * sigmoid_of(value * slope) * (y ? load(y + at) : splat(1)));
        }
    }
}

/* Two chains, since one would wait on its own latency. */
INLINE floats column_peak(const float *column, int64_t rows, int64_t stride, floats peak) {
    floats other = peak;
    for (int64_t top = 0, bottom = rows - 1; top <= bottom; top++, bottom--) {
        peak = larger(load(column + top * stride), peak);
        other = larger(load(column + bottom * stride), other);
    }
    return larger(peak, other);
}

ROUTINE void softmax_step(const tlf_cpu_tile *tile, float *peaks, float *totals, float *decays) {
    const tlf_cpu_tile x = *tile;
    for (int64_t j = 0; j < x.cols; j += LANES) {
        floats old_peak = load(peaks + j);
        floats peak = column_peak(x.data + j, x.rows, x.stride, old_peak);
        floats shift = choose((words)(peak == -INFINITY), splat(0), peak); /* never inf - inf */
        floats decay = exp_of(old_peak - shift), total = splat(0);
        for (int64_t i = 0; i < x.rows; i++) {
            float *at = x.data + i * x.stride + j;
            floats weight = exp_of(load(at) - shift);
            save(at, weight);
            total += weight;
        }
        save(peaks + j, peak);
        save(decays + j, decay);
        save(totals + j, multiply_add(load(totals + j), decay, total));
    }
}

#endif
