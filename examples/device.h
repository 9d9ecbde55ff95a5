/* Memory, a stream and a graph for the examples: on the first GPU, or on the CPU if there is none.
 * It opens the CUDA driver at run time, so it builds without the CUDA toolkit. */
#ifndef EXAMPLES_DEVICE_H
#define EXAMPLES_DEVICE_H

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tilefish.h>

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuCtxSetCurrent, void *)                                                                     \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuMemAlloc_v2, void **, size_t)                                                              \
    X(cuMemcpyHtoDAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuStreamBeginCapture_v2, void *, int)                                                        \
    X(cuStreamEndCapture, void *, void **)                                                         \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                            \
    X(cuGraphDestroy, void *)                                                                      \
    X(cuGraphLaunch, void *, void *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } driver;

static struct {
    tlf_exec exec;
    tlf_device_info info;
    void (*enqueue)(void);
    void *graph;
} device;

static void require(int holds, const char *what, const char *why) {
    if (!holds) {
        fprintf(stderr, "%s: %s\n", what, why);
        exit(1);
    }
}

static void succeed(tlf_status status) {
    require(status == TLF_OK, tlf_status_name(status), tlf_last_error());
}

#define CUDA(name, ...) require(driver.name(__VA_ARGS__) == 0, #name, "the CUDA driver refused")

static void load_function(void *library, const char *name, void *slot) {
    void *function = dlsym(library, name);
    require(function != NULL, name, "the CUDA driver lacks it");
    memcpy(slot, &function, sizeof function);
}

static void device_open(void) {
    device.info.struct_size = sizeof device.info;
    if (tlf_device_get(TLF_CUDA, 0, &device.info) != TLF_OK || !device.info.supported) {
        succeed(tlf_device_get(TLF_CPU, 0, &device.info));
        return;
    }
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *context;
    require(library != NULL, "libcuda.so.1", "it does not load");
#define LOAD(name, ...) load_function(library, #name, &driver.name);
    DRIVER_FUNCTIONS(LOAD)
    int id;
    CUDA(cuDeviceGet, &id, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, id);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuStreamCreate, &device.exec.stream, 0);
    device.exec.backend = TLF_CUDA;
}

/* The memory lasts as long as the program. */
static void *device_allocate(size_t bytes) {
    void *memory = NULL;
    if (device.exec.backend == TLF_CUDA)
        CUDA(cuMemAlloc_v2, &memory, bytes);
    else
        memory = aligned_alloc(256, (bytes + 255) / 256 * 256);
    require(memory != NULL, "allocating", "there is no memory");
    return memory;
}

static void device_write(void *to, const void *from, size_t bytes) {
    if (device.exec.backend == TLF_CUDA)
        CUDA(cuMemcpyHtoDAsync_v2, to, from, bytes, device.exec.stream);
    else
        memcpy(to, from, bytes);
}

/* Waits for the stream. */
static void device_read(void *to, const void *from, size_t bytes) {
    if (device.exec.backend == TLF_CUDA) {
        CUDA(cuMemcpyDtoHAsync_v2, to, from, bytes, device.exec.stream);
        CUDA(cuStreamSynchronize, device.exec.stream);
    } else {
        memcpy(to, from, bytes);
    }
}

/* A GPU captures the calls that `enqueue` makes. The CPU makes them again at each replay. */
static void device_capture(void (*enqueue)(void)) {
    device.enqueue = enqueue;
    if (device.exec.backend != TLF_CUDA)
        return;
    void *graph;
    CUDA(cuStreamBeginCapture_v2, device.exec.stream, 0);
    enqueue();
    CUDA(cuStreamEndCapture, device.exec.stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &device.graph, graph, 0);
    CUDA(cuGraphDestroy, graph);
}

static void device_replay(void) {
    if (device.exec.backend == TLF_CUDA)
        CUDA(cuGraphLaunch, device.graph, device.exec.stream);
    else
        device.enqueue();
}

#endif
