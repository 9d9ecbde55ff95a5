/* How a plan stores its matrix, for C and for kernels.
 *
 * A slice is 16 consecutive k, and a piece is one block row's height x 16 values in one slice. The
 * matrix is cut into bands of `stack` block rows. A band is a list of steps, a step is four slices
 * from anywhere along k, and pieces lie in the order in which the steps use them.
 *
 * A band's last step is filled up with absent slices, whose k is past the matrix. With a stack of 1
 * these have pieces of zeros, so that every step is alike.
 *
 * Where each block is one step deep, the same pieces can be listed twice: in bands of one block
 * row, and in stacks. They then lie in the stacks' order, and each product picks the faster
 * listing. With one listing and a stack of 1, as always on the CPU, step i starts at piece 4 i.
 *
 * A piece is a column of cells, each 16 x 16 and contiguous. On the CPU a cell is row-major. On a
 * GPU it is four row-major matrices of 8 x 8, the upper two first. */
#ifndef TLF_BSR_FORMAT_H
#define TLF_BSR_FORMAT_H

#include "core/integers.h"

#include <stdalign.h>

enum {
    TLF_BSR_SLICE = 16,
    TLF_BSR_STEP_SLICES = 4,
    TLF_BSR_STEP_DEPTH = TLF_BSR_SLICE * TLF_BSR_STEP_SLICES,
    TLF_BSR_CELL = TLF_BSR_SLICE * TLF_BSR_SLICE,
    TLF_BSR_MAX_BAND_ROWS = 256,
    TLF_BSR_SPARE_STEPS = 32 /* zeroed ones at the end, since a warp reads 32 at a time */
};

typedef struct tlf_bsr_step {
    alignas(16) int32_t k[TLF_BSR_STEP_SLICES];
    uint64_t mask; /* bit 4 * r + s: block row r has a piece in slice s. Low bits come first */
    int32_t first_piece;
    int32_t row; /* the band's first row of the matrix */
} tlf_bsr_step;

typedef struct tlf_bsr_band {
    alignas(16) int32_t first_step;
    int32_t steps;
    int32_t row;
} tlf_bsr_band;

typedef struct tlf_bsr_tile {
    alignas(16) int32_t first_step;
    int32_t steps;
    int32_t row, column; /* of out */
} tlf_bsr_tile;

/* A step of sparse times sparse: four slices that both matrices have in one tile. B's part of a
 * slice is the cell named here and the same cell of the pieces that follow, to the tile's width.
 * A slice that only fills up a tile's last step has a piece of -1 and a cell past B's end. */
typedef struct tlf_bsr_pair_step {
    alignas(16) int32_t a_piece[TLF_BSR_STEP_SLICES];
    int32_t b_cell[TLF_BSR_STEP_SLICES];
} tlf_bsr_pair_step;

/* One thread block's tiles of sparse times sparse. Their steps follow one another. */
typedef struct tlf_bsr_list {
    alignas(16) int32_t first_tile;
    int32_t end_tile;
    int32_t first_step, end_step;
} tlf_bsr_list;

typedef struct tlf_bsr_format {
    int32_t height;
    int32_t stack;
    int32_t width; /* of a stored block: any multiple of a slice */
} tlf_bsr_format;

/* A step's slices come in runs of this many consecutive k, so that B is loaded in boxes. */
TLF_INLINE int tlf_bsr_box(tlf_bsr_format format) {
    return (int)tlf_gcd(format.width, TLF_BSR_STEP_DEPTH);
}

#endif
