/* Values are compared where the reference has them; bits and guards are compared everywhere. */
#include "verify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "gpu.h"
#include "watchdog.h"

/* NaN, then a large finite number: a maximum can swallow the first, but not the second. */
enum { FIRST_POISON = NAN_BYTE, SECOND_POISON = 0x7B };
enum { SHOWN = 6 };

bool verify_status(tlf_status status, Verdict *verdict) {
    if (status == TLF_DRIVER_ERROR)
        fatal(EXIT_DEVICE, "%s: %s", tlf_status_name(status), tlf_last_error());
    if (status != TLF_OK)
        text_add(&verdict->report, "%s: %s\n", tlf_status_name(status), tlf_last_error());
    return status == TLF_OK;
}

void print_findings(const Verdict *verdict, const char *repeat) {
    for (const char *line = verdict->report.data; *line; line += *line == '\n') {
        int length = (int)strcspn(line, "\n");
        printf("    %.*s\n", length, line);
        line += length;
    }
    if (verdict->report.length && *repeat)
        printf("    repeat with: %s\n", repeat);
}

static void add_element_name(Text *text, const Array *array, const int64_t *index) {
    text_add(text, "%s[", array->name);
    for (int dim = array->squeezed; dim < array->host.ndim; dim++)
        text_add(text, "%s%" PRId64, dim > array->squeezed ? ", " : "", index[dim]);
    text_add(text, "]");
}

/* An element is right if this is at most 1. */
static double error_share(double got, double want, double tolerance, int dtype) {
    if (got == want || tolerance < 0 || (isnan(got) && isnan(want)))
        return 0;
    bool may_overflow = isfinite(want) && fabs(want) + tolerance > largest_finite(dtype);
    if (isinf(got) && may_overflow && (got > 0) == (want > 0))
        return 0;
    double share = fabs(got - want) / tolerance;
    return isnan(share) ? INFINITY : share;
}

/* Counts a row's wrong elements, and describes the first `shown` of them. */
static int64_t compare_row(const Expectation *e, int64_t row, double *worst, int64_t shown,
                           Text *report) {
    const tlf_tensor *view = &e->array->host;
    int64_t index[TLF_MAX_DIMS], wrong = 0, last = view->ndim - 1;
    int64_t step = view->strides[last] * dtype_size(view->dtype);
    view_unravel(view, e->first[row], index);
    const char *start = view_at(view, index);
    for (int64_t col = 0; col < e->cols; col++, index[last]++) {
        double want = e->want[row * e->cols + col], tolerance = e->tolerance[row * e->cols + col];
        double got = load_element(start + col * step, view->dtype);
        double share = error_share(got, want, tolerance, view->dtype);
        if (share > *worst)
            *worst = share;
        if (share > 1 && wrong++ < shown) {
            add_element_name(report, e->array, index);
            text_add(report, ": got %.8g, want %.8g within %.2g\n", got, want, tolerance);
        }
    }
    return wrong;
}

static void compare(const Expectation *e, Verdict *verdict) {
    int64_t rows = e->cols ? e->rows : 0, wrong = 0, wrong_rows = 0;
    double worst = verdict->worst;
#pragma omp parallel for reduction(+ : wrong, wrong_rows) reduction(max : worst)                   \
    if (rows * e->cols > PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < rows; row++) {
        int64_t count = compare_row(e, row, &worst, 0, NULL);
        wrong += count;
        wrong_rows += count > 0;
    }
    verdict->worst = worst;
    if (!wrong)
        return;
    text_add(&verdict->report,
             "%s: %" PRId64 " of %" PRId64 " checked elements are wrong, in %" PRId64 " of %" PRId64
             " rows\n",
             e->array->name, wrong, rows * e->cols, wrong_rows, rows);
    /* Two per row, so that the report shows a pattern along both directions. */
    for (int64_t row = 0, shown = 0; row < rows && shown < SHOWN; row++)
        shown += min64(2, compare_row(e, row, &worst, 2, &verdict->report));
}

static bool fetch(Job *job, int set, Verdict *verdict) {
    watchdog_arm();
    bool finished = !job->op->finish || verify_status(job->op->finish(job, set), verdict);
    job_download(job, set);
    watchdog_disarm();
    return finished;
}

static void compare_in(Job *job, int precision, Verdict *verdict) {
    job_set_precision(job, precision);
    for (int i = 0; i < job->expectation_count; i++)
        if (job->expectations[i].precision == precision)
            compare(&job->expectations[i], verdict);
}

