// Decoding e2m1 codes and e4m3 scales in registers, exactly.
//
// A code's three magnitude bits, put under the lowest two exponent bits and the highest fraction
// bit of a 16-bit float, read as its value times a tiny power of two; 0.5 is then subnormal. The
// scale takes as much of that power as it can hold, and leaves every product at 2^-7 of its value.
// Every multiplication by a constant below is two shifts in one instruction, whose stray copies
// fall on bits that the last mask drops.
#pragma once

#include "cuda/ptx/number.cuh"
#include "cuda/ptx/shared.cuh"
#include "quant/nvfp4.h"

// One of a pair's elements in both halves. It costs nothing as an operand of a multiplication.
DEVICE uint32_t both_halves(uint32_t pair, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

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

// prepacked() turns a word of nvfp4.h into its four pairs. raw() turns eight consecutive codes
// into the pairs (c, c + 4). scales() takes two e4m3 bytes.
template <class T>
struct Decode;

template <>
struct Decode<f16> {
    static constexpr uint32_t BITS = 0x8e008e00;

    static DEVICE uint32_t scales(uint16_t bytes) {
        return f16::multiply(e4m3_pair_to_f16(bytes), 0x58005800); // 2^7
    }
    static DEVICE void prepacked(uint32_t w, uint32_t (&pairs)[4]) {
        pairs[0] = w & BITS;
        pairs[1] = w << 3 & BITS;
        pairs[2] = (w & 0x40384038) * (1 << 6 | 1 << 1) & BITS;
        pairs[3] = (w & 0x20072007) * (1 << 9 | 1 << 2) & BITS;
    }
    static DEVICE void raw(uint32_t w, uint32_t (&pairs)[4]) {
        uint32_t even = blend(0x80808080, w << 4, w << 1), odd = blend(0x80808080, w, w >> 3);
        pairs[0] = even << 8 & BITS;
        pairs[1] = odd << 8 & BITS;
        pairs[2] = even & BITS;
        pairs[3] = odd & BITS;
    }
};

template <>
struct Decode<bf16> {
    static constexpr uint32_t BITS = 0x81c081c0;

    static DEVICE uint32_t scales(uint16_t bytes) {
        uint32_t pair = e4m3_pair_to_f16(bytes);
        return bf16::multiply(bf16::pack(f16::widen(pair), f16::widen(pair >> 16)),
                              0x7b007b00); // 2^119
    }
    static DEVICE void prepacked(uint32_t w, uint32_t (&pairs)[4]) {
        uint32_t up = w << 3;
        pairs[0] = blend(0x80008000, w, w >> 3) & BITS;
        pairs[1] = blend(0x80008000, up, w) & BITS;
        pairs[2] = blend(0x80008000, w << 1, up) & BITS;
        pairs[3] = (w & 0x20072007) * (1 << 6 | 1 << 2) & BITS;
    }
    static DEVICE void raw(uint32_t w, uint32_t (&pairs)[4]) {
#pragma unroll
        for (int byte = 0; byte < 2; byte++, w >>= 8) {
            pairs[2 * byte] = (w & 0x000f000f) * (1 << 12 | 1 << 6) & BITS;
            pairs[2 * byte + 1] = (w & 0x00f000f0) * (1 << 8 | 1 << 2) & BITS;
        }
    }
};

// A thread's share of one weight row for one step of K: 32 codes and the scales that they need.
//
// Prepacked, these are the codes that wgmma wants from this thread, four from each block. Raw, they
// are the two whole blocks at k = 32q, and the activations have been put in the matching order.
//
// Prepacked, the four threads of a row need the same eight scales. With SHARED_SCALES each converts
// two of them, and they trade.
//
// With two WORDS it is either half of that share, and the addresses are those of the half.
template <class T, bool PREPACKED, bool SHARED_SCALES, int WORDS = 4>
struct RowShare {
    static constexpr bool ALL_SCALES = PREPACKED && !SHARED_SCALES;
    static_assert(WORDS == 4 || (WORDS == 2 && !ALL_SCALES), "no other share is loaded");
    uint32_t words[WORDS];
    uint32_t scale_bytes[ALL_SCALES ? 2 : 1];

    DEVICE void load(uint32_t codes, uint32_t scales) {
        if constexpr (ALL_SCALES) {
            uint2 bytes = load_shared64(scales);
            scale_bytes[0] = bytes.x, scale_bytes[1] = bytes.y;
        } else {
            scale_bytes[0] = PREPACKED || WORDS == 4 ? load_shared16(scales) : load_shared8(scales);
        }
        if constexpr (WORDS == 4) {
            uint4 all = load_shared128(codes);
            words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        } else {
            uint2 both = load_shared64(codes);
            words[0] = both.x, words[1] = both.y;
        }
    }

    // The register operands of k16 slices 2j and 2j + 1, two each.
    DEVICE void decode(int j, uint32_t (&pairs)[4]) const {
        uint32_t scales = Decode<T>::scales(
            ALL_SCALES ? scale_bytes[j / 2 * ALL_SCALES] >> j % 2 * 16 : scale_bytes[0]);
        if (PREPACKED && SHARED_SCALES)
            scales = __shfl_sync(ALL_LANES, scales, j, 4);
        if (PREPACKED)
            Decode<T>::prepacked(words[j], pairs);
        else
            Decode<T>::raw(words[j], pairs);
#pragma unroll
        for (int c = 0; c < 4; c++)
            pairs[c] = T::multiply(pairs[c], both_halves(scales, PREPACKED ? c / 2 : j / 2));
    }
};

// A format, as the GEMM kernels take it. Weights reach shared memory a step of K at a time, as
// whole units with their scales, or else as rows of codes and then all the scales. The other
// constants are in bytes, and lead from one unit of 8 rows to the next.
template <bool PREPACKED>
struct Nvfp4 {
    static constexpr bool IN_UNITS = PREPACKED;
    static constexpr int UNIT_BYTES = TLF_UNIT_BYTES;
    static constexpr int CODE_STRIDE = PREPACKED ? TLF_UNIT_BYTES : TLF_UNIT_CODE_BYTES;
    static constexpr int SCALE_STRIDE = PREPACKED ? TLF_UNIT_BYTES : 8 * TLF_UNIT_ROWS;
    static constexpr float DECODED_TO_TRUE = 128;

    template <class T, bool SHARED_SCALES, int WORDS = 4>
    using Share = RowShare<T, PREPACKED, SHARED_SCALES, WORDS>;

    // Where the first unit's scales lie among so many rows.
    static constexpr DEVICE int scales_at(int rows) {
        return PREPACKED ? TLF_UNIT_CODE_BYTES : rows * TLF_UNIT_K / 2;
    }
};

using Format_raw = Nvfp4<false>;
using Format_prepacked = Nvfp4<true>;
