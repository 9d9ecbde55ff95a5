#include "cuda/memory.h"

#include "cuda/driver.h"

tlf_status tlf_cuda_allocate(const tlf_cuda_scope *scope, size_t bytes, void **memory) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TLF_TRY(tlf_driver_status(tlf_driver.stream_is_capturing(scope->stream, &capture),
                              "reading the stream's state"));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return TLF_REFUSE("exec.stream is being captured; make the plan before the capture");
    CUdeviceptr address = 0;
    TLF_TRY(tlf_driver_status(tlf_driver.allocate(&address, bytes ? bytes : 1),
                              "allocating device memory"));
    *memory = (void *)(uintptr_t)address;
    return TLF_OK;
}

void tlf_cuda_free(const tlf_cuda_scope *scope, void *memory) {
    (void)scope;
    if (!memory)
        return;
    /* A garbage collector may free during a capture, which the default mode would invalidate. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool relaxed = tlf_driver.exchange_capture_mode(&mode) == CUDA_SUCCESS;
    tlf_driver.release((CUdeviceptr)(uintptr_t)memory);
    if (relaxed)
        tlf_driver.exchange_capture_mode(&mode);
}

tlf_status tlf_cuda_upload(const tlf_cuda_scope *scope, void *to, const void *from, size_t bytes) {
    if (!bytes)
        return TLF_OK;
    return tlf_driver_status(
        tlf_driver.upload((CUdeviceptr)(uintptr_t)to, from, bytes, scope->stream),
        "copying to the device");
}

tlf_status tlf_cuda_synchronize(const tlf_cuda_scope *scope) {
    return tlf_driver_status(tlf_driver.stream_synchronize(scope->stream),
                             "waiting for the stream");
}
