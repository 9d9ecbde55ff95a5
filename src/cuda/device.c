#include "cuda/device.h"

#include "core/integers.h"
#include "cuda/driver.h"
#include "cuda/launch.h"

#include <pthread.h>

extern tlf_image tlf_image_probe;

static struct {
    _Atomic bool open;
    CUdevice id;
    CUcontext context; /* the primary one */
    tlf_gpu gpu;
} devices[TLF_MAX_DEVICES];
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

tlf_status tlf_cuda_device_count(int32_t *count) {
    if (!count)
        return TLF_INVALID("count is NULL");
    *count = 0;
    TLF_TRY(tlf_driver_open());
    *count = tlf_driver.devices;
    return TLF_OK;
}

static tlf_status find_device(int device, CUdevice *handle) {
    TLF_TRY(tlf_driver_open());
    if (device < 0 || device >= tlf_driver.devices)
        return TLF_FAIL(TLF_NO_DEVICE, "device is %d; expected 0 to %d", device,
                        tlf_driver.devices - 1);
    return tlf_driver_status(tlf_driver.device_get(handle, device), "finding the device");
}

tlf_status tlf_cuda_describe(int device, tlf_device_info *info) {
    CUdevice handle = 0;
    TLF_TRY(find_device(device, &handle));
    *info = (tlf_device_info){.driver_version = tlf_driver.version};
    int major = 0, minor = 0, cache = 0, memory_khz = 0, bus_bits = 0;
    size_t memory = 0;
    const struct {
        CUdevice_attribute which;
        int *value;
    } attributes[] = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
                      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
                      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &info->processors},
                      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, &info->clock_khz},
                      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &cache},
                      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &memory_khz},
                      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &bus_bits}};
    CUresult result = tlf_driver.device_name(info->name, sizeof info->name, handle);
    if (result == CUDA_SUCCESS)
        result = tlf_driver.device_memory(&memory, handle);
    for (int i = 0; result == CUDA_SUCCESS && i < TLF_COUNT(attributes); i++)
        result = tlf_driver.device_attribute(attributes[i].value, attributes[i].which, handle);
    info->compute_capability = major * 10 + minor;
    info->supported = info->compute_capability >= tlf_families[TLF_PORTABLE].lowest;
    info->memory_bytes = (int64_t)memory;
    info->cache_bytes = cache;
    info->memory_bytes_per_second = (int64_t)memory_khz * 1000 * 2 * (bus_bits / 8);
    return tlf_driver_status(result, "describing the device");
}

static tlf_status push_primary(const tlf_gpu *gpu) {
    return tlf_driver_status(tlf_driver.context_push(devices[gpu->ordinal].context),
                             "setting the context");
}

/* The counts serve every later call, and a green context would give those of its own SMs. */
static tlf_status count_clusters(tlf_gpu *gpu) {
    static tlf_kernel probe = {.image = &tlf_image_probe, .name = "tlf_probe"};
    const tlf_family *family = &tlf_families[gpu->family];
    tlf_cuda_scope scope = {gpu, NULL, true};
    TLF_TRY(push_primary(gpu));
    tlf_status status = TLF_OK;
    for (int size = 2; status == TLF_OK && size <= family->largest_cluster; size++) {
        tlf_grid grid = {size, 32, size, family->shared_bytes};
        status = tlf_cuda_active_clusters(&scope, &probe, grid, &gpu->clusters[size]);
    }
    return tlf_cuda_leave(&scope, status);
}

static tlf_status open_device(int device) {
    tlf_device_info info;
    TLF_TRY(tlf_cuda_describe(device, &info));
    if (!info.supported)
        return TLF_REFUSE("device %d (%s) has compute capability %d.%d; the kernels need 8.0 or "
                          "later, as in an A100, an L4 or an H100",
                          device, info.name, info.compute_capability / 10,
                          info.compute_capability % 10);
    tlf_gpu *gpu = &devices[device].gpu;
    double speed = (double)info.memory_bytes_per_second / TLF_FITTED_BYTES_PER_SECOND;
    *gpu = (tlf_gpu){.ordinal = device,
                     .compute_capability = info.compute_capability,
                     .sms = info.processors,
                     .memory_speed = speed > 0 ? speed : 1,
                     .l2_bytes = info.cache_bytes,
                     .clusters[1] = info.processors};
    TLF_TRY(tlf_choose_family(info.compute_capability, &gpu->family, &gpu->by_name));
    CUdevice handle = 0;
    TLF_TRY(find_device(device, &handle));
    TLF_TRY(tlf_driver_status(tlf_driver.device_attribute(
                                  &gpu->sm_shared_bytes,
                                  CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, handle),
                              "describing the device"));
    devices[device].id = handle;
    if (!devices[device].context)
        TLF_TRY(tlf_driver_status(tlf_driver.context_retain(&devices[device].context, handle),
                                  "opening the device"));
    if (tlf_families[gpu->family].largest_cluster > 1)
        TLF_TRY(count_clusters(gpu));
    devices[device].open = true;
    return TLF_OK;
}

tlf_status tlf_cuda_gpu(int device, const tlf_gpu **gpu) {
    if (device < 0 || device >= TLF_MAX_DEVICES || !devices[device].open) {
        CUdevice handle = 0;
        TLF_TRY(find_device(device, &handle));
        pthread_mutex_lock(&opening);
        tlf_status status = devices[device].open ? TLF_OK : open_device(device);
        pthread_mutex_unlock(&opening);
        TLF_TRY(status);
    }
    *gpu = &devices[device].gpu;
    return TLF_OK;
}

/* A green context, or one of the caller's own, has its own default stream. */
static tlf_status serves(CUcontext current, const tlf_gpu *gpu, bool *same_device) {
    CUdevice id = 0;
    *same_device = current == devices[gpu->ordinal].context;
    if (*same_device || !current)
        return TLF_OK;
    TLF_TRY(tlf_driver_status(tlf_driver.context_device(&id), "reading the context"));
    *same_device = id == devices[gpu->ordinal].id;
    return TLF_OK;
}

tlf_status tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope) {
    CUcontext current = NULL;
    bool stays = false;
    TLF_TRY(tlf_driver_status(tlf_driver.context_current(&current), "reading the context"));
    TLF_TRY(serves(current, gpu, &stays));
    *scope = (tlf_cuda_scope){gpu, stream, !stays};
    return stays ? TLF_OK : push_primary(gpu);
}

tlf_status tlf_cuda_leave(const tlf_cuda_scope *scope, tlf_status status) {
    CUcontext popped = NULL;
    CUresult result = scope->pushed ? tlf_driver.context_pop(&popped) : CUDA_SUCCESS;
    return status != TLF_OK ? status : tlf_driver_status(result, "restoring the context");
}
