#include "driver/harness.h"

#include "core/status.h"

#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RETURNED_FALSE = 40, RETURNED_TRUE = 41 };

bool in_new_process(bool (*body)(const void *argument), const void *argument) {
    (void)fflush(NULL);
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        /* Otherwise a failed child would go on to the parent's next test. */
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        fake.is_device_memory = arena_holds;
        start_on(TLF_CUDA);
        bool result = body(argument);
        if (fake.broken)
            fail_at(HERE, "the driver requires: %s", fake.broken);
        _exit(result ? RETURNED_TRUE : RETURNED_FALSE);
    }
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    if (!WIFEXITED(status) ||
        (WEXITSTATUS(status) != RETURNED_TRUE && WEXITSTATUS(status) != RETURNED_FALSE))
        fail_at(HERE, "the test's process failed, with wait status %#x", status);
    return WEXITSTATUS(status) == RETURNED_TRUE;
}

tlf_status run(call *c) {
    tlf_call_info info;
    TLF_TRY(provide_workspace(c, &info));
    tlf_status status = submit(c);
    if (fake.broken)
        fail_at(HERE, "%s\n  the driver requires: %s", tlf_last_error(), fake.broken);
    return status;
}

tlf_status pair(tlf_bsr *a, tlf_bsr *b, const char *variant, tlf_bsr_product **product) {
    tlf_bsr_product_create_args args = {sizeof args, current_exec(), a, b};
    args.exec.variant = variant;
    return tlf_bsr_product_create(&args, product);
}

tlf_bsr_product_matmul_args matmul_of(const tlf_bsr_product *product, tlf_tensor out,
                                      tlf_call_info *info) {
    tlf_bsr_product_matmul_args args = {sizeof args, current_exec(), product, out};
    *info = (tlf_call_info){.struct_size = sizeof *info};
    SUCCEEDS(tlf_bsr_product_matmul_query(&args, info));
    args.exec.workspace_bytes = info->workspace_bytes;
    args.exec.workspace = info->workspace_bytes ? take(info->workspace_bytes) : NULL;
    return args;
}

int memory_calls(void) {
    return fake.allocations + fake.frees + fake.copies + fake.waits;
}

CUcontext enter_device(int device) {
    CUcontext context = NULL;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, device) && !cuCtxPushCurrent(context));
    return context;
}

/* The image's one ELF file follows the fatbin's header and its own. */
bool image_holds(const tlf_kernel *kernel, opcode wanted) {
    const uint8_t *elf = kernel->image->fatbin;
    elf += ((const uint16_t *)elf)[3];
    elf += ((const uint32_t *)elf)[1];
    CHECK(!memcmp(elf, ELFMAG, SELFMAG));
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(elf + header->e_shoff);
    for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++)
        for (size_t at = 0; s->sh_flags & SHF_EXECINSTR && at < s->sh_size; at += 16)
            if ((*(const uint64_t *)(elf + s->sh_offset + at) & wanted.mask) == wanted.bits)
                return true;
    return false;
}
