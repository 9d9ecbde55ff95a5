// Decoding prepacked INT4 in registers. A code in the last bits of a power of two is that power
// plus the code, so the zero comes off exactly, and only the product with the scale rounds.
#pragma once

#include "quant/codes.cuh"

template <class T>
struct Integers {
    static constexpr uint32_t BASE = T::DTYPE == TLF_F16 ? 0x6400 : 0x4300; // 1024, or 128

    static DEVICE uint32_t nibble(uint32_t w, int c) {
        return blend(0x000f000f, w >> 4 * c, BASE << 16 | BASE);
    }
};

struct Int4 : UnitFormat<TLF_UNIT_CODE_BYTES + 3 * 4 * TLF_UNIT_ROWS> {
    static constexpr float DECODED_TO_TRUE = 1;

    static DEVICE int unit_bytes(const tlf_packed &m) { return m.unit_bytes; }

    // Each thread of a row fetches the scale and the zero of one quarter, whatever the block.
    template <class T, int ROWS, int QUARTERS, bool TRADES>
    struct Share {
        Codes<Integers<T>, TLF_PREPACKED_V2, QUARTERS> codes;
        uint32_t own; // the scale, and minus the zero's pattern

        DEVICE void load(const SharePlace &at) {
            int blocks = tlf_unit_blocks(&at.m), zeros_at = TLF_UNIT_CODE_BYTES + 16 * blocks;
            int entry = (4 * at.row() + at.quarter + lane_index() % QUARTERS) * blocks >> 2;
            uint32_t scale = load_shared16(at.start + (TLF_UNIT_CODE_BYTES + 2 * entry));
            uint32_t zero = at.m.has_zeros ? load_shared8(at.start + (zeros_at + entry)) : 8;
            float foreign = T::DTYPE == TLF_F16 ? bf16::widen(scale) : f16::widen(scale);
            own = __byte_perm(at.m.scale_dtype == T::DTYPE ? scale : T::pack(foreign, 0),
                              blend(0xf, zero, 0x8000 | Integers<T>::BASE), 0x5410);
            codes.load(at);
        }

        DEVICE void decode(int j, uint32_t (&operands)[4]) const {
            uint32_t both = __shfl_sync(ALL_LANES, own, j, 4);
#pragma unroll
            for (int c = 0; c < 4; c++)
                operands[c] = T::multiply(T::add(codes.pair(j, c), both_halves(both, 1)),
                                          both_halves(both, 0));
        }
    };
};
