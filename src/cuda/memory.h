/* Device memory, for objects that own theirs. Compute calls use none of this. */
#ifndef TLF_CUDA_MEMORY_H
#define TLF_CUDA_MEMORY_H

#include "cuda/device.h"

/* Refuses while the scope's stream is being captured, and leaves the capture intact. */
tlf_status tlf_cuda_allocate(const tlf_cuda_scope *scope, size_t bytes, void **memory);

/* Waits for the device. NULL is allowed, and so is a capture in progress. */
void tlf_cuda_free(const tlf_cuda_scope *scope, void *memory);

/* `from` must stay unchanged until tlf_cuda_synchronize(). */
tlf_status tlf_cuda_upload(const tlf_cuda_scope *scope, void *to, const void *from, size_t bytes);

tlf_status tlf_cuda_synchronize(const tlf_cuda_scope *scope);

#endif
