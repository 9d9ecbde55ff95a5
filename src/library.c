/* What the library says about itself: devices and variants. */
#include "attention/plan.h"
#include "bsr/plan.h"
#include "cpu/isa.h"
#include "cuda/device.h"
#include "gemm/plan.h"

#include <omp.h>
#include <stdio.h>
#include <unistd.h>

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

static const tlf_variants *gpu_variants_of(tlf_operator op) {
    static const tlf_variants *const lists[] = {&tlf_attention_variants, &tlf_gemm_variants,
                                                &tlf_bsr_variants};
    return (unsigned)op < (unsigned)TLF_COUNT(lists) ? lists[op] : NULL;
}

static int count_of(const tlf_variants *variants) {
    int count = 0;
    while (tlf_variant_at(variants, count))
        count++;
    return count;
}

int32_t tlf_variant_count(tlf_operator op) {
    return gpu_variants_of(op) ? count_of(&tlf_cpu_variants) + count_of(gpu_variants_of(op)) : 0;
}

tlf_status tlf_variant_get(tlf_operator op, int32_t index, int32_t cuda_device,
                           tlf_variant_info *info) {
    if (!gpu_variants_of(op))
        return TLF_INVALID("op is %d; expected a tlf_operator", (int)op);
    if (index < 0 || index >= tlf_variant_count(op))
        return TLF_INVALID("index is %d; expected 0 to %d", index, tlf_variant_count(op) - 1);
    tlf_variant_info filled = {0};
    const tlf_variant *v = tlf_variant_at(&tlf_cpu_variants, index);
    if (v) {
        filled.available = tlf_cpu_runs((tlf_cpu_isa)index);
    } else {
        tlf_device_info device;
        v = tlf_variant_at(gpu_variants_of(op), index - count_of(&tlf_cpu_variants));
        filled.backend = TLF_CUDA;
        if (tlf_cuda_describe(cuda_device, &device) == TLF_OK && device.supported) {
            tlf_family_id family = TLF_PORTABLE;
            uint64_t by_name = 0;
            TLF_TRY(tlf_choose_family(device.compute_capability, &family, &by_name));
            filled.available = tlf_family_runs(family, by_name, v->family);
        }
    }
    filled.name = v->name;
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_variant_info, available), &filled,
                          sizeof filled);
}
