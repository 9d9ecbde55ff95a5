/* The room that a block of the kernel for light tiles takes. For C and for kernels. */
#ifndef TLF_ATTENTION_SM90_LIGHT_H
#define TLF_ATTENTION_SM90_LIGHT_H

#include "attention/params.h"

enum { TLF_LIGHT_WARPS = 4, TLF_LIGHT_PLACES = 128 };

/* Shared memory: each warp's ring and table of places, and then the inbox of an on-chip merge. */
#define TLF_LIGHT_WARP_BYTES(dim, keys, stages)                                                    \
    ((stages)*2 * (keys) / TLF_LIGHT_WARPS * (dim) + 8 * TLF_LIGHT_PLACES)

/* A barrier, and a letter for every eight outputs: those and their lse. */
enum { TLF_LIGHT_LETTER_BYTES = 48 };
#define TLF_LIGHT_INBOX_BYTES(dim) (16 + TLF_LIGHT_TILE_ROWS * (dim) / 8 * TLF_LIGHT_LETTER_BYTES)

#endif
