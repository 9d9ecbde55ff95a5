// Merges the caller's attention results.
#include "attention/merge.cuh"
#include "attention/merge_params.h"

static_assert(DIMS == TLF_MERGE_DIMS);

struct CallerParts {
    using Raw = uint4;
    const tlf_merge_params &p;
    int b, row, head, dim;

    DEVICE float *lse_in(const tlf_merge_part &part) const {
        return (float *)part.lse.data + tlf_merge_offset(&part.lse, b, row, head);
    }
    DEVICE uint16_t *out_in(const tlf_merge_part &part) const {
        return (uint16_t *)part.out.data + tlf_merge_offset(&part.out, b, row, head) + dim;
    }
    DEVICE void load(int part, float &lse, Raw &raw) const {
        lse = *lse_in(p.parts[part]);
        raw = *(const uint4 *)out_in(p.parts[part]);
    }
    DEVICE void widen(Raw raw, float *x) const { tlf_unpack_eight(raw, p.dtype, x); }
};

// The loop is the same for all of a block's threads, as shuffles need.
extern "C" __global__ void __launch_bounds__(TLF_MERGE_THREADS)
    tlf_merge_parts(const __grid_constant__ tlf_merge_params p) {
    int lanes = 1 << p.lane_bits, lane = threadIdx.x & (lanes - 1);
    int groups = TLF_MERGE_THREADS >> p.lane_bits;
    wait_for_prior_grid();
    release_next_grid();
    for (int64_t first = blockIdx.x * groups; first < p.count; first += gridDim.x * groups) {
        int64_t own = first + (threadIdx.x >> p.lane_bits), index = min(own, p.count - 1);
        int64_t b = index / p.cells.count;
        tlf_cell cell = tlf_cell_at(&p.cells, index - b * p.cells.count);
        CallerParts source = {p, (int)b, cell.layer, cell.row, cell.column * DIMS};
        Sums sums = sum_lane(source, lane, lanes, p.part_count);
        sum_group(sums, lanes);
        if (own == index && lane == 0)
            store_cell(sums, p.dtype, source.out_in(p.result),
                       p.result.lse.data && !cell.column ? source.lse_in(p.result) : nullptr);
    }
}
