/* Chooses the device and moves memory on it. */
#include "device.h"

#include <ctype.h>
#include <malloc.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpu.h"

Device device;

static int first_supported_gpu(void) {
    int32_t count = 0;
    tlf_cuda_device_count(&count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        tlf_device_info info = {.struct_size = sizeof info};
        if (tlf_device_get(TLF_CUDA, ordinal, &info) == TLF_OK && info.supported)
            return ordinal;
    }
    return -1;
}

/* The ordinal of a GPU, or -1 for the CPU. */
static bool parse_device(const char *name, int *ordinal) {
    if (!strncmp(name, "cuda:", 5) && isdigit((unsigned char)name[5]) && strlen(name) < 10) {
        char *end;
        *ordinal = (int)strtol(name + 5, &end, 10);
        return !*end;
    }
    *ordinal = !*name ? first_supported_gpu() : !strcmp(name, "cuda") ? 0 : -1;
    return !*name || !strcmp(name, "cuda") || !strcmp(name, "cpu");
}

/* Page faults on fresh host buffers would take longer than the kernels that they feed. */
static void keep_freed_host_memory(void) {
#ifdef __GLIBC__
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT32_MAX);
#endif
}

/* A container often shows many more cores than it may use, and OpenMP's threads wait by spinning.
 */
static void limit_host_threads(void) {
    if (!getenv("OMP_NUM_THREADS"))
        omp_set_num_threads((int)min64(omp_get_max_threads(), 16));
}

int device_open(const char *name) {
    int ordinal;
    if (!parse_device(name, &ordinal)) {
        complain("--device is '%s'; expected cpu, cuda or cuda:N", name);
        return EXIT_USAGE;
    }
    Device chosen = {.is_gpu = ordinal >= 0, .label = "cpu"};
    chosen.info.struct_size = sizeof chosen.info;
    if (chosen.is_gpu) {
        snprintf(chosen.label, sizeof chosen.label, "cuda:%d", ordinal);
        chosen.exec = (tlf_exec){.backend = TLF_CUDA, .device = ordinal};
    }
    if (device.label[0]) {
        if (!*name || !strcmp(chosen.label, device.label))
            return 0;
        complain("--device is '%s', but this run already uses %s", name, device.label);
        return EXIT_USAGE;
    }
    if (tlf_device_get(chosen.exec.backend, chosen.exec.device, &chosen.info) != TLF_OK) {
        complain("cannot use %s: %s", chosen.label, tlf_last_error());
        return EXIT_DEVICE;
    }
    if (!chosen.info.supported) {
        complain("this build has no kernels for %s (%s)", chosen.label, chosen.info.name);
        return EXIT_DEVICE;
    }
    if (chosen.is_gpu) {
        chosen.exec.stream = gpu_open(ordinal);
        keep_freed_host_memory();
        limit_host_threads();
    }
    device = chosen;
    return 0;
}

/* A GPU keeps each slot's memory for the next case, since allocating there is slow. The CPU
 * allocates exact sizes, which lets AddressSanitizer see any overrun. */
static struct {
    void *memory;
    size_t bytes;
} slots[128];
static int slots_used;

/* From this size, CPU memory is only address space until it is touched. */
static const size_t SPARSE_BYTES = (size_t)1 << 31;

static void *cpu_allocate(size_t bytes) {
    if (bytes < SPARSE_BYTES)
        return allocate(bytes);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        fatal(EXIT_DEVICE, "out of address space for %zu bytes", bytes);
    return memory;
}

void *device_allocate(size_t bytes) {
    if (slots_used == COUNT(slots))
        fatal(EXIT_DEVICE, "a case may hold at most %zu allocations", COUNT(slots));
    int slot = slots_used++;
    if (!device.is_gpu) {
        slots[slot].memory = cpu_allocate(bytes);
        slots[slot].bytes = bytes;
    } else if (device.bare || !slots[slot].memory || slots[slot].bytes < bytes) {
        if (slots[slot].memory)
            gpu_free(slots[slot].memory);
        int64_t slack = device.bare ? !bytes : clamp64((int64_t)bytes / 2, 2 << 20, 64 << 20);
        slots[slot].bytes = bytes + (size_t)slack;
        slots[slot].memory = gpu_allocate(slots[slot].bytes);
    }
    return slots[slot].memory;
}

int device_mark(void) {
    return slots_used;
}

void device_release(int mark) {
    for (int slot = mark; slot < slots_used && !device.is_gpu; slot++) {
        if (slots[slot].bytes < SPARSE_BYTES)
            free(slots[slot].memory);
        else
            munmap(slots[slot].memory, slots[slot].bytes);
    }
    slots_used = mark;
}

static void transfer(void (*on_gpu)(void *, const void *, size_t), void *to, const void *from,
                     size_t bytes) {
    if (bytes && device.is_gpu)
        on_gpu(to, from, bytes);
    else if (bytes)
        memcpy(to, from, bytes);
}

void device_write(void *to, const void *from, size_t bytes) {
    transfer(gpu_write, to, from, bytes);
}

void device_read(void *to, const void *from, size_t bytes) {
    transfer(gpu_read, to, from, bytes);
}

void device_copy(void *to, const void *from, size_t bytes) {
    transfer(gpu_copy, to, from, bytes);
}

void device_fill(void *memory, int byte, size_t bytes) {
    if (bytes && device.is_gpu)
        gpu_fill(memory, byte, bytes);
    else if (bytes)
        memset(memory, byte, bytes);
}

void device_wait(void) {
    if (device.is_gpu)
        gpu_wait();
}
