/* Where the codes and scales of a 4-bit matrix lie, in each layout. For C and for kernels.
 *
 * A prepacked matrix is padded with zero bytes to units of 8 rows x 128 k. Units of one k range are
 * adjacent, so a tile of any height is one run of bytes. A unit is what one warp decodes.
 *
 * Version 1:
 *
 *   bytes 0-511    four 32-bit words for each lane 4 * (row % 8) + q. The low and high halves of
 *                  word j hold k = 32j + 8c + 2q and the next k, for c = 0 to 3, in these bits:
 *                      c           0       1      2      3
 *                      sign        15      12     14     13
 *                      magnitude   11-9    8-6    5-3    2-0
 *                  so that code 0 is an fp16 pattern as it lies, and the others nearly so.
 *   bytes 512-575  the eight e4m3 scales of each row
 *
 * Version 2, whose codes stay whole nibbles, as the FP8 kernels' lookups need. With g = row % 8:
 *
 *   bytes 0-511    four words for each g and q, at byte 16 * (4g + (q ^ g / 2)). Nibble c of the
 *                  low half of word j holds k = 32j + 8c + 2q, and of the high half the next k.
 *   from byte 512  each row's scales in turn: NVFP4's eight, MXFP4's four, or one of INT4's for
 *                  each of the unit's blocks, so that a scale for a whole row is in every unit.
 *                  Then any zeros, a byte each, in the same order. Then padding to a multiple of
 *                  16 bytes.
 *
 * MXFP4's scales are stored as (scale + 254 - top) % 255, where `top` is the largest in the row
 * among blocks with a code other than +-0, or 0 if there are none. In a row with a NaN scale, top
 * is 255 and the scales are stored as they are. After the last unit come the rows' tops, a byte
 * each, padded to a multiple of 16.
 *
 * Users store these layouts. They must never change: a new one takes a new version. */
#ifndef TLF_QUANT_LAYOUT_H
#define TLF_QUANT_LAYOUT_H

#include "core/integers.h"
#include "tilefish.h"

enum {
    TLF_NVFP4_BLOCK = 16, /* the values that share a scale */
    TLF_UNIT_ROWS = 8,
    TLF_UNIT_K = 128,
    TLF_UNIT_CODE_BYTES = 512,
    TLF_UNIT_BYTES = 576, /* of NVFP4 */
    TLF_WHOLE_ROW_BITS = 30
};

/* A validated tlf_matrix. Strides are in bytes, and are 0 where one entry serves all. */
typedef struct tlf_packed {
    uint8_t *data;
    uint8_t *scales;      /* NULL when prepacked */
    uint8_t *zeros;       /* likewise, and unless has_zeros */
    float *global_scales; /* may be NULL; entry l is at l * global_stride, in elements */
    int64_t data_batch_stride;
    int64_t data_row_stride; /* unless prepacked */
    int64_t scale_batch_stride, zero_batch_stride;
    int64_t scale_row_stride, zero_row_stride; /* plain only */
    int64_t global_stride;
    int32_t batch;
    int32_t rows;
    int32_t k;
    int32_t format, layout;
    int32_t block_bits;  /* k >> block_bits is a value's block; TLF_WHOLE_ROW_BITS for one block */
    int32_t scale_dtype; /* TLF_U8 but for INT4 */
    int32_t has_zeros;
    int32_t unit_bytes; /* if prepacked */
    float global_scale; /* 1 if none was given */
} tlf_packed;

TLF_INLINE int tlf_prepacked(const tlf_packed *m) {
    return m->layout == TLF_PREPACKED_V1 || m->layout == TLF_PREPACKED_V2;
}

TLF_INLINE float tlf_global_scale(const tlf_packed *m, int64_t l) {
    return m->global_scales ? m->global_scale * m->global_scales[l * m->global_stride]
                            : m->global_scale;
}

