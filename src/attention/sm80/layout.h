/* The room that a block of the portable kernel takes. For C and for kernels. */
#ifndef TLF_ATTENTION_SM80_LAYOUT_H
#define TLF_ATTENTION_SM80_LAYOUT_H

#include "attention/params.h"

/* A warp has 32 rows where their accumulators fit, and otherwise 16. Registers set the blocks. */
#define TLF_ATTENTION_SM80_THREADS(dim, rows) ((dim) <= 128 || TLF_IS_WIDE(dim) ? 128 : 2 * (rows))
#define TLF_ATTENTION_SM80_BLOCKS_PER_SM(dim, rows)                                                \
    ((dim) == 64 ? 3 : 256 / TLF_ATTENTION_SM80_THREADS(dim, rows))

#define TLF_ATTENTION_SM80_SHARED_BYTES(dim, rows, keys, stages, q_stages)                         \
    (2 * (dim) * ((q_stages) * (rows) + (2 - TLF_IS_LATENT(dim)) * (stages) * (keys)))

#endif
