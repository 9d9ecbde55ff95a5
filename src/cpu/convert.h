/* Conversions between the caller's memory and fp32 tiles. Both directions walk the caller's matrix
 * along its shorter stride, a vector at a time, and move single lanes only where a side is strided
 * or the line ends. */
#ifndef TLF_CPU_CONVERT_H
#define TLF_CPU_CONVERT_H

#include "cpu/kernels.h"
#include "cpu/vector.h"

typedef uint8_t octets __attribute__((vector_size(LANES)));

/* One vector of elements as they lie in memory. */
typedef union elements {
    floats wide;
    halves narrow;
    octets codes;
    char bytes[sizeof(floats)];
} elements;

/* Moved into an fp16, an e4m3's bits are 2^-8 of its value, subnormals included. */
INLINE floats from_e4m3(octets codes) {
    halves bits = __builtin_convertvector(codes, halves), magnitude = bits & 0x7f;
    halves is_nan = (halves)(magnitude == TLF_E4M3_NAN);
    return from_f16((bits & 0x80) << 8 | magnitude << 7 | is_nan) * 0x1p8f;
}

INLINE elements widen(elements x, int32_t dtype) {
    if (dtype == TLF_E4M3)
        x.wide = from_e4m3(x.codes);
    if (dtype == TLF_F16)
        x.wide = from_f16(x.narrow);
    if (dtype == TLF_BF16)
        x.wide = (floats)(zero_extend(x.narrow) << 16);
    return x;
}

INLINE halves to_bf16(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    /* NOLINTNEXTLINE(misc-redundant-expression): it is false in the lanes that hold NaN */
    floats result = choose((words)(x == x), (floats)rounded, splat(tlf_float_of(TLF_F32_NAN)));
    return __builtin_convertvector((words)result >> 16, halves);
}

INLINE elements narrow(elements x, int32_t dtype) {
    if (dtype == TLF_F16)
        x.narrow = to_f16(x.wide);
    if (dtype == TLF_BF16)
        x.narrow = to_bf16(x.wide);
    return x;
}

/* Converts `length` elements, of which one side is fp32. Steps count bytes. The types are constants
 * wherever this is inlined. */
INLINE void convert_line(const char *from, int64_t from_step, int32_t from_type, char *to,
                         int64_t to_step, int32_t to_type, int64_t length) {
    const int from_size = tlf_dtype_bytes(from_type), to_size = tlf_dtype_bytes(to_type);
    int64_t done = 0;
    if (from_step == from_size && to_step == to_size) {
        for (; done + LANES <= length; done += LANES) {
            elements x;
            memcpy(&x, from + done * from_size, LANES * from_size);
            x = narrow(widen(x, from_type), to_type);
            memcpy(to + done * to_size, &x, LANES * to_size);
        }
    }
    for (; done < length; done += LANES) {
        int count = (int)tlf_min(LANES, length - done);
        elements x = {splat(0)};
        if (from_step == from_size && count == LANES)
            memcpy(&x, from + done * from_size, LANES * from_size);
        else
            for (int i = 0; i < count; i++)
                memcpy(x.bytes + i * from_size, from + (done + i) * from_step, from_size);
        x = narrow(widen(x, from_type), to_type);
        if (to_step == to_size && count == LANES)
            memcpy(to + done * to_size, &x, LANES * to_size);
        else
            for (int i = 0; i < count; i++)
                memcpy(to + (done + i) * to_step, x.bytes + i * to_size, to_size);
    }
}

/* Short lines that lie far apart defeat the hardware's own prefetcher. */
enum { LINES_AHEAD = 8, PREFETCH_BYTES = 512 };

INLINE void prefetch(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64)
        __builtin_prefetch(start + at);
}

INLINE void convert_lines(const tlf_cpu_view *view, const tlf_cpu_tile *tile, int32_t dtype,
                          bool packing) {
    const int size = tlf_dtype_bytes(dtype);
    bool down = tile->cols == 1 || (tile->rows > 1 && view->row_stride < view->col_stride);
    int64_t lines = down ? tile->cols : tile->rows, length = down ? tile->rows : tile->cols;
    int64_t view_step = size * (down ? view->row_stride : view->col_stride);
    int64_t view_jump = size * (down ? view->col_stride : view->row_stride);
    int64_t tile_step = 4 * (down ? tile->stride : 1), tile_jump = 4 * (down ? 1 : tile->stride);

    /* Going down, a piece of each line at a time keeps the tile's rows in the first-level cache. */
    int64_t piece = down ? 128 : length;
    for (int64_t start = 0; start < length; start += piece) {
        int64_t count = tlf_min(piece, length - start);
        for (int64_t line = 0; line < lines; line++) {
            char *outer = (char *)view->data + line * view_jump + start * view_step;
            char *inner = (char *)tile->data + line * tile_jump + start * tile_step;
            if (packing && view_step == size && line + LINES_AHEAD < lines)
                prefetch(outer + LINES_AHEAD * view_jump, tlf_min(count * size, PREFETCH_BYTES));
            if (packing)
                convert_line(outer, view_step, dtype, inner, tile_step, TLF_F32, count);
            else
                convert_line(inner, tile_step, TLF_F32, outer, view_step, dtype, count);
        }
    }
}

INLINE void convert(const tlf_cpu_view *view, const tlf_cpu_tile *tile, bool packing) {
    if (view->dtype == TLF_F32)
        convert_lines(view, tile, TLF_F32, packing);
    else
        TLF_BY_16_BIT_TYPE(view->dtype, convert_lines(view, tile, TLF_F16, packing),
                           convert_lines(view, tile, TLF_BF16, packing));
}

ROUTINE void pack(const tlf_cpu_view *from, const tlf_cpu_tile *to) {
    if (from->dtype == TLF_E4M3)
        convert_lines(from, to, TLF_E4M3, true);
    else
        convert(from, to, true);
}

ROUTINE void store(const tlf_cpu_tile *from, const tlf_cpu_view *to) {
    convert(to, from, false);
}

ROUTINE void expand_e2m1(const uint32_t *codes, int64_t code_stride,
                         const tlf_cpu_code_place *places, const float *scales,
                         const tlf_cpu_tile *tile) {
    const tlf_cpu_tile to = *tile;
    for (int64_t i = 0; i < to.rows; i++) {
        const uint32_t *from = codes + places[i].row * code_stride;
        int down = places[i].magnitude_bit, up = 31 - places[i].sign_bit;
        UNROLLED for (int64_t j = 0; j < to.cols; j += LANES) {
            words bits = (words)load(from + j);
            floats value = with_sign(e2m1_magnitude(bits >> down), bits << up);
            save(to.data + i * to.stride + j, value * load(scales + j));
        }
    }
}

ROUTINE void expand_int4(const uint32_t *codes, int64_t code_stride,
                         const tlf_cpu_code_place *places, const float *scales, const float *zeros,
                         const tlf_cpu_tile *tile) {
    const tlf_cpu_tile to = *tile;
    for (int64_t i = 0; i < to.rows; i++) {
        const uint32_t *from = codes + places[i].row * code_stride;
        int down = places[i].magnitude_bit;
        UNROLLED for (int64_t j = 0; j < to.cols; j += LANES) {
            /* The last place of 2^23 is 1. */
            words bits = ((words)load(from + j) >> down & 15) | tlf_bits_of(0x1p23f);
            floats value = (floats)bits - 0x1p23f - load(zeros + j);
            save(to.data + i * to.stride + j, value * load(scales + j));
        }
    }
}

#endif
