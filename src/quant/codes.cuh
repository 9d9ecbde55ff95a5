// A thread's 32 codes of one weight row for one step of K, and their 16-bit patterns.
//
// An e2m1 code's three magnitude bits, put under the lowest two exponent bits and the highest
// fraction bit of a 16-bit float, read as its value times a tiny power of two; 0.5 is then
// subnormal. Every multiplication by a constant below is two shifts in one instruction, whose stray
// copies fall on bits that the last mask drops.
#pragma once

#include "cuda/ptx/number.cuh"
#include "cuda/ptx/shared.cuh"
#include "quant/layout.h"

// One of a pair's elements in both halves. It costs nothing as an operand of a multiplication.
DEVICE uint32_t both_halves(uint32_t pair, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

// nibble() gives the pair of codes at nibble c of a word's two halves, and version_1() the pair c
// of a word of that prepack.
template <class T>
struct E2m1;

template <>
struct E2m1<f16> {
    static constexpr uint32_t BITS = 0x8e008e00;

    static DEVICE uint32_t nibble(uint32_t w, int c) {
        uint32_t bytes = c % 2 ? blend(0x80808080, w, w >> 3) : blend(0x80808080, w << 4, w << 1);
        return bytes << (c < 2 ? 8 : 0) & BITS;
    }
    static DEVICE uint32_t version_1(uint32_t w, int c) {
        uint32_t pairs[] = {w, w << 3, (w & 0x40384038) * (1 << 6 | 1 << 1),
                            (w & 0x20072007) * (1 << 9 | 1 << 2)};
        return pairs[c] & BITS;
    }
};

template <>
struct E2m1<bf16> {
    static constexpr uint32_t BITS = 0x81c081c0;

    static DEVICE uint32_t nibble(uint32_t w, int c) {
        uint32_t two = c < 2 ? blend(0x88008800, w << 8, w << 2) : blend(0x88008800, w, w >> 6);
        return two << (c % 2 ? 0 : 4) & BITS;
    }
    static DEVICE uint32_t version_1(uint32_t w, int c) {
        uint32_t pairs[] = {blend(0x80008000, w, w >> 3), blend(0x80008000, w << 3, w),
                            blend(0x80008000, w << 1, w << 3),
                            (w & 0x20072007) * (1 << 6 | 1 << 2)};
        return pairs[c] & BITS;
    }
};

// Where the thread's part of a row begins. `unit` counts in rows of 8 within a stage, and its codes
// are at `start` in shared memory. `quarter` counts in runs of 32 along K.
struct SharePlace {
    const tlf_packed &m;
    uint32_t start;
    int unit, quarter;

    DEVICE int row() const { return lane_index() / 4; }
};

// The codes of four or two QUARTERS of a step. pair(j, c) is the register operand c % 2 of k16
// slice 2j + c / 2.
//
// Raw, they are the two whole blocks at k = 32q, and the activations are in the matching order.
template <class Pattern, int LAYOUT, int QUARTERS>
struct Codes {
    uint32_t words[QUARTERS];

    DEVICE void load(const SharePlace &at) {
        // tlf_unit_slot(), in a form that ptxas keeps out of the main loop.
        int offset = 16 * lane_index() ^ (LAYOUT == TLF_PREPACKED_V2 ? 2 * lane_index() & 48 : 0);
        if constexpr (QUARTERS == 4) {
            uint4 all = load_shared128(at.start + offset);
            words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        } else {
            uint2 both = load_shared64(at.start + (offset + 4 * at.quarter));
            words[0] = both.x, words[1] = both.y;
        }
    }

    DEVICE uint32_t pair(int j, int c) const {
        if constexpr (LAYOUT == TLF_PREPACKED_V1)
            return Pattern::version_1(words[j], c);
        else
            return Pattern::nibble(words[j], c);
    }
};

// A format, as the GEMM kernels take it, has these members and two more:
//
// - DECODED_TO_TRUE, which times row_scale() turns decoded values into true ones.
// - Share<T, ROWS, QUARTERS, TRADES>, a thread's part of a row in a stage of so many rows, with
//   load(place), and decode(j, operands) for 32 of K. With TRADES, arithmetic is dearer than a
//   shuffle, so the four threads of a row may share out the work on its scales.
template <int BYTES>
struct UnitFormat {
    static constexpr bool IN_UNITS = true; // or else a stage has rows of codes, and then the scales
    static constexpr int MOST_UNIT_BYTES = BYTES;

    static DEVICE int unit_bytes(const tlf_packed &) { return BYTES; }
    static DEVICE float row_scale(const tlf_packed &, int, int) { return 1; }
};
