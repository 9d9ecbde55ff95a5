/* One cell of the quantiser: a block of values that share a scale. convert_params.h says why the
 * CPU and the kernels get the same bits from it. */
#ifndef TLF_QUANT_QUANTIZE_CELL_H
#define TLF_QUANT_QUANTIZE_CELL_H

#include "quant/convert_params.h"
#include "quant/nvfp4_codes.h"
#include "quant/scales.h"

#include <math.h>
#include <stdbool.h>

enum { TLF_E4M3_ONE = 0x38, TLF_E4M3_LEAST = 0x01 };

/* False for padding. */
TLF_INLINE bool tlf_holds_block(const tlf_packed *m, int32_t row, int32_t block) {
    return row < m->rows && block < m->k / TLF_NVFP4_BLOCK;
}

/* Sixteen values, counted by the cell's column. */
TLF_INLINE void tlf_load_block(const tlf_dense_matrix *m, tlf_cell cell, float *x) {
    tlf_load_run(m->data, m->dtype, tlf_dense_offset(m, cell, TLF_NVFP4_BLOCK), TLF_NVFP4_BLOCK, x);
}

/* The bits of a block's largest magnitude among those whose bits are under `bound`. */
TLF_INLINE uint32_t tlf_largest_under(const float *x, uint32_t bound) {
    uint32_t largest = 0;
    for (int i = 0; i < TLF_NVFP4_BLOCK; i++) {
        uint32_t magnitude = tlf_magnitude_of(x[i]) < bound ? tlf_magnitude_of(x[i]) : 0;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

/* The bits of the largest finite magnitude in a cell of the quantiser. */
TLF_INLINE uint32_t tlf_finite_amax_of_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    if (!tlf_holds_block(&p->to, cell.row, cell.column))
        return 0;
    float x[TLF_NVFP4_BLOCK];
    tlf_load_block(&p->dense, cell, x);
    return tlf_largest_under(x, TLF_F32_INFINITY);
}

TLF_INLINE void tlf_store_global_scale(const tlf_convert_params *p, int64_t index, uint32_t amax) {
    float scale = tlf_float_of(amax) / (6.0f * 448.0f);
    p->to.global_scales[index * p->to.global_stride] = amax ? fmaxf(scale, 0x1p-117f) : 1.0f;
}

TLF_INLINE bool tlf_needs_nan_scale(uint32_t amax, float global) {
    return amax >= TLF_F32_INFINITY || !(global > 0) || tlf_bits_of(global) == TLF_F32_INFINITY;
}

TLF_INLINE uint8_t tlf_block_scale(uint32_t amax, float global) {
    if (tlf_needs_nan_scale(amax, global))
        return TLF_E4M3_NAN;
    if (!amax)
        return TLF_E4M3_ONE;
    uint8_t scale = tlf_f32_to_e4m3(tlf_float_of(amax) / 6.0f / global);
    return scale ? scale : (uint8_t)TLF_E4M3_LEAST;
}

/* The rounded x / step for x >= 0, from a reciprocal that a whole block shares: the remainder of an
 * estimate is exact in an FMA, and corrects it. That needs a step far from the ends of fp32. Then a
 * quotient that underflows still has code 0, and one that overflows saturates. */
TLF_INLINE float tlf_corrected_quotient(float x, float step, float reciprocal) {
    float estimate = x * reciprocal;
    return fmaf(fmaf(-estimate, step, x), reciprocal, estimate);
}

TLF_INLINE void tlf_divide_magnitudes(const float *x, float step, float *quotients) {
#ifdef __CUDA_ARCH__
    if (step > 0x1p-60f && step < 0x1p60f) {
        float reciprocal = 1.0f / step;
        for (int i = 0; i < TLF_NVFP4_BLOCK; i++)
            quotients[i] = tlf_corrected_quotient(fabsf(x[i]), step, reciprocal);
        return;
    }
#endif
    /* A tiny global scale can make the step 0, and zero must stay zero. */
    for (int i = 0; i < TLF_NVFP4_BLOCK; i++)
        quotients[i] = fabsf(x[i]) / (x[i] == 0 ? 1.0f : step);
}

TLF_INLINE uint64_t tlf_block_codes(const float *x, float step) {
    float quotients[TLF_NVFP4_BLOCK];
    tlf_divide_magnitudes(x, step, quotients);
    uint32_t halves[2] = {0, 0};
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < 8; i++) {
            uint32_t code = tlf_f32_to_e2m1(copysignf(quotients[8 * half + i], x[8 * half + i]));
            halves[half] |= code << 4 * i;
        }
    return (uint64_t)halves[1] << 32 | halves[0];
}

/* A block with a NaN scale gets codes of 0, in every format. */
TLF_INLINE void tlf_quantize_nvfp4_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    uint8_t scale = 0;
    if (tlf_holds_block(&p->to, cell.row, cell.column)) {
        float x[TLF_NVFP4_BLOCK];
        tlf_load_block(&p->dense, cell, x);
        float global = tlf_global_scale(&p->to, cell.layer);
        scale = tlf_block_scale(tlf_largest_under(x, UINT32_MAX), global);
        uint64_t codes =
            scale == TLF_E4M3_NAN ? 0 : tlf_block_codes(x, tlf_e4m3_to_f32(scale) * global);
        tlf_store_codes(&p->to, cell.layer, cell.row, cell.column, codes);
    }
    *tlf_nvfp4_raw_scale_at(&p->to, cell.layer, (uint32_t)cell.row, (uint32_t)cell.column) = scale;
}

