/* A planned matrix's life: choosing its format, placing it on its device, and filling it. */
#include "bsr/matrix.h"

#include "bsr/cpu.h"
#include "bsr/launch.h"

#include <stdlib.h>

enum { PIECES, BANDS, STEPS, STARTS, SOURCES, COLUMNS, PARTS };

static tlf_status place(const tlf_bsr_pattern *given, const tlf_bsr_layout *layout, void *stream,
                        tlf_bsr *a) {
    tlf_bsr_counts counts = a->counts = layout->counts;
    int64_t entries = tlf_bsr_entries(given), step_count = counts.steps + TLF_BSR_SPARE_STEPS;
    tlf_bsr_part parts[PARTS] = {
        [PIECES] = {.bytes = counts.pieces * a->format.height * TLF_BSR_SLICE * 2},
        [BANDS] = {.from = layout->bands, .bytes = counts.bands * (int64_t)sizeof(tlf_bsr_band)},
        [STEPS] = {.from = layout->steps, .bytes = step_count * (int64_t)sizeof(tlf_bsr_step)},
        [STARTS] = {.from = given->starts,
                    .bytes = (given->block_rows + 1) * (int64_t)sizeof(int64_t)},
        [SOURCES] = {.from = given->sources, .bytes = entries * (int64_t)sizeof(int64_t)},
        [COLUMNS] = {.from = given->columns, .bytes = entries * (int64_t)sizeof(int32_t)}};
    TLF_TRY(tlf_bsr_place(a->gpu, stream, parts, PARTS, &a->storage));
    a->pieces = parts[PIECES].placed;
    a->bands = parts[BANDS].placed;
    a->steps = parts[STEPS].placed;
    a->starts = parts[STARTS].placed;
    a->sources = parts[SOURCES].placed;
    a->columns = parts[COLUMNS].placed;
    return TLF_OK;
}

tlf_bsr_gather tlf_bsr_gather_of(const tlf_bsr *a, const tlf_tensor *values) {
    return (tlf_bsr_gather){.starts = a->starts,
                            .columns = a->columns,
                            .sources = a->sources,
                            .rows = (int32_t)a->rows,
                            .cols = (int32_t)a->cols,
                            .block_height = (int32_t)values->shape[1],
                            .block_width = (int32_t)values->shape[2],
                            .values = values->data,
                            .block_stride = values->strides[0],
                            .row_stride = values->strides[1],
                            .col_stride = values->strides[2],
                            .dtype = a->dtype,
                            .height = a->format.height,
                            .step_count = (int32_t)a->counts.steps,
                            .steps = a->steps,
                            .pieces = a->pieces};
}

static tlf_status fill(const tlf_bsr *a, const tlf_tensor *values, const tlf_exec *exec) {
    if (!a->counts.steps)
        return TLF_OK;
    tlf_bsr_gather gather = tlf_bsr_gather_of(a, values);
    if (!a->gpu)
        return tlf_bsr_cpu_gather(&gather, exec->threads);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(a->gpu, exec->stream, &scope));
    return tlf_cuda_leave(&scope, tlf_bsr_launch_gather(&gather, &scope));
}

/* The caller frees `given` and `layout`, which must outlive the uploads. */
static tlf_status build(const tlf_bsr_create_args *args, const tlf_call *call,
                        tlf_bsr_pattern *given, tlf_bsr_layout *layout, tlf_bsr *a) {
    TLF_TRY(tlf_bsr_pattern_read(args, given));
    if (a->gpu)
        TLF_TRY(tlf_bsr_choose_format(given, a->gpu, a->bound, !args->no_merge, &a->format,
                                      &a->merged));
    else
        a->format = tlf_bsr_plain_format(given);
    TLF_TRY(tlf_bsr_lay_out(given, a->format, layout));
    TLF_TRY(place(given, layout, call->exec.stream, a));
    TLF_TRY(fill(a, &args->values, &call->exec));
    return tlf_bsr_synchronize(a->gpu, call->exec.stream);
}

tlf_status tlf_bsr_build(const tlf_bsr_create_args *args, const tlf_call *call, tlf_bsr *a) {
    a->owners = 1;
    a->gpu = call->gpu;
    a->bound = call->exec.variant ? call->choice : (tlf_choice){.variant = TLF_ANY_VARIANT};
    a->rows = args->rows;
    a->cols = args->cols;
    a->dtype = args->values.dtype;
    memcpy(a->values_shape, args->values.shape, sizeof a->values_shape);
    tlf_bsr_pattern given = {0};
    tlf_bsr_layout layout = {0};
    tlf_status status = build(args, call, &given, &layout, a);
    tlf_bsr_pattern_free(&given);
    a->host_steps = layout.steps;
    layout.steps = NULL;
    tlf_bsr_layout_free(&layout);
    return status;
}

tlf_bsr *tlf_bsr_retain(tlf_bsr *a) {
    a->owners++;
    return a;
}

void tlf_bsr_destroy(tlf_bsr *plan) {
    if (!plan || --plan->owners > 0)
        return;
    tlf_bsr_unplace(plan->gpu, plan->storage);
    free(plan->host_steps);
    free(plan);
}
