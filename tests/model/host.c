/* Makes a build of the library offer the Blackwell variants on an H100, and launch the model's
 * images of them. The linker sends the library's own calls here. */
#include "core/family.h"
#include "cuda/driver.h"
#include "cuda/launch.h"
#include "cuda/memory.h"
#include "model.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

extern tlf_image tlf_image_gemm_sm100, tlf_image_gemm_sm120;

__typeof__(tlf_choose_family) __real_tlf_choose_family;
__typeof__(tlf_cuda_launch) __real_tlf_cuda_launch;

tlf_status __wrap_tlf_choose_family(int capability, tlf_family_id *family, uint64_t *by_name) {
    if (capability != 90)
        return TLF_REFUSE("the model needs compute capability 9.0; this GPU has %d.%d",
                          capability / 10, capability % 10);
    const char *forced = getenv("TILEFISH_ARCH");
    bool is_sm120 = forced && !strcmp(forced, "sm120");
    TLF_TRY(__real_tlf_choose_family(is_sm120 ? 120 : 100, family, by_name));
    *by_name |= *by_name ? 1 << TLF_FAMILY_sm120 : 0;
    return TLF_OK;
}

static tlf_status read_fault(int32_t *fault) {
    static const char *const names[] = {
#define X(name) #name,
        MODEL_FAULTS(X)
#undef X
    };
    const char *asked = getenv("TILEFISH_MODEL_FAULT");
    for (*fault = 0; *fault < TLF_COUNT(names); ++*fault)
        if (!asked || !strcmp(asked, names[*fault]))
            return TLF_OK;
    return TLF_FAIL(TLF_DRIVER_ERROR, "TILEFISH_MODEL_FAULT is \"%.99s\"; expected one in model.h",
                    asked);
}

/* The library has opened the driver, but has no use for pinned memory itself. */
static tlf_status find_report(model_report **report) {
    static void *pinned;
    if (!pinned) {
        PFN_cuMemAllocHost_v3020 allocate = (PFN_cuMemAllocHost_v3020)dlsym(
            dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuMemAllocHost_v2");
        TLF_TRY(tlf_driver_status(allocate(&pinned, sizeof **report), "allocating the report"));
    }
    *report = pinned;
    (*report)->bits = 0;
    return TLF_OK;
}

/* It waits for the kernel, to say what the model refused. */
tlf_status __wrap_tlf_cuda_launch(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                                  const void *params) {
    static const char *const causes[] = {"",
#define X(name, text) text,
                                         MODEL_REFUSALS(X)
#undef X
    };
    bool has_core = kernel->image == &tlf_image_gemm_sm100;
    if (!has_core && kernel->image != &tlf_image_gemm_sm120)
        return __real_tlf_cuda_launch(scope, kernel, grid, params);
    model_params p = {.kernel = *(const tlf_fp4_params *)params};
    TLF_TRY(read_fault(&p.fault));
    TLF_TRY(find_report(&p.report));
    grid.threads += has_core * MODEL_TENSOR_THREADS;
    grid.shared_bytes += has_core * MODEL_TENSOR_BYTES + MODEL_BLOCK_BYTES;
    TLF_TRY(__real_tlf_cuda_launch(scope, kernel, grid, &p));
    tlf_status status = tlf_cuda_synchronize(scope);
    if (!p.report->bits)
        return status;
    return TLF_FAIL(TLF_DRIVER_ERROR, "the model refuses block %u, thread %u: %s",
                    p.report->is.block, p.report->is.thread, causes[p.report->is.refusal]);
}
