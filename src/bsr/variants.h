/* The block-sparse kernels that a plan can choose from. */
#ifndef TLF_BSR_VARIANTS_H
#define TLF_BSR_VARIANTS_H

#include "core/arch.h"
#include "core/choice.h"

/* A wider tile leaves no shared memory to buffer its output. */
enum { TLF_BSR_MAX_BUFFERED_COLUMNS = 256 };

typedef struct tlf_bsr_variant {
    int arch;
    int height;  /* of a stored block */
    int stack;   /* the block rows in a band */
    int columns; /* of B, in a tile */
    int threads;
    int shared_bytes;
    int blocks; /* the most on one multiprocessor, by their registers */
} tlf_bsr_variant;

extern const tlf_variant_names tlf_bsr_names;
extern const tlf_bsr_variant tlf_bsr_variants[];

#endif