/* A query speaks of a call that has its workspace. Without it, FP8 may give way to exact. */
void verify_values(Job *job, int set, Verdict *verdict) {
    if (!fetch(job, set, verdict))
        return;
    int precision = job_planned_precision(job);
    if (precision == TLF_FP8 && !job->exec.workspace) {
        Verdict exact = {0};
        compare_in(job, TLF_EXACT, &exact);
        precision = exact.report.length ? TLF_FP8 : TLF_EXACT;
    }
    compare_in(job, precision, verdict);
}

static int64_t count_changed(const void *memory, int64_t bytes, int poison) {
    int64_t changed = 0;
#pragma omp parallel for reduction(+ : changed) if (bytes > 16 * PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < bytes; i++)
        changed += ((const uint8_t *)memory)[i] != poison;
    return changed;
}

static void verify_workspace_guards(const Job *job, int poison, Verdict *verdict) {
    char *workspace = job->exec.workspace;
    int64_t guard = job->workspace_guard;
    if (!workspace)
        return;
    char *copy = allocate(2 * (size_t)guard);
    device_read(copy, workspace - guard, (size_t)guard);
    device_read(copy + guard, workspace + job->exec.workspace_bytes, (size_t)guard);
    int64_t before = count_changed(copy, guard, poison);
    int64_t after = count_changed(copy + guard, guard, poison);
    if (before || after)
        text_add(&verdict->report,
                 "workspace: %" PRId64 " bytes before it and %" PRId64 " after it were written\n",
                 before, after);
    free(copy);
}

/* One byte per byte of an output's buffer: 1 where the call must write. */
static uint8_t *map_written_bytes(const Array *array) {
    uint8_t *map = allocate_zeros((size_t)array->bytes, 1);
    tlf_tensor view = array->host;
    view.data = map + array->lead;
    if (array->written_dim == BY_SLOT) {
        for (int64_t i = 0, rows = view.shape[1]; i < view.shape[0] * rows; i++)
            if (array->written[i])
                view_fill_bytes(view_select(view_select(view, i / rows), i % rows), 1);
        return map;
    }
    view_fill_bytes(view, 1);
    for (int64_t i = 0; array->written && i < view.shape[array->written_dim]; i++) {
        if (!array->written[i])
            view_fill_bytes(view_slice(view, array->written_dim, i, i + 1), 0);
    }
    return map;
}

typedef enum { BYTE_FINE, BYTE_STRAY, BYTE_MISSED, BYTE_UNSTABLE } ByteFault;

static inline ByteFault byte_fault(bool written, uint8_t first, uint8_t second) {
    bool untouched = (first == FIRST_POISON) & (second == SECOND_POISON);
    if (!written)
        return untouched ? BYTE_FINE : BYTE_STRAY;
    return first == second ? BYTE_FINE : untouched ? BYTE_MISSED : BYTE_UNSTABLE;
}

static bool any_byte_fault(const uint8_t *map, const uint8_t *first, const uint8_t *second,
                           int64_t bytes) {
    uint8_t any = 0;
#pragma omp parallel for reduction(| : any) if (bytes > 16 * PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < bytes; i++) {
        uint8_t inside = (uint8_t)-map[i];
        uint8_t touched = (first[i] ^ FIRST_POISON) | (second[i] ^ SECOND_POISON);
        any |= (inside & (first[i] ^ second[i])) | (~inside & touched);
    }
    return any;
}

/* Names the element at a byte of the buffer. In a gap, an index comes out past its size. */
static void add_byte_name(Text *text, const Array *array, int64_t byte) {
    const tlf_tensor *view = &array->host;
    if (byte < array->lead) {
        text_add(text, "%" PRId64 " bytes before the start", array->lead - byte);
        return;
    }
    int64_t index[TLF_MAX_DIMS] = {0}, rest = (byte - array->lead) / dtype_size(view->dtype);
    while (rest) {
        int widest = -1;
        for (int dim = view->ndim - 1; dim >= 0; dim--) {
            if (view->strides[dim] <= rest && (view->shape[dim] > 1 || view->strides[dim] == 1) &&
                (widest < 0 || view->strides[dim] > view->strides[widest]))
                widest = dim;
        }
        if (widest < 0)
            break;
        index[widest] = rest / view->strides[widest];
        rest %= view->strides[widest];
    }
    add_element_name(text, array, index);
}

