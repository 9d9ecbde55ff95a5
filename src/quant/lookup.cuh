// NVFP4 and MXFP4 of prepack 2, rounded to e4m3 for the FP8 tensor cores.
//
// Shared memory begins with a table: for each scale byte, the e4m3 of the eight magnitudes. A
// permute then looks up four codes at once. Every scale is served alike, be it subnormal or NaN.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "quant/mxfp4.cuh"
#include "quant/nvfp4.cuh"

DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

template <class Exact>
struct Rounded : Exact {
    static constexpr int BLOCKS = (Exact::MOST_UNIT_BYTES - TLF_UNIT_CODE_BYTES) / TLF_UNIT_ROWS;
    static constexpr bool NVFP4 = BLOCKS == 8;

    // NVFP4's codes 1.5, 3 and 6 stay exact, and with them each block's largest value.
    static constexpr float DECODED_TO_TRUE = NVFP4 ? 6 : 0x1p-6f;

    static DEVICE void fill_table(uint32_t byte) {
        float scale = NVFP4 ? f16::widen(e4m3_pair_to_f16(byte))
                            : __uint_as_float(max((int)byte - 254 + 127, 0) << 23);
        auto value = [&](float magnitude) { return scale * (magnitude / DECODED_TO_TRUE); };
        uint32_t entry = shared_base() + 8 * byte;
        store_shared32(entry, e4m3::pack(value(0), value(0.5f), value(1), value(1.5f)));
        store_shared32(entry + 4, e4m3::pack(value(2), value(3), value(4), value(6)));
    }

    // A thread takes word q of all four slots, which is the whole blocks from k = 32q. So it needs
    // few entries of the table, and the tokens come in the order of interleave_step().
    template <class T, int ROWS, int QUARTERS, bool TRADES>
    struct Share {
        static constexpr int OWN_BLOCKS = BLOCKS / 4;
        uint32_t words[4];
        uint2 magnitudes[OWN_BLOCKS];

        DEVICE void load(const SharePlace &at) {
            int g = lane_index() % 8; // the line is tlf_unit_slot(g, lane / 8)
            load_matrices<false>(words, at.start + (64 * g | (2 * lane_index() ^ 8 * g) & 48));
#pragma unroll
            for (int i = 0; i < OWN_BLOCKS; i++) {
                uint32_t scale =
                    load_shared8(at.start + (TLF_UNIT_CODE_BYTES + OWN_BLOCKS * lane_index() + i));
                magnitudes[i] = load_shared64(shared_base() + 8 * scale);
            }
        }

        DEVICE void decode(int j, uint32_t (&operands)[2]) const {
            uint32_t codes =
                permute(words[j % 2 * 2], words[j % 2 * 2 + 1], j / 2 ? 0x7531 : 0x6420);
            uint2 entry = magnitudes[j / 2 % OWN_BLOCKS];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint32_t signs = permute(codes << 4, codes, i ? 0x7362 : 0x5140) & 0x80808080;
                operands[i] = permute(entry.x, entry.y, (codes & 0x77777777) >> 16 * i) ^ signs;
            }
        }
    };
};
