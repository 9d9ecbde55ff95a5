/* `tilefish info`: the devices, and the variants that each can run. */
#include <inttypes.h>
#include <stdio.h>

#include "options.h"

static const char *backend_name(int backend) {
    return backend == TLF_CUDA ? "cuda" : "cpu";
}

static void print_device_json(const char *label, const tlf_device_info *info) {
    printf("{\"device\": \"%s\", \"name\": ", label);
    print_json_string(info->name);
    printf(", \"supported\": %s, \"compute_capability\": %d, \"processors\": %d"
           ", \"driver_version\": %d, \"clock_khz\": %d, \"memory_bytes\": %" PRId64
           ", \"cache_bytes\": %" PRId64 ", \"memory_bytes_per_second\": %" PRId64 "}",
           info->supported ? "true" : "false", info->compute_capability, info->processors,
           info->driver_version, info->clock_khz, info->memory_bytes, info->cache_bytes,
           info->memory_bytes_per_second);
}

static void print_device_row(const char *label, const tlf_device_info *info) {
    printf("%-7s %s: %d %s, %.0f GB", label, info->name, info->processors,
           info->compute_capability ? "multiprocessors" : "threads",
           1e-9 * (double)info->memory_bytes);
    if (info->memory_bytes_per_second)
        printf(" at %.2f TB/s", 1e-12 * (double)info->memory_bytes_per_second);
    if (info->compute_capability)
        printf(", sm_%d, CUDA %d.%d", info->compute_capability, info->driver_version / 1000,
               info->driver_version % 1000 / 10);
    puts(info->supported ? "" : " (no kernels in this build)");
}

static bool print_device(tlf_backend backend, int ordinal, bool json) {
    tlf_device_info info = {.struct_size = sizeof info};
    char label[24] = "cpu";
    if (backend == TLF_CUDA)
        snprintf(label, sizeof label, "cuda:%d", ordinal);
    if (tlf_device_get(backend, ordinal, &info) != TLF_OK) {
        complain("%s: %s", label, tlf_last_error());
        return false;
    }
    if (json && backend == TLF_CUDA)
        printf(", ");
    (json ? print_device_json : print_device_row)(label, &info);
    return true;
}

static void print_variants(bool json) {
    int printed = 0;
    for (const Operator *const *op = operators; op < operators + OPERATOR_COUNT; op++) {
        int id = (*op)->borrows_variants ? NO_VARIANTS : (*op)->library_operator;
        for (int i = 0; id != NO_VARIANTS && i < tlf_variant_count(id); i++) {
            tlf_variant_info info = {.struct_size = sizeof info};
            if (tlf_variant_get(id, i, 0, &info) != TLF_OK)
                fatal(EXIT_DEVICE, "%s", tlf_last_error());
            if (json)
                printf("%s{\"operator\": \"%s\", \"name\": \"%s\", \"backend\": \"%s\""
                       ", \"available\": %s}",
                       printed++ ? ", " : "", json_name(*op), info.name, backend_name(info.backend),
                       info.available ? "true" : "false");
            else
                printf("%-10s %-32s %-9s %s\n", (*op)->name, info.name, backend_name(info.backend),
                       info.available ? "yes" : "no");
        }
    }
}

static int run(const Request *request) {
    bool json = request->options.json;
    int32_t gpus = 0;
    Text no_gpu = {0};
    if (tlf_cuda_device_count(&gpus) != TLF_OK)
        text_add(&no_gpu, "%s", tlf_last_error());

    printf(json ? "{\"version\": \"%s\", \"devices\": [" : "Tilefish %s\n\n", tlf_version());
    bool good = print_device(TLF_CPU, 0, json);
    for (int ordinal = 0; ordinal < gpus; ordinal++)
        good &= print_device(TLF_CUDA, ordinal, json);
    if (json) {
        printf("], \"no_gpu_reason\": ");
        print_json_string(no_gpu.data);
        printf(", \"variants\": [");
    } else {
        if (!gpus)
            printf("%-7s none: %s\n", "cuda", no_gpu.data);
        printf("\n%-10s %-32s %-9s %s\n", "operator", "variant", "back end", "available");
    }
    print_variants(json);
    if (json)
        puts("]}");
    return good ? 0 : EXIT_DEVICE;
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY){0}};

const Command info_command = {
    .name = "info",
    .summary = "list devices, back ends and variants",
    .details = "Lists the devices, and each variant with whether the CPU or the first GPU runs it.",
    .options = options,
    .run = run,
};
