// Loads and stores of shared memory by 32-bit offset.
#pragma once

#include "cuda/ptx/thread.cuh"

// Dynamic shared memory starts on 1024 bytes, as swizzled tiles need, when there is no static.
DEVICE uint32_t shared_base() {
    extern __shared__ __align__(1024) unsigned char dynamic_shared[];
    return (uint32_t)__cvta_generic_to_shared(dynamic_shared);
}

DEVICE uint32_t load_shared8(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE uint32_t load_shared16(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE uint32_t load_shared32(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

DEVICE uint2 load_shared64(uint32_t address) {
    uint2 v;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(address)
                 : "memory");
    return v;
}

DEVICE uint4 load_shared128(uint32_t address) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

DEVICE float4 load_shared_floats(uint32_t address) {
    uint4 v = load_shared128(address);
    return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}

DEVICE void store_shared8(uint32_t address, uint32_t value) {
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE void store_shared32(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE void store_shared64(uint32_t address, uint2 v) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

DEVICE void store_shared128(uint32_t address, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
                 "r"(v.z), "r"(v.w)
                 : "memory");
}

DEVICE void store_shared_floats(uint32_t address, float4 v) {
    store_shared128(address, {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z),
                              __float_as_uint(v.w)});
}

DEVICE float2 load_shared_pair(uint32_t address) {
    uint2 v = load_shared64(address);
    return {__uint_as_float(v.x), __uint_as_float(v.y)};
}

DEVICE void store_shared_pair(uint32_t address, float2 v) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(v.x), "f"(v.y) : "memory");
}
