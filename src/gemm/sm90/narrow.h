/* The Hopper GEMM for a few tokens: what its kernel and its planner agree on.
 *
 * Shared memory: barriers, the tile and the epilogue's terms | each worker's ring | the tokens. */
#ifndef TLF_GEMM_SM90_NARROW_H
#define TLF_GEMM_SM90_NARROW_H

enum {
    TLF_NARROW_TOKENS = 8,
    TLF_NARROW_WORKERS = 16, /* warps */
    TLF_NARROW_THREADS = 32 * (TLF_NARROW_WORKERS + 4),
    TLF_NARROW_ROWS = 16 * TLF_NARROW_WORKERS,
    TLF_NARROW_STAGES = 2,
    TLF_NARROW_PARTS = 16, /* the most that the tokens arrive in */
    TLF_NARROW_RINGS_AT = 2560
};

/* A block's shared memory, but for its tokens. */
#define TLF_NARROW_BYTES(unit_bytes)                                                               \
    (TLF_NARROW_RINGS_AT + TLF_NARROW_WORKERS * TLF_NARROW_STAGES * 2 * (unit_bytes))

#endif
