/* What the Hopper GEMM's kernels and their planner agree on. */
#ifndef TLF_GEMM_SM90_LAYOUT_H
#define TLF_GEMM_SM90_LAYOUT_H

#include "gemm/params.h"

enum {
    TLF_GEMM_MAX_STAGES = 16,
    TLF_GEMM_MAX_SPLITS = 8,
    TLF_GEMM_TABLE_BYTES = 2048, /* in an FP8 kernel */
    TLF_GEMM_CONTROL_BYTES = 4096
};

/* The kernel has a main loop for each of these widths. */
#define TLF_GEMM_LOOP_WIDTH(tokens)                                                                \
    ((tokens) <= 64 ? ((tokens) + 15) / 16 * 16 : ((tokens) + 31) / 32 * 32)

#endif