TLF_INLINE void tlf_quantize_mxfp4_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    float x[2][TLF_NVFP4_BLOCK], global = tlf_global_scale(&p->to, cell.layer);
    tlf_cell left = {cell.layer, cell.row, 2 * cell.column};
    tlf_cell right = {cell.layer, cell.row, 2 * cell.column + 1};
    tlf_load_block(&p->dense, left, x[0]);
    tlf_load_block(&p->dense, right, x[1]);
    uint32_t amax =
        (uint32_t)tlf_max(tlf_largest_under(x[0], UINT32_MAX), tlf_largest_under(x[1], UINT32_MAX));
    uint32_t scale = TLF_E8M0_NAN;
    if (!tlf_needs_nan_scale(amax, global)) {
        /* A fraction over 1.75, which is 7 / 4, carries into the exponent. */
        uint32_t ratio = tlf_bits_of(tlf_float_of(amax) / global);
        scale =
            ratio == TLF_F32_INFINITY ? 254 : (uint32_t)tlf_max((ratio + 0x1fffff) >> 23, 2) - 2;
    }
    float step = tlf_e8m0_to_f32(scale) * global;
    uint64_t first = scale == TLF_E8M0_NAN ? 0 : tlf_block_codes(x[0], step);
    uint64_t second = scale == TLF_E8M0_NAN ? 0 : tlf_block_codes(x[1], step);
    tlf_store_codes(&p->to, cell.layer, cell.row, left.column, first);
    tlf_store_codes(&p->to, cell.layer, cell.row, right.column, second);
    *tlf_scale_at(&p->to, cell.layer, cell.row, cell.column * 32) = (uint8_t)scale;
}

/* For finite values from -below to above. The scale is positive and finite. */
TLF_INLINE uint16_t tlf_int4_scale(const tlf_packed *m, float below, float above, float global) {
    float spacing = m->has_zeros ? (above + below) / 15.0f : fmaxf(below, above) / 7.5f;
    if (tlf_bits_of(spacing) == TLF_F32_INFINITY)
        spacing = above / 15.0f + below / 15.0f;
    float scale = below == 0 && above == 0 ? 1.0f : spacing / global;
    return (uint16_t)TLF_BY_16_BIT_TYPE(m->scale_dtype, tlf_clamp(tlf_f32_to_f16(scale), 1, 0x7bff),
                                        tlf_clamp(tlf_f32_to_bf16(scale), 1, 0x7f7f));
}

/* A tiny global scale can make the step 0, and zero must stay zero. */
TLF_INLINE uint32_t tlf_int4_code(float x, float step, float zero) {
    float code = rintf(x / (x == 0 ? 1.0f : step)) + zero;
    return code > 15 ? 15 : code > 0 ? (uint32_t)code : 0;
}

/* A block may be a whole row, so it is read twice. */
TLF_INLINE void tlf_quantize_int4_cell(const tlf_convert_params *p, int64_t index) {
    const tlf_packed *m = &p->to;
    tlf_cell cell = tlf_cell_at(&p->cells, index), run = cell;
    int32_t k = cell.column << m->block_bits, first = k / TLF_NVFP4_BLOCK;
    int32_t end = (int32_t)tlf_min(k + (1 << m->block_bits), m->k) / TLF_NVFP4_BLOCK;
    float x[TLF_NVFP4_BLOCK], below = 0, above = 0, global = tlf_global_scale(m, cell.layer);
    uint32_t amax = 0;
    for (run.column = first; run.column < end; run.column++) {
        tlf_load_block(&p->dense, run, x);
        amax = (uint32_t)tlf_max(amax, tlf_largest_under(x, UINT32_MAX));
        for (int i = 0; i < TLF_NVFP4_BLOCK; i++) {
            below = -x[i] > below ? -x[i] : below;
            above = x[i] > above ? x[i] : above;
        }
    }
    bool spoilt = tlf_needs_nan_scale(amax, global);
    uint16_t *scale = (uint16_t *)tlf_scale_at(m, cell.layer, cell.row, k);
    *scale = spoilt ? 0x7fff : tlf_int4_scale(m, below, above, global);
    float step = tlf_load_element(scale, m->scale_dtype, 0) * global;
    uint32_t zero = m->has_zeros ? tlf_int4_code(below, step, 0) : TLF_INT4_MIDDLE;
    if (m->has_zeros)
        *tlf_zero_at(m, cell.layer, cell.row, k) = (uint8_t)zero;
    for (run.column = first; run.column < end; run.column++) {
        tlf_load_block(&p->dense, run, x);
        uint64_t codes = 0;
        for (int i = 0; i < TLF_NVFP4_BLOCK; i++)
            codes |= (uint64_t)tlf_int4_code(x[i], step, (float)zero) << 4 * i;
        tlf_store_codes(m, cell.layer, cell.row, run.column, spoilt ? 0 : codes);
    }
}

#endif
