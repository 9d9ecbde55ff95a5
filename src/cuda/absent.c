/* Stands in for this folder in a build without nvcc: every GPU call names the remedy. */
#include "cuda/device.h"
#include "cuda/launch.h"
#include "cuda/memory.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters, readability-non-const-parameter) */

static tlf_status absent(void) {
    return TLF_FAIL(TLF_NO_DEVICE, "this build of Tilefish has no GPU kernels: put nvcc 12.4 or "
                                   "later on PATH and build it again");
}

tlf_status tlf_cuda_device_count(int32_t *count) {
    if (!count)
        return TLF_INVALID("count is NULL");
    *count = 0;
    return absent();
}

tlf_status tlf_cuda_describe(int device, tlf_device_info *info) {
    return absent();
}

tlf_status tlf_cuda_gpu(int device, const tlf_gpu **gpu) {
    return absent();
}

tlf_status tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope) {
    return absent();
}

tlf_status tlf_cuda_leave(const tlf_cuda_scope *scope, tlf_status status) {
    return status;
}

tlf_status tlf_cuda_prepare(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid) {
    return absent();
}

tlf_status tlf_cuda_launch(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                           const void *params) {
    return absent();
}

tlf_status tlf_cuda_encode_map(const tlf_cuda_scope *scope, const tlf_map_spec *spec,
                               tlf_tensor_map *map) {
    return absent();
}

tlf_status tlf_cuda_allocate(const tlf_cuda_scope *scope, size_t bytes, void **memory) {
    return absent();
}

void tlf_cuda_free(const tlf_cuda_scope *scope, void *memory) {}

tlf_status tlf_cuda_upload(const tlf_cuda_scope *scope, void *to, const void *from, size_t bytes) {
    return absent();
}

tlf_status tlf_cuda_synchronize(const tlf_cuda_scope *scope) {
    return absent();
}
/* NOLINTEND(misc-unused-parameters, readability-non-const-parameter) */
