#include "cases/bsr_pattern.h"

/* Lengths that fall as rank^-0.7, scaled so that they sum to `total` once capped at a full row. */
static void power_law_lengths(const BsrPattern *p, double total, int64_t *lengths) {
    double low = 0, high = (double)p->block_cols * (double)p->block_rows;
    for (int step = 0; step < 40; step++) {
        double first = (low + high) / 2, sum = 0;
        for (int64_t row = 0; row < p->block_rows; row++) {
            lengths[row] = min64(p->block_cols, llround(first * pow((double)row + 1, -0.7)));
            sum += (double)lengths[row];
        }
        *(sum < total ? &low : &high) = first;
    }
}

/* How many distinct columns each block row has. */
static int64_t *draw_lengths(Job *job, const BsrPattern *p) {
    int64_t *lengths = job_allocate(job, p->block_rows, sizeof *lengths);
    double mean = (1 - p->sparsity) * (double)p->block_cols;
    if (p->kind == PATTERN_POWER) {
        power_law_lengths(p, mean * (double)p->block_rows, lengths);
        rng_shuffle(&job->rng, lengths, p->block_rows);
    }
    for (int64_t row = 0; row < p->block_rows; row++) {
        if (p->kind == PATTERN_EQUAL)
            lengths[row] = llround(mean);
        for (int64_t col = 0; p->kind == PATTERN_RANDOM && col < p->block_cols; col++)
            lengths[row] += !rng_chance(&job->rng, p->sparsity);
        if (p->kind == PATTERN_2_0_2)
            lengths[row] = 3;
        if (p->empty_rows && row % 3 == 1)
            lengths[row] = 0;
    }
    return lengths;
}

/* Writes a row's columns and returns their number, which duplicates can double. */
static int64_t draw_columns(Job *job, const BsrPattern *p, int64_t length, int64_t *columns) {
    int64_t count = 0;
    if (p->kind == PATTERN_2_0_2) {
        for (; count < length; count++)
            columns[count] = count == 1 ? 0 : 2;
        return count;
    }
    for (int64_t col = 0; length > 0 && col < p->block_cols; col++) {
        if (rng_int(&job->rng, 1, p->block_cols - col) > length)
            continue;
        length--;
        columns[count++] = col;
        if (p->duplicates && rng_chance(&job->rng, 0.3))
            columns[count++] = col;
    }
    if (p->shuffle)
        rng_shuffle(&job->rng, columns, count);
    return count;
}

static tlf_tensor index_vector(Job *job, const BsrPattern *p, int64_t count) {
    tlf_tensor view = DENSE(p->index_dtype, count);
    view.data = job_allocate(job, count, (size_t)dtype_size(view.dtype));
    return view;
}

static void draw_rows(Job *job, BsrPattern *p) {
    const int64_t *lengths = draw_lengths(job, p);
    int64_t *columns = job_allocate(job, 2 * p->block_cols, sizeof *columns), most = 0;
    for (int64_t row = 0; row < p->block_rows; row++)
        most += 2 * lengths[row];
    p->row_offsets = index_vector(job, p, p->block_rows + 1);
    p->col_indices = index_vector(job, p, most);
    for (int64_t row = 0; row < p->block_rows; row++) {
        int64_t count = draw_columns(job, p, lengths[row], columns);
        for (int64_t i = 0; i < count; i++)
            SET(&p->col_indices, (double)columns[i], p->blocks + i);
        p->blocks += count;
        SET(&p->row_offsets, (double)p->blocks, row + 1);
    }
    p->col_indices.shape[0] = p->blocks;
}

const char *pattern_draw(Job *job, BsrPattern *p) {
    p->block_rows = ceil_div(p->rows, p->height);
    p->block_cols = ceil_div(p->cols, p->width);
    if (p->kind == PATTERN_2_0_2 && p->block_cols < 3)
        return "--pattern 2-0-2 needs at least 3 block columns";
    if (p->block_rows * p->block_cols > 1 << 30)
        return "the matrix has room for over 2^30 blocks; use a larger --block";
    draw_rows(job, p);
    return NULL;
}

BsrBlock *pattern_blocks(Job *job, const BsrPattern *p) {
    BsrBlock *blocks = job_allocate(job, p->blocks, sizeof *blocks);
    for (int64_t row = 0, i = 0; row < p->block_rows; row++) {
        for (; i < (int64_t)GET(&p->row_offsets, row + 1); i++) {
            int64_t top = row * p->height, left = (int64_t)GET(&p->col_indices, i) * p->width;
            blocks[i] = (BsrBlock){top, left, min64(p->height, p->rows - top),
                                   min64(p->width, p->cols - left)};
        }
    }
    return blocks;
}
