// Turning accumulator fragments into 16-byte pieces of rows, without shared memory.
//
// One register of packed pairs, across a warp, is an 8 x 8 matrix: with g = lane / 4 and
// q = lane % 4, a lane holds columns 2q and 2q + 1 of row g.
#pragma once

#include "cuda/ptx/thread.cuh"

DEVICE uint32_t transpose_8x8(uint32_t matrix) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
    return matrix;
}

// Lanes that differ in `bit` trade the upper lane's `a` for the lower lane's `b`.
DEVICE void trade(uint32_t &a, uint32_t &b, int bit) {
    bool upper = threadIdx.x & bit;
    uint32_t got = __shfl_xor_sync(ALL_LANES, upper ? a : b, bit);
    a = upper ? got : a;
    b = upper ? b : got;
}

// From four matrices, gives each lane all of row g of matrix q.
DEVICE uint4 gather_rows(uint4 m) {
    trade(m.x, m.y, 1);
    trade(m.z, m.w, 1);
    trade(m.x, m.z, 2);
    trade(m.y, m.w, 2);
    return m;
}

// The same for column g of matrix q.
DEVICE uint4 gather_columns(uint4 m) {
    return gather_rows(
        {transpose_8x8(m.x), transpose_8x8(m.y), transpose_8x8(m.z), transpose_8x8(m.w)});
}
