#include "core/family.h"

#include <stdlib.h>
#include <string.h>

const tlf_family tlf_families[TLF_FAMILY_COUNT] = {
#define X(name, target, lowest, highest, kib, cluster, early, tried, fallback, ...)                \
    {#name, lowest, highest, TLF_SHARED_BYTES_##name, cluster, early, tried, TLF_FAMILY_##fallback},
    TLF_FAMILIES(X, )
#undef X
};

tlf_status tlf_choose_family(int compute_capability, tlf_family_id *family, uint64_t *by_name) {
    const char *forced = getenv("TILEFISH_ARCH");
    forced = forced && *forced ? forced : NULL;
    *by_name = 0;
    for (*family = 0; *family < TLF_FAMILY_COUNT; ++*family) {
        const tlf_family *f = &tlf_families[*family];
        if (forced && strcmp(forced, f->name) != 0)
            continue;
        bool fits = compute_capability >= f->lowest && compute_capability <= f->highest;
        if (fits && (f->tried || forced))
            return TLF_OK;
        *by_name |= (uint64_t)fits << *family;
        if (forced)
            return TLF_REFUSE("TILEFISH_ARCH is %s, which needs compute capability %d.%d; this GPU "
                              "has %d.%d",
                              forced, f->lowest / 10, f->lowest % 10, compute_capability / 10,
                              compute_capability % 10);
    }
#define X(name, ...) #name ", "
    return TLF_INVALID("TILEFISH_ARCH is \"%.99s\"; expected " TLF_FAMILIES(X, ) "or nothing",
                       forced ? forced : "");
#undef X
}

bool tlf_family_runs(tlf_family_id own, uint64_t by_name, tlf_family_id kernels) {
    while (own != kernels && own != TLF_PORTABLE)
        own = tlf_families[own].fallback;
    return own == kernels || by_name >> kernels & 1;
}
