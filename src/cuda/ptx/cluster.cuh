// Thread block clusters: their barrier, and each other's shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"

DEVICE int cluster_rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Every thread of the cluster that has not exited arrives once, and then waits once, per phase.
// The arrival publishes no data.
DEVICE void cluster_arrive_relaxed() {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Orders this thread's accesses to its block's shared memory before its next relaxed arrival.
DEVICE void release_shared_to_cluster() {
#if TLF_ORDERS_SHARED_ALONE
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

DEVICE void cluster_wait() {
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Where this block's shared `address` lies in the block of that rank, which must have started and
// must not exit before the access lands.
DEVICE uint32_t in_block(int rank, uint32_t address) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

#define TLF_REMOTE_ARRIVAL(order)                                                                  \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n"                                       \
                 "@p mbarrier.arrive" order                                                        \
                 ".shared::cluster.b64 _, [%0];\n}" ::"r"(remote_barrier),                         \
                 "r"((int)condition)                                                               \
                 : "memory")

// Unless it is RELEASED by release_shared_to_cluster(), it releases to this block only.
template <bool RELEASED>
DEVICE void barrier_arrive_remote_if(bool condition, uint32_t remote_barrier) {
    if constexpr (!RELEASED)
        TLF_REMOTE_ARRIVAL(".release.cta");
    else if constexpr (TLF_ORDERS_SHARED_ALONE)
        TLF_REMOTE_ARRIVAL(".relaxed.cluster");
    else
        TLF_REMOTE_ARRIVAL(".release.cluster");
}

// Stores 16 bytes in another block, and counts them on a barrier there as the copy engine would.
DEVICE void send_floats(uint32_t remote, float4 v, uint32_t remote_barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(remote),
                 "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(remote_barrier)
                 : "memory");
}
