/* Scalar conversions between fp32 and the narrow formats, with the same bits in C and in kernels.
 *
 * Narrowing rounds to nearest even and keeps subnormals. Every NaN narrows to the positive one with
 * all bits set, which is what the GPU's own conversions give. */
#ifndef TLF_CORE_FORMATS_H
#define TLF_CORE_FORMATS_H

#include "core/types.h"

#include <string.h>

/* As bits without the sign, fp32 values order as integers, with infinity and then NaN on top. */
#define TLF_F32_MAGNITUDE 0x7fffffffu
#define TLF_F32_INFINITY 0x7f800000u
#define TLF_F32_NAN 0x7fffffffu

enum { TLF_E4M3_NAN = 0x7f };

TLF_INLINE uint32_t tlf_bits_of(float x) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(x);
#else
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
#endif
}

TLF_INLINE float tlf_float_of(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
#endif
}

TLF_INLINE uint32_t tlf_magnitude_of(float x) {
    return tlf_bits_of(x) & TLF_F32_MAGNITUDE;
}

/* The unsigned code of min(|x|, limit), in a format with `fraction` bits and exponent bias `bias`.
 * Adding a power of two whose last place is the format's step makes the adder do the rounding. */
TLF_INLINE uint32_t tlf_narrow(float x, float limit, int fraction, int bias) {
    uint32_t magnitude = tlf_magnitude_of(x), lowest = (uint32_t)(128 - bias) << 23;
    magnitude = magnitude < tlf_bits_of(limit) ? magnitude : tlf_bits_of(limit);
    uint32_t binade = (magnitude > lowest ? magnitude : lowest) & TLF_F32_INFINITY;
    uint32_t rounder = binade + ((uint32_t)(23 - fraction) << 23);
    uint32_t steps = tlf_bits_of(tlf_float_of(magnitude) + tlf_float_of(rounder)) - rounder;
    return steps + ((binade - lowest) >> (23 - fraction));
}

/* The fp32 bits of a finite unsigned code of such a format. */
TLF_INLINE uint32_t tlf_widen(uint32_t code, int fraction, int bias) {
    float step = tlf_float_of((uint32_t)(128 - bias - fraction) << 23);
    uint32_t subnormal = tlf_bits_of((float)(int32_t)code * step);
    uint32_t normal = (code << (23 - fraction)) + ((uint32_t)(127 - bias) << 23);
    return code >> fraction ? normal : subnormal;
}

TLF_INLINE float tlf_f16_to_f32(uint16_t bits) {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    uint32_t code = bits & 0x7fffu, sign = (bits & 0x8000u) << 16;
    uint32_t magnitude = code == 0x7c00 ? TLF_F32_INFINITY : tlf_widen(code, 10, 15);
    return tlf_float_of(code > 0x7c00 ? TLF_F32_NAN : sign | magnitude);
#endif
}

/* Overflows to infinity. */
TLF_INLINE uint16_t tlf_f32_to_f16(float x) {
#ifdef __CUDA_ARCH__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    uint32_t bits = (tlf_bits_of(x) >> 16 & 0x8000) | tlf_narrow(x, 65536.0f, 10, 15);
    return (uint16_t)(tlf_magnitude_of(x) > TLF_F32_INFINITY ? 0x7fff : bits);
#endif
}

TLF_INLINE float tlf_bf16_to_f32(uint16_t bits) {
    return tlf_float_of((uint32_t)bits << 16);
}

TLF_INLINE uint16_t tlf_f32_to_bf16(float x) {
#ifdef __CUDA_ARCH__
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
#else
    uint32_t bits = (tlf_bits_of(x) + 0x7fff + (tlf_bits_of(x) >> 16 & 1)) >> 16;
    return (uint16_t)(tlf_magnitude_of(x) > TLF_F32_INFINITY ? 0x7fff : bits);
#endif
}

TLF_INLINE float tlf_e4m3_to_f32(uint8_t bits) {
    uint32_t code = bits & 0x7fu, sign = (bits & 0x80u) << 24;
    return tlf_float_of(code == TLF_E4M3_NAN ? TLF_F32_NAN : sign | tlf_widen(code, 3, 7));
}

/* Saturates at 448, infinity included. */
TLF_INLINE uint8_t tlf_f32_to_e4m3(float x) {
    uint32_t bits = (tlf_bits_of(x) >> 24 & 0x80) | tlf_narrow(x, 448.0f, 3, 7);
    return (uint8_t)(tlf_magnitude_of(x) > TLF_F32_INFINITY ? (uint32_t)TLF_E4M3_NAN : bits);
}

