/* Sharing a merge among a GPU's threads, and launching it. */
#include "attention/merge.h"
#include "cuda/launch.h"

#include <string.h>

enum {
    /* Under this many threads a merge is bound by latency, so more lanes share each cell. */
    BUSY_THREADS = 1 << 16,
    MAX_LANE_BITS = 5,
    MAX_BLOCKS = 4096,
    /* A long sequence in a large packed batch still gets this many thread blocks. */
    MIN_SLICE_LIMIT = 8
};

extern tlf_image tlf_image_attention_merge;

static tlf_kernel merge_kernel = {.image = &tlf_image_attention_merge, .name = "tlf_merge_parts"};
static tlf_kernel join_kernel = {.image = &tlf_image_attention_merge, .name = "tlf_join_splits"};

/* A lane keeps two parts or more, since a second load costs less than a round of shuffles. */
static int lane_bits_for(int64_t cells, int parts) {
    int bits = 0;
    while (bits < MAX_LANE_BITS && (4 << bits) <= parts && (cells << bits) < BUSY_THREADS)
        bits++;
    return bits;
}

static tlf_merge_target target_of(const tlf_tensor *out, const tlf_tensor *lse, tlf_batch batch,
                                  int parts) {
    tlf_merge_target target = {
        .result = tlf_merge_part_of(out, lse),
        .batch = batch,
        .cells = tlf_make_cells(batch.max_queries, out->shape[2], out->shape[3] / TLF_MERGE_DIMS),
        .lane_bits = lane_bits_for(tlf_elements(out) / TLF_MERGE_DIMS, parts),
        .parts = parts,
        .dtype = out->dtype};
    int64_t wanted = tlf_ceil_div(target.cells.count << target.lane_bits, TLF_MERGE_THREADS);
    int64_t limit = tlf_max(MAX_BLOCKS / batch.size, MIN_SLICE_LIMIT);
    /* The kernel numbers the slices of the whole batch in 31 bits. */
    limit = tlf_min(limit, TLF_MAX_EXTENT / batch.size);
    target.slices = tlf_make_divisor(tlf_clamp(wanted, 1, limit));
    return target;
}

static tlf_grid grid_of(const tlf_merge_target *target) {
    int64_t slices = (int64_t)target->batch.size * target->slices.value;
    return (tlf_grid){.blocks = (int)tlf_min(slices, MAX_BLOCKS), .threads = TLF_MERGE_THREADS};
}

tlf_status tlf_merge_launch(const tlf_merge_problem *problem, const tlf_cuda_scope *scope) {
    tlf_batch batch = {.size = (int32_t)problem->out.shape[0],
                       .max_queries = (int32_t)problem->out.shape[1]};
    tlf_merge_params params = {.target =
                                   target_of(&problem->out, &problem->lse, batch, problem->count)};
    memcpy(params.parts, problem->parts, sizeof params.parts);
    return tlf_cuda_launch(scope, &merge_kernel, grid_of(&params.target), &params);
}

tlf_status tlf_attention_prepare_join(const tlf_cuda_scope *scope) {
    return tlf_cuda_prepare(scope, &join_kernel, (tlf_grid){.threads = TLF_MERGE_THREADS});
}

tlf_status tlf_attention_join_splits(const tlf_attention_problem *problem, int splits,
                                     const float *outs, const float *lses,
                                     const tlf_cuda_scope *scope) {
    int64_t heads = problem->heads, dim = problem->dim, entry = problem->out.shape[1] * heads;
    int64_t part = problem->out.shape[0] * entry;
    int64_t batch_stride = problem->batch.cu_seqlens_q ? 0 : entry;
    tlf_join_params params = {.target =
                                  target_of(&problem->out, &problem->lse, problem->batch, splits),
                              .first = {{(void *)outs, batch_stride * dim, heads * dim, dim},
                                        {(void *)lses, batch_stride, heads, 1}},
                              .out_part_stride = part * dim,
                              .lse_part_stride = part};
    return tlf_cuda_launch(scope, &join_kernel, grid_of(&params.target), &params);
}
