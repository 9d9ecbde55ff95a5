#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* Machine code runs on any driver of its toolkit's major version. */
enum { OLDEST_DRIVER = CUDA_VERSION / 1000 * 1000 };

#define REBUILD "rebuild with the GPU's compute capability in TILEFISH_EXTRA_ARCHS, such as 120"

tlf_driver_table tlf_driver;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static tlf_status open_status;
static char open_message[512];

static const char *explain(CUresult result) {
    const char *text = NULL;
    return tlf_driver.error_string(result, &text) == CUDA_SUCCESS && text ? text : "unknown error";
}

tlf_status tlf_driver_status(CUresult result, const char *doing) {
    if (result == CUDA_SUCCESS)
        return TLF_OK;
    /* The driver compiles PTX lazily, so any step from loading to launching may report these. */
    if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        return TLF_FAIL(TLF_NO_DEVICE,
                        "the NVIDIA driver supports CUDA %d.%d, and needs %d.%d to compile this "
                        "build's PTX for the GPU: update the driver, or " REBUILD,
                        tlf_driver.version / 1000, tlf_driver.version % 1000 / 10,
                        CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
    if (result == CUDA_ERROR_JIT_COMPILER_NOT_FOUND ||
        result == CUDA_ERROR_JIT_COMPILATION_DISABLED)
        return TLF_FAIL(
            TLF_NO_DEVICE,
            "the NVIDIA driver cannot compile this build's PTX for the GPU (%s): " REBUILD,
            explain(result));
    return TLF_FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? TLF_OUT_OF_MEMORY : TLF_DRIVER_ERROR,
                    "%s failed with CUDA error %d: %s", doing, (int)result, explain(result));
}

static tlf_status find_functions(void *library) {
    PFN_cuDriverGetVersion_v2020 get_version = dlsym(library, "cuDriverGetVersion");
    PFN_cuGetProcAddress_v12000 find = dlsym(library, "cuGetProcAddress_v2");
    if (!get_version || get_version(&tlf_driver.version) != CUDA_SUCCESS)
        return TLF_FAIL(TLF_NO_DEVICE, "libcuda.so.1 is not a working NVIDIA driver");
    if (!find || tlf_driver.version < OLDEST_DRIVER)
        return TLF_FAIL(TLF_NO_DEVICE,
                        "the NVIDIA driver supports CUDA %d.%d, and this build needs %d.0: update "
                        "the driver, or rebuild with an nvcc that it supports",
                        tlf_driver.version / 1000, tlf_driver.version % 1000 / 10,
                        OLDEST_DRIVER / 1000);

    /* A function that the driver lacks gives success and NULL. */
    static const struct {
        const char *name;
        int version;
        void **slot;
    } wanted[] = {
#define X(member, function, version) {#function, version, (void **)&tlf_driver.member},
        TLF_DRIVER_FUNCTIONS(X)
#undef X
    };
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if (find(wanted[i].name, wanted[i].slot, wanted[i].version,
                 CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL) != CUDA_SUCCESS ||
            !*wanted[i].slot)
            return TLF_FAIL(TLF_NO_DEVICE, "the NVIDIA driver lacks %s: update it", wanted[i].name);
    return TLF_OK;
}

static tlf_status open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return TLF_FAIL(TLF_NO_DEVICE, "no NVIDIA driver was found (%s)", dlerror());
    TLF_TRY(find_functions(library));
    CUresult result = tlf_driver.init(0);
    if (result == CUDA_SUCCESS)
        result = tlf_driver.device_count(&tlf_driver.devices);
    if (result != CUDA_SUCCESS)
        return TLF_FAIL(TLF_NO_DEVICE, "the NVIDIA driver did not start, with CUDA error %d: %s",
                        (int)result, explain(result));
    if (tlf_driver.devices > TLF_MAX_DEVICES)
        tlf_driver.devices = TLF_MAX_DEVICES;
    return tlf_driver.devices ? TLF_OK : TLF_FAIL(TLF_NO_DEVICE, "the NVIDIA driver sees no GPU");
}

static void open_once(void) {
    open_status = open_driver();
    (void)snprintf(open_message, sizeof open_message, "%s", tlf_last_error());
}

tlf_status tlf_driver_open(void) {
    pthread_once(&once, open_once);
    return open_status == TLF_OK ? TLF_OK : TLF_FAIL(open_status, "%s", open_message);
}
