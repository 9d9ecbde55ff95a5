/* A CUDA driver on host memory, for the command's GPU path. It aborts on a copy that leaves its
 * allocation, on work outside the command's stream, and on waiting inside a capture. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/util.h"
#include "mock.h"

typedef struct {
    struct {
        void (*call)(void *args);
        void *args;
    } nodes[4096];
    size_t count;
} Graph;

static struct {
    char *start;
    size_t bytes;
} allocations[256];
static Graph *capturing;
static char the_stream;
static bool stalled;
double mock_clock;

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "mock driver: not true: %s\n", #condition), abort()))

bool mock_fault(const char *name) {
    const char *fault = getenv("MOCK_FAULT");
    return fault && !strcmp(fault, name);
}

void mock_require_stream(const void *stream) {
    REQUIRE(stream == &the_stream);
}

bool mock_capture(void (*call)(void *args), const void *args, size_t bytes) {
    if (!capturing)
        return false;
    REQUIRE(capturing->count < COUNT(capturing->nodes));
    capturing->nodes[capturing->count].call = call;
    capturing->nodes[capturing->count++].args = memcpy(allocate(bytes), args, bytes);
    return true;
}

tlf_status __wrap_tlf_cuda_device_count(int32_t *count) {
    *count = 1;
    return TLF_OK;
}

tlf_status __wrap_tlf_device_get(tlf_backend backend, int32_t device, tlf_device_info *info) {
    *info = (tlf_device_info){.struct_size = sizeof *info,
                              .name = "Mock \"H100\"",
                              .supported = 1,
                              .compute_capability = 90,
                              .processors = 132,
                              .clock_khz = 1980000,
                              .memory_bytes = 8000000000,
                              .memory_bytes_per_second = 3350000000000};
    return backend == TLF_CPU || device == 0 ? TLF_OK : TLF_NO_DEVICE;
}

void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
    REQUIRE(!strcmp(name, "libcuda.so.1"));
    return __real_dlopen(NULL, flags);
}

static void require_access(const void *memory, size_t bytes, const void *stream) {
    const char *start = memory;
    bool inside = false;
    for (size_t i = 0; i < COUNT(allocations); i++)
        inside |= allocations[i].start && start >= allocations[i].start &&
                  start + bytes <= allocations[i].start + allocations[i].bytes;
    REQUIRE(inside && !capturing);
    mock_require_stream(stream);
}

int cuInit(unsigned flags) {
    return (int)flags;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == 700 ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    return *device = ordinal;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = allocations;
    return device;
}

int cuCtxSetCurrent(void *context) {
    return context != allocations;
}

int cuStreamCreate(void **stream, unsigned flags) {
    *stream = &the_stream;
    return flags > 1;
}

int cuStreamSynchronize(void *stream) {
    REQUIRE(stream == &the_stream && !capturing);
    stalled = false;
    return mock_fault("driver") ? 700 : 0;
}

int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    REQUIRE(stream == &the_stream && function && !data);
    stalled = true;
    return 0;
}

int cuStreamQuery(void *stream) {
    REQUIRE(stream == &the_stream && !capturing);
    return stalled ? 600 : 0;
}

void mock_wait(void) {
    stalled = false;
}

static size_t find_allocation(const void *start) {
    size_t i = 0;
    while (i < COUNT(allocations) && allocations[i].start != start)
        i++;
    REQUIRE(i < COUNT(allocations) && !capturing);
    return i;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
    size_t i = find_allocation(NULL);
    *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                   -1, 0);
    REQUIRE(*memory != MAP_FAILED);
    allocations[i].start = *memory;
    allocations[i].bytes = bytes;
    return 0;
}

int cuMemFree_v2(void *memory) {
    size_t i = find_allocation(memory);
    allocations[i].start = NULL;
    return munmap(memory, allocations[i].bytes);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    require_access(to, bytes, stream);
    memcpy(to, from, bytes);
    return 0;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    require_access(from, bytes, stream);
    memcpy(to, from, bytes);
    return 0;
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, void *stream) {
    require_access(from, bytes, stream);
    return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

int cuMemsetD8Async(void *memory, unsigned char byte, size_t bytes, void *stream) {
    require_access(memory, bytes, stream);
    memset(memory, byte, bytes);
    return 0;
}

/* The mock profiler looks for these lines. */
int cuProfilerStart(void) {
    return puts("profiler on") < 0;
}

int cuProfilerStop(void) {
    return puts("profiler off") < 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    REQUIRE(stream == &the_stream && !capturing);
    capturing = allocate_zeros(1, sizeof *capturing);
    return mode;
}

int cuStreamEndCapture(void *stream, Graph **graph) {
    REQUIRE(stream == &the_stream && capturing);
    *graph = capturing;
    capturing = NULL;
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long flags) {
    *executable = memcpy(allocate(sizeof *graph), graph, sizeof *graph);
    return flags != 0;
}

int cuGraphDestroy(Graph *graph) {
    free(graph);
    return 0;
}

int cuGraphLaunch(Graph *graph, void *stream) {
    REQUIRE(stream == &the_stream && !capturing);
    for (size_t i = 0; i < graph->count; i++)
        graph->nodes[i].call(graph->nodes[i].args);
    return 0;
}

int cuGraphExecDestroy(Graph *graph) {
    for (size_t i = 0; i < graph->count; i++)
        free(graph->nodes[i].args);
    return cuGraphDestroy(graph);
}

/* An event is the time at which it was recorded. */
int cuEventCreate(double **event, unsigned flags) {
    *event = allocate_zeros(1, sizeof **event);
    return flags != 0;
}

int cuEventRecord(double *event, void *stream) {
    REQUIRE(stream == &the_stream && !capturing);
    *event = mock_clock ? mock_clock : now_seconds();
    return 0;
}

int cuEventSynchronize(const double *event) {
    return *event == 0;
}

int cuEventElapsedTime(float *milliseconds, const double *start, const double *stop) {
    *milliseconds = (float)(1e3 * (*stop - *start));
    return *start == 0 || *stop == 0;
}

int cuEventDestroy_v2(double *event) {
    free(event);
    return 0;
}
