/* CUDA devices: opening one, and making it current. */
#ifndef TLF_CUDA_DEVICE_H
#define TLF_CUDA_DEVICE_H

#include "cuda/scope.h"

/* Creates no context. */
tlf_status tlf_cuda_describe(int device, tlf_device_info *info);

/* Opens the device on first use. Refuses one that this build has no kernels for. */
tlf_status tlf_cuda_gpu(int device, const tlf_gpu **gpu);

/* Keeps the thread's context if it is on that GPU, and otherwise sets the primary one. */
tlf_status tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope);

/* Restores the thread's context, and passes `status` on. */
tlf_status tlf_cuda_leave(const tlf_cuda_scope *scope, tlf_status status);

#endif
