/* The two families of GPU kernels. A variant's name begins with its family. */
#ifndef TLF_CORE_ARCH_H
#define TLF_CORE_ARCH_H

#include "core/status.h"

#include <stdbool.h>

enum {
    TLF_SM80 = 80, /* portable: for compute capability 8.0 or later */
    TLF_SM90 = 90  /* Hopper: for 9.0 exactly */
};

/* The family that planners choose from on such a GPU, which TILEFISH_ARCH may force. */
tlf_status tlf_choose_arch(int compute_capability, int *arch);

int tlf_arch_of(const char *variant);

/* By name, portable variants also run where the family is TLF_SM90. */
bool tlf_arch_runs(int arch, const char *variant);

/* Refuses a variant that does not run. */
tlf_status tlf_check_arch(int arch, const char *variant);

#endif
