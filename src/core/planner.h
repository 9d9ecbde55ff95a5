/* The one loop that picks a variant: it filters, has the operator price each, and keeps the best.
 */
#ifndef TLF_CORE_PLANNER_H
#define TLF_CORE_PLANNER_H

#include "core/choice.h"
#include "core/gpu.h"
#include "core/integers.h"

enum { TLF_MAX_SHAPE_BYTES = 160 };

typedef struct tlf_search {
    const tlf_variants *variants;
    const tlf_gpu *gpu;
    tlf_choice request;
    int32_t dtype;
    unsigned needs; /* features */

    /* Offers each way of running the variant that the request allows, or refuses the request. It
     * reads only `shape` and the fields above. */
    tlf_status (*price)(struct tlf_search *search, const tlf_variant *variant);
    const void *shape;
    size_t shape_bytes; /* if not 0, these bytes say all, and the thread remembers the pick */

    tlf_choice best; /* has no variant if nothing was offered */
    double cost;
} tlf_search;

void tlf_offer(tlf_search *search, tlf_choice choice, double cost);

/* Sets `best`. A requested variant that lacks a feature or a choice is refused, by that one's name.
 * An open request takes from the first of the GPU's families that offers anything. */
tlf_status tlf_pick(tlf_search *search);

/* How many of a variant's blocks share an SM, if each has so much shared memory. */
static inline int tlf_blocks_per_sm(const tlf_gpu *gpu, const tlf_variant *v, int shared_bytes) {
    int fit = gpu->sm_shared_bytes / (shared_bytes + TLF_RESERVED_SHARED_BYTES);
    return (int)tlf_clamp(fit, 1, v->blocks_per_sm);
}

/* Adds a part to a workspace of `*used` bytes, in whole cache lines, and returns its offset. */
static inline size_t tlf_reserve(size_t *used, size_t bytes) {
    size_t at = *used;
    *used += (bytes + 127) / 128 * 128;
    return at;
}

#endif
