// Barriers in shared memory (mbarrier), named barriers, and the proxy fence.
// Shared memory is addressed everywhere by its 32-bit offset.
#pragma once

#include "cuda/ptx/thread.cuh"

DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

// Makes initialised barriers visible to the copy engine and the cluster. A block or cluster
// barrier must follow.
DEVICE void barrier_init_fence() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Predicated, so that a main loop does not diverge.
DEVICE void barrier_arrive_if(bool condition, uint32_t barrier) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n"
                 "@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier),
                 "r"((int)condition)
                 : "memory");
}

// One arrival, after all of the warp's accesses.
DEVICE void barrier_arrive_for_warp_if(bool condition, uint32_t barrier) {
    __syncwarp();
    barrier_arrive_if(condition && lane_index() == 0, barrier);
}

// Arrives, and makes the phase wait for `bytes` more from the copy engine.
DEVICE void barrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Waits until the phase of that parity is over. On a new barrier, parity 1 passes at once.
DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Whether that wait would pass at once.
DEVICE bool barrier_has_ended(uint32_t barrier, uint32_t parity) {
    int ended;
    asm volatile("{\n.reg .pred p;\nmbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, p;\n}"
                 : "=r"(ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return ended;
}

// The nvcc whose machine code was read where a kernel orders less than PTX asks.
#define TLF_CHECKED_COMPILER (__CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0)

// PTX 8.6 can order shared memory alone. The older forms also flush or invalidate L1.
#define TLF_ORDERS_SHARED_ALONE (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208)

// The same for a barrier that other blocks of the cluster signal, about shared memory.
DEVICE void barrier_wait_in_cluster(uint32_t barrier, uint32_t parity) {
#if TLF_ORDERS_SHARED_ALONE
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "fence.acquire.sync_restrict::shared::cluster.cluster;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#else
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#endif
}

// Named barriers 0 to 15, of which __syncthreads() uses 0. `threads` counts those that sync and
// that arrive.
DEVICE void named_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A barrier of the whole block, which each role may reach in a branch of its own. PTX asks of
// named_sync() and __syncthreads() that all who wait do so at one place in the code.
DEVICE void sync_roles(int threads) {
    asm volatile("barrier.sync 0, %0;" ::"r"(threads) : "memory");
}

DEVICE void named_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Each thread whose ordinary stores wgmma or the copy engine will read calls this before the
// barrier that publishes them. It also stands between ordinary loads and a copy over what they
// read.
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
