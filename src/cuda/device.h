/* CUDA devices: the facts that planners use, and making one current. */
#ifndef TLF_CUDA_DEVICE_H
#define TLF_CUDA_DEVICE_H

#include "core/arch.h"

#include <stdbool.h>

enum {
    TLF_MAX_DEVICES = 64,               /* the most that the library uses */
    TLF_MAX_CLUSTER = 8,                /* the largest size that every sm_90 device runs */
    TLF_SM90_SHARED_BYTES = 227 << 10,  /* the most that one thread block can have */
    TLF_SM80_SHARED_BYTES = 99 << 10,   /* the same, on the smallest GPUs from sm_80 on */
    TLF_RESERVED_SHARED_BYTES = 1 << 10 /* what each block takes of its SM's beside its own */
};

typedef struct tlf_gpu {
    int ordinal;
    int arch; /* the family that planners choose from: TLF_SM80 or TLF_SM90 */
    int sms;
    int sm_shared_bytes; /* for all the blocks on one SM */
    int64_t l2_bytes;
    /* clusters[c]: how many clusters of c blocks run at once, at one block per SM. It is under
     * sms / c, because a cluster cannot span the chip's unequal groups of SMs. With TLF_SM80
     * it is 0 for c > 1. */
    int clusters[TLF_MAX_CLUSTER + 1];
} tlf_gpu;

/* Creates no context. */
tlf_status tlf_cuda_describe(int device, tlf_device_info *info);

/* Opens the device on first use. Refuses one that this build has no kernels for. */
tlf_status tlf_cuda_gpu(int device, const tlf_gpu **gpu);

/* Launches, tensor maps and memory all need the device's context, and so take a scope. */
typedef struct tlf_cuda_scope {
    int device;
    void *stream;
    bool pushed;
    int arch;
} tlf_cuda_scope;

tlf_status tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope);

/* Restores the thread's context, and passes `status` on. */
tlf_status tlf_cuda_leave(const tlf_cuda_scope *scope, tlf_status status);

#endif
