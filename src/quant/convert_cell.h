/* One cell of each conversion. The CPU and the kernels both run this code, so they give the same
 * bits. No product here feeds a sum, which leaves a compiler nothing to fuse; and nvcc divides as
 * IEEE does and keeps subnormals, as long as it is not asked for fast maths. */
#ifndef TLF_QUANT_CONVERT_CELL_H
#define TLF_QUANT_CONVERT_CELL_H

#include "core/formats.h"
#include "quant/convert_params.h"
#include "quant/nvfp4_codes.h"

#include <math.h>
#include <stdbool.h>

enum { TLF_E4M3_ONE = 0x38, TLF_E4M3_LEAST = 0x01 };

TLF_INLINE int64_t tlf_dense_offset(const tlf_dense_matrix *m, tlf_cell cell, int values) {
    return cell.layer * m->batch_stride + cell.row * m->row_stride + (int64_t)cell.column * values;
}

/* False for padding. */
TLF_INLINE bool tlf_holds_block(const tlf_nvfp4_matrix *m, int32_t row, int32_t block) {
    return row < m->rows && block < m->k / TLF_NVFP4_BLOCK;
}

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

TLF_INLINE uint8_t tlf_block_scale(uint32_t amax, float global) {
    if (amax >= TLF_F32_INFINITY || !(global > 0) || tlf_bits_of(global) == TLF_F32_INFINITY)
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

/* A block with a NaN scale gets codes of 0. */
TLF_INLINE void tlf_quantize_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    uint8_t scale = 0;
    if (tlf_holds_block(&p->to, cell.row, cell.column)) {
        float x[TLF_NVFP4_BLOCK];
        tlf_load_block(&p->dense, cell, x);
        float global = tlf_nvfp4_global(&p->to, cell.layer);
        scale = tlf_block_scale(tlf_largest_under(x, UINT32_MAX), global);
        uint64_t codes =
            scale == TLF_E4M3_NAN ? 0 : tlf_block_codes(x, tlf_e4m3_to_f32(scale) * global);
        tlf_store_bytes8(tlf_nvfp4_codes_at(&p->to, cell.layer, cell.row, cell.column), codes);
    }
    *tlf_nvfp4_scale_at(&p->to, cell.layer, cell.row, cell.column) = scale;
}

/* A GPU's product has only this NaN, and a CPU's keeps a sign and a payload. */
TLF_INLINE float tlf_with_one_nan(float product) {
#ifdef __CUDA_ARCH__
    return product;
#else
    return isnan(product) ? tlf_float_of(TLF_F32_NAN) : product;
#endif
}

TLF_INLINE void tlf_dequantize_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    int32_t block = cell.column >> 1;
    uint8_t scale = *tlf_nvfp4_scale_at(&p->from, cell.layer, cell.row, block);
    uint64_t both = tlf_nvfp4_load_codes(&p->from, cell.layer, cell.row, block);
    uint32_t codes = (uint32_t)(cell.column & 1 ? both >> 32 : both);
    float step = tlf_e4m3_to_f32(scale) * tlf_nvfp4_global(&p->from, cell.layer);
    float x[TLF_DEQUANTIZE_VALUES];
    for (int i = 0; i < TLF_DEQUANTIZE_VALUES; i++)
        x[i] = tlf_with_one_nan(tlf_e2m1_to_f32(codes >> 4 * i) * step);
    tlf_store_eight(p->dense.data, p->dense.dtype,
                    tlf_dense_offset(&p->dense, cell, TLF_DEQUANTIZE_VALUES), x);
}

TLF_INLINE void tlf_repack_cell(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    int32_t l = cell.layer, row = cell.row, first = 2 * cell.column;
    uint64_t codes[2] = {0, 0};
    uint8_t scales[2] = {0, 0};
    for (int i = 0; i < 2; i++)
        if (tlf_holds_block(&p->from, row, first + i)) {
            scales[i] = *tlf_nvfp4_scale_at(&p->from, l, row, first + i);
            codes[i] = tlf_nvfp4_load_codes(&p->from, l, row, first + i);
        }
    bool prepacked = p->to.layout == TLF_NVFP4_PREPACKED_V1;
    if (prepacked) {
        uint8_t *words = tlf_nvfp4_codes_at(&p->to, l, row, first);
        for (int q = 0; q < 4; q++)
            *(uint32_t *)(words + q * TLF_UNIT_LANE_BYTES) = tlf_unit_word(codes[0], codes[1], q);
    }
    for (int i = 0; i < 2; i++) {
        bool held = tlf_holds_block(&p->to, row, first + i);
        if (held && !prepacked)
            tlf_store_bytes8(tlf_nvfp4_codes_at(&p->to, l, row, first + i), codes[i]);
        if (held || p->to.layout != TLF_NVFP4_PLAIN)
            *tlf_nvfp4_scale_at(&p->to, l, row, first + i) = scales[i];
    }
}

#endif
