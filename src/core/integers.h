/* Integer helpers, for C and for kernels. */
#ifndef TLF_CORE_INTEGERS_H
#define TLF_CORE_INTEGERS_H

#include <stdint.h>

#ifdef __CUDACC__
#define TLF_INLINE static __host__ __device__ __forceinline__
#else
#define TLF_INLINE static inline
#endif

#define TLF_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

TLF_INLINE int64_t tlf_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

TLF_INLINE int64_t tlf_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

TLF_INLINE int64_t tlf_clamp(int64_t x, int64_t low, int64_t high) {
    return tlf_min(tlf_max(x, low), high);
}

TLF_INLINE int64_t tlf_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

TLF_INLINE int64_t tlf_round_up(int64_t a, int64_t multiple) {
    return tlf_ceil_div(a, multiple) * multiple;
}

TLF_INLINE int64_t tlf_gcd(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* A divisor prepared on the host, so that a kernel divides with one multiply and one shift. */
typedef struct tlf_divisor {
    uint32_t value;
    uint32_t multiplier;
    uint32_t shift;
} tlf_divisor;

/* `value` is from 1 to 2^31 - 1. */
TLF_INLINE tlf_divisor tlf_make_divisor(int64_t value) {
    uint32_t bits = 0;
    while (((int64_t)1 << bits) < value)
        bits++;
    tlf_divisor d = {(uint32_t)value, (uint32_t)tlf_ceil_div((int64_t)1 << (31 + bits), value),
                     bits};
    return d;
}

/* Exact for 0 <= x < 2^31. */
TLF_INLINE int32_t tlf_quotient(int32_t x, tlf_divisor d) {
    return (int32_t)((uint32_t)((uint64_t)((uint32_t)x * 2) * d.multiplier >> 32) >> d.shift);
}

/* Divides *x in place and returns the remainder. */
TLF_INLINE int32_t tlf_take_digit(int32_t *x, tlf_divisor d) {
    int32_t whole = *x;
    *x = tlf_quotient(whole, d);
    return whole - *x * (int32_t)d.value;
}

#endif