/* The offset of the prepacked unit that holds (row, k). */
TLF_INLINE int64_t tlf_unit_offset(const tlf_packed *m, int32_t row, int32_t k) {
    int64_t units_per_k = (m->rows + TLF_UNIT_ROWS - 1) / TLF_UNIT_ROWS;
    return (k / TLF_UNIT_K * units_per_k + row / TLF_UNIT_ROWS) * m->unit_bytes;
}

/* The scales that a row has in a unit. */
TLF_INLINE int tlf_unit_blocks(const tlf_packed *m) {
    return m->block_bits < 7 ? TLF_UNIT_K >> m->block_bits : 1;
}

/* The scales that a row has in all. */
TLF_INLINE int32_t tlf_row_blocks(const tlf_packed *m) {
    return (int32_t)(((uint32_t)m->k + (1u << m->block_bits) - 1) >> m->block_bits);
}

TLF_INLINE int tlf_scale_bytes(const tlf_packed *m) {
    return m->format == TLF_FORMAT_INT4 ? 2 : 1;
}

/* The rows, and the scales of a row, that a layout stores, padding included. When blocked, only the
 * scales are padded. */
TLF_INLINE int32_t tlf_stored_rows(const tlf_packed *m) {
    int32_t spare = m->layout == TLF_PLAIN ? 0 : m->layout == TLF_BLOCKED ? 127 : TLF_UNIT_ROWS - 1;
    return (m->rows + spare) & ~spare;
}

TLF_INLINE int32_t tlf_stored_blocks(const tlf_packed *m) {
    int32_t spare = m->layout == TLF_PLAIN     ? 0
                    : m->layout == TLF_BLOCKED ? 3
                                               : tlf_unit_blocks(m) - 1;
    return (tlf_row_blocks(m) + spare) & ~spare;
}

/* The bytes of tops that follow the last unit. */
TLF_INLINE int32_t tlf_stored_tops(const tlf_packed *m) {
    return m->format == TLF_FORMAT_MXFP4 && tlf_prepacked(m) ? (m->rows + 15) & ~15 : 0;
}

/* In version 2, the offset within a unit of the four words of row g and q. */
TLF_INLINE int tlf_unit_slot(int g, int q) {
    return 16 * (4 * g + (q ^ g >> 1));
}

/* The top of a row of prepacked MXFP4. */
TLF_INLINE uint8_t *tlf_top_at(const tlf_packed *m, int64_t l, int32_t row) {
    return m->data + l * m->data_batch_stride + tlf_unit_offset(m, 0, m->k + TLF_UNIT_K - 1) + row;
}

TLF_INLINE int tlf_unit_sign_bit(int c) {
    return c == 0 ? 15 : c == 1 ? 12 : 16 - c;
}

TLF_INLINE int tlf_unit_magnitude_bit(int c) {
    return 9 - 3 * c;
}

/* The scale of values 16 * block to 16 * block + 15 of a row of matrix l, plain or blocked. The
 * scales of blocks 4i to 4i + 3 are adjacent. */
TLF_INLINE uint8_t *tlf_nvfp4_raw_scale_at(const tlf_packed *m, int64_t l, uint32_t row,
                                           uint32_t block) {
    uint8_t *scales = m->scales + l * m->scale_batch_stride;
    if (m->layout == TLF_NVFP4_PLAIN)
        return scales + row * m->scale_row_stride + block;
    int64_t tile = (int64_t)(row / 128) * ((uint32_t)(m->k + 63) / 64) + block / 4;
    return scales + tile * 512 + (row % 32 * 16 + row % 128 / 32 * 4 + block % 4);
}

/* The same in any layout. */
TLF_INLINE uint8_t *tlf_nvfp4_scale_at(const tlf_packed *m, int64_t l, int32_t row, int32_t block) {
    if (!tlf_prepacked(m))
        return tlf_nvfp4_raw_scale_at(m, l, (uint32_t)row, (uint32_t)block);
    return m->data + l * m->data_batch_stride + tlf_unit_offset(m, row, block * TLF_NVFP4_BLOCK) +
           TLF_UNIT_CODE_BYTES + (row % TLF_UNIT_ROWS * 8 + block % 8);
}

#endif
