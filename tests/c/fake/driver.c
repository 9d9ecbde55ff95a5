/* The fake's state, and its functions for starting, devices and contexts. */
#include "internal.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

struct CUctx_st {
    int device;
};

fake_state fake = {.version = CUDA_VERSION, .devices = 2, .compute_capability = {90, 90}};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool started;
static struct CUctx_st primaries[FAKE_MAX_DEVICES] = {{0}, {1}};
static struct CUctx_st greens[FAKE_MAX_DEVICES] = {{0}, {1}};
static _Thread_local CUcontext stack[16];
static _Thread_local int depth;

void fake_lock(void) {
    pthread_mutex_lock(&lock);
}

void fake_unlock(const int *unused __attribute__((unused))) {
    pthread_mutex_unlock(&lock);
}

CUresult fake_break(CUresult error, const char *rule) {
    if (!fake.broken)
        fake.broken = rule;
    return error;
}

CUresult fake_begin(const char *function, requirement needs) {
    REQUIRE(CUDA_ERROR_NOT_INITIALIZED, needs == NOTHING || started);
    bool has_context = depth > 0;
    REQUIRE(CUDA_ERROR_INVALID_CONTEXT, needs != CONTEXT || has_context);
    if (++fake.calls != fake.fail_at)
        return CUDA_SUCCESS;
    fake.failed = function;
    return fake.failure;
}

int fake_context_depth(void) {
    return depth;
}

CUcontext fake_green_context(int device) {
    return &greens[device];
}

CUcontext fake_current_context(void) {
    return stack[depth - 1];
}

int fake_current_device(void) {
    return stack[depth - 1]->device;
}

int fake_block_shared_bytes(int device) {
    int capability = fake.compute_capability[device];
    if (capability == 90 || capability / 10 == 10)
        return MAX_SHARED_BYTES;
    return (capability == 80 ? 163 : 99) << 10;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device" : "the fake's explanation";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(NOTHING);
    *version = fake.version;
    return CUDA_SUCCESS;
}

/* The real driver picks a signature by version. The fake has the newest up to CUDA 12.0, under the
 * name that cuda.h maps it to. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *found) {
    ENTER(NOTHING);
    VALUE(version <= fake.version && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char second[128];
    (void)snprintf(second, sizeof second, "%s_v2", name);
    *function = dlsym(self, second);
    if (!*function)
        *function = dlsym(self, name);
    dlclose(self);
    bool the_fake_has_the_function = *function != NULL;
    VALUE(the_fake_has_the_function);
    if (fake.missing_function && !strcmp(name, fake.missing_function))
        *function = NULL;
    if (found)
        *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    ENTER(NOTHING);
    VALUE(flags == 0);
    started = fake.devices > 0;
    return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(STARTED);
    *count = fake.devices;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(STARTED);
    REQUIRE(CUDA_ERROR_INVALID_DEVICE, ordinal >= 0 && ordinal < fake.devices);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    ENTER(STARTED);
    (void)snprintf(name, (size_t)length, "Fake GPU %d", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device __attribute__((unused))) {
    ENTER(STARTED);
    *bytes = (size_t)80 << 30;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    ENTER(STARTED);
    REQUIRE(CUDA_ERROR_INVALID_DEVICE, device >= 0 && device < fake.devices);
    const struct {
        CUdevice_attribute which;
        int value;
    } facts[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, fake.compute_capability[device] / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, fake.compute_capability[device] % 10},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
         fake_block_shared_bytes(device) + 1024},
        {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1980000},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
        {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
        {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120}};
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++)
        if (facts[i].which == which) {
            *value = facts[i].value;
            return CUDA_SUCCESS;
        }
    return fake_break(CUDA_ERROR_INVALID_VALUE, "the fake knows the attribute");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(STARTED);
    REQUIRE(CUDA_ERROR_INVALID_DEVICE, device >= 0 && device < fake.devices);
    fake.retains++;
    *context = &primaries[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(STARTED);
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(CONTEXT);
    *device = fake_current_device();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(STARTED);
    VALUE(context && depth < (int)(sizeof stack / sizeof(CUcontext)));
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult finish_pop(void) {
    fake_lock();
    CUresult result = fake_begin("cuCtxPopCurrent", STARTED);
    fake_unlock(NULL);
    return result;
}

/* It pops even when it is made to fail, since no caller could recover otherwise. */
CUresult cuCtxPopCurrent(CUcontext *context) {
    REQUIRE(CUDA_ERROR_INVALID_CONTEXT, depth > 0);
    *context = stack[--depth];
    return finish_pop();
}
