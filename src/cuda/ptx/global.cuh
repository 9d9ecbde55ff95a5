// Global memory: wide stores, prefetches and counters.
#pragma once

#include "cuda/ptx/thread.cuh"

// Given a plain assignment of a uint4 through a cast pointer, nvcc may emit four 4-byte stores.
DEVICE void store_global128_if(bool condition, void *to, uint4 v) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
                 "@p st.global.v4.b32 [%0], {%1, %2, %3, %4};\n}" ::"l"(to),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"((int)condition)
                 : "memory");
}

// Zeros if the condition fails. It stays where it is written, so that several can be in flight.
DEVICE uint4 load_global128_if(bool condition, const void *from) {
    uint4 v = {};
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
                 "@p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(from), "r"((int)condition)
                 : "memory");
    return v;
}

DEVICE uint32_t load_global32_if(bool condition, const void *from) {
    uint32_t word = 0;
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p ld.global.b32 %0, [%1];\n}"
                 : "+r"(word)
                 : "l"(from), "r"((int)condition)
                 : "memory");
    return word;
}

DEVICE void prefetch_line_to_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE void prefetch_to_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Gives a whole warp the counter's next number.
DEVICE int draw_number(int32_t *counter) {
    return warp_uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
}

// Predicated: the compiler would branch round each store, and work out its address there.
DEVICE void store_if(bool condition, uint16_t *at, uint16_t value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.b16 [%0], %1;\n}" ::"l"(at),
                 "h"(value), "r"((int)condition)
                 : "memory");
}

DEVICE void store_if(bool condition, float *at, float value) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.f32 [%0], %1;\n}" ::"l"(at),
                 "f"(value), "r"((int)condition)
                 : "memory");
}
