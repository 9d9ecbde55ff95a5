/* Filling a plan's pieces from the caller's blocks, with the same bits in C and in the kernel.
 *
 * Each stored element looks its sources up in the sorted pattern and sums them in the order given.
 * So any block size maps to any other, and every element is written exactly once. */
#ifndef TLF_BSR_GATHER_H
#define TLF_BSR_GATHER_H

#include "bsr/format.h"
#include "core/formats.h"

enum { TLF_BSR_RUN = 8 /* elements along k that are gathered together */ };

typedef struct tlf_bsr_gather {
    /* The caller's pattern, sorted: see tlf_bsr_pattern. */
    const int64_t *starts;
    const int32_t *columns;
    const int64_t *sources;
    int32_t rows, cols, block_height, block_width;

    const void *values;
    int64_t block_stride, row_stride, col_stride;
    int32_t dtype;

    int32_t height;
    int32_t step_count;
    const tlf_bsr_step *steps;
    uint16_t *pieces;
} tlf_bsr_gather;

typedef struct tlf_bsr_run {
    alignas(16) uint16_t bits[TLF_BSR_RUN];
} tlf_bsr_run;

/* The first entry of [low, high) whose column is at least `column`. */
TLF_INLINE int64_t tlf_bsr_find(const int32_t *columns, int64_t low, int64_t high, int32_t column) {
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (columns[middle] < column)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The elements of `row` from k on. Outside the matrix they are zero. */
TLF_INLINE tlf_bsr_run tlf_bsr_gather_run(const tlf_bsr_gather *g, int32_t row, int32_t k) {
    tlf_bsr_run run = {{0}};
    if (row >= g->rows || k >= g->cols)
        return run;
    int32_t block_row = row / g->block_height, column = k / g->block_width, x = k % g->block_width;
    int64_t row_offset = row % g->block_height * g->row_stride, end = g->starts[block_row + 1];
    int64_t first = tlf_bsr_find(g->columns, g->starts[block_row], end, column);
    for (int i = 0; i < TLF_BSR_RUN; i++) {
        float sum = 0;
        int64_t entry = first;
        for (; k + i < g->cols && entry < end && g->columns[entry] == column; entry++)
            sum += tlf_load_element(g->values, g->dtype,
                                    g->sources[entry] * g->block_stride + row_offset +
                                        x * g->col_stride);
        run.bits[i] = TLF_BY_16_BIT_TYPE(g->dtype, tlf_f32_to_f16(sum), tlf_f32_to_bf16(sum));
        if (++x == g->block_width) {
            x = 0;
            column++;
            first = entry;
        }
    }
    return run;
}

/* Writes runs `first`, `first + stride`, ... of each piece of a step. In a piece, `group` rows have
 * their first runs together and then their second: 1 is row-major, and 8 is wgmma's layout without
 * a swizzle. */
TLF_INLINE void tlf_bsr_gather_step(const tlf_bsr_gather *g, int64_t index, int group, int first,
                                    int stride) {
    const tlf_bsr_step *step = &g->steps[index];
    int runs = g->height * TLF_BSR_SLICE / TLF_BSR_RUN;
    tlf_bsr_run *to = (tlf_bsr_run *)g->pieces + (int64_t)step->first_piece * runs;
    int bit = 0;
    for (uint64_t mask = step->mask; mask; mask >>= 1, bit++) {
        if (!(mask & 1))
            continue;
        int32_t row = step->row + bit / TLF_BSR_STEP_SLICES * g->height;
        int32_t k = step->k[bit % TLF_BSR_STEP_SLICES];
        for (int run = first; run < runs; run += stride)
            to[run] = tlf_bsr_gather_run(g, row + run / (2 * group) * group + run % group,
                                         k + run / group % 2 * TLF_BSR_RUN);
        to += runs;
    }
}

#endif
