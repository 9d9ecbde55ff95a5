// Asynchronous stores from shared to global memory. Each thread tracks those that it issued.
#pragma once

#include "cuda/ptx/copy.cuh"

// Issues one box as a group of its own. What lies outside the tensor is not written.
DEVICE void store_box(const tlf_tensor_map &map, uint32_t from, int x, int y, Keep keep) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint "
                 "[%0, {%2, %3}], [%1], %4;\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(from), "r"(x), "r"(y), "l"((uint64_t)keep)
                 : "memory");
}

// Closing a group is slow, so these boxes all go in one, until close_box_group().
DEVICE void store_box_in_group(const tlf_tensor_map &map, uint32_t from, int x, int y, int z) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(
            &map),
        "r"(from), "r"(x), "r"(y), "r"(z)
        : "memory");
}

DEVICE void close_box_group() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until at most PENDING of this thread's groups are still reading shared memory.
template <int PENDING>
DEVICE void wait_for_box_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
