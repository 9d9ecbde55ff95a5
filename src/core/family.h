/* The families of GPU kernels. Each has a row here, and a folder of its name in every operator that
 * has kernels for it. The build reads the rows too. */
#ifndef TLF_CORE_FAMILY_H
#define TLF_CORE_FAMILY_H

#include "core/status.h"

#include <stdbool.h>

/* X(name, nvcc's target, lowest and highest compute capability, KiB of shared memory for a block,
 * largest cluster, whether kernels may start early, whether a real GPU has passed `tilefish check`,
 * the family to fall back on). A GPU takes the first row that fits. The last is portable, and falls
 * back on itself. An untried family runs only where it is named. */
#define TLF_FAMILIES(X, ...)                                                                       \
    X(sm90, 90a, 90, 90, 227, 8, true, TLF_TRIED, sm80, __VA_ARGS__)                               \
    X(sm100, 100f, 100, 103, 227, 1, false, TLF_UNTRIED, sm80, __VA_ARGS__)                        \
    X(sm120, 120f, 120, 121, 99, 1, false, TLF_UNTRIED, sm80, __VA_ARGS__)                         \
    X(sm80, 80, 80, 9999, 99, 1, false, TLF_TRIED, sm80, __VA_ARGS__)

enum { TLF_UNTRIED, TLF_TRIED };

typedef enum tlf_family_id {
#define X(name, ...) TLF_FAMILY_##name,
    TLF_FAMILIES(X, )
#undef X
        TLF_FAMILY_COUNT,
    TLF_PORTABLE = TLF_FAMILY_COUNT - 1
} tlf_family_id;

enum {
#define X(name, target, lowest, highest, kib, ...) TLF_SHARED_BYTES_##name = (kib) << 10,
    TLF_FAMILIES(X, )
#undef X
};

typedef struct tlf_family {
    const char *name;
    int lowest, highest; /* compute capabilities, where 90 is 9.0 */
    int shared_bytes;
    int largest_cluster;
    bool starts_early, tried;
    tlf_family_id fallback;
} tlf_family;

extern const tlf_family tlf_families[TLF_FAMILY_COUNT];

/* The family that planners choose from on a supported GPU, which TILEFISH_ARCH may force. `by_name`
 * gets a bit for each untried family that it passed over. */
tlf_status tlf_choose_family(int compute_capability, tlf_family_id *family, uint64_t *by_name);

/* Whether `kernels` is the chosen family, one that it falls back on, or one of `by_name`. */
bool tlf_family_runs(tlf_family_id own, uint64_t by_name, tlf_family_id kernels);

#endif
