// One warp's matrix multiply: d[16 x 8] += a[16 x 16] b[16 x 8], with fp32 accumulators.
//
// With g = lane / 4 and q = lane % 4: d[2h + c] is row g + 8h, column 2q + c; a[h + 2i] is the pair
// at row g + 8h and k = 8i + 2q; and b0 and b1 are the pairs at column g and k = 2q and 8 + 2q. So
// `d + 4j`, for column group j, is laid out as one warp of wgmma's accumulators.
#pragma once

#include "cuda/ptx/number.cuh"

#define TLF_MMA(type)                                                                              \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
DEVICE void mma_16x8x16(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    static_assert(TLF_TYPE(T::DTYPE) & TLF_TYPES_16);
    if constexpr (T::DTYPE == TLF_F16)
        TLF_MMA("f16");
    else
        TLF_MMA("bf16");
}
