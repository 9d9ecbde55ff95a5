#include "cuda/launch.h"

#include "cuda/driver.h"

#include <pthread.h>

static_assert(sizeof(tlf_tensor_map) == sizeof(CUtensorMap), "tensor map size");
static_assert(alignof(tlf_tensor_map) >= alignof(CUtensorMap), "tensor map alignment");

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

/* The family whose code a GPU runs. */
static const tlf_family *family_of(const tlf_image *image, const tlf_gpu *gpu) {
    uint64_t named = image->families & gpu->by_name;
    tlf_family_id family = named ? (tlf_family_id)__builtin_ctzll(named) : gpu->family;
    while (!(image->families >> family & 1) && family != TLF_PORTABLE)
        family = tlf_families[family].fallback;
    return &tlf_families[family];
}

static CUresult load(tlf_kernel *kernel, const tlf_gpu *gpu, bool dynamic_shared) {
    CUresult result = CUDA_SUCCESS;
    CUlibrary library = kernel->image->library;
    CUkernel handle = kernel->handle;
    if (!library) {
        result =
            tlf_driver.library_load(&library, kernel->image->fatbin, NULL, NULL, 0, NULL, NULL, 0);
        if (result != CUDA_SUCCESS)
            return result;
        kernel->image->library = library;
    }
    if (!handle) {
        result = tlf_driver.library_kernel(&handle, library, kernel->name);
        if (result != CUDA_SUCCESS)
            return result;
        kernel->handle = handle;
    }
    if (!dynamic_shared)
        return CUDA_SUCCESS;
    CUdevice id = 0;
    result = tlf_driver.device_get(&id, gpu->ordinal);
    if (result == CUDA_SUCCESS && kernel->shares_sm)
        result = tlf_driver.kernel_set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                                 CU_SHAREDMEM_CARVEOUT_MAX_SHARED, handle, id);
    if (result != CUDA_SUCCESS)
        return result;
    int most = family_of(kernel->image, gpu)->shared_bytes;
    return tlf_driver.kernel_set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most,
                                           handle, id);
}

tlf_status tlf_cuda_prepare(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid) {
    uint64_t bit = (uint64_t)1 << scope->gpu->ordinal;
    if (kernel->ready & bit)
        return TLF_OK;
    pthread_mutex_lock(&loading);
    CUresult result = load(kernel, scope->gpu, grid.shared_bytes > 0);
    if (result == CUDA_SUCCESS)
        kernel->ready |= bit;
    pthread_mutex_unlock(&loading);
    return tlf_driver_status(result, "loading a kernel");
}

/* `attributes` has room for two. */
static CUlaunchConfig configure(const tlf_cuda_scope *scope, tlf_grid grid,
                                CUlaunchAttribute *attributes) {
    CUlaunchConfig config = {.gridDimX = (unsigned)grid.blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = (unsigned)grid.threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)grid.shared_bytes,
                             .hStream = scope->stream,
                             .attrs = attributes};
    if (grid.cluster > 1)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {(unsigned)grid.cluster, 1, 1}};
    return config;
}

tlf_status tlf_cuda_launch(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                           const void *params) {
    TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configure(scope, grid, attributes);
    if (family_of(kernel->image, scope->gpu)->starts_early)
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    void *arguments[] = {(void *)params};
    return tlf_driver_status(tlf_driver.launch(&config, kernel->handle, arguments, NULL),
                             kernel->name);
}

tlf_status tlf_cuda_active_clusters(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                                    int *count) {
    TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configure(scope, grid, attributes);
    CUfunction function = NULL;
    CUresult result = tlf_driver.kernel_function(&function, kernel->handle);
    if (result == CUDA_SUCCESS)
        result = tlf_driver.active_clusters(count, function, &config);
    return tlf_driver_status(result, "counting clusters");
}

static CUtensorMapSwizzle swizzle_mode(int bytes) {
    switch (bytes) {
    case 32:
        return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64:
        return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128:
        return CU_TENSOR_MAP_SWIZZLE_128B;
    default:
        return CU_TENSOR_MAP_SWIZZLE_NONE;
    }
}

tlf_status tlf_cuda_encode_map(const tlf_cuda_scope *scope, const tlf_map_spec *spec,
                               tlf_tensor_map *map) {
    (void)scope;
    cuuint64_t sizes[5], strides[5];
    cuuint32_t box[5], steps[5];
    for (int i = 0; i < spec->rank; i++) {
        sizes[i] = (cuuint64_t)spec->dims[i].size;
        /* A dimension of size 1 may come with any stride, which the driver would still check. */
        strides[i] = sizes[i] > 1 ? (cuuint64_t)(spec->dims[i].stride * spec->element_bytes) : 16;
        box[i] = (cuuint32_t)spec->dims[i].box;
        steps[i] = 1;
    }
    CUresult result = tlf_driver.encode_tiled(
        (CUtensorMap *)map,
        spec->element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        (cuuint32_t)spec->rank, (void *)spec->base, sizes, strides + 1, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(spec->swizzle_bytes),
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return tlf_driver_status(result, "encoding a tensor map");
}