/* Reads the low four bits. */
TLF_INLINE float tlf_e2m1_to_f32(uint32_t code) {
#ifdef __CUDA_ARCH__
    return tlf_f16_to_f32((uint16_t)((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
#else
    return tlf_float_of((code & 8) << 28 | tlf_widen(code & 7, 1, 1));
#endif
}

/* Saturates at 6. So does NaN, which the format lacks. */
TLF_INLINE uint32_t tlf_f32_to_e2m1(float x) {
    return (tlf_bits_of(x) >> 28 & 8) | tlf_narrow(x, 6.0f, 1, 1);
}

/* Element `index` of an array of fp16, bf16 or fp32. */
TLF_INLINE float tlf_load_element(const void *data, int32_t dtype, int64_t index) {
    if (dtype == TLF_F32)
        return ((const float *)data)[index];
    uint16_t bits = ((const uint16_t *)data)[index];
    return TLF_BY_16_BIT_TYPE(dtype, tlf_f16_to_f32(bits), tlf_bf16_to_f32(bits));
}

TLF_INLINE void tlf_store_element(void *data, int32_t dtype, int64_t index, float x) {
    if (dtype == TLF_F32)
        ((float *)data)[index] = x;
    else
        ((uint16_t *)data)[index] =
            TLF_BY_16_BIT_TYPE(dtype, tlf_f32_to_f16(x), tlf_f32_to_bf16(x));
}

#ifdef __CUDACC__
/* Eight fp16 or bf16 values, to and from the 16 bytes that hold them. */
static __device__ __forceinline__ void tlf_unpack_eight(uint4 bytes, int32_t dtype, float *x) {
    const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
    if (dtype == TLF_F16)
        for (int i = 0; i < 8; i++)
            x[i] = tlf_f16_to_f32((uint16_t)(words[i / 2] >> i % 2 * 16));
    else
        for (int i = 0; i < 8; i++)
            x[i] = tlf_bf16_to_f32((uint16_t)(words[i / 2] >> i % 2 * 16));
}

static __device__ __forceinline__ uint4 tlf_pack_eight(int32_t dtype, const float *x) {
    uint32_t w[4];
    if (dtype == TLF_F16)
        for (int i = 0; i < 4; i++)
            asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(w[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
    else
        for (int i = 0; i < 4; i++)
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(w[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
    return make_uint4(w[0], w[1], w[2], w[3]);
}
#endif

/* `count` elements from `index` on: 8 or 16, known when compiling. A kernel moves them 16 bytes at
 * a time where they are so aligned, and issues every load before it uses one. */
TLF_INLINE void tlf_load_run(const void *data, int32_t dtype, int64_t index, int count, float *x) {
#ifdef __CUDA_ARCH__
    const char *at = (const char *)data + index * (dtype == TLF_F32 ? 4 : 2);
    if ((uintptr_t)at % 16 == 0) {
        if (dtype == TLF_F32) {
            for (int i = 0; i < count; i += 4) {
                float4 v = ((const float4 *)at)[i / 4];
                x[i] = v.x, x[i + 1] = v.y, x[i + 2] = v.z, x[i + 3] = v.w;
            }
        } else {
            uint4 bytes[2];
            for (int i = 0; i < count / 8; i++)
                bytes[i] = ((const uint4 *)at)[i];
            for (int i = 0; i < count / 8; i++)
                tlf_unpack_eight(bytes[i], dtype, x + 8 * i);
        }
        return;
    }
#endif
    for (int i = 0; i < count; i++)
        x[i] = tlf_load_element(data, dtype, index + i);
}

/* Likewise, for eight elements. */
TLF_INLINE void tlf_store_eight(void *data, int32_t dtype, int64_t index, const float *x) {
#ifdef __CUDA_ARCH__
    char *at = (char *)data + index * (dtype == TLF_F32 ? 4 : 2);
    if ((uintptr_t)at % 16 == 0) {
        if (dtype == TLF_F32)
            for (int i = 0; i < 8; i += 4)
                ((float4 *)at)[i / 4] = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
        else
            *(uint4 *)at = tlf_pack_eight(dtype, x);
        return;
    }
#endif
    for (int i = 0; i < 8; i++)
        tlf_store_element(data, dtype, index + i, x[i]);
}

#endif
