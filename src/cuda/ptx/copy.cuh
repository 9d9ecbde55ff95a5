// Asynchronous copies from global to shared memory. Boxes and runs of bytes count theirs on a
// barrier. Tensor coordinates are innermost first.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "cuda/tensor_map.h"

DEVICE void prefetch_map(const tlf_tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How long L2 should keep what is copied. These are the policies that createpolicy makes.
enum class Keep : uint64_t { NORMAL = 0x1000000000000000, BRIEFLY = 0x12f0000000000000 };

// For sm_120, a copy that may reach another block becomes a call into the driver.
#if __CUDA_ARCH__ >= 1200
#define TLF_TO_SHARED ".shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#else
#define TLF_TO_SHARED ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#endif
#define TLF_TMA(dims) "cp.async.bulk.tensor." dims TLF_TO_SHARED

DEVICE void copy_box(uint32_t to, const tlf_tensor_map &map, uint32_t barrier, int x, int y, int z,
                     Keep keep = Keep::NORMAL) {
    asm volatile(TLF_TMA("3d") " [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier), "l"((uint64_t)keep), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

DEVICE void copy_box(uint32_t to, const tlf_tensor_map &map, uint32_t barrier, int x, int y, int z,
                     int w, Keep keep = Keep::NORMAL) {
    asm volatile(TLF_TMA("4d") " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(to), "l"(&map),
                 "r"(barrier), "l"((uint64_t)keep), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Asks L2 to fetch what a copy_box() will read.
DEVICE void prefetch_box(const tlf_tensor_map &map, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// Both addresses and the size are multiples of 16.
DEVICE void copy_bytes(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier,
                       Keep keep = Keep::NORMAL) {
    asm volatile("cp.async.bulk" TLF_TO_SHARED " [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from),
                 "r"(bytes), "r"(barrier), "l"((uint64_t)keep)
                 : "memory");
}

// Asks L2 to fetch what a copy_bytes() will read.
DEVICE void prefetch_bytes(const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// A copy_bytes() into every block of the cluster whose bit is set, each counting on its own
// barrier.
DEVICE void multicast_bytes(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier,
                            uint16_t blocks, Keep keep = Keep::NORMAL) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster.L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "h"(blocks), "l"((uint64_t)keep)
                 : "memory");
}

// One thread's copy of an aligned word, or zeros where `valid` is false.
DEVICE void copy_word(uint32_t to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(valid ? 4 : 0)
                 : "memory");
}

// The same for 16 bytes, past L1.
DEVICE void copy_async(uint32_t to, const void *from, bool valid, Keep keep) {
    asm volatile(
        "{\n.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3;\n}" ::"r"(to),
        "l"(from), "r"((int)valid), "l"((uint64_t)keep)
        : "memory");
}

// 16 bytes from `first + step * step_bytes`, if the step comes before `end`. L2 keeps them briefly.
DEVICE void copy_step_async(uint32_t to, const void *first, int step, int end,
                            uint32_t step_bytes) {
    asm volatile("{\n.reg .pred p;\n.reg .b64 from;\nsetp.lt.s32 p, %2, %3;\n"
                 "mad.wide.u32 from, %2, %4, %1;\n"
                 "@p cp.async.cg.shared.global.L2::cache_hint [%0], [from], 16, %5;\n}" ::"r"(to),
                 "l"(first), "r"(step), "r"(end), "r"(step_bytes), "l"((uint64_t)Keep::BRIEFLY)
                 : "memory");
}

// Arrives once this thread's copy_word() and copy_async() calls have landed.
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}
