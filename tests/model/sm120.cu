// The sm120 kernel's own source, with shuffles in place of its block-scaled mma.sync.
#include "block.cuh"
#include "cuda/ptx/mma_fp4.cuh"

namespace model {

constexpr int EXTRA_THREADS = 0;

// Which register a sum needs is the same in all threads, so a shuffle can fetch it.
__device__ __noinline__ float4 product(uint4 a_words, uint2 b_words, uint32_t a_scales,
                                       uint32_t b_scales) {
    const uint32_t a[] = {a_words.x, a_words.y, a_words.z, a_words.w}, b[] = {b_words.x, b_words.y};
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        model_cell at = model_fragment_cell(lane_index(), i);
        uint32_t row_scales = __shfl_sync(ALL_LANES, a_scales, model_scale_holder(at.row));
        uint32_t column_scales = __shfl_sync(ALL_LANES, b_scales, model_scale_holder(at.column));
#pragma unroll 1
        for (uint32_t k = 0; k < 64; k += 8) {
            model_holder left = model_a_holder(at.row, k), right = model_b_holder(at.column, k);
            uint32_t x = __shfl_sync(ALL_LANES, a[left.index], left.thread);
            uint32_t y = __shfl_sync(ALL_LANES, b[right.index], right.thread);
            float dot = 0;
#pragma unroll
            for (int bit = 0; bit < 32; bit += 4)
                dot += model_e2m1(x >> bit) * model_e2m1(y >> bit);
            sums[i] += dot * model_ue4m3(row_scales >> k / 16 * 8) *
                       model_ue4m3(column_scales >> k / 16 * 8);
        }
    }
    return {sums[0], sums[1], sums[2], sums[3]};
}

// The hardware cuts an instruction's result toward zero.
DEVICE void multiply(float *d, const uint32_t *a, uint32_t b0, uint32_t b1, uint32_t a_scales,
                     uint32_t b_scales) {
    bool swaps = planted(FAULT_swapped_scales);
    float4 p = product({a[0], a[1], a[2], a[3]},
                       planted(FAULT_wrong_slice) ? uint2{b1, b0} : uint2{b0, b1},
                       swaps ? b_scales : a_scales, swaps ? a_scales : b_scales);
    const float products[] = {p.x, p.y, p.z, p.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        d[i] = __fadd_rz(d[i], products[i]);
    debts() |= READ_STAGE;
    if (threadIdx.x == 0)
        block().progress = block().progress + 1;
}

DEVICE void fence_proxy() {
    if (planted(FAULT_no_proxy_fence))
        return;
    fence_async_proxy();
    debts() &= ~READ_STAGE;
}

DEVICE void arrive_for_warp_if(bool condition, uint32_t barrier) {
    require(!(debts() & READ_STAGE), NO_PROXY_FENCE);
    barrier_arrive_for_warp_if(condition && !planted(FAULT_no_arrival), barrier);
}

template <class Kernel>
DEVICE void run(const model_params &p) {
    begin_block<Kernel::THREADS>(p);
    __syncthreads();
    Kernel::run(p.kernel);
}

} // namespace model

#define mma_16x8x64 model::multiply
#define fence_async_proxy model::fence_proxy
#define barrier_arrive_for_warp_if model::arrive_for_warp_if

#include "gemm/sm120/kernel.cu"
