// The passes ahead of the GEMM. Each zeroes its counter. One rounds a to e4m3, a row to a block.
// The other rewrites a as dense rows, eight values to a thread: decoded if it is NVFP4, widened if
// it is e4m3 for an exact product, aligned if it was not, and for raw weights or an FP8 product in
// their order of k.
//
// Within a step of 128, raw weights bring k = 32q + 8j + c + 4h to position 32j + 8c + 2q + h.
#include "cuda/fragment.cuh"
#include "cuda/ptx/global.cuh"
#include "gemm/params.h"
#include "quant/nvfp4.cuh"
#include "quant/nvfp4_codes.h"
#include "quant/rows.cuh"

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
DEVICE uint4 decode_eight(const tlf_packed &a, tlf_cell cell, int k) {
    uint32_t codes = tlf_load_eight_codes(&a, cell.layer, cell.row, k), pairs[4];
    uint16_t scale_byte =
        *tlf_nvfp4_scale_at(&a, cell.layer, cell.row, (unsigned)k / TLF_NVFP4_BLOCK);
    uint32_t scale = both_halves(e4m3_pair_to_f16(scale_byte), 0);
#pragma unroll
    for (int c = 0; c < 4; c++)
        pairs[c] =
            f16::multiply(f16::multiply(E2m1<f16>::nibble(codes, c), 0x74007400), scale); // 2^14
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE int64_t origin_of(const tlf_stage_params &p, tlf_cell cell) {
    return cell.layer * p.batch_stride + cell.row * p.row_stride;
}

DEVICE uint64_t load_bytes(const tlf_stage_params &p, tlf_cell cell, int k) {
    return tlf_load_bytes8((const uint8_t *)p.a + origin_of(p, cell) + k);
}

DEVICE uint4 widen_eight(uint64_t bytes, int dtype) {
    uint2 halves = {(uint32_t)bytes, (uint32_t)(bytes >> 32)};
    return TLF_BY_16_BIT_TYPE(dtype, widen_bytes<f16>(halves), widen_bytes<bf16>(halves));
}

DEVICE uint4 interleaved_eight(const tlf_stage_params &p, tlf_cell cell, int k) {
    if (!p.a)
        return decode_eight(p.a_nvfp4, cell, k);
    return interleave(p.dtype == TLF_E4M3
                          ? widen_eight(load_bytes(p, cell, k), p.to_dtype)
                          : load_eight((const uint16_t *)p.a + origin_of(p, cell) + k));
}

// Returns the number of cells in use.
DEVICE int64_t begin_pass(const tlf_stage_params &p) {
    release_next_grid();
    wait_for_prior_grid();
    if (p.counter && blockIdx.x == 0 && threadIdx.x == 0)
        *p.counter = 0;
    return p.rows ? tlf_min(p.cells.count, (int64_t)*p.rows * p.cells.columns.value)
                  : p.cells.count;
}

extern "C" __global__ void __launch_bounds__(TLF_STAGE_THREADS)
    gemm_rewrite(const __grid_constant__ tlf_stage_params p) {
    int64_t count = begin_pass(p);
    // Warps stay whole, for the shuffles.
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i - lane_index() < count;
         i += gridDim.x * blockDim.x) {
        tlf_cell cell = tlf_cell_at(&p.cells, i);
        int j = cell.column >> 2 & 3, q = cell.column & 3;
        int k = 8 * (p.for_raw ? (cell.column & ~15) + 4 * q + j : cell.column);
        bool exists = i < count, inside = exists && k < p.k;
        if (p.to_dtype == TLF_E4M3) {
            uint64_t given = inside ? load_bytes(p, cell, k) : 0;
            uint2 bytes = {(uint32_t)given, (uint32_t)(given >> 32)};
            int64_t to = (i & -16) + interleave_step(i & 15, bytes);
            if (exists)
                ((uint2 *)p.to)[to] = bytes;
            continue;
        }
        uint4 values = inside ? interleaved_eight(p, cell, k) : uint4{};
        values = p.for_raw ? gather_rows(values) : deinterleave(values);
        if (exists)
            ((uint4 *)p.to)[i] = values;
    }
}

template <class Load>
DEVICE void round_rows(const tlf_stage_params &p, Load load) {
    extern __shared__ uint32_t maxima[];
    for (int64_t i = blockIdx.x, count = 0;; i += gridDim.x) {
        const uint16_t *from = (const uint16_t *)p.a + origin_of(p, tlf_cell_at(&p.cells, i));
        uint2 *to = (uint2 *)p.to + i * (tlf_round_up(p.k, TLF_UNIT_K) / 8);
        // Has the first addresses worked out while the kernel ahead is still running.
        asm volatile("" ::"l"(from), "l"(to));
        if (i == blockIdx.x)
            count = begin_pass(p);
        if (i >= count)
            return;
        float scale = round_row(
            p.dtype, (unsigned)p.k / 8, maxima, [&](int piece) { return load(from + 8 * piece); },
            [&](int piece, uint2 bytes) { to[piece] = bytes; });
        if (threadIdx.x == 0)
            p.scales[i] = scale;
        if (i + gridDim.x >= count)
            return;
    }
}

// Loads that allow any alignment wait for one another, so aligned rows get code of their own.
extern "C" __global__ void __launch_bounds__(TLF_ROW_THREADS)
    gemm_round(const __grid_constant__ tlf_stage_params p) {
    if (((uintptr_t)p.a | 2 * (p.batch_stride | p.row_stride)) % 16)
        round_rows(p, [](const uint16_t *at) { return load_eight(at); });
    else
        round_rows(p, [](const uint16_t *at) { return load_global128_if(true, at); });
}
