// The two 16-bit element types, and fast fp32 functions. A register holds a pair of elements, the
// first in its low half.
#pragma once

#include "core/types.h"
#include "cuda/ptx/thread.cuh"

struct f16 {
    static constexpr int DTYPE = TLF_F16;

    static DEVICE uint32_t pack(float low, float high) {
        uint32_t pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static DEVICE float widen(uint16_t bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
        uint32_t product;
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
        return product;
    }
};

struct bf16 {
    static constexpr int DTYPE = TLF_BF16;

    static DEVICE uint32_t pack(float low, float high) {
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
    static DEVICE float widen(uint16_t bits) { return __uint_as_float((uint32_t)bits << 16); }
    static DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
        uint32_t product;
#if TLF_HOPPER
        asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
        // Adding -0 changes no product, not even a zero's sign.
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000u));
#endif
        return product;
    }
};

// For a 16-bit type that is known only at run time.
DEVICE uint32_t pack_as(int dtype, float low, float high) {
    return TLF_BY_16_BIT_TYPE(dtype, f16::pack(low, high), bf16::pack(low, high));
}

DEVICE float load_float(const void *data, int dtype, int64_t index) {
    if (dtype == TLF_F32)
        return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return TLF_BY_16_BIT_TYPE(dtype, f16::widen(bits), bf16::widen(bits));
}

DEVICE void store_float(void *data, int dtype, int64_t index, float value) {
    if (dtype == TLF_F32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = (uint16_t)pack_as(dtype, value, 0);
}

constexpr float LOG2_E = 1.44269504088896340736f;
constexpr float LN_2 = 0.69314718055994530942f;
constexpr float INFINITE = __builtin_huge_valf();

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
