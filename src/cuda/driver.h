/* The CUDA driver, opened with dlopen so that the library loads on a machine without one. */
#ifndef TLF_CUDA_DRIVER_H
#define TLF_CUDA_DRIVER_H

#include "core/gpu.h"

#include <cuda.h>
#include <cudaTypedefs.h>

/* X(member, driver function, version of its signature) */
#define TLF_DRIVER_FUNCTIONS(X)                                                                    \
    X(error_string, cuGetErrorString, 6000)                                                        \
    X(init, cuInit, 2000)                                                                          \
    X(device_count, cuDeviceGetCount, 2000)                                                        \
    X(device_get, cuDeviceGet, 2000)                                                               \
    X(device_name, cuDeviceGetName, 2000)                                                          \
    X(device_memory, cuDeviceTotalMem, 3020)                                                       \
    X(device_attribute, cuDeviceGetAttribute, 2000)                                                \
    X(context_retain, cuDevicePrimaryCtxRetain, 7000)                                              \
    X(context_current, cuCtxGetCurrent, 4000)                                                      \
    X(context_device, cuCtxGetDevice, 2000)                                                        \
    X(context_push, cuCtxPushCurrent, 4000)                                                        \
    X(context_pop, cuCtxPopCurrent, 4000)                                                          \
    X(library_load, cuLibraryLoadData, 12000)                                                      \
    X(library_kernel, cuLibraryGetKernel, 12000)                                                   \
    X(kernel_function, cuKernelGetFunction, 12000)                                                 \
    X(kernel_set_attribute, cuKernelSetAttribute, 12000)                                           \
    X(active_clusters, cuOccupancyMaxActiveClusters, 11070)                                        \
    X(launch, cuLaunchKernelEx, 11060)                                                             \
    X(encode_tiled, cuTensorMapEncodeTiled, 12000)                                                 \
    X(allocate, cuMemAlloc, 3020)                                                                  \
    X(release, cuMemFree, 3020)                                                                    \
    X(upload, cuMemcpyHtoDAsync, 3020)                                                             \
    X(stream_synchronize, cuStreamSynchronize, 2000)                                               \
    X(stream_is_capturing, cuStreamIsCapturing, 10000)                                             \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010)

typedef struct tlf_driver_table {
#define X(member, function, version) PFN_##function##_v##version member;
    TLF_DRIVER_FUNCTIONS(X)
#undef X
    int version;
    int devices;
} tlf_driver_table;

/* Filled once tlf_driver_open() has succeeded. */
extern tlf_driver_table tlf_driver;
tlf_status tlf_driver_open(void);

tlf_status tlf_driver_status(CUresult result, const char *doing);

#endif
