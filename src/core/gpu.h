/* The facts about a GPU that planners use. */
#ifndef TLF_CORE_GPU_H
#define TLF_CORE_GPU_H

#include "core/family.h"

enum {
    TLF_MAX_DEVICES = 64,               /* the most that the library uses */
    TLF_MAX_CLUSTER = 8,                /* in any family */
    TLF_RESERVED_SHARED_BYTES = 1 << 10 /* what each block takes of its SM's beside its own */
};

/* The nominal speed of the memory on which the cost models were fitted: an H100 SXM's. */
#define TLF_FITTED_BYTES_PER_SECOND 3.35232e12

/* It has no padding, since recent plans are found by its bytes. */
typedef struct tlf_gpu {
    double memory_speed; /* as a multiple of TLF_FITTED_BYTES_PER_SECOND */
    int64_t l2_bytes;
    uint64_t by_name; /* untried families, one bit each, whose variants run only if named */
    int ordinal;
    tlf_family_id family; /* that planners choose from */
    int compute_capability;
    int sms;
    int sm_shared_bytes; /* for all the blocks on one SM */
    /* clusters[c]: how many clusters of c blocks run at once, at one block per SM. It is under
     * sms / c, because a cluster cannot span the chip's unequal groups of SMs. It is 0 for a size
     * that the family lacks. */
    int clusters[TLF_MAX_CLUSTER + 1];
} tlf_gpu;

#endif
