/* Sharing a merge among a GPU's threads, and launching it. */
#include "attention/merge.h"
#include "cuda/launch.h"

#include <string.h>

enum {
    /* Under this many threads a merge is bound by latency, so more lanes share each cell. */
    BUSY_THREADS = 1 << 16,
    MAX_LANE_BITS = 5,
    MAX_BLOCKS = 4096
};

extern tlf_image tlf_image_attention_merge;

static tlf_kernel merge_kernel = {.image = &tlf_image_attention_merge, .name = "tlf_merge_parts"};

/* A lane keeps two parts or more, since a second load costs less than a round of shuffles. */
static int lane_bits_for(int64_t cells, int parts) {
    int bits = 0;
    while (bits < MAX_LANE_BITS && (4 << bits) <= parts && (cells << bits) < BUSY_THREADS)
        bits++;
    return bits;
}

tlf_status tlf_merge_launch(const tlf_merge_problem *problem, const tlf_cuda_scope *scope) {
    const int64_t *shape = problem->out.shape, count = tlf_elements(&problem->out) / TLF_MERGE_DIMS;
    tlf_merge_params p = {.result = tlf_merge_part_of(&problem->out, &problem->lse),
                          .cells = tlf_make_cells(shape[1], shape[2], shape[3] / TLF_MERGE_DIMS),
                          .count = count,
                          .lane_bits = lane_bits_for(count, problem->count),
                          .part_count = problem->count,
                          .dtype = problem->out.dtype};
    memcpy(p.parts, problem->parts, sizeof p.parts);
    int blocks = (int)tlf_min(tlf_ceil_div(count << p.lane_bits, TLF_MERGE_THREADS), MAX_BLOCKS);
    return tlf_cuda_launch(scope, &merge_kernel, (tlf_grid){.blocks = blocks, TLF_MERGE_THREADS},
                           &p);
}
