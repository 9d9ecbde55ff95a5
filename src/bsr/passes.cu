// The copying kernels: the caller's blocks into a plan, and into the workspace an unaligned B or
// the cells of plans that cannot be read in place.
#include "bsr/gather.h"
#include "bsr/params.h"
#include "cuda/ptx/thread.cuh"

extern "C" __global__ void __launch_bounds__(TLF_BSR_PASS_THREADS, 4)
    tlf_bsr_gather_pieces(const __grid_constant__ tlf_bsr_gather gather) {
    constexpr int CORE_MATRIX_ROWS = 8;
    wait_for_prior_grid();
    release_next_grid();
    for (int step = blockIdx.x; step < gather.step_count; step += gridDim.x)
        tlf_bsr_gather_step(&gather, step, CORE_MATRIX_ROWS, threadIdx.x, TLF_BSR_PASS_THREADS);
}

extern "C" __global__ void __launch_bounds__(TLF_BSR_PASS_THREADS)
    tlf_bsr_align_lines(const __grid_constant__ tlf_bsr_align_params p) {
    wait_for_prior_grid();
    release_next_grid();
    if (p.counter && blockIdx.x == 0 && threadIdx.x == 0)
        *p.counter = 0;
    int64_t line_runs = p.to_stride / TLF_BSR_RUN;
    for (int64_t index = blockIdx.x * TLF_BSR_PASS_THREADS + threadIdx.x;
         index < p.lines * line_runs; index += gridDim.x * TLF_BSR_PASS_THREADS) {
        const uint16_t *line = p.from + index / line_runs * p.from_stride;
        int64_t first = index % line_runs * TLF_BSR_RUN;
        tlf_bsr_run run;
#pragma unroll
        for (int i = 0; i < TLF_BSR_RUN; i++)
            run.bits[i] = first + i < p.length ? line[first + i] : 0;
        ((tlf_bsr_run *)p.to)[index] = run;
    }
}

// A warp copies a cell at a time.
extern "C" __global__ void __launch_bounds__(TLF_BSR_PASS_THREADS)
    tlf_bsr_stage_cells(const __grid_constant__ tlf_bsr_stage_params p) {
    constexpr int LANES = TLF_BSR_CELL / TLF_BSR_RUN, WARPS = TLF_BSR_PASS_THREADS / LANES;
    wait_for_prior_grid();
    release_next_grid();
    for (int64_t cell = blockIdx.x * WARPS + threadIdx.x / LANES; cell < p.count;
         cell += gridDim.x * WARPS) {
        const uint4 *from = (const uint4 *)(cell < p.a_count ? p.a : p.b);
        int64_t source = p.sources[cell];
        ((uint4 *)p.to)[cell * LANES + lane_index()] =
            source < 0 ? uint4{} : from[source * LANES + lane_index()];
    }
}
