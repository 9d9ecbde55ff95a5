/* Inner products, and what fp32 does to them. */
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
