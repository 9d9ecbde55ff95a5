// Decoding prepacked MXFP4 in registers. Scales are stored relative to their row's top, so a byte
// is nearly a 16-bit float's exponent as it lies, and the top waits for the epilogue.
#pragma once

#include "quant/codes.cuh"

struct Mxfp4 : UnitFormat<TLF_UNIT_CODE_BYTES + 4 * TLF_UNIT_ROWS> {
    static constexpr float DECODED_TO_TRUE = 0.5f;

    static DEVICE float row_scale(const tlf_packed &m, int l, int row) {
        uint32_t top = *tlf_top_at(&m, l, row);
        return __uint_as_float(top << 23 | (top % 255 ? 0 : 1 << 22));
    }

    template <class T, int ROWS, int QUARTERS, bool TRADES>
    struct Share {
        Codes<E2m1<T>, TLF_PREPACKED_V2, QUARTERS> codes;
        uint32_t scales;

        DEVICE void load(const SharePlace &at) {
            uint32_t own = at.start + (TLF_UNIT_CODE_BYTES + 4 * at.row() + at.quarter);
            scales = QUARTERS == 4 ? load_shared32(own) : load_shared16(own);
            codes.load(at);
        }

        DEVICE void decode(int j, uint32_t (&operands)[4]) const {
            constexpr uint32_t F16_ZERO = 0x00e000e0; // the byte whose fp16 exponent is 0
            uint32_t pair = __byte_perm(scales, 0, j < 2 ? 0x4140 : 0x4342);
            pair = T::DTYPE == TLF_BF16 ? pair << 7 : (__vmaxu2(pair, F16_ZERO) - F16_ZERO) << 10;
#pragma unroll
            for (int c = 0; c < 4; c++)
                operands[c] = T::multiply(codes.pair(j, c), both_halves(pair, j % 2));
        }
    };
};
