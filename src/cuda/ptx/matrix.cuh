// Four 8 x 8 matrices of 16-bit elements, between shared memory and a warp's registers.
//
// Lane l gives the address of row l % 8 of matrix l / 8. With g = lane / 4 and q = lane % 4,
// register i holds columns 2q and 2q + 1 of row g of matrix i, or with TRANSPOSE of its transpose.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/shared.cuh"

template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t (&m)[4], uint32_t address) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                     : "r"(address)
                     : "memory");
}

// Portable code has no such instruction, and stores a word of each matrix in turn.
template <bool TRANSPOSE>
DEVICE void store_matrices(uint32_t address, uint4 m) {
#if TLF_HOPPER
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(address), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                     : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(address), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
                     : "memory");
#else
    uint32_t matrices[] = {m.x, m.y, m.z, m.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        store_shared32(__shfl_sync(ALL_LANES, address, 8 * i + lane_index() / 4) +
                           lane_index() % 4 * 4,
                       TRANSPOSE ? transpose_8x8(matrices[i]) : matrices[i]);
#endif
}

// Two matrices, transposed, to the addresses of the first 16 lanes. Not portable.
DEVICE void store_two_transposed(uint32_t address, uint32_t first, uint32_t second) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
                 "r"(first), "r"(second)
                 : "memory");
}
