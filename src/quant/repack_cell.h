/* One cell of a repack, for the CPU and the kernels: one row's step of 128 k. Eight neighbouring
 * cells are the rows of a unit, so that a warp moves whole sectors of both layouts. Every index
 * into the words is a constant, which keeps them in a kernel's registers. */
#ifndef TLF_QUANT_REPACK_CELL_H
#define TLF_QUANT_REPACK_CELL_H

#include "quant/convert_params.h"
#include "quant/nvfp4_codes.h"
#include "quant/scales.h"

/* The top of the cell's row among blocks first, first + stride and so on. Codes are read only where
 * a scale would raise it. */
TLF_INLINE uint32_t tlf_top_among(const tlf_packed *m, tlf_cell cell, int first, int stride) {
    if (cell.row >= m->rows)
        return 0;
    uint32_t top = 0, old_top = tlf_load_top(m, cell.layer, cell.row);
    for (int32_t block = first; block < m->k / 32; block += stride) {
        uint32_t scale =
            tlf_scale_from_stored(*tlf_scale_at(m, cell.layer, cell.row, 32 * block), old_top);
        if (scale <= top)
            continue;
        uint64_t codes = tlf_nvfp4_load_codes(m, cell.layer, cell.row, 2 * block) |
                         tlf_nvfp4_load_codes(m, cell.layer, cell.row, 2 * block + 1);
        if (scale == TLF_E8M0_NAN || codes & 0x7777777777777777)
            top = scale;
    }
    return top;
}

/* These two move the first `count` words of a step, an even number, with q's words in q's order. */
TLF_INLINE void tlf_load_step(const uint8_t *at, int swap, int count, uint32_t *words) {
#ifdef __CUDA_ARCH__
    if (count == TLF_STEP_WORDS && (uintptr_t)at % 16 == 0) {
        for (int w = 0; w < TLF_STEP_WORDS; w += 4) {
            uint4 four = *(const uint4 *)(at + (4 * w ^ swap));
            words[w] = four.x, words[w + 1] = four.y, words[w + 2] = four.z, words[w + 3] = four.w;
        }
        return;
    }
#endif
    for (int w = 0; w < TLF_STEP_WORDS; w += 2) {
        uint64_t two = w < count ? tlf_load_bytes8(at + (4 * w ^ swap)) : 0;
        words[w] = (uint32_t)two, words[w + 1] = (uint32_t)(two >> 32);
    }
}

TLF_INLINE void tlf_store_step(uint8_t *at, int swap, int count, const uint32_t *words) {
#ifdef __CUDA_ARCH__
    if (count == TLF_STEP_WORDS && (uintptr_t)at % 16 == 0) {
        for (int w = 0; w < TLF_STEP_WORDS; w += 4)
            *(uint4 *)(at + (4 * w ^ swap)) =
                make_uint4(words[w], words[w + 1], words[w + 2], words[w + 3]);
        return;
    }
#endif
    for (int w = 0; w < TLF_STEP_WORDS; w += 2)
        if (w < count)
            tlf_store_bytes8(at + (4 * w ^ swap), (uint64_t)words[w + 1] << 32 | words[w]);
}

/* Byte q of plain word 4j + c goes to position c of q's word j. `layout` is a prepack's, and a
 * constant. */
TLF_INLINE void tlf_prepack_step(int32_t layout, uint32_t *words) {
    uint32_t packed[TLF_STEP_WORDS];
    for (int w = 0; w < TLF_STEP_WORDS; w++) {
        uint32_t word = 0;
        for (int c = 0; c < 4; c++) {
            uint32_t pair = words[w % 4 * 4 + c] >> w / 4 * 8 & 0xff;
            word |= layout == TLF_PREPACKED_V1 ? tlf_unit_place_pair(pair, c) : pair << 8 * c;
        }
        packed[w] = layout == TLF_PREPACKED_V1 ? word : tlf_unzip_nibbles(word);
    }
    for (int w = 0; w < TLF_STEP_WORDS; w++)
        words[w] = packed[w];
}

TLF_INLINE void tlf_unpack_step(int32_t layout, uint32_t *words) {
    uint32_t plain[TLF_STEP_WORDS] = {0};
    for (int w = 0; w < TLF_STEP_WORDS; w++)
        for (int c = 0; c < 4; c++) {
            uint32_t pair = layout == TLF_PREPACKED_V1 ? tlf_unit_take_pair(words[w], c)
                                                       : tlf_zip_nibbles(words[w]) >> 8 * c & 0xff;
            plain[w % 4 * 4 + c] |= pair << w / 4 * 8;
        }
    for (int w = 0; w < TLF_STEP_WORDS; w++)
        words[w] = plain[w];
}

