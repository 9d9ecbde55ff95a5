// Warpgroup matrix multiply: d[64 x N] (+)= a[64 x 16] b[16 x N], with fp32 accumulators. In e4m3
// the depth is 32, and a register holds four values where it would hold a pair.
//
// Warp w of the warpgroup owns rows 16w to 16w + 15. With g = lane / 4 and q = lane % 4,
// d[4j + 2h + c] is row g + 8h, column 8j + 2q + c. As a register operand, a[h + 2i] is the pair at
// row g + 8h and k = 8i + 2q.
#pragma once

#include "cuda/ptx/number.cuh"

// Which index of a shared-memory operand is contiguous.
enum Major { K_MAJOR = 0, MN_MAJOR = 1 };

// A shared-memory operand. Adding bytes moves its start, within a swizzled row too.
struct Descriptor {
    uint32_t low, high;

    DEVICE Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4), high}; }
    DEVICE uint64_t bits() const { return (uint64_t)high << 32 | low; }
};

// `swizzle_bytes` is 0, 32, 64 or 128; the two offsets are the PTX manual's.
DEVICE Descriptor describe(uint32_t address, int swizzle_bytes, uint32_t leading_bytes,
                           uint32_t stride_bytes) {
    uint32_t mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes ? 3 : 0;
    return {(address & 0x3ffff) >> 4 | leading_bytes >> 4 << 16, stride_bytes >> 4 | mode << 30};
}

// Strips of 64 elements with the 128-byte swizzle, as TMA writes them. K-major, a row of a strip is
// one m or n, and 16 further along k is 32 bytes on. MN-major, a row is one k, 16 further along k
// is 2048 bytes on, and `strip_bytes` leads to the next 64 of m or n.
DEVICE Descriptor describe_strips(uint32_t address, uint32_t strip_bytes = 16) {
    return describe(address, 128, strip_bytes, 1024);
}

// Comes before the first wgmma that uses registers which other instructions have touched.
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most PENDING committed groups are still running.
template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of these registers across a neighbouring fence or wait.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

template <int COUNT>
DEVICE void pin(uint32_t (&registers)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(registers[i])::"memory");
}

// Mma<N>::shared<T, A_MAJOR, B_MAJOR>(d, a, b, accumulate) reads a from shared memory, and
// Mma<N>::registers<T, B_MAJOR>(d, a, b, accumulate) from four registers.
template <int N>
struct Mma;

// clang-format off
// TLF_N<n>(F, S) applies F to the accumulators of n columns, eight at a time, with S() between.
#define TLF_N16(F, S)                   F(0, 1, 2, 3, 4, 5, 6, 7)
#define TLF_N32(F, S)  TLF_N16(F, S)  S() F(8, 9, 10, 11, 12, 13, 14, 15)
#define TLF_N48(F, S)  TLF_N32(F, S)  S() F(16, 17, 18, 19, 20, 21, 22, 23)
#define TLF_N64(F, S)  TLF_N48(F, S)  S() F(24, 25, 26, 27, 28, 29, 30, 31)
#define TLF_N80(F, S)  TLF_N64(F, S)  S() F(32, 33, 34, 35, 36, 37, 38, 39)
#define TLF_N96(F, S)  TLF_N80(F, S)  S() F(40, 41, 42, 43, 44, 45, 46, 47)
#define TLF_N112(F, S) TLF_N96(F, S)  S() F(48, 49, 50, 51, 52, 53, 54, 55)
#define TLF_N128(F, S) TLF_N112(F, S) S() F(56, 57, 58, 59, 60, 61, 62, 63)
#define TLF_N144(F, S) TLF_N128(F, S) S() F(64, 65, 66, 67, 68, 69, 70, 71)
#define TLF_N160(F, S) TLF_N144(F, S) S() F(72, 73, 74, 75, 76, 77, 78, 79)
#define TLF_N176(F, S) TLF_N160(F, S) S() F(80, 81, 82, 83, 84, 85, 86, 87)
#define TLF_N192(F, S) TLF_N176(F, S) S() F(88, 89, 90, 91, 92, 93, 94, 95)
#define TLF_N224(F, S) TLF_N192(F, S) S() F(96, 97, 98, 99, 100, 101, 102, 103) \
    S() F(104, 105, 106, 107, 108, 109, 110, 111)
