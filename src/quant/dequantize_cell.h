/* One cell of the dequantiser, for the CPU and the kernels. */
#ifndef TLF_QUANT_DEQUANTIZE_CELL_H
#define TLF_QUANT_DEQUANTIZE_CELL_H

#include "quant/convert_params.h"
#include "quant/nvfp4_codes.h"
#include "quant/scales.h"

#include <math.h>

/* A GPU's product has only this NaN, and a CPU's keeps a sign and a payload. */
TLF_INLINE float tlf_with_one_nan(float product) {
#ifdef __CUDA_ARCH__
    return product;
#else
    return isnan(product) ? tlf_float_of(TLF_F32_NAN) : product;
#endif
}

TLF_INLINE void tlf_dequantize_cell(const tlf_convert_params *p, int64_t index) {
    const tlf_packed *m = &p->from;
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    int32_t k = cell.column * TLF_DEQUANTIZE_VALUES;
    uint32_t codes = tlf_load_eight_codes(m, cell.layer, cell.row, k);
    float step = tlf_load_scale(m, cell.layer, cell.row, k) * tlf_global_scale(m, cell.layer);
    float x[TLF_DEQUANTIZE_VALUES];
    if (m->format == TLF_FORMAT_INT4) {
        int zero = tlf_load_zero(m, cell.layer, cell.row, k);
        for (int i = 0; i < TLF_DEQUANTIZE_VALUES; i++)
            x[i] = tlf_with_one_nan((float)((int)(codes >> 4 * i & 15) - zero) * step);
    } else {
        for (int i = 0; i < TLF_DEQUANTIZE_VALUES; i++)
            x[i] = tlf_with_one_nan(tlf_e2m1_to_f32(codes >> 4 * i) * step);
    }
    tlf_store_eight(p->dense.data, p->dense.dtype,
                    tlf_dense_offset(&p->dense, cell, TLF_DEQUANTIZE_VALUES), x);
}

#endif
