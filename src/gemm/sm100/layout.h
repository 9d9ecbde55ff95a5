/* The descriptors that tcgen05 takes, for C and for kernels. See the PTX ISA's "Matrix
 * Descriptors". */
#ifndef TLF_GEMM_SM100_LAYOUT_H
#define TLF_GEMM_SM100_LAYOUT_H

#include "core/integers.h"

enum { TLF_GEMM_SM100_THREADS = 192 };

/* `stride` is the bytes from eight rows to the next eight. */
TLF_INLINE uint64_t tlf_sm100_descriptor(uint32_t address, uint32_t stride) {
    const uint64_t version = (uint64_t)1 << 46;
    return version | (uint64_t)(stride / 16) << 32 | (address & 0x3ffff) / 16;
}

/* Rows of 128 bytes under the 128-byte swizzle. Each slice of K is 32 bytes further. */
TLF_INLINE uint64_t tlf_sm100_codes(uint32_t address) {
    const uint64_t swizzle = (uint64_t)2 << 61, leading = 1 << 16;
    return swizzle | leading | tlf_sm100_descriptor(address, 8 * 128);
}

/* A tile of scales, as 32 rows of 16 bytes with no swizzle. */
TLF_INLINE uint64_t tlf_sm100_scales(uint32_t address) {
    return tlf_sm100_descriptor(address, 8 * 16);
}

/* 128 rows by `columns`, a multiple of 8. Both sides are e2m1 and K-major, under e4m3 scales. */
TLF_INLINE uint32_t tlf_sm100_product(uint32_t columns) {
    const uint32_t e2m1 = 1;
    return e2m1 << 7 | e2m1 << 10 | columns / 8 << 17 | 1u << 27;
}

#endif
