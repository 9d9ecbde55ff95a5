/* How the model reads the hardware's bits. It shares nothing with the kernels, and is plain C so
 * that unit/test_blackwell.c can compare it with CuTe's layouts. */
#ifndef TESTS_MODEL_DECODE_H
#define TESTS_MODEL_DECODE_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define MODEL_INLINE static __device__ inline
#else
#define MODEL_INLINE static inline
#endif

MODEL_INLINE uint32_t model_field(uint64_t bits, int first, int count) {
    return (uint32_t)(bits >> first) & ((1u << count) - 1);
}

/* Of the low four bits. */
MODEL_INLINE float model_e2m1(uint32_t code) {
    uint32_t exponent = model_field(code, 1, 2), fraction = code & 1;
    float size = (float)(exponent ? (2 + fraction) << (exponent - 1) : fraction) / 2;
    return code & 8 ? -size : size;
}

/* Of the low seven bits: the hardware's scales have no sign. */
MODEL_INLINE float model_ue4m3(uint32_t scale) {
    uint32_t exponent = model_field(scale, 3, 4), fraction = scale & 7;
    if (exponent == 15 && fraction == 7)
        return NAN;
    return (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512;
}

/* A K-major matrix in shared memory. All are in bytes, and a row with no swizzle spans 16. */
typedef struct model_matrix {
    uint32_t address, leading, stride, span;
} model_matrix;

/* False if a reserved field is wrong, or if `row_bytes` from the address leave a swizzled row. */
MODEL_INLINE bool model_read_matrix(uint64_t bits, uint32_t row_bytes, model_matrix *m) {
    uint32_t mode = model_field(bits, 61, 3);
    m->address = 16 * model_field(bits, 0, 14);
    m->leading = 16 * model_field(bits, 16, 14);
    m->stride = 16 * model_field(bits, 32, 14);
    m->span = mode ? 256 >> mode / 2 : 16;
    return !model_field(bits, 14, 2) && !model_field(bits, 30, 2) &&
           model_field(bits, 46, 15) == 1 && mode % 2 == 0 &&
           (!mode || m->address % (8 * m->span) + row_bytes <= m->span);
}

MODEL_INLINE uint32_t model_byte_at(const model_matrix *m, uint32_t row, uint32_t byte) {
    uint32_t start = m->address + row / 8 * m->stride + row % 8 * m->span;
    if (m->span == 16)
        return start + byte / 16 * m->leading + byte % 16;
    return (start + byte) ^ ((start + byte) / 128 * 16 & (m->span - 1));
}

/* The N of an instruction descriptor. It is 0 unless that asks for 128 rows of dense, K-major e2m1
 * on both sides, under e4m3 scales. */
MODEL_INLINE uint32_t model_read_product(uint32_t bits) {
    uint32_t columns = 8 * model_field(bits, 17, 6);
    bool known = !model_field(bits, 0, 7) && model_field(bits, 7, 3) == 1 &&
                 model_field(bits, 10, 2) == 1 && !model_field(bits, 12, 5) &&
                 !model_field(bits, 23, 4) && model_field(bits, 27, 5) == 1;
    return known && columns <= 256 ? columns : 0;
}

/* A place in tensor memory, or in a fragment's matrix, from its first. */
typedef struct model_cell {
    uint32_t row, column;
} model_cell;

/* Where a quarter of the lanes finds the four scales of a row of either operand. */
MODEL_INLINE model_cell model_scale_cell(uint32_t quarter, uint32_t row) {
    model_cell cell = {32 * quarter + row % 32, row / 32};
    return cell;
}

/* What a thread's register holds after a 16x256b load, and of the sums of mma.sync. */
MODEL_INLINE model_cell model_fragment_cell(uint32_t thread, uint32_t index) {
    model_cell cell = {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
    return cell;
}

/* The thread and the register that hold eight codes of an operand of mma.sync. */
typedef struct model_holder {
    uint32_t thread, index;
} model_holder;

MODEL_INLINE model_holder model_a_holder(uint32_t row, uint32_t k) {
    model_holder holder = {row % 8 * 4 + k / 8 % 4, k / 32 * 2 + row / 8};
    return holder;
}

MODEL_INLINE model_holder model_b_holder(uint32_t column, uint32_t k) {
    model_holder holder = {column * 4 + k / 8 % 4, k / 32};
    return holder;
}

/* The thread that gives the scales of a row of a or a column of b, with selectors of 0. */
MODEL_INLINE uint32_t model_scale_holder(uint32_t row) {
    return row % 8 * 4 + row / 8;
}

#endif