/* For a row that exists. What lies past K comes out as zeros, whatever a prepack holds there. */
TLF_INLINE void tlf_read_codes(const tlf_packed *m, int32_t l, int32_t row, int32_t k, int held,
                               uint32_t *words) {
    tlf_load_step(tlf_step_at(m, l, row, k), tlf_step_swap(m, row),
                  tlf_prepacked(m) ? (int)TLF_STEP_WORDS : held, words);
    if (m->layout == TLF_PREPACKED_V1)
        tlf_unpack_step(TLF_PREPACKED_V1, words);
    if (m->layout == TLF_PREPACKED_V2)
        tlf_unpack_step(TLF_PREPACKED_V2, words);
    for (int w = 0; w < TLF_STEP_WORDS; w++)
        words[w] = w < held ? words[w] : 0;
}

TLF_INLINE void tlf_write_codes(const tlf_packed *m, int32_t l, int32_t row, int32_t k, int held,
                                uint32_t *words) {
    if (m->layout == TLF_PREPACKED_V1)
        tlf_prepack_step(TLF_PREPACKED_V1, words);
    if (m->layout == TLF_PREPACKED_V2)
        tlf_prepack_step(TLF_PREPACKED_V2, words);
    if (held || tlf_prepacked(m))
        tlf_store_step(tlf_step_at(m, l, row, k), tlf_step_swap(m, row),
                       tlf_prepacked(m) ? (int)TLF_STEP_WORDS : held, words);
}

/* A step's scales are at most eight bytes in any format, and so are its zeros. The bytes are
 * adjacent, but that a blocked matrix has the last four in its next tile. */
TLF_INLINE int tlf_step_byte(const tlf_packed *m, int i) {
    return i >= 4 && m->layout == TLF_BLOCKED ? 508 + i : i;
}

TLF_INLINE uint64_t tlf_read_bytes(const tlf_packed *m, const uint8_t *at, int count) {
    uint64_t bytes = 0;
    for (int i = 0; i < 8; i++)
        if (i < count)
            bytes |= (uint64_t)at[tlf_step_byte(m, i)] << 8 * i;
    return bytes;
}

TLF_INLINE void tlf_write_bytes(const tlf_packed *m, uint8_t *at, int count, uint64_t bytes) {
    for (int i = 0; i < 8; i++)
        if (i < count)
            at[tlf_step_byte(m, i)] = (uint8_t)(bytes >> 8 * i);
}

/* The first `count` of a step's MXFP4 scales, from under one top to under another. */
TLF_INLINE uint64_t tlf_change_top(uint64_t scales, int count, uint32_t old_top, uint32_t top) {
    uint32_t changed = 0;
    for (int i = 0; i < 4; i++) {
        uint32_t scale = tlf_scale_from_stored((uint32_t)scales >> 8 * i & 0xff, old_top);
        changed |= i < count ? tlf_scale_to_stored(scale, top) << 8 * i : 0;
    }
    return changed;
}

/* The output's tops are already there. */
TLF_INLINE void tlf_repack_cell(const tlf_convert_params *p, int64_t index) {
    const tlf_packed *from = &p->from, *to = &p->to;
    tlf_cell cell = tlf_cell_at(&p->cells, index);
    int32_t l = cell.layer, row = cell.row * TLF_UNIT_ROWS + (cell.column & 7);
    int32_t k = (cell.column >> 3) * TLF_UNIT_K, first = k >> to->block_bits;
    if (row >= tlf_stored_rows(to))
        return;

    uint32_t words[TLF_STEP_WORDS] = {0};
    uint64_t scales = 0, zeros = 0;
    int held = 0, most = tlf_unit_blocks(to);
    if (row < from->rows) {
        int blocks = (int)tlf_min(most, tlf_row_blocks(from) - first);
        held = (int)tlf_min(TLF_STEP_WORDS, (from->k - k) / 8);
        scales =
            tlf_read_bytes(from, tlf_scale_at(from, l, row, k), blocks * tlf_scale_bytes(from));
        if (from->has_zeros)
            zeros = tlf_read_bytes(from, tlf_zero_at(from, l, row, k), blocks) & 0x0f0f0f0f;
        tlf_read_codes(from, l, row, k, held, words);
        if (from->format == TLF_FORMAT_MXFP4)
            scales = tlf_change_top(scales, blocks, tlf_load_top(from, l, row),
                                    tlf_load_top(to, l, row));
    }

    tlf_write_codes(to, l, row, k, held, words);
    if (to->block_bits == TLF_WHOLE_ROW_BITS && k && !tlf_prepacked(to))
        return; /* the row's first step has written its one scale */
    int stored = (int)tlf_min(most, tlf_stored_blocks(to) - first);
    tlf_write_bytes(to, tlf_scale_at(to, l, row, k), stored * tlf_scale_bytes(to), scales);
    if (to->has_zeros) {
        uint8_t *at = tlf_zero_at(to, l, row, k);
        tlf_write_bytes(to, at, stored, zeros);
        if (most == 1 && tlf_prepacked(to)) /* the only units that end in padding: a byte a row */
            at[TLF_UNIT_ROWS] = 0;
    }
}

#endif
