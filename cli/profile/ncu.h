/* Runs this program again under Nsight Compute. */
#ifndef CLI_PROFILE_NCU_H
#define CLI_PROFILE_NCU_H

#include "options.h"
#include "profile/metrics.h"

/* The program that `given` names, or else the usual one. Complains, with the remedy, if none. */
bool ncu_find(const char *given, Text *path);

/* The kernels of one call. An empty variant is the library's choice. Complains on failure. */
bool ncu_profile(const char *ncu, const Case *c, const char *variant, const Options *options,
                 Kernels *kernels);

#endif
