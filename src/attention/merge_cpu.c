/* The merge on the CPU, one head of one row at a time. */
#include "attention/merge.h"
#include "core/formats.h"

#include <math.h>

/* Fewer heads than this take less time than waking the threads. */
enum { MIN_THREADED_HEADS = 64 };

static void merge_head(const tlf_merge_problem *p, const tlf_merge_part *result, int32_t b,
                       int32_t row, int32_t head) {
    int dim = (int)p->out.shape[3];
    float lses[TLF_MAX_MERGE_PARTS], top = -INFINITY;
    for (int i = 0; i < p->count; i++) {
        const tlf_merge_view *lse = &p->parts[i].lse;
        lses[i] = ((const float *)lse->data)[tlf_merge_offset(lse, b, row, head)];
        top = lses[i] > top ? lses[i] : top;
    }
    float sums[TLF_MAX_HEAD_DIM] = {0}, total = 0;
    for (int i = 0; i < p->count; i++) {
        if (lses[i] == -INFINITY)
            continue;
        const tlf_merge_view *out = &p->parts[i].out;
        int64_t from = tlf_merge_offset(out, b, row, head);
        float weight = expf(lses[i] - top);
        total += weight;
        for (int d = 0; d < dim; d++)
            sums[d] += weight * tlf_load_element(out->data, p->out.dtype, from + d);
    }
    float inverse = total == 0 ? 0 : 1 / total;
    int64_t to = tlf_merge_offset(&result->out, b, row, head);
    for (int d = 0; d < dim; d++)
        tlf_store_element(result->out.data, p->out.dtype, to + d, sums[d] * inverse);
    if (result->lse.data)
        ((float *)result->lse.data)[tlf_merge_offset(&result->lse, b, row, head)] =
            total == 0 ? -INFINITY : top + logf(total);
}

void tlf_merge_cpu(const tlf_merge_problem *problem, int threads) {
    const int64_t *shape = problem->out.shape;
    tlf_merge_part result = tlf_merge_part_of(&problem->out, &problem->lse);
    tlf_cells heads = tlf_make_cells(shape[0], shape[1], shape[2]);
#pragma omp parallel for num_threads(threads) if (heads.count >= MIN_THREADED_HEADS)
    for (int64_t i = 0; i < heads.count; i++) {
        tlf_cell cell = tlf_cell_at(&heads, i);
        merge_head(problem, &result, cell.layer, cell.row, cell.column);
    }
}
