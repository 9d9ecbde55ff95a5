/* What the library says about itself: version, devices and variants. */
#include "attention/plan.h"
#include "bsr/variants.h"
#include "cpu/isa.h"
#include "cuda/device.h"
#include "nvfp4/plan.h"

#include <omp.h>
#include <stdio.h>
#include <unistd.h>

#define TEXT_OF(number) #number
#define VERSION_TEXT(major, minor, patch) TEXT_OF(major) "." TEXT_OF(minor) "." TEXT_OF(patch)

const char *tlf_version(void) {
    return VERSION_TEXT(TLF_VERSION_MAJOR, TLF_VERSION_MINOR, TLF_VERSION_PATCH);
}

static tlf_device_info describe_cpu(void) {
    tlf_device_info info = {.name = "CPU", .supported = 1, .processors = omp_get_max_threads()};
    info.memory_bytes = tlf_max((int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), 0);
#ifdef _SC_LEVEL3_CACHE_SIZE
    info.cache_bytes = tlf_max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0);
#endif
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (file) {
        char line[256];
        while (fgets(line, sizeof line, file))
            if (sscanf(line, "model name : %127[^\n]", info.name) == 1)
                break;
        (void)fclose(file);
    }
    return info;
}

tlf_status tlf_device_get(tlf_backend backend, int32_t device, tlf_device_info *info) {
    tlf_device_info filled = {0};
    if (backend == TLF_CPU)
        filled = describe_cpu();
    else if (backend == TLF_CUDA)
        TLF_TRY(tlf_cuda_describe(device, &filled));
    else
        return TLF_INVALID("backend is %d; expected TLF_CPU or TLF_CUDA", (int)backend);
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_device_info, memory_bytes_per_second), &filled,
                          sizeof filled);
}

static const tlf_variant_names *gpu_names_of(tlf_operator op) {
    static const tlf_variant_names *const lists[] = {&tlf_attention_names, &tlf_nvfp4_names,
                                                     &tlf_bsr_names};
    return (unsigned)op < (unsigned)TLF_COUNT(lists) ? lists[op] : NULL;
}

int32_t tlf_variant_count(tlf_operator op) {
    const tlf_variant_names *gpu_names = gpu_names_of(op);
    return gpu_names ? tlf_cpu_names.count + gpu_names->count : 0;
}

tlf_status tlf_variant_get(tlf_operator op, int32_t index, int32_t cuda_device,
                           tlf_variant_info *info) {
    const tlf_variant_names *gpu_names = gpu_names_of(op);
    if (!gpu_names)
        return TLF_INVALID("op is %d; expected a tlf_operator", (int)op);
    if (index < 0 || index >= tlf_variant_count(op))
        return TLF_INVALID("index is %d; expected 0 to %d", index, tlf_variant_count(op) - 1);
    tlf_variant_info filled = {0};
    if (index < tlf_cpu_names.count) {
        filled.name = tlf_cpu_names.names[index];
        filled.available = tlf_cpu_runs((tlf_cpu_isa)index);
    } else {
        tlf_device_info device;
        filled.name = gpu_names->names[index - tlf_cpu_names.count];
        filled.backend = TLF_CUDA;
        if (tlf_cuda_describe(cuda_device, &device) == TLF_OK && device.supported) {
            int arch = 0;
            TLF_TRY(tlf_choose_arch(device.compute_capability, &arch));
            filled.available = tlf_arch_runs(arch, filled.name);
        }
    }
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_variant_info, available), &filled,
                          sizeof filled);
}
