// A thread's place in its block, its registers, and its grid's place in the stream.
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__

// Whether this code has the instructions that Hopper brought and Blackwell kept. Portable code
// keeps to those of sm_80, whichever GPU it is assembled for.
#define TLF_HOPPER (__CUDA_ARCH__ >= 900)

// Defines the kernel `name` from a class with THREADS, BLOCKS_PER_SM and run(params).
#define TLF_KERNEL(name, Params, ...)                                                              \
    using name##_class = __VA_ARGS__;                                                              \
    extern "C" __global__ void __launch_bounds__(name##_class::THREADS,                            \
                                                 name##_class::BLOCKS_PER_SM)                      \
        name(const __grid_constant__ Params p) {                                                   \
        name##_class::run(p);                                                                      \
    }

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int WARPGROUP = 128;

DEVICE int lane_index() {
    return threadIdx.x % 32;
}

// Read anew at each call, for code whose registers could not keep what follows from it.
DEVICE unsigned fresh_lane_index() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// The shuffle tells the compiler that all lanes agree, so what follows from it stays in uniform
// registers.
template <class T>
DEVICE T warp_uniform(T value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

DEVICE int warp_index() {
    return warp_uniform((int)threadIdx.x / 32);
}

// True in one lane of a converged warp.
DEVICE bool elect_one() {
#if TLF_HOPPER
    int elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(elected));
    return elected;
#else
    return lane_index() == 0;
#endif
}

// The sum of `value` over this lane and those below it.
template <class Number>
DEVICE Number warp_prefix_sum(Number value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        Number below = __shfl_up_sync(ALL_LANES, value, step);
        value += lane_index() >= step ? below : 0;
    }
    return value;
}

DEVICE int warp_prefix_max(int value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
        value = max(value, __shfl_up_sync(ALL_LANES, value, step));
    return value;
}

// A whole warpgroup gives registers back to the block, or takes them.
template <int REGISTERS>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Waits until the kernel ahead in the stream has ended and its writes are visible. Portable code is
// never started earlier than that.
DEVICE void wait_for_prior_grid() {
#if TLF_HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start and run up to its own wait.
DEVICE void release_next_grid() {
#if TLF_HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Each launch's params are new to the constant caches, where a first use waits for L2. So WARPS
// idle warps read every line from byte FIRST on, ahead of the code that is in a hurry.
template <int FIRST, int WARPS, class Params>
DEVICE void warm_params(const Params &p, int warp) {
    constexpr int LINE = 64, LAST = sizeof p - 4;
    uint32_t all = 0;
#pragma unroll
    for (int at = FIRST; at < LAST + LINE; at += WARPS * LINE)
        all ^= ((const uint32_t *)&p)[min(at + warp * LINE, LAST) / 4];
    if (all == 0x9e3779b9) // any use will do
        __nanosleep(0);
}
