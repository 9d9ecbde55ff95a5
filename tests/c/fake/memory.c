/* Device memory, which is only addresses, and streams. */
#include "internal.h"

enum { MAX_ALLOCATIONS = 256 };

/* Allocation i starts at BASE + i * SPACING, where no host can read. */
#define BASE ((CUdeviceptr)1 << 60)
#define SPACING ((CUdeviceptr)1 << 40)

static size_t sizes[MAX_ALLOCATIONS]; /* 0 where free */
static _Thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool fake_holds(const void *start, size_t bytes) {
    CUdeviceptr offset = (uintptr_t)start - BASE;
    if (offset / SPACING < MAX_ALLOCATIONS)
        return offset % SPACING + bytes <= sizes[offset / SPACING];
    return fake.is_device_memory && fake.is_device_memory(start, bytes);
}

CUstreamCaptureMode fake_capture_mode(void) {
    return mode;
}

static bool spoils_a_capture(void) {
    return fake.capturing && mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    ENTER(CONTEXT);
    REQUIRE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, !spoils_a_capture());
    VALUE(bytes > 0);
    for (int i = 0; i < MAX_ALLOCATIONS && bytes < SPACING; i++)
        if (!sizes[i]) {
            sizes[i] = bytes;
            *address = BASE + (CUdeviceptr)i * SPACING;
            fake.allocations++;
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
    ENTER(CONTEXT);
    REQUIRE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, !spoils_a_capture());
    CUdeviceptr index = (address - BASE) / SPACING;
    VALUE(address % SPACING == 0 && index < MAX_ALLOCATIONS && sizes[index]);
    sizes[index] = 0;
    fake.frees++;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    ENTER(CONTEXT);
    VALUE(from && fake_holds((void *)(uintptr_t)to, bytes));
    fake.copies++;
    fake.last_stream = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(CONTEXT);
    REQUIRE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, !fake.capturing);
    fake.waits++;
    fake.last_stream = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream __attribute__((unused)),
                             CUstreamCaptureStatus *status) {
    ENTER(CONTEXT);
    *status = fake.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
    ENTER(STARTED);
    CUstreamCaptureMode before = mode;
    mode = *other;
    *other = before;
    return CUDA_SUCCESS;
}