static void report_byte_faults(const Array *array, const uint8_t *map, const uint8_t *first,
                               Text *report) {
    static const char *const meanings[] = {[BYTE_STRAY] = "outside the result were written",
                                           [BYTE_MISSED] = "were never written",
                                           [BYTE_UNSTABLE] = "differ between two runs"};
    int64_t counts[COUNT(meanings)] = {0}, earliest[COUNT(meanings)] = {0};
    for (int64_t i = array->bytes - 1; i >= 0; i--) {
        ByteFault fault = byte_fault(map[i], first[i], (uint8_t)array->buffer[i]);
        counts[fault]++;
        earliest[fault] = i;
    }
    for (int fault = BYTE_STRAY; fault <= BYTE_UNSTABLE; fault++) {
        if (!counts[fault])
            continue;
        text_add(report, "%s: %" PRId64 " bytes %s, the first at ", array->name, counts[fault],
                 meanings[fault]);
        add_byte_name(report, array, earliest[fault]);
        text_add(report, "\n");
    }
}

static void verify_bytes(const Array *array, const uint8_t *first, Verdict *verdict) {
    uint8_t *map = map_written_bytes(array);
    if (any_byte_fault(map, first, (const uint8_t *)array->buffer, array->bytes))
        report_byte_faults(array, map, first, &verdict->report);
    free(map);
}

static bool run_over(Job *job, int poison, Verdict *verdict) {
    watchdog_arm();
    job_poison(job, poison);
    bool ran = verify_status(job->op->run(job, 0), verdict);
    device_wait();
    watchdog_disarm();
    verify_workspace_guards(job, poison, verdict);
    return ran;
}

void verify_runs(Job *job, Verdict *verdict) {
    if (!run_over(job, FIRST_POISON, verdict))
        return;
    verify_values(job, 0, verdict);

    uint8_t *first[MAX_ARRAYS] = {0};
    for (int i = 0; i < job->array_count; i++) {
        size_t bytes = (size_t)job->arrays[i].bytes;
        if (job->arrays[i].role == ROLE_OUTPUT)
            first[i] = memcpy(allocate(bytes), job->arrays[i].buffer, bytes);
    }
    bool ran = run_over(job, SECOND_POISON, verdict) && fetch(job, 0, verdict);
    for (int i = 0; i < job->array_count; i++) {
        if (ran && first[i])
            verify_bytes(&job->arrays[i], first[i], verdict);
        free(first[i]);
    }
}

void verify_one_run(Job *job, Verdict *verdict) {
    if (verify_status(job->op->run(job, 0), verdict))
        verify_values(job, 0, verdict);
}

void verify_early_close(Job *job, Verdict *verdict) {
    watchdog_arm();
    job_poison(job, FIRST_POISON);
    gpu_stall();
    if (!verify_status(job->op->run(job, 0), verdict))
        return;
    job->op->close(job);
    if (!gpu_is_idle())
        text_add(&verdict->report, "a plan was freed before its last launch had run\n");
    verify_values(job, 0, verdict);
}

/* Makes the call over poisoned outputs, and with no workspace. The caller closes the job. */
static tlf_status attempt(Job *job) {
    job_poison(job, FIRST_POISON);
    tlf_status status = job_open(job, 0, 0);
    return status == TLF_OK ? job->op->run(job, 0) : status;
}

static void verify_refused(Job *job, tlf_status status, const char *cause, Verdict *verdict) {
    if (status != TLF_INVALID_ARGUMENT || !strstr(tlf_last_error(), cause))
        text_add(&verdict->report, "expected an invalid argument naming '%s'; got %s: %s\n", cause,
                 tlf_status_name(status), status == TLF_OK ? "" : tlf_last_error());
    job_download(job, 0);
    for (const Array *array = job->arrays; array < job->arrays + job->array_count; array++) {
        if (array->role == ROLE_OUTPUT && count_changed(array->buffer, array->bytes, FIRST_POISON))
            text_add(&verdict->report, "%s: written by a call that must be refused\n", array->name);
    }
}

void verify_refusal(Job *job, Verdict *verdict) {
    verify_refused(job, attempt(job), job->refusal, verdict);
    job_close(job);
}

void verify_without_workspace(Job *job, Verdict *verdict) {
    bool has_choices = job->exec.variant && strchr(job->exec.variant, ',');
    watchdog_arm();
    tlf_status status = attempt(job);
    if (status == TLF_INVALID_ARGUMENT && (job->without_workspace != MUST_RUN || has_choices))
        verify_refused(job, status, "exec.workspace", verdict);
    else if (verify_status(status, verdict))
        verify_runs(job, verdict);
    job_close(job);
    if (verdict->report.length)
        text_add(&verdict->report, "that was without a workspace; with one, the call is right\n");
}
