/* The one loop that picks a variant: it filters, has the operator price each, and keeps the best.
 */
#ifndef TLF_CORE_PLANNER_H
#define TLF_CORE_PLANNER_H

#include "core/choice.h"
#include "core/gpu.h"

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

#endif
