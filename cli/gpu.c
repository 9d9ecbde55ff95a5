/* Loads the CUDA driver at run time, so the command builds without CUDA's headers and starts
 * without a GPU. Handles are opaque pointers, and so are device addresses: the driver's 64-bit
 * integers are passed in the same way. */
#include "gpu.h"

#include <dlfcn.h>
#include <string.h>

#include "base/util.h"

_Static_assert(sizeof(void *) == 8, "a device address must fit a pointer");

enum { STREAM_NON_BLOCKING = 1, CAPTURE_MODE_GLOBAL = 0, NOT_READY = 600 };

/* Each is an exported symbol, with the version suffix that its signature belongs to. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorName, int, const char **)                                                          \
    X(cuDeviceGet, int *, int)                                                                     \
    X(cuDevicePrimaryCtxRetain, void **, int)                                                      \
    X(cuCtxSetCurrent, void *)                                                                     \
    X(cuStreamCreate, void **, unsigned)                                                           \
    X(cuStreamSynchronize, void *)                                                                 \
    X(cuStreamQuery, void *)                                                                       \
    X(cuLaunchHostFunc, void *, void (*)(void *), void *)                                          \
    X(cuMemAlloc_v2, void **, size_t)                                                              \
    X(cuMemFree_v2, void *)                                                                        \
    X(cuMemcpyHtoDAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuMemcpyDtoHAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuMemcpyDtoDAsync_v2, void *, const void *, size_t, void *)                                  \
    X(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                      \
    X(cuProfilerStart, void)                                                                       \
    X(cuProfilerStop, void)                                                                        \
    X(cuStreamBeginCapture_v2, void *, int)                                                        \
    X(cuStreamEndCapture, void *, void **)                                                         \
    X(cuGraphInstantiateWithFlags, GpuGraph **, void *, unsigned long long)                        \
    X(cuGraphDestroy, void *)                                                                      \
    X(cuGraphLaunch, GpuGraph *, void *)                                                           \
    X(cuGraphExecDestroy, GpuGraph *)                                                              \
    X(cuEventCreate, GpuEvent **, unsigned)                                                        \
    X(cuEventRecord, GpuEvent *, void *)                                                           \
    X(cuEventSynchronize, GpuEvent *)                                                              \
    X(cuEventElapsedTime, float *, GpuEvent *, GpuEvent *)                                         \
    X(cuEventDestroy_v2, GpuEvent *)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } driver;

static void *stream;

static void require(int result, const char *function) {
    if (result == 0)
        return;
    const char *name = NULL;
    driver.cuGetErrorName(result, &name);
    fatal(EXIT_DEVICE, "%s failed with %s (%d)", function, name ? name : "an error", result);
}

#define CALL(name, ...) require(driver.name(__VA_ARGS__), #name)

static void load_symbol(void *library, const char *name, void *slot) {
    void *symbol = dlsym(library, name);
    if (!symbol)
        fatal(EXIT_DEVICE, "the CUDA driver has no %s; install a newer one", name);
    memcpy(slot, &symbol, sizeof symbol);
}

void *gpu_open(int ordinal) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        fatal(EXIT_DEVICE, "cannot load the CUDA driver: %s", dlerror());
#define LOAD(name, ...) load_symbol(library, #name, &driver.name);
    DRIVER_FUNCTIONS(LOAD)

    int device;
    void *context;
    CALL(cuInit, 0);
    CALL(cuDeviceGet, &device, ordinal);
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    CALL(cuCtxSetCurrent, context);
    CALL(cuStreamCreate, &stream, STREAM_NON_BLOCKING);
    return stream;
}

void *gpu_allocate(size_t bytes) {
    void *memory;
    CALL(cuMemAlloc_v2, &memory, bytes);
    return memory;
}

void gpu_free(void *memory) {
    gpu_wait();
    CALL(cuMemFree_v2, memory);
}

/* The driver has staged pageable memory by the time it returns, so `from` may then be reused. */
void gpu_write(void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyHtoDAsync_v2, to, from, bytes, stream);
}

void gpu_read(void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyDtoHAsync_v2, to, from, bytes, stream);
    gpu_wait();
}

void gpu_copy(void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyDtoDAsync_v2, to, from, bytes, stream);
}

void gpu_fill(void *memory, int byte, size_t bytes) {
    CALL(cuMemsetD8Async, memory, (unsigned char)byte, bytes, stream);
}

void gpu_wait(void) {
    CALL(cuStreamSynchronize, stream);
}

static void linger(void *unused) {
    (void)unused;
    sleep_seconds(0.03);
}

void gpu_stall(void) {
    CALL(cuLaunchHostFunc, stream, linger, NULL);
}

bool gpu_is_idle(void) {
    int result = driver.cuStreamQuery(stream);
    require(result == NOT_READY ? 0 : result, "cuStreamQuery");
    return result != NOT_READY;
}

void gpu_profiler_start(void) {
    gpu_wait();
    require(driver.cuProfilerStart(), "cuProfilerStart");
}

void gpu_profiler_stop(void) {
    gpu_wait();
    require(driver.cuProfilerStop(), "cuProfilerStop");
}

void gpu_capture_begin(void) {
    CALL(cuStreamBeginCapture_v2, stream, CAPTURE_MODE_GLOBAL);
}

GpuGraph *gpu_capture_end(void) {
    void *recording;
    GpuGraph *graph;
    CALL(cuStreamEndCapture, stream, &recording);
    CALL(cuGraphInstantiateWithFlags, &graph, recording, 0);
    CALL(cuGraphDestroy, recording);
    return graph;
}

void gpu_graph_launch(GpuGraph *graph) {
    CALL(cuGraphLaunch, graph, stream);
}

void gpu_graph_destroy(GpuGraph *graph) {
    CALL(cuGraphExecDestroy, graph);
}

GpuEvent *gpu_event_create(void) {
    GpuEvent *event;
    CALL(cuEventCreate, &event, 0);
    return event;
}

void gpu_event_record(GpuEvent *event) {
    CALL(cuEventRecord, event, stream);
}

double gpu_seconds_between(GpuEvent *start, GpuEvent *stop) {
    float milliseconds;
    CALL(cuEventSynchronize, stop);
    CALL(cuEventElapsedTime, &milliseconds, start, stop);
    return 1e-3 * milliseconds;
}

void gpu_event_destroy(GpuEvent *event) {
    CALL(cuEventDestroy_v2, event);
}
