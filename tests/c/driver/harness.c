#include "driver/harness.h"

#include "core/status.h"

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
