/* The sixteen e2m1 codes of one block, to and from any layout. For C and for kernels.
 *
 * A block travels as 64 bits, with value i in nibble i. */
#ifndef TLF_QUANT_NVFP4_CODES_H
#define TLF_QUANT_NVFP4_CODES_H

#include "quant/nvfp4.h"

#include <string.h>

/* In a prepacked unit a block has a share in four words, one for each q, 16 bytes apart. */
enum { TLF_UNIT_LANE_BYTES = 16 };

/* The first byte of a block or, when prepacked, the first of its four words. */
TLF_INLINE uint8_t *tlf_nvfp4_codes_at(const tlf_nvfp4_matrix *m, int64_t l, int32_t row,
                                       int32_t block) {
    uint8_t *data = m->data + l * m->data_batch_stride;
    if (m->layout != TLF_NVFP4_PREPACKED_V1)
        return data + row * m->data_row_stride + (int64_t)block * 8;
    return data + tlf_unit_offset(m->rows, row, block * TLF_NVFP4_BLOCK) +
           (row % TLF_UNIT_ROWS * 4 * TLF_UNIT_LANE_BYTES + block % 8 / 2 * 4);
}

/* The byte of two codes that a prepacked word holds at position c. */
TLF_INLINE uint32_t tlf_unit_take_pair(uint32_t word, int c) {
    uint32_t halves = (word >> tlf_unit_magnitude_bit(c) & 0x00070007) |
                      (word >> (tlf_unit_sign_bit(c) - 3) & 0x00080008);
    return (halves | halves >> 12) & 0xff;
}

/* The bits that the low byte of `pair` sets in a prepacked word, at position c. */
TLF_INLINE uint32_t tlf_unit_place_pair(uint32_t pair, int c) {
    uint32_t halves = (pair & 0x0f) | (pair & 0xf0) << 12;
    return (halves & 0x00070007) << tlf_unit_magnitude_bit(c) | (halves & 0x00080008)
                                                                    << (tlf_unit_sign_bit(c) - 3);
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

/* Values 16 * block to 16 * block + 15 of a row of matrix l. */
TLF_INLINE uint64_t tlf_nvfp4_load_codes(const tlf_nvfp4_matrix *m, int64_t l, int32_t row,
                                         int32_t block) {
    const uint8_t *at = tlf_nvfp4_codes_at(m, l, row, block);
    if (m->layout != TLF_NVFP4_PREPACKED_V1)
        return tlf_load_bytes8(at);
    uint32_t low = 0, high = 0;
    for (int q = 0; q < 4; q++) {
        uint32_t word = *(const uint32_t *)(at + q * TLF_UNIT_LANE_BYTES);
        low |= (block & 1 ? tlf_unit_take_pair(word, 2) : tlf_unit_take_pair(word, 0)) << 8 * q;
        high |= (block & 1 ? tlf_unit_take_pair(word, 3) : tlf_unit_take_pair(word, 1)) << 8 * q;
    }
    return (uint64_t)high << 32 | low;
}

/* Word q of the four that two neighbouring blocks share when prepacked. */
TLF_INLINE uint32_t tlf_unit_word(uint64_t even, uint64_t odd, int q) {
    uint32_t word = 0;
    for (int c = 0; c < 4; c++)
        word |= tlf_unit_place_pair((uint32_t)((c < 2 ? even : odd) >> (c % 2 * 32 + 8 * q)), c);
    return word;
}

#endif
