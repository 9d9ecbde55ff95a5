/* The scales and zeros of every format, in any layout. For C and for kernels. Each function takes
 * the k of any value in the block, since a prepack repeats a whole row's scale in each unit. */
#ifndef TLF_QUANT_SCALES_H
#define TLF_QUANT_SCALES_H

#include "core/formats.h"
#include "quant/layout.h"

enum { TLF_E8M0_NAN = 255, TLF_INT4_MIDDLE = 8 };

TLF_INLINE float tlf_e8m0_to_f32(uint32_t scale) {
    return tlf_float_of(scale == TLF_E8M0_NAN ? TLF_F32_NAN : scale ? scale << 23 : 1u << 22);
}

/* In a prepack: the end of the codes of the unit that holds (row, k). */
TLF_INLINE uint8_t *tlf_unit_scales(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    return m->data + l * m->data_batch_stride + tlf_unit_offset(m, row, k) + TLF_UNIT_CODE_BYTES;
}

/* Counts the blocks of that unit. */
TLF_INLINE int tlf_block_in_unit(const tlf_packed *m, int32_t row, int32_t k) {
    return (row & 7) * tlf_unit_blocks(m) + ((k & (TLF_UNIT_K - 1)) >> m->block_bits);
}

TLF_INLINE uint8_t *tlf_scale_at(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    if (tlf_prepacked(m))
        return tlf_unit_scales(m, l, row, k) + tlf_block_in_unit(m, row, k) * tlf_scale_bytes(m);
    return tlf_nvfp4_raw_scale_at(m, l, (uint32_t)row,
                                  (uint32_t)((k >> m->block_bits) * tlf_scale_bytes(m)));
}

/* For a matrix that has zeros. */
TLF_INLINE uint8_t *tlf_zero_at(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    if (tlf_prepacked(m))
        return tlf_unit_scales(m, l, row, k) +
               (TLF_UNIT_ROWS * tlf_unit_blocks(m) * 2 + tlf_block_in_unit(m, row, k));
    return m->zeros + l * m->zero_batch_stride + row * m->zero_row_stride + (k >> m->block_bits);
}

TLF_INLINE int tlf_load_zero(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    return m->has_zeros ? *tlf_zero_at(m, l, row, k) & 15 : (int)TLF_INT4_MIDDLE;
}

/* The top of a row of MXFP4. Plain scales are stored as they are, like those under a top of NaN. */
TLF_INLINE uint32_t tlf_load_top(const tlf_packed *m, int64_t l, int32_t row) {
    return tlf_prepacked(m) ? *tlf_top_at(m, l, row) : (uint32_t)TLF_E8M0_NAN;
}

TLF_INLINE uint32_t tlf_scale_to_stored(uint32_t scale, uint32_t top) {
    return top == TLF_E8M0_NAN ? scale : (scale + 254 - top) % 255;
}

TLF_INLINE uint32_t tlf_scale_from_stored(uint32_t stored, uint32_t top) {
    return top == TLF_E8M0_NAN ? stored : (stored + 1 + top) % 255;
}

TLF_INLINE float tlf_load_scale(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    const uint8_t *at = tlf_scale_at(m, l, row, k);
    if (m->format == TLF_FORMAT_NVFP4)
        return tlf_e4m3_to_f32(*at);
    if (m->format == TLF_FORMAT_MXFP4)
        return tlf_e8m0_to_f32(tlf_scale_from_stored(*at, tlf_load_top(m, l, row)));
    return tlf_load_element(at, m->scale_dtype, 0);
}

#endif
