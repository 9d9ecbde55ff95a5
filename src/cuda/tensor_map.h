/* A CUtensorMap, for params structs that both C and kernels see without the CUDA headers. */
#ifndef TLF_CUDA_TENSOR_MAP_H
#define TLF_CUDA_TENSOR_MAP_H

#include <assert.h>
#include <stdalign.h>
#include <stdint.h>

typedef struct tlf_tensor_map {
    alignas(128) uint64_t opaque[16];
} tlf_tensor_map;

#endif
