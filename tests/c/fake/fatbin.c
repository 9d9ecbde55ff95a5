/* Reads the kernels of a fatbin: their names, launch bounds and static shared memory.
 *
 * A fatbin is a header and then entries, each a header and a payload. Machine code is
 * an uncompressed ELF file, with the sections .nv.info.<kernel> and .nv.shared.<kernel>. */
#include "internal.h"

#include <elf.h>

#define FATBIN_MAGIC 0xba55ed50U

enum {
    ENTRY_PTX = 1,
    ENTRY_ELF = 2,
    ARCH_SPECIFIC = 1 << 20,     /* the flag of the "a" in sm_90a */
    SIZED_ATTRIBUTE = 4,         /* its 16-bit value is the length of the data that follows */
    MAX_THREADS_ATTRIBUTE = 5,   /* from __launch_bounds__ */
    RESERVED_SHARED_BYTES = 1024 /* counted in a kernel's section from sm_90 on */
};

static uint64_t number_at(const uint8_t *bytes, size_t size) {
    uint64_t value = 0;
    memcpy(&value, bytes, size);
    return value;
}

static const char *after(const char *prefix, const char *text) {
    return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static int max_threads_in(const uint8_t *at, const uint8_t *end) {
    for (; at < end; at += 4 + (at[0] == SIZED_ATTRIBUTE ? number_at(at + 2, 2) : 0))
        if (at[0] == SIZED_ATTRIBUTE && at[1] == MAX_THREADS_ATTRIBUTE)
            return (int)number_at(at + 4, 4);
    return 1024;
}

static CUresult read_elf(const uint8_t *elf, unsigned reserved, struct CUlib_st *library) {
    REQUIRE(CUDA_ERROR_INVALID_IMAGE, !memcmp(elf, ELFMAG, SELFMAG));
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    const Elf64_Shdr *first = (const Elf64_Shdr *)(elf + header->e_shoff);
    const Elf64_Shdr *end = first + header->e_shnum;
    const char *names = (const char *)elf + first[header->e_shstrndx].sh_offset;
    for (const Elf64_Shdr *s = first; s < end; s++) {
        const char *name = after(".nv.info.", names + s->sh_name);
        if (!name)
            continue;
        VALUE(library->count < (int)(sizeof library->kernels / sizeof *library->kernels));
        struct CUkern_st *kernel = &library->kernels[library->count++];
        kernel->library = library;
        kernel->name = name;
        kernel->max_threads = max_threads_in(elf + s->sh_offset, elf + s->sh_offset + s->sh_size);
        for (const Elf64_Shdr *shared = first; shared < end; shared++) {
            const char *owner = after(".nv.shared.", names + shared->sh_name);
            if (owner && !strcmp(owner, name) && shared->sh_size > reserved)
                kernel->static_shared_bytes = (int)(shared->sh_size - reserved);
        }
    }
    return CUDA_SUCCESS;
}

CUresult fake_read_fatbin(const uint8_t *fatbin, struct CUlib_st *library) {
    REQUIRE(CUDA_ERROR_INVALID_IMAGE,
            (uintptr_t)fatbin % 8 == 0 && number_at(fatbin, 4) == FATBIN_MAGIC);
    const uint8_t *at = fatbin + number_at(fatbin + 6, 2), *end = at + number_at(fatbin + 8, 8);
    const uint8_t *elf = NULL; /* the one for sm_90a, or else for sm_80, or else the first */
    unsigned reserved = 0;
    for (; at < end; at += number_at(at + 4, 4) + number_at(at + 8, 8)) {
        int capability = (int)number_at(at + 28, 4);
        bool hopper = capability == 90 && number_at(at + 40, 8) & ARCH_SPECIFIC;
        library->has_ptx |= number_at(at, 2) == ENTRY_PTX && capability == 80;
        if (number_at(at, 2) != ENTRY_ELF)
            continue;
        if (hopper || (capability == 80 && !library->hopper) || !elf) {
            elf = at + number_at(at + 4, 4);
            reserved = capability >= 90 ? RESERVED_SHARED_BYTES : 0;
        }
        library->hopper |= hopper;
        VALUE(library->code_count < (int)(sizeof library->codes / sizeof *library->codes));
        if (!hopper)
            library->codes[library->code_count++] = capability;
    }
    return elf ? read_elf(elf, reserved, library)
               : fake_break(CUDA_ERROR_NO_BINARY_FOR_GPU, "the fatbin has machine code");
}
