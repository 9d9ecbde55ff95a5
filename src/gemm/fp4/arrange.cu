// The pass ahead of a GEMM on FP4 tensor cores. It copies the codes that TMA cannot read in place,
// and puts scales into tiles, with zeros past the last row and past K.
#include "cuda/ptx/thread.cuh"
#include "gemm/fp4/params.h"
#include "quant/nvfp4_codes.h"

DEVICE void copy_codes(const tlf_fp4_copy &c, int64_t index) {
    tlf_cell cell = tlf_cell_at(&c.code_cells, index);
    bool exists = cell.column < c.from.k / TLF_NVFP4_BLOCK;
    ((uint64_t *)c.codes)[index] =
        exists ? tlf_nvfp4_load_codes(&c.from, cell.layer, cell.row, cell.column) : 0;
}

// A slice's scales are adjacent in every layout.
DEVICE uint32_t slice_scales(const tlf_packed &m, int l, int row, int slice) {
    if (row >= m.rows)
        return 0;
    const uint8_t *at = tlf_nvfp4_scale_at(&m, l, row, 4 * slice);
    int count = min(m.k / TLF_NVFP4_BLOCK - 4 * slice, 4);
    if (count == 4 && (uintptr_t)at % 4 == 0)
        return *(const uint32_t *)at;
    uint32_t word = 0;
    for (int i = 0; i < count; i++)
        word |= (uint32_t)at[i] << 8 * i;
    return word;
}

DEVICE void copy_scales(const tlf_fp4_copy &c, int64_t index) {
    constexpr int LINES = TLF_SCALE_TILE_LINES;
    tlf_cell cell = tlf_cell_at(&c.scale_cells, index);
    int64_t lines = c.scale_cells.rows.value, slices = c.scale_cells.columns.value;
    int tile = cell.row / LINES, line = cell.row % LINES;
    int row = c.slides ? cell.row : tile * TLF_SCALE_TILE_ROWS + line;
    int64_t to =
        c.slides ? cell.column * lines + cell.row : (tile * slices + cell.column) * LINES + line;
    auto word = [&](int i) {
        return slice_scales(c.from, cell.layer, row + i * LINES, cell.column);
    };
    ((uint4 *)c.scales)[cell.layer * lines * slices + to] = {word(0), word(1), word(2), word(3)};
}

extern "C" __global__ void __launch_bounds__(TLF_ARRANGE_THREADS)
    gemm_arrange(const __grid_constant__ tlf_arrange_params p) {
    wait_for_prior_grid();
    int64_t first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
#pragma unroll 1
    for (const tlf_fp4_copy &c : p.copies) {
        for (int64_t i = first; i < c.code_cells.count; i += threads)
            copy_codes(c, i);
        for (int64_t i = first; i < c.scale_cells.count; i += threads)
            copy_scales(c, i);
    }
}
