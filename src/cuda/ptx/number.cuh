// The element types, and fast fp32 functions. A register holds a pair of 16-bit elements or four of
// e4m3, the first in its lowest bits.
#pragma once

#include "core/formats.h"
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
    static DEVICE uint32_t add(uint32_t a, uint32_t b) {
        asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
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
    static DEVICE uint32_t add(uint32_t a, uint32_t b) {
        asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(0x3f803f80));
        return a;
    }
};

struct e4m3 {
    static constexpr int DTYPE = TLF_E4M3;

    // Saturates, and keeps NaN.
    static DEVICE uint32_t pack(float a, float b, float c, float d) {
#if TLF_HOPPER
        uint32_t four;
        asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
            "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
            : "=r"(four)
            : "f"(a), "f"(b), "f"(c), "f"(d));
        return four;
#else
        return tlf_f32_to_e4m3(a) | tlf_f32_to_e4m3(b) << 8 | tlf_f32_to_e4m3(c) << 16 |
               tlf_f32_to_e4m3(d) << 24;
#endif
    }
};

// The bits of `a` where `mask` is set, and of `b` elsewhere.
DEVICE uint32_t blend(uint32_t mask, uint32_t a, uint32_t b) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
    return a;
}

DEVICE uint32_t e4m3_pair_to_f16(uint16_t bytes) {
#if TLF_HOPPER
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
#else
    // Moved into place, a byte reads as 2^-8 of its value. Only NaN carries into the top exponent
    // bit, which makes it fp16's NaN.
    uint32_t high = __byte_perm(bytes, 0, 0x1404), magnitudes = high >> 1 & 0x3f803f80;
    uint32_t tops = blend(0x40004000, magnitudes + 0x00800080, high) & 0xc000c000;
    return f16::multiply(tops | magnitudes, 0x5c005c00);
#endif
}

template <class T>
DEVICE uint32_t widen_pair(uint16_t bytes) {
    uint32_t two = e4m3_pair_to_f16(bytes);
    return T::DTYPE == TLF_F16 ? two : T::pack(f16::widen(two), f16::widen(two >> 16));
}

// Four e4m3 values, exactly. Given the halves by name, ptxas converts the upper one with no shift.
template <class T>
DEVICE uint2 widen_four(uint32_t bytes) {
    uint16_t low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
    return {widen_pair<T>(low), widen_pair<T>(high)};
}

// Eight e4m3 values, exactly.
template <class T>
DEVICE uint4 widen_bytes(uint2 bytes) {
    uint2 low = widen_four<T>(bytes.x), high = widen_four<T>(bytes.y);
    return {low.x, low.y, high.x, high.y};
}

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

// Unlike fminf() and fmaxf(), this keeps NaN.
DEVICE float clamp(float x, float low, float high) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
    return x;
}
