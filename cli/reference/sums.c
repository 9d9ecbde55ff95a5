/* Inner products, and what tensor cores do to them. */
#include "reference/reference.h"

VECTORISED Sum dot(const float *a, const float *b, int64_t count) {
    enum { LANES = 8 }; /* independent sums, which the compiler can keep in vectors */
    double values[LANES] = {0}, magnitudes[LANES] = {0};
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
#pragma omp simd
        for (int lane = 0; lane < LANES; lane++) {
            double product = (double)a[i + lane] * b[i + lane];
            values[lane] += product;
            magnitudes[lane] += fabs(product);
        }
    }
    Sum sum = {0, 0};
    for (; i < count; i++) {
        sum.value += (double)a[i] * b[i];
        sum.magnitude += fabs((double)a[i] * b[i]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        sum.value += values[lane];
        sum.magnitude += magnitudes[lane];
    }
    return sum;
}

/* Tensor cores truncate, so the errors of successive steps add up rather than cancel; but partial
 * sums of mixed signs stay near magnitude / sqrt(terms). At 7168 terms this allows a sixth of one
 * average product. */
double accumulation_error(double magnitude, int64_t terms) {
    return 0x1p-22 * (4 + sqrt((double)terms)) * magnitude;
}

/* Each step adds 32 products to the running sum, and cuts every one of them to 14 bits of the
 * largest. However K is split, no running sum leaves the span of those from the start. */
VECTORISED Estimate dot_in_fp8(const float *a, const float *b, int64_t count) {
    enum { STEP = 16 };
    double sum = 0, low = 0, high = 0, largest = 0;
    for (int64_t first = 0; first < count; first += STEP) {
        double part = 0, magnitude = 0;
#pragma omp simd reduction(+ : part, magnitude)
        for (int i = 0; i < STEP; i++) {
            double product = (double)a[first + i] * b[first + i];
            part += product;
            magnitude += fabs(product);
        }
        sum += part;
        low = sum < low ? sum : low;
        high = sum > high ? sum : high;
        largest = magnitude > largest ? magnitude : largest;
    }
    return (Estimate){sum, 0x1p-13 * (2 + 2.5 * sqrt((double)count)) * (high - low + largest)};
}

VECTORISED double scattered_error(const float *doubts, const float *factors, int64_t count,
                                  double spread) {
    double sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum, squares)
    for (int64_t i = 0; i < count; i++) {
        double term = (double)doubts[i] * factors[i];
        sum += fabs(term);
        squares += term * term;
    }
    return fmin(sum, spread * sqrt(squares));
}
