/* Rows of activations in e4m3, each with a scale. For C and for kernels. */
#ifndef TLF_QUANT_ROWS_H
#define TLF_QUANT_ROWS_H

#include "core/formats.h"

/* A thread of a kernel holds so many pieces of eight values. */
enum { TLF_ROW_PIECES = 4, TLF_ROW_THREADS = 1024 };

/* The scale of a row whose largest magnitude is `amax`, which is NaN if any value is. */
TLF_INLINE float tlf_row_scale(float amax) {
    if (tlf_magnitude_of(amax) >= TLF_F32_INFINITY)
        return tlf_float_of(TLF_F32_NAN);
    return amax / 448.0f > 0x1p-126f ? amax / 448.0f : 0x1p-126f;
}

/* The threads for each of so many rows: as few as can hold one, unless SMs would then idle. */
TLF_INLINE int tlf_row_threads(int64_t rows, int64_t k, int sms) {
    int64_t each = tlf_ceil_div(rows, sms), threads = tlf_ceil_div(k / 8, 2);
    if (each > 2 || (each == 2 && 2 * threads > TLF_ROW_THREADS))
        threads = tlf_ceil_div(k / 8, TLF_ROW_PIECES);
    return (int)tlf_clamp(tlf_round_up(threads, 32), 32, TLF_ROW_THREADS);
}

#endif
