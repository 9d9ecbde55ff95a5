/* A planned matrix's life: choosing its format, placing it on its device, and filling it. */
#include "bsr/matrix.h"

#include "bsr/cpu.h"
#include "bsr/launch.h"

#include <stdlib.h>

enum { PIECES, BANDS, STEPS, STACKED_BANDS, STACKED_STEPS, STARTS, SOURCES, COLUMNS, PARTS };

/* What a copy of a matrix is made from. It must outlive the uploads. */
typedef struct draft {
    const tlf_bsr_pattern *given;
    tlf_bsr_layout own, stacked;
} draft;

static tlf_bsr_part bands_part(const tlf_bsr_layout *layout) {
    return (tlf_bsr_part){.from = layout->bands,
                          .bytes = layout->counts.bands * (int64_t)sizeof(tlf_bsr_band)};
}

static tlf_bsr_part steps_part(const tlf_bsr_layout *layout) {
    int64_t count = layout->steps ? layout->counts.steps + TLF_BSR_SPARE_STEPS : 0;
    return (tlf_bsr_part){.from = layout->steps, .bytes = count * (int64_t)sizeof(tlf_bsr_step)};
}

static tlf_status place(const draft *d, void *stream, tlf_bsr *a) {
    const tlf_bsr_pattern *given = d->given;
    int64_t entries = tlf_bsr_entries(given);
    tlf_bsr_part parts[PARTS] = {
        [PIECES] = {.bytes = d->own.counts.pieces * a->own.format.height * TLF_BSR_SLICE * 2},
        [BANDS] = bands_part(&d->own),
        [STEPS] = steps_part(&d->own),
        [STACKED_BANDS] = bands_part(&d->stacked),
        [STACKED_STEPS] = steps_part(&d->stacked),
        [STARTS] = {.from = given->starts,
                    .bytes = (given->block_rows + 1) * (int64_t)sizeof(int64_t)},
        [SOURCES] = {.from = given->sources, .bytes = entries * (int64_t)sizeof(int64_t)},
        [COLUMNS] = {.from = given->columns, .bytes = entries * (int64_t)sizeof(int32_t)}};
    TLF_TRY(tlf_bsr_place(a->gpu, stream, parts, PARTS, &a->storage));
    a->pieces = parts[PIECES].placed;
    a->own =
        (tlf_bsr_listing){a->own.format, d->own.counts, parts[BANDS].placed, parts[STEPS].placed};
    if (a->stacked.format.stack)
        a->stacked = (tlf_bsr_listing){a->stacked.format, d->stacked.counts,
                                       parts[STACKED_BANDS].placed, parts[STACKED_STEPS].placed};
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
                            .height = a->own.format.height,
                            .step_count = (int32_t)a->own.counts.steps,
                            .steps = a->own.steps,
                            .pieces = a->pieces};
}

static tlf_status fill(const tlf_bsr *a, const tlf_tensor *values, const tlf_exec *exec) {
    if (!a->own.counts.steps)
        return TLF_OK;
    tlf_bsr_gather gather = tlf_bsr_gather_of(a, values);
    if (!a->gpu)
        return tlf_bsr_cpu_gather(&gather, exec->threads);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(a->gpu, exec->stream, &scope));
    return tlf_cuda_leave(&scope, tlf_bsr_launch_gather(&gather, &scope));
}

static tlf_status store(const tlf_bsr_create_args *args, const tlf_call *call, draft *d,
                        tlf_bsr *a) {
    TLF_TRY(tlf_bsr_lay_out(d->given, a->own.format, &d->own));
    if (a->stacked.format.stack) {
        TLF_TRY(tlf_bsr_lay_out(d->given, a->stacked.format, &d->stacked));
        TLF_TRY(tlf_bsr_share_pieces(&d->stacked, a->own.format.height, &d->own));
    }
    TLF_TRY(place(d, call->exec.stream, a));
    TLF_TRY(fill(a, &args->values, &call->exec));
    return tlf_bsr_synchronize(a->gpu, call->exec.stream);
}

static tlf_status build_copy(const tlf_bsr_create_args *args, const tlf_call *call,
                             const tlf_bsr_pattern *given, tlf_bsr_formats formats, tlf_bsr *a) {
    *a = (tlf_bsr){.owners = 1,
                   .gpu = call->gpu,
                   .bound = call->exec.variant ? call->choice : (tlf_choice){0},
                   .rows = args->rows,
                   .cols = args->cols,
                   .dtype = args->values.dtype,
                   .own.format = formats.own,
                   .stacked.format = formats.stacked,
                   .merged = formats.merged};
    memcpy(a->values_shape, args->values.shape, sizeof a->values_shape);
    draft d = {.given = given};
    tlf_status status = store(args, call, &d, a);
    a->host_steps = d.own.steps;
    d.own.steps = NULL;
    tlf_bsr_layout_free(&d.own);
    tlf_bsr_layout_free(&d.stacked);
    return status;
}

/* No format stores fewer. Counting a format's own takes time and memory for each piece. */
static int64_t fewest_pieces(const tlf_bsr_pattern *p) {
    int64_t elements = 0;
    for (int64_t row = 0; row < p->block_rows; row++)
        for (int64_t i = p->starts[row]; i < p->starts[row + 1]; i++)
            if (i == p->starts[row] || p->columns[i] != p->columns[i - 1])
                elements += tlf_min(p->height, p->rows - row * p->height) *
                            tlf_min(p->width, p->cols - p->columns[i] * p->width);
    return elements / TLF_BSR_MAX_BAND_ROWS / TLF_BSR_SLICE;
}

static tlf_status build(const tlf_bsr_create_args *args, const tlf_call *call,
                        tlf_bsr_pattern *given, tlf_bsr *a) {
    TLF_TRY(tlf_bsr_pattern_read(args, given));
    TLF_TRY(
        tlf_check_extent("the least number of stored pieces of 16 columns", fewest_pieces(given)));
    tlf_bsr_formats formats[2] = {{.own = tlf_bsr_plain_format(given)}};
    if (call->gpu)
        TLF_TRY(tlf_bsr_choose_formats(given, call->gpu, call->choice, args, formats));
    TLF_TRY(build_copy(args, call, given, formats[0], a));
    if (!formats[1].own.stack)
        return TLF_OK;
    a->narrow = tlf_bsr_array(1, sizeof *a);
    return a->narrow ? build_copy(args, call, given, formats[1], a->narrow) : TLF_OUT_OF_MEMORY;
}

tlf_status tlf_bsr_build(const tlf_bsr_create_args *args, const tlf_call *call, tlf_bsr *a) {
    tlf_bsr_pattern given = {0};
    tlf_status status = build(args, call, &given, a);
    tlf_bsr_pattern_free(&given);
    return status;
}

tlf_bsr *tlf_bsr_retain(tlf_bsr *a) {
    a->owners++;
    return a;
}

void tlf_bsr_destroy(tlf_bsr *plan) {
    while (plan && --plan->owners <= 0) {
        tlf_bsr *narrow = plan->narrow;
        tlf_bsr_unplace(plan->gpu, plan->storage);
        free(plan->host_steps);
        free(plan);
        plan = narrow;
    }
}
