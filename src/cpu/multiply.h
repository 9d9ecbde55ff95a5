/* The micro-kernel. A block of c lives in registers, and each k adds one outer product to it: a
 * few vectors of b's row times a few broadcast elements of a's column. A strip of b meets all rows
 * of a before the next strip is touched. */
#ifndef TLF_CPU_MULTIPLY_H
#define TLF_CPU_MULTIPLY_H

#include "cpu/kernels.h"
#include "cpu/vector.h"

/* The usual block is 6 rows by 2 vectors, or by 4 with 32 registers. Fewer rows get a wider block,
 * since it takes about eight independent sums to hide the adder's latency. */
enum { BLOCK_ROWS = 6, MAX_BLOCK_VECTORS = 8 };

/* Beside the sums, registers hold one element of a, and b's row if it is used more than once. */
INLINE bool block_fits(int rows, int vectors) {
    return rows * vectors + 1 + (rows > 1 ? vectors : 0) <= REGISTERS;
}

/* `rows` and `vectors` are constants wherever this is inlined. */
INLINE void multiply_block(const tlf_cpu_product *p, const tlf_cpu_tile *c, int64_t row,
                           int64_t col, int rows, int vectors) {
    if (!block_fits(rows, vectors))
        __builtin_unreachable();
    const int64_t a_row_stride = p->a_row_stride, a_k_stride = p->a_k_stride;
    const int64_t b_stride = p->b_stride, c_stride = c->stride;
    const bool accumulate = p->accumulate;

    floats sums[BLOCK_ROWS][MAX_BLOCK_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            sums[i][j] = splat(0);
        }
    }
    for (int64_t t = 0; t < p->count; t++) {
        const float *a = p->terms[t].a + row * a_row_stride, *b = p->terms[t].b + col;
        for (int64_t k = p->terms[t].depth; k > 0; k--, a += a_k_stride, b += b_stride) {
            UNROLLED for (int i = 0; i < rows; i++) {
                floats factor = splat(a[i * a_row_stride]);
                UNROLLED for (int j = 0; j < vectors; j++) {
                    sums[i][j] = multiply_add(factor, load(b + j * LANES), sums[i][j]);
                }
            }
        }
    }
    float *corner = c->data + row * c_stride + col;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int j = 0; j < vectors; j++) {
            float *to = corner + i * c_stride + j * LANES;
            save(to, accumulate ? load(to) + sums[i][j] : sums[i][j]);
        }
    }
}

INLINE void multiply_strip(const tlf_cpu_product *p, const tlf_cpu_tile *c, int64_t col,
                           int vectors) {
    for (int64_t row = 0; row < c->rows; row += BLOCK_ROWS) {
        switch (c->rows - row) {
        case 1:
            multiply_block(p, c, row, col, 1, vectors);
            break;
        case 2:
            multiply_block(p, c, row, col, 2, vectors);
            break;
        case 3:
            multiply_block(p, c, row, col, 3, vectors);
            break;
        case 4:
            multiply_block(p, c, row, col, 4, vectors);
            break;
        case 5:
            multiply_block(p, c, row, col, 5, vectors);
            break;
        default:
            multiply_block(p, c, row, col, BLOCK_ROWS, vectors);
        }
    }
}

ROUTINE void multiply(const tlf_cpu_product *p, const tlf_cpu_tile *c) {
    int rows = (int)tlf_min(c->rows, BLOCK_ROWS), vectors = MAX_BLOCK_VECTORS;
    for (int64_t col = 0; col < c->cols; col += vectors * LANES) {
        while (!block_fits(rows, vectors) || col + (vectors - 1) * LANES >= c->cols)
            vectors /= 2;
        switch (vectors) {
        case 1:
            multiply_strip(p, c, col, 1);
            break;
        case 2:
            multiply_strip(p, c, col, 2);
            break;
        case 4:
            multiply_strip(p, c, col, 4);
            break;
        default:
            multiply_strip(p, c, col, MAX_BLOCK_VECTORS);
        }
    }
}

#endif
