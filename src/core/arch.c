#include "core/arch.h"

#include <stdlib.h>
#include <string.h>

tlf_status tlf_choose_arch(int compute_capability, int *arch) {
    const char *forced = getenv("TILEFISH_ARCH");
    *arch = compute_capability == 90 ? TLF_SM90 : TLF_SM80;
    if (!forced || !*forced)
        return TLF_OK;
    if (!strcmp(forced, "sm80"))
        *arch = TLF_SM80;
    else if (strcmp(forced, "sm90") != 0)
        return TLF_INVALID("TILEFISH_ARCH is \"%.99s\"; expected sm80, sm90 or nothing", forced);
    else if (*arch != TLF_SM90)
        return TLF_REFUSE("TILEFISH_ARCH is sm90, which needs compute capability 9.0; this GPU "
                          "has %d.%d",
                          compute_capability / 10, compute_capability % 10);
    return TLF_OK;
}

int tlf_arch_of(const char *variant) {
    return strncmp(variant, "sm90", 4) ? TLF_SM80 : TLF_SM90;
}

bool tlf_arch_runs(int arch, const char *variant) {
    return arch == TLF_SM90 || tlf_arch_of(variant) == TLF_SM80;
}

tlf_status tlf_check_arch(int arch, const char *variant) {
    return tlf_arch_runs(arch, variant)
               ? TLF_OK
               : TLF_REFUSE("variant %.99s needs a GPU of compute capability 9.0, without "
                            "TILEFISH_ARCH=sm80; expected an sm80 variant",
                            variant);
}
