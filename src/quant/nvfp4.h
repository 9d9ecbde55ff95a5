/* Where the codes and scales of an NVFP4 matrix lie, in each layout. For C and for kernels.
 *
 * Prepacked, version 1. The matrix is padded with zeros to units of 8 rows x 128 k. Units of one k
 * range are adjacent, so a tile of any height is one run of bytes. A unit is what one warp decodes:
 *
 *   bytes 0-511    four 32-bit words for each lane 4 * (row % 8) + q. The low and high halves of
 *                  word j hold k = 32j + 8c + 2q and the next k, for c = 0 to 3, in these bits:
 *                      c           0       1      2      3
 *                      sign        15      12     14     13
 *                      magnitude   11-9    8-6    5-3    2-0
 *                  so that code 0 is an fp16 pattern as it lies, and the others nearly so.
 *   bytes 512-575  the eight e4m3 scales of each row
 *
 * Users store this layout. It must never change: a new one takes a new version. */
#ifndef TLF_QUANT_NVFP4_H
#define TLF_QUANT_NVFP4_H

#include "core/integers.h"
#include "tilefish.h"

enum {
    TLF_NVFP4_BLOCK = 16, /* the values that share a scale */
    TLF_UNIT_ROWS = 8,
    TLF_UNIT_K = 128,
    TLF_UNIT_CODE_BYTES = 512,
    TLF_UNIT_BYTES = 576
};

/* A validated tlf_nvfp4. Strides are in bytes, and are 0 where one entry serves all. */
typedef struct tlf_nvfp4_matrix {
    uint8_t *data;
    uint8_t *scales;      /* NULL when prepacked */
    float *global_scales; /* may be NULL; entry l is at l * global_stride, in elements */
    int64_t data_batch_stride;
    int64_t data_row_stride; /* unless prepacked */
    int64_t scale_batch_stride;
    int64_t scale_row_stride; /* plain only */
    int64_t global_stride;
    int32_t batch;
    int32_t rows;
    int32_t k;
    int32_t layout;
    float global_scale; /* 1 if none was given */
} tlf_nvfp4_matrix;

TLF_INLINE float tlf_nvfp4_global(const tlf_nvfp4_matrix *m, int64_t l) {
    return m->global_scales ? m->global_scale * m->global_scales[l * m->global_stride]
                            : m->global_scale;
}

/* The offset of the prepacked unit that holds (row, k). */
TLF_INLINE int64_t tlf_unit_offset(int32_t rows, int32_t row, int32_t k) {
    int64_t units_per_k = (rows + TLF_UNIT_ROWS - 1) / TLF_UNIT_ROWS;
    return (k / TLF_UNIT_K * units_per_k + row / TLF_UNIT_ROWS) * TLF_UNIT_BYTES;
}

TLF_INLINE int tlf_unit_sign_bit(int c) {
    return c == 0 ? 15 : c == 1 ? 12 : 16 - c;
}

TLF_INLINE int tlf_unit_magnitude_bit(int c) {
    return 9 - 3 * c;
}

/* The scale of values 16 * block to 16 * block + 15 of a row of matrix l, plain or blocked. The
 * scales of blocks 4i to 4i + 3 are adjacent. */
TLF_INLINE uint8_t *tlf_nvfp4_raw_scale_at(const tlf_nvfp4_matrix *m, int64_t l, uint32_t row,
                                           uint32_t block) {
    uint8_t *scales = m->scales + l * m->scale_batch_stride;
    if (m->layout == TLF_NVFP4_PLAIN)
        return scales + row * m->scale_row_stride + block;
    int64_t tile = (int64_t)(row / 128) * ((uint32_t)(m->k + 63) / 64) + block / 4;
    return scales + tile * 512 + (row % 32 * 16 + row % 128 / 32 * 4 + block % 4);
}

/* The same in any layout. */
TLF_INLINE uint8_t *tlf_nvfp4_scale_at(const tlf_nvfp4_matrix *m, int64_t l, int32_t row,
                                       int32_t block) {
    if (m->layout != TLF_NVFP4_PREPACKED_V1)
        return tlf_nvfp4_raw_scale_at(m, l, (uint32_t)row, (uint32_t)block);
    return m->data + l * m->data_batch_stride +
           tlf_unit_offset(m->rows, row, block * TLF_NVFP4_BLOCK) + TLF_UNIT_CODE_BYTES +
           (row % TLF_UNIT_ROWS * 8 + block % 8);
}

#endif
