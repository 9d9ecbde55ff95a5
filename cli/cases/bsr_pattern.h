/* Random patterns of blocks, in BSR form. */
#ifndef CLI_BSR_PATTERN_H
#define CLI_BSR_PATTERN_H

#include "job.h"

enum { PATTERN_EQUAL, PATTERN_RANDOM, PATTERN_POWER, PATTERN_2_0_2 };

typedef struct {
    int64_t rows, cols, height, width;
    double sparsity;
    int64_t kind;
    bool shuffle, duplicates, empty_rows;
    int index_dtype;

    /* What pattern_draw() adds. */
    int64_t block_rows, block_cols, blocks;
    tlf_tensor row_offsets, col_indices;
} BsrPattern;

/* The part of a block that lies inside the matrix. */
typedef struct {
    int64_t row, col, height, width;
} BsrBlock;

/* Returns NULL, or why there is no such pattern. */
const char *pattern_draw(Job *job, BsrPattern *p);
/* One for each of the pattern's blocks, in its order. */
BsrBlock *pattern_blocks(Job *job, const BsrPattern *p);

#endif
