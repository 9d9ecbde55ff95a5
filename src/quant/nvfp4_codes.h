/* 4-bit codes, to and from any layout. All formats store them alike. For C and for kernels.
 *
 * Codes travel in plain order, with value i in nibble i. A step is the 128 k of a row that one
 * prepacked unit holds: 16 words. */
#ifndef TLF_QUANT_NVFP4_CODES_H
#define TLF_QUANT_NVFP4_CODES_H

#include "quant/layout.h"

#include <string.h>

enum { TLF_STEP_WORDS = TLF_UNIT_K / 8 };

/* The first byte of a row's step. `k` is a multiple of TLF_UNIT_K. */
TLF_INLINE uint8_t *tlf_step_at(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    uint8_t *data = m->data + l * m->data_batch_stride;
    if (!tlf_prepacked(m))
        return data + row * m->data_row_stride + (k >> 1);
    return data + tlf_unit_offset(m, row, k) + (row & 7) * 4 * TLF_STEP_WORDS;
}

/* In a row's prepacked step, q's four words begin at byte 16 * q XOR this. */
TLF_INLINE int tlf_step_swap(const tlf_packed *m, int32_t row) {
    return m->layout == TLF_PREPACKED_V2 ? tlf_unit_slot(row & 7, 0) & 48 : 0;
}

/* The byte of two codes that a word of version 1 holds at position c. */
TLF_INLINE uint32_t tlf_unit_take_pair(uint32_t word, int c) {
    uint32_t halves = (word >> tlf_unit_magnitude_bit(c) & 0x00070007) |
                      (word >> (tlf_unit_sign_bit(c) - 3) & 0x00080008);
    return (halves | halves >> 12) & 0xff;
}

/* The bits that the low byte of `pair` sets in such a word, at position c. */
TLF_INLINE uint32_t tlf_unit_place_pair(uint32_t pair, int c) {
    uint32_t halves = (pair & 0x0f) | (pair & 0xf0) << 12;
    return (halves & 0x00070007) << tlf_unit_magnitude_bit(c) | (halves & 0x00080008)
                                                                    << (tlf_unit_sign_bit(c) - 3);
}

TLF_INLINE uint32_t tlf_swap_bits(uint32_t word, uint32_t mask, int distance) {
    uint32_t differing = (word ^ word >> distance) & mask;
    return word ^ differing ^ differing << distance;
}

/* A word of version 2 from four bytes of two codes, one for each c, and back. */
TLF_INLINE uint32_t tlf_unzip_nibbles(uint32_t pairs) {
    return tlf_swap_bits(tlf_swap_bits(pairs, 0x00f000f0, 4), 0x0000ff00, 8);
}

TLF_INLINE uint32_t tlf_zip_nibbles(uint32_t word) {
    return tlf_swap_bits(tlf_swap_bits(word, 0x0000ff00, 8), 0x00f000f0, 4);
}

/* Eight bytes at any alignment. A kernel's memcpy would always go byte by byte. */
TLF_INLINE uint64_t tlf_load_bytes8(const uint8_t *at) {
#ifdef __CUDA_ARCH__
    if ((uintptr_t)at % 8 == 0)
        return *(const uint64_t *)at;
#endif
    uint64_t bytes;
    memcpy(&bytes, at, sizeof bytes);
    return bytes;
}

TLF_INLINE void tlf_store_bytes8(uint8_t *at, uint64_t bytes) {
#ifdef __CUDA_ARCH__
    if ((uintptr_t)at % 8 == 0) {
        *(uint64_t *)at = bytes;
        return;
    }
#endif
    memcpy(at, &bytes, sizeof bytes);
}

/* Values k to k + 7 of a row of matrix l, where k is a multiple of 8. */
TLF_INLINE uint32_t tlf_load_eight_codes(const tlf_packed *m, int64_t l, int32_t row, int32_t k) {
    const uint8_t *step = tlf_step_at(m, l, row, k & -TLF_UNIT_K);
    if (!tlf_prepacked(m))
        return (uint32_t)(tlf_load_bytes8(step + (k >> 1 & 56)) >> (k & 8) * 4);
    uint32_t codes = 0;
    if (m->layout == TLF_PREPACKED_V1) {
        for (int q = 0; q < 4; q++) {
            uint32_t word = ((const uint32_t *)step)[4 * q + (k >> 5 & 3)];
            codes |= tlf_unit_take_pair(word, k >> 3 & 3) << 8 * q;
        }
        return codes;
    }
    for (int q = 0; q < 4; q++) {
        const uint32_t *words = (const uint32_t *)(step + (16 * q ^ tlf_step_swap(m, row)));
        uint32_t halves = words[k >> 5 & 3] >> (k >> 1 & 12) & 0x000f000f;
        codes |= ((halves | halves >> 12) & 0xff) << 8 * q;
    }
    return codes;
}

/* Values 16 * block to 16 * block + 15. */
TLF_INLINE uint64_t tlf_nvfp4_load_codes(const tlf_packed *m, int64_t l, int32_t row,
                                         int32_t block) {
    if (!tlf_prepacked(m))
        return tlf_load_bytes8(tlf_step_at(m, l, row, 0) + (int64_t)block * 8);
    return (uint64_t)tlf_load_eight_codes(m, l, row, 16 * block + 8) << 32 |
           tlf_load_eight_codes(m, l, row, 16 * block);
}

/* The same, for a matrix that is not prepacked. */
TLF_INLINE void tlf_store_codes(const tlf_packed *m, int64_t l, int32_t row, int32_t block,
                                uint64_t codes) {
    tlf_store_bytes8(tlf_step_at(m, l, row, 0) + (int64_t)block * 8, codes);
}

#endif
