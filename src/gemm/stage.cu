// Rewrites a as dense 16-bit rows, ahead of the GEMM: decoded if it is NVFP4, aligned if it was
// not, and for raw weights in their order of k. A thread moves eight values.
//
// Within a step of 128, raw weights bring k = 32q + 8j + c + 4h to position 32j + 8c + 2q + h.
#include "cuda/fragment.cuh"
#include "gemm/params.h"
#include "quant/nvfp4.cuh"
#include "quant/nvfp4_codes.h"

// Eight consecutive values as the pairs (c, c + 4), and back.
DEVICE uint4 interleave(uint4 v) {
    return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
            __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
}

DEVICE uint4 deinterleave(uint4 v) {
    return {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
            __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)};
}

// To fp16, which holds every product of a code and a scale. The result is interleaved.
DEVICE uint4 decode_eight(const tlf_nvfp4_matrix &a, tlf_cell cell, int k) {
    int block = (unsigned)k / TLF_NVFP4_BLOCK;
    uint32_t codes = tlf_nvfp4_load_codes(&a, cell.layer, cell.row, block) >> (k & 8) * 4;
    uint16_t scale_byte = *tlf_nvfp4_scale_at(&a, cell.layer, cell.row, block);
    uint32_t scale = both_halves(e4m3_pair_to_f16(scale_byte), 0), pairs[4];
    Decode<f16>::raw(codes, pairs);
#pragma unroll
    for (uint32_t &pair : pairs)
        pair = f16::multiply(f16::multiply(pair, 0x74007400), scale); // 2^14
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE uint4 load_eight(const tlf_stage_params &p, tlf_cell cell, int k) {
    const uint16_t *at = p.a + cell.layer * p.batch_stride + cell.row * p.row_stride + k;
    if (p.aligned)
        return interleave(*(const uint4 *)at);
    auto pair = [&](int c) { return at[c] | (uint32_t)at[c + 4] << 16; };
    return {pair(0), pair(1), pair(2), pair(3)};
}

extern "C" __global__ void __launch_bounds__(TLF_STAGE_THREADS)
    nvfp4_stage(const __grid_constant__ tlf_stage_params p) {
    wait_for_prior_grid();
    release_next_grid();
    // Warps stay whole, for the shuffles.
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i - lane_index() < p.cells.count;
         i += gridDim.x * blockDim.x) {
        tlf_cell cell = tlf_cell_at(&p.cells, i);
        int j = cell.column >> 2 & 3, q = cell.column & 3;
        int k = 8 * (p.for_raw ? (cell.column & ~15) + 4 * q + j : cell.column);
        bool exists = i < p.cells.count;
        uint4 values = {0, 0, 0, 0};
        if (exists && k < p.k)
            values = p.a ? load_eight(p, cell, k) : decode_eight(p.a_nvfp4, cell, k);
        values = p.for_raw ? gather_rows(values) : deinterleave(values);
        if (exists)
            ((uint4 *)p.to)[i] = values;
    }
}
