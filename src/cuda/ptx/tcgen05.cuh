// Tensor memory and the tensor cores of sm_100.
//
// Tensor memory is 128 lanes by 512 columns of 32 bits, and an address is lane << 16 | column. All
// work on it is asynchronous. It is ordered with a barrier only by tensor_fence_before_sync() ahead
// of the arrival, which a commit implies, and tensor_fence_after_sync() behind the wait.
#pragma once

#include "cuda/ptx/thread.cuh"

// A whole warp takes a power of two of columns, from 32 on, and the block may take no more. Their
// address goes to `slot` in shared memory.
DEVICE void tensor_allocate(uint32_t slot, uint32_t columns) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;\n"
                 "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(slot),
                 "r"(columns)
                 : "memory");
}

// The same warp must do this before the block ends.
DEVICE void tensor_free(uint32_t address, uint32_t columns) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address),
                 "r"(columns)
                 : "memory");
}

DEVICE void tensor_fence_before_sync() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

DEVICE void tensor_fence_after_sync() {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// One thread copies 32 rows of 16 bytes to four columns, in each quarter of the lanes.
DEVICE void tensor_copy_scales(uint32_t to, uint64_t from) {
    asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from)
                 : "memory");
}

// One thread starts sums = a b^T for 64 of K, or += if `adds`. It follows that thread's copies.
DEVICE void tensor_multiply(uint32_t sums, uint64_t a, uint64_t b, uint32_t product,
                            uint32_t a_scales, uint32_t b_scales, bool adds) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %6, 0;\n"
                 "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 "
                 "[%0], %1, %2, %3, [%4], [%5], p;\n}" ::"r"(sums),
                 "l"(a), "l"(b), "r"(product), "r"(a_scales), "r"(b_scales), "r"((int)adds)
                 : "memory");
}

// Arrives once this thread's copies and products have ended.
DEVICE void tensor_commit(uint32_t barrier) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier)
        : "memory");
}

// A whole warp starts to load 16 lanes by 16 columns, from its own quarter of the lanes. With
// g = lane / 4 and q = lane % 4, v[4j + 2h + c] is lane g + 8h and column 8j + 2q + c.
DEVICE void tensor_load(float (&v)[8], uint32_t from) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]),
                   "=f"(v[6]), "=f"(v[7])
                 : "r"(from)
                 : "memory");
}

// Waits for the warp's loads. Naming their registers keeps the compiler from using them earlier.
template <int LOADS>
DEVICE void tensor_wait_for(float (&loads)[LOADS][8]) {
    asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < 8 * LOADS; i++)
        asm volatile("" : "+f"(loads[i / 8][i % 8])::"memory");
}
