/* Loading kernels, and the rules of a launch. */
#include "internal.h"

#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

static struct CUlib_st libraries[64];

const char *fake_unused_kernel(void) {
    for (int i = 0; i < fake.loads; i++)
        for (int j = 0; j < libraries[i].count; j++)
            if (!libraries[i].kernels[j].used)
                return libraries[i].kernels[j].name;
    return NULL;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    usleep(1000); /* lets other threads race to the same image */
    ENTER(STARTED);
    VALUE(fake.loads < (int)(sizeof libraries / sizeof *libraries));
    /* The real driver would load a second copy, and one of them would leak. */
    for (int i = 0; i < fake.loads; i++)
        VALUE(libraries[i].image != code);
    libraries[fake.loads].image = code;
    CUresult result = fake_read_fatbin(code, &libraries[fake.loads]);
    if (result == CUDA_SUCCESS)
        *library = &libraries[fake.loads++];
    return result;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    ENTER(STARTED);
    for (int i = 0; i < library->count; i++)
        if (!strcmp(library->kernels[i].name, name)) {
            *kernel = &library->kernels[i];
            return CUDA_SUCCESS;
        }
    return fake_break(CUDA_ERROR_NOT_FOUND, "the fatbin has the kernel");
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    ENTER(CONTEXT);
    *function = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int bytes, CUkernel kernel,
                              CUdevice device) {
    ENTER(STARTED);
    VALUE(device >= 0 && device < fake.devices);
    if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        VALUE(bytes == CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
        return CUDA_SUCCESS;
    }
    VALUE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    VALUE(bytes >= 0 && bytes + kernel->static_shared_bytes <= fake_block_shared_bytes(device));
    kernel->opted_in[device] = bytes;
    return CUDA_SUCCESS;
}

/* Machine code runs on later GPUs of its major version, and sm_90a on 9.0 alone. */
static CUresult find_code(const struct CUlib_st *library, int capability) {
    bool has_machine_code = library->hopper && capability == 90;
    for (int i = 0; i < library->code_count; i++)
        has_machine_code |=
            library->codes[i] / 10 == capability / 10 && library->codes[i] <= capability;
    REQUIRE(CUDA_ERROR_NO_BINARY_FOR_GPU,
            has_machine_code || (library->has_ptx && capability >= 80));
    return has_machine_code || !fake.refuses_ptx ? CUDA_SUCCESS
                                                 : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

static bool starts_early(const CUlaunchConfig *c) {
    for (unsigned i = 0; i < c->numAttrs; i++)
        if (c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            return true;
    return false;
}

static CUresult check_launch(const CUlaunchConfig *c, CUkernel kernel, unsigned *cluster) {
    int device = fake_current_device();
    REQUIRE(CUDA_ERROR_INVALID_HANDLE, kernel != NULL);
    int capability = fake.compute_capability[device];
    CUresult found = find_code(kernel->library, capability);
    if (found != CUDA_SUCCESS)
        return found;
    /* The real driver would let such a kernel start, and race with the one ahead. */
    bool code_waits = kernel->library->hopper && capability == 90;
    VALUE(code_waits || !starts_early(c));
    VALUE(c->gridDimX >= 1 && c->gridDimX <= INT32_MAX);
    VALUE(c->gridDimY >= 1 && c->gridDimY <= 65535 && c->gridDimZ >= 1 && c->gridDimZ <= 65535);
    int64_t threads = (int64_t)c->blockDimX * c->blockDimY * c->blockDimZ;
    VALUE(threads >= 1 && threads <= kernel->max_threads);
    int allowed_shared_bytes = kernel->opted_in[device]
                                   ? kernel->opted_in[device]
                                   : DEFAULT_SHARED_BYTES - kernel->static_shared_bytes;
    VALUE(c->sharedMemBytes <= (unsigned)allowed_shared_bytes);
    *cluster = 1;
    for (unsigned i = 0; i < c->numAttrs; i++) {
        if (c->attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            continue;
        REQUIRE(CUDA_ERROR_NOT_SUPPORTED, capability >= 90);
        const CUlaunchAttributeValue *v = &c->attrs[i].value;
        *cluster = v->clusterDim.x * v->clusterDim.y * v->clusterDim.z;
        REQUIRE(CUDA_ERROR_INVALID_CLUSTER_SIZE, *cluster >= 1 && *cluster <= 8);
        REQUIRE(CUDA_ERROR_INVALID_CLUSTER_SIZE, c->gridDimX % v->clusterDim.x == 0 &&
                                                     c->gridDimY % v->clusterDim.y == 0 &&
                                                     c->gridDimZ % v->clusterDim.z == 0);
    }
    kernel->used = true;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function,
                                      const CUlaunchConfig *config) {
    static const int groups_of_sms[] = {18, 18, 18, 18, 16, 16, 16, 12};
    ENTER(CONTEXT);
    unsigned cluster = 1;
    CUresult result = check_launch(config, (CUkernel)function, &cluster);
    *count = 0;
    for (int i = 0; result == CUDA_SUCCESS && i < 8; i++)
        *count += groups_of_sms[i] / (int)cluster;
    if (fake_current_context() == fake_green_context(fake_current_device()))
        *count = 8 / (int)cluster;
    return result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params,
                          void **extra) {
    ENTER(CONTEXT);
    VALUE(params && params[0] && !extra);
    unsigned cluster = 1;
    CUresult result = check_launch(config, (CUkernel)function, &cluster);
    if (result != CUDA_SUCCESS)
        return result;
    fake.launches++;
    fake.early_launches += starts_early(config);
    fake.last_stream = config->hStream;
    fake.last_context = fake_current_context();
    fake.last_device = fake_current_device();
    return CUDA_SUCCESS;
}
/* NOLINTEND(misc-unused-parameters) */
