// Quantises, dequantises and repacks. A thread takes a cell at a time, and neighbouring threads
// take neighbouring cells of a row.
//
// Global scales are found by two kernels ahead of the quantiser. The first writes the maximum of
// each part to the workspace and the second joins them, so nothing is atomic or needs zeroing.
// MXFP4's tops are found by one kernel ahead of the repack, which reads them from the output.
#include "cuda/ptx/thread.cuh"
#include "quant/dequantize_cell.h"
#include "quant/quantize_cell.h"
#include "quant/repack_cell.h"

constexpr int THREADS = TLF_CONVERT_THREADS;
constexpr int WARPS = THREADS / 32;

#define KERNEL(name)                                                                               \
    extern "C" __global__ void __launch_bounds__(THREADS)                                          \
        name(const __grid_constant__ tlf_convert_params p)

// All the block's threads call it, and all get the result.
DEVICE uint32_t block_max(uint32_t value) {
    __shared__ uint32_t of_warps[WARPS];
    value = __reduce_max_sync(ALL_LANES, value);
    if (lane_index() == 0)
        of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = __reduce_max_sync(ALL_LANES, of_warps[threadIdx.x % WARPS]);
    __syncthreads();
    return value;
}

KERNEL(tlf_find_maxima) {
    wait_for_prior_grid();
    release_next_grid();
    for (int unit = blockIdx.x; unit < p.globals * p.parts; unit += gridDim.x) {
        int64_t first = unit / p.parts * p.cells_per_global, end = first + p.cells_per_global;
        uint32_t amax = 0;
        for (int64_t i = first + unit % p.parts * THREADS + threadIdx.x; i < end;
             i += p.parts * THREADS)
            amax = max(amax, tlf_finite_amax_of_cell(&p, i));
        amax = block_max(amax);
        if (threadIdx.x == 0)
            p.maxima[unit] = amax;
    }
}

KERNEL(tlf_find_globals) {
    wait_for_prior_grid();
    release_next_grid();
    for (int index = blockIdx.x; index < p.globals; index += gridDim.x) {
        uint32_t amax = 0;
        for (int part = threadIdx.x; part < p.parts; part += THREADS)
            amax = max(amax, p.maxima[index * p.parts + part]);
        amax = block_max(amax);
        if (threadIdx.x == 0)
            tlf_store_global_scale(&p, index, amax);
    }
}

// A row's lanes stay together, since the grid's threads are a multiple of them.
KERNEL(tlf_find_tops) {
    wait_for_prior_grid();
    release_next_grid();
    int lane = threadIdx.x % TLF_TOP_LANES;
    uint32_t lanes = ((1u << TLF_TOP_LANES) - 1) << (lane_index() - lane);
    for (int64_t i = (blockIdx.x * THREADS + threadIdx.x) / TLF_TOP_LANES; i < p.tops.count;
         i += gridDim.x * (THREADS / TLF_TOP_LANES)) {
        tlf_cell cell = tlf_cell_at(&p.tops, i);
        uint32_t top = __reduce_max_sync(lanes, tlf_top_among(&p.from, cell, lane, TLF_TOP_LANES));
        if (lane == 0)
            *tlf_top_at(&p.to, cell.layer, cell.row) = top;
    }
}

template <void CONVERT(const tlf_convert_params *, int64_t)>
DEVICE void convert_cells(const tlf_convert_params &p) {
    wait_for_prior_grid();
    release_next_grid();
    for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < p.cells.count;
         i += gridDim.x * THREADS)
        CONVERT(&p, i);
}

KERNEL(tlf_quantize_nvfp4_cells) {
    convert_cells<tlf_quantize_nvfp4_cell>(p);
}

KERNEL(tlf_quantize_mxfp4_cells) {
    convert_cells<tlf_quantize_mxfp4_cell>(p);
}

// Left to itself, ptxas aims at five blocks on an SM and spills.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    tlf_quantize_int4_cells(const __grid_constant__ tlf_convert_params p) {
    convert_cells<tlf_quantize_int4_cell>(p);
}

KERNEL(tlf_dequantize_cells) {
    convert_cells<tlf_dequantize_cell>(p);
}

KERNEL(tlf_repack_cells) {
    convert_cells<tlf_repack_cell>(p);
}
