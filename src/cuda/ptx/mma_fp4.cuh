// One warp's block-scaled multiply on sm_120: d[16 x 8] += a[16 x 64] b[64 x 8], in NVFP4.
//
// With g = lane / 4 and q = lane % 4: d is as in mma.cuh; a[h + 2i] is eight codes of row g + 8h
// from k = 32i + 8q; and b0 and b1 are the same of column g. `a_scales` are the four of row g + 8q,
// read where q < 2, and `b_scales` those of column g, read where q is 0.
#pragma once

#include "cuda/ptx/thread.cuh"

DEVICE void mma_16x8x64(float *d, const uint32_t *a, uint32_t b0, uint32_t b1, uint32_t a_scales,
                        uint32_t b_scales) {
    asm volatile("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
                 ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales),
                   "r"(b_scales));
}
