/* What the host and the sm120 kernel agree on. */
#ifndef TLF_GEMM_SM120_LAYOUT_H
#define TLF_GEMM_SM120_LAYOUT_H

/* A warp for every 16 weight rows, and one that loads. */
#define TLF_GEMM_SM120_THREADS(rows) (2 * (rows) + 32)

#endif
