#include "planning.h"

#include "core/tensor.h"

#include <stdio.h>

void begin_planning(const uint8_t *data, size_t bytes) {
    draw_from(data, bytes);
    start_on(TLF_CUDA);
    (one_in(3) ? make_up_portable_gpu : make_up_gpu)();
    recorded.count = 0;
}

const char *draw_variant(tlf_operator op, const char *const *keys) {
    static char name[256];
    tlf_variant_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_variant_get(op, (int)between(0, tlf_variant_count(op) - 1), 0, &info));
    int used = snprintf(name, sizeof name, "%s", info.name);
    for (; *keys; keys++)
        if (one_in(4))
            used += snprintf(name + used, sizeof name - (size_t)used, ",%s=%d", *keys,
                             (int)up_to(1024));
    return name;
}

int64_t any_number(void) {
    return up_to(INT64_MAX / 2) * (one_in(2) ? -1 : 1) - 1;
}

tlf_status run_as_queried(call *c, const tlf_tensor *out) {
    tlf_call_info info;
    tlf_status promised = provide_workspace(c, &info);
    bool bare = one_in(4);
    if (bare)
        c->exec.workspace = NULL;
    tlf_status status = submit(c);
    if (status != promised) {
        CHECK(bare && info.workspace_bytes > 0);
        FAILS(status, TLF_INVALID_ARGUMENT, "exec.workspace");
    }
    CHECK((recorded.count > 0) == (status == TLF_OK && tlf_elements(out) > 0));
    return promised;
}
