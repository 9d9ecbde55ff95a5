/* A task is a group of bands times a strip of B's columns. It walks k in windows: the slices of B
 * that a window needs are packed once and serve every band of the group. Windows lie on a fixed
 * grid, so the bits do not depend on how the work is shared out. */
#include "bsr/cpu.h"

#include "cpu/tasks.h"

enum {
    STRIP = 128,
    GROUP_ROWS = 1024,
    WINDOW_SLICES = 16,
    WINDOW = WINDOW_SLICES * TLF_BSR_SLICE,
    TASKS_PER_THREAD = 4
};

typedef struct job {
    const tlf_bsr_problem *problem;
    const tlf_cpu_kernels *kernels;
    int64_t strips, group_bands;
    int64_t stride; /* of the packed B and of the sums */
} job;

typedef struct task {
    const job *job;
    const tlf_bsr_band *bands;
    int64_t band_count, column, columns;
    float *a, *b, *sums;
    unsigned packed;                          /* which slices of the window are in `b` */
    int32_t done[GROUP_ROWS / TLF_BSR_SLICE]; /* the slices that each band has used */
} task;

static void gather_step(const void *gather, int64_t index, void *scratch) {
    (void)scratch;
    tlf_bsr_gather_step(gather, index, 1, 0, 1);
}

tlf_status tlf_bsr_cpu_gather(const tlf_bsr_gather *gather, int threads) {
    return tlf_cpu_run_tasks(gather_step, gather, gather->step_count, threads, 0);
}

/* The k of a band's next slice. After its last, this is past the matrix. */
static int64_t next_k(const task *t, int64_t band) {
    const tlf_bsr *a = t->job->problem->a;
    int32_t step = t->done[band] / TLF_BSR_STEP_SLICES;
    if (step == t->bands[band].steps)
        return a->cols;
    return a->own.steps[t->bands[band].first_step + step].k[t->done[band] % TLF_BSR_STEP_SLICES];
}

static tlf_cpu_tile sums_of(const task *t, int64_t band) {
    const tlf_bsr *a = t->job->problem->a;
    return (tlf_cpu_tile){t->sums + band * a->own.format.height * t->job->stride,
                          tlf_min(a->own.format.height, a->rows - t->bands[band].row), t->columns,
                          t->job->stride};
}

static tlf_cpu_tile slice_of_b(task *t, int64_t k) {
    const tlf_bsr_problem *p = t->job->problem;
    tlf_cpu_tile tile = {t->b + k % WINDOW * t->job->stride, tlf_min(TLF_BSR_SLICE, p->a->cols - k),
                         t->columns, t->job->stride};
    unsigned bit = 1u << (k % WINDOW / TLF_BSR_SLICE);
    if (!(t->packed & bit)) {
        tlf_cpu_view from = tlf_bsr_view_at(&p->b, k, t->column);
        t->job->kernels->pack(&from, &tile);
        t->packed |= bit;
    }
    return tile;
}

/* Adds the band's pieces that start before `end`. The first to come replace the sums. */
static void multiply_band(task *t, int64_t band, int64_t end) {
    const tlf_bsr *a = t->job->problem->a;
    int64_t piece_size = (int64_t)a->own.format.height * TLF_BSR_SLICE;
    int64_t first = (int64_t)t->bands[band].first_step * TLF_BSR_STEP_SLICES + t->done[band];
    tlf_cpu_term terms[WINDOW_SLICES];
    tlf_cpu_product product = {terms, 0, TLF_BSR_SLICE, 1, t->job->stride, t->done[band] > 0};
    for (int64_t k; (k = next_k(t, band)) < end; t->done[band]++, product.count++) {
        tlf_cpu_tile b = slice_of_b(t, k);
        terms[product.count] = (tlf_cpu_term){t->a + product.count * piece_size, b.data, b.rows};
    }
    if (!product.count)
        return;
    int64_t size = product.count * piece_size;
    tlf_cpu_view pieces = {a->pieces + first * piece_size, a->dtype, size, 1};
    t->job->kernels->pack(&pieces, &(tlf_cpu_tile){t->a, 1, size, size});
    tlf_cpu_tile sums = sums_of(t, band);
    t->job->kernels->multiply(&product, &sums);
}

/* Does the first window that has any work left, if there is one. */
static bool multiply_window(task *t) {
    int64_t cols = t->job->problem->a->cols, k = cols;
    for (int64_t band = 0; band < t->band_count; band++)
        k = tlf_min(k, next_k(t, band));
    if (k == cols)
        return false;
    t->packed = 0;
    for (int64_t band = 0; band < t->band_count; band++)
        multiply_band(t, band, tlf_min(tlf_round_up(k + 1, WINDOW), cols));
    return true;
}

static void run_task(const void *context, int64_t index, void *scratch) {
    const job *j = context;
    const tlf_bsr *a = j->problem->a;
    int64_t first_band = index / j->strips * j->group_bands, column = index % j->strips * STRIP;
    task t = {.job = j,
              .bands = a->own.bands + first_band,
              .band_count = tlf_min(j->group_bands, a->own.counts.bands - first_band),
              .column = column,
              .columns = tlf_min(STRIP, j->problem->n - column),
              .a = scratch};
    t.b = t.a + (int64_t)a->own.format.height * WINDOW;
    t.sums = t.b + WINDOW * j->stride;
    while (multiply_window(&t)) {
    }
    for (int64_t band = 0; band < t.band_count; band++) {
        tlf_cpu_tile sums = sums_of(&t, band);
        if (!t.bands[band].steps)
            memset(sums.data, 0, (size_t)(sums.rows * sums.stride) * sizeof(float));
        tlf_cpu_view to = tlf_bsr_view_at(&j->problem->out, t.bands[band].row, column);
        j->kernels->store(&sums, &to);
    }
}

tlf_status tlf_bsr_cpu_matmul(const tlf_bsr_problem *problem, tlf_cpu_isa isa, int threads) {
    int64_t bands = problem->a->own.counts.bands, height = problem->a->own.format.height;
    job j = {.problem = problem,
             .kernels = tlf_cpu_kernels_for(isa),
             .strips = tlf_ceil_div(problem->n, STRIP),
             .stride = TLF_CPU_STRIDE(tlf_min(problem->n, STRIP))};
    int64_t groups_wanted = tlf_ceil_div((int64_t)threads * TASKS_PER_THREAD, j.strips);
    j.group_bands = tlf_clamp(bands / groups_wanted, 1, GROUP_ROWS / height);
    int64_t floats = height * WINDOW + (WINDOW + j.group_bands * height) * j.stride;
    return tlf_cpu_run_tasks(run_task, &j, tlf_ceil_div(bands, j.group_bands) * j.strips, threads,
                             (size_t)floats * sizeof(float));
}