#define TLF_N256(F, S) TLF_N224(F, S) S() F(112, 113, 114, 115, 116, 117, 118, 119) \
    S() F(120, 121, 122, 123, 124, 125, 126, 127)

#define TLF_NAMES(i0, i1, i2, i3, i4, i5, i6, i7) \
    "%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 ", %" #i4 ", %" #i5 ", %" #i6 ", %" #i7
#define TLF_OPERANDS(i0, i1, i2, i3, i4, i5, i6, i7) \
    "+f"(d[i0]), "+f"(d[i1]), "+f"(d[i2]), "+f"(d[i3]), \
    "+f"(d[i4]), "+f"(d[i5]), "+f"(d[i6]), "+f"(d[i7])
#define TLF_TEXT_COMMA() ", "
#define TLF_COMMA() ,

#define TLF_WGMMA_AS(N, depth, type, flag, tail, ...) \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %" #flag ", 0;\n" \
                 "wgmma.mma_async.sync.aligned.m64n" #N depth ".f32." type "." type \
                 " {" TLF_N##N(TLF_NAMES, TLF_TEXT_COMMA) "}, " tail ";\n}" \
                 : TLF_N##N(TLF_OPERANDS, TLF_COMMA) : "r"((int)accumulate), __VA_ARGS__)
#define TLF_WGMMA(N, ...) \
    static_assert(TLF_TYPE(T::DTYPE) & TLF_TYPES_16); \
    if constexpr (T::DTYPE == TLF_F16) TLF_WGMMA_AS(N, "k16", "f16", __VA_ARGS__); \
    else TLF_WGMMA_AS(N, "k16", "bf16", __VA_ARGS__)

// i0 to i6 number the operands that follow the N / 2 accumulators.
#define TLF_DEFINE_MMA(N, i0, i1, i2, i3, i4, i5, i6) \
    template <> struct Mma<N> { \
        template <class T, Major A, Major B> \
        static DEVICE void shared(float (&d)[N / 2], Descriptor a, Descriptor b, bool accumulate) { \
            if constexpr (T::DTYPE == TLF_E4M3) { \
                static_assert(A == K_MAJOR && B == K_MAJOR); \
                TLF_WGMMA_AS(N, "k32", "e4m3", i0, "%" #i1 ", %" #i2 ", p, 1, 1", \
                             "l"(a.bits()), "l"(b.bits())); \
            } else { \
                TLF_WGMMA(N, i0, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4, \
                          "l"(a.bits()), "l"(b.bits()), "n"((int)A), "n"((int)B)); \
            } \
        } \
        template <class T, Major B> \
        static DEVICE void registers(float (&d)[N / 2], const uint32_t *a, Descriptor b, \
                                     bool accumulate) { \
            if constexpr (T::DTYPE == TLF_E4M3) { \
                static_assert(B == K_MAJOR); \
                TLF_WGMMA_AS(N, "k32", "e4m3", i0, \
                             "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1", \
                             "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits())); \
            } else { \
                TLF_WGMMA(N, i0, \
                          "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6, \
                          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"((int)B)); \
            } \
        } \
    };

TLF_DEFINE_MMA(16, 8, 9, 10, 11, 12, 13, 14)
TLF_DEFINE_MMA(32, 16, 17, 18, 19, 20, 21, 22)
TLF_DEFINE_MMA(48, 24, 25, 26, 27, 28, 29, 30)
TLF_DEFINE_MMA(64, 32, 33, 34, 35, 36, 37, 38)
TLF_DEFINE_MMA(80, 40, 41, 42, 43, 44, 45, 46)
TLF_DEFINE_MMA(96, 48, 49, 50, 51, 52, 53, 54)
TLF_DEFINE_MMA(112, 56, 57, 58, 59, 60, 61, 62)
TLF_DEFINE_MMA(128, 64, 65, 66, 67, 68, 69, 70)
TLF_DEFINE_MMA(160, 80, 81, 82, 83, 84, 85, 86)
TLF_DEFINE_MMA(192, 96, 97, 98, 99, 100, 101, 102)
TLF_DEFINE_MMA(224, 112, 113, 114, 115, 116, 117, 118)
TLF_DEFINE_MMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
