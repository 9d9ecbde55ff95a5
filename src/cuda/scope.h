/* Where launches, tensor maps and memory calls go. device.h opens and closes one. */
#ifndef TLF_CUDA_SCOPE_H
#define TLF_CUDA_SCOPE_H

#include "core/gpu.h"

typedef struct tlf_cuda_scope {
    const tlf_gpu *gpu;
    void *stream;
    bool pushed;
} tlf_cuda_scope;

#endif
