// Decoding NVFP4 in registers, exactly. The scale takes as much of the codes' tiny power of two as
// it can hold, and leaves every product at 2^-7 of its value.
#pragma once

#include "quant/codes.cuh"

template <class T>
DEVICE uint32_t widen_scales(uint16_t bytes) {
    uint32_t pair = e4m3_pair_to_f16(bytes);
    if (T::DTYPE == TLF_F16)
        return f16::multiply(pair, 0x58005800); // 2^7
    return bf16::multiply(bf16::pack(f16::widen(pair), f16::widen(pair >> 16)),
                          0x7b007b00); // 2^119
}

template <int LAYOUT>
struct Nvfp4 : UnitFormat<TLF_UNIT_BYTES> {
    static constexpr bool IN_UNITS = LAYOUT != TLF_PLAIN;
    static constexpr float DECODED_TO_TRUE = 128;

    static DEVICE int unit_bytes(const tlf_packed &) {
        return IN_UNITS ? TLF_UNIT_BYTES : TLF_UNIT_CODE_BYTES;
    }

    template <class T, int ROWS, int QUARTERS, bool TRADES>
    struct Share {
        static constexpr bool ALL_SCALES = IN_UNITS && !TRADES;
        static_assert(QUARTERS == 4 || !ALL_SCALES, "no other share is loaded");
        Codes<E2m1<T>, LAYOUT, QUARTERS> codes;
        uint2 scales;

        DEVICE void load(const SharePlace &at) {
            int row = 8 * at.row();
            if (ALL_SCALES) {
                scales = load_shared64(at.start + (TLF_UNIT_CODE_BYTES + row));
            } else if (IN_UNITS) {
                int own = row + 2 * (at.quarter + lane_index() % QUARTERS);
                scales.x = load_shared16(at.start + (TLF_UNIT_CODE_BYTES + own));
            } else {
                uint32_t own = at.start + 64 * ROWS - (TLF_UNIT_CODE_BYTES - 64) * at.unit +
                               2 * lane_index() + at.quarter / 2;
                scales.x = QUARTERS == 4 ? load_shared16(own) : load_shared8(own);
            }
            if (!ALL_SCALES)
                scales.x = widen_scales<T>(scales.x);
            codes.load(at);
        }

        DEVICE void decode(int j, uint32_t (&operands)[4]) const {
            uint32_t pair = ALL_SCALES
                                ? widen_scales<T>((j < 2 ? scales.x : scales.y) >> j % 2 * 16)
                                : scales.x;
            if (IN_UNITS && TRADES)
                pair = __shfl_sync(ALL_LANES, pair, j, 4);
#pragma unroll
            for (int c = 0; c < 4; c++)
                operands[c] =
                    T::multiply(codes.pair(j, c), both_halves(pair, IN_UNITS ? c / 2 : j / 2));
        }
    };
};
