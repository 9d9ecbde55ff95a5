/* Cases for tlf_add_rms_norm. */
#include "cases/cases.h"
#include "reference/reference.h"

#define NORM_PARAMS(X)                                                                             \
    X(INT, rows, 1, 0, MAX_SIZE, "tokens")                                                         \
    X(INT, width, 4096, 1, MAX_SIZE, "values in a row")                                            \
    X(ENUM, dtype, HALF_TYPES, "element type")                                                     \
    X(ENUM, weight_dtype, OUT_TYPES, "the weight's type")                                          \
    X(BOOL, no_residual, "add nothing")                                                            \
    X(BOOL, no_sum, "do not keep the sum")                                                         \
    X(BOOL, fp8, "give e4m3 rows and their scales")                                                \
    X(REAL, eps, 1e-5, 0, 1e6, "added to the mean square")                                         \
    X(REAL, weight_offset, 0, -1e3, 1e3, "added to the weight")                                    \
    X(REAL, deviation, 1, 0, 1e4, "of x and of the residual")                                      \
    X(BOOL, special, "put NaN, infinity, one large value or only zeros in the first rows")         \
    X(BOOL, padded, "give each tensor a row stride of its own")

typedef struct {
    NORM_PARAMS(PARAM_FIELD)
} NormParams;

#define PARAM_OWNER NormParams
static const Param params[] = {NORM_PARAMS(PARAM_ENTRY){0}};

typedef struct {
    Array *x, *residual, *weight, *sum, *out, *scale;
} NormState;

static Array *rows_array(Job *job, const char *name, Role role, int dtype) {
    const NormParams *p = job->params;
    int64_t pad = p->padded * 16 * (job->array_count + 1) + (dtype == TLF_E4M3 ? p->width % 16 : 0);
    return job_array(job, name, role, view_layout(dtype, NULL, pad, SHAPE(p->rows, p->width)),
                     16 * p->padded);
}

static const char *describe(Job *job) {
    const NormParams *p = job->params;
    NormState *s = job->state;
    int dtype = listed_dtype(p->dtype);
    s->x = rows_array(job, "x", ROLE_INPUT, dtype);
    s->residual = p->no_residual ? NULL : rows_array(job, "residual", ROLE_INPUT, dtype);
    s->weight = job_array(job, "weight", ROLE_INPUT,
                          DENSE(p->weight_dtype ? (int)p->weight_dtype : dtype, p->width), 0);
    s->sum = p->no_sum ? NULL : rows_array(job, "sum", ROLE_OUTPUT, dtype);
    s->out = rows_array(job, "out", ROLE_OUTPUT, p->fp8 ? TLF_E4M3 : dtype);
    tlf_tensor scales = DENSE(TLF_F32, p->rows);
    scales.strides[0] += p->padded;
    s->scale = p->fp8 ? job_array(job, "out_scale", ROLE_OUTPUT, scales, p->padded) : NULL;
    return NULL;
}

static void fill(Job *job) {
    const NormParams *p = job->params;
    const NormState *s = job->state;
    view_fill_normal(s->x->host, p->deviation, &job->rng);
    if (s->residual)
        view_fill_normal(s->residual->host, p->deviation, &job->rng);
    view_fill_normal(s->weight->host, 1, &job->rng);
    const double specials[] = {NAN, -INFINITY, 1000};
    for (int64_t row = 0; p->special && row < min64(p->rows, 3); row++)
        SET(&s->x->host, specials[row], row, rng_int(&job->rng, 0, p->width - 1));
    if (p->special && p->rows > 3) {
        view_fill_value(view_select(s->x->host, 3), 0);
        if (s->residual)
            view_fill_value(view_select(s->residual->host, 3), 0);
    }
    double values = (double)p->rows * (double)p->width;
    job->bytes_read = values * (s->residual ? 4 : 2) + (double)view_span_bytes(&s->weight->host);
    job->bytes_written = values * ((s->sum ? 2 : 0) + (p->fp8 ? 1 : 2));
}

static tlf_add_rms_norm_args arguments(const Job *job, int set) {
    const NormParams *p = job->params;
    const NormState *s = job->state;
    return (tlf_add_rms_norm_args){.struct_size = sizeof(tlf_add_rms_norm_args),
                                   .exec = job->exec,
                                   .x = array_tensor(s->x, set),
                                   .residual = array_tensor(s->residual, set),
                                   .weight = array_tensor(s->weight, set),
                                   .sum = array_tensor(s->sum, set),
                                   .out = array_tensor(s->out, set),
                                   .out_scale = array_tensor(s->scale, set),
                                   .eps = (float)p->eps,
                                   .weight_offset = (float)p->weight_offset};
}

/* Makes run `i` of an expectation that of `row`. */
static Wanted wanted(Expectation *e, int64_t i, int64_t row) {
    if (!e)
        return (Wanted){0};
    e->first[i] = row * e->cols;
    return (Wanted){e->want + i * e->cols, e->tolerance + i * e->cols};
}

static void expect(Job *job) {
    const NormParams *p = job->params;
    const NormState *s = job->state;
    tlf_add_rms_norm_args args = arguments(job, HOST_SET);
    int64_t count;
    const int64_t *rows = job_sample_rows(job, p->rows, 64 * (double)p->width, &count);
    Expectation *sum = s->sum ? job_expect(job, s->sum, count, p->width) : NULL;
    Expectation *out = job_expect(job, s->out, count, p->width);
    Expectation *scale = s->scale ? job_expect(job, s->scale, count, 1) : NULL;
#pragma omp parallel for if (count * p->width > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++)
        add_rms_norm_reference(&args, rows[i], wanted(sum, i, rows[i]), wanted(out, i, rows[i]),
                               wanted(scale, i, rows[i]));
}

static tlf_status run(Job *job, int set) {
    tlf_add_rms_norm_args args = arguments(job, set);
    return tlf_add_rms_norm(&args);
}

static void draw(void *params, Size size, Rng *rng) {
    NormParams *p = params;
    p->rows = size == SIZE_WIDE ? rng_int(rng, 1000, 1500) : rng_size(rng, 12);
    p->width = 8 * (size == SIZE_DEEP ? rng_int(rng, 2049, 4096)
                                      : rng_size(rng, size == SIZE_WIDE ? 200 : 1100));
    p->dtype = rng_int(rng, 0, 1);
    p->weight_dtype = rng_int(rng, 0, 3);
    p->no_residual = rng_chance(rng, 0.25);
    p->no_sum = rng_chance(rng, 0.25);
    p->fp8 = rng_chance(rng, 0.4);
    p->eps = RNG_PICK(rng, 1e-5, 1e-6, 0.5);
    p->weight_offset = RNG_PICK(rng, 0, 0, 1);
    p->deviation = RNG_PICK(rng, 1, 1, 1e-3, 3000);
    p->special = rng_chance(rng, 0.2);
    p->padded = rng_chance(rng, 0.4);
}

static const char *const fixed[] = {
    "--rows 0 --fp8",
    "--rows 5 --width 8 --special",
    "--rows 5 --width 4096 --special --fp8",
    "--rows 5 --width 4096 --special --fp8 --dtype bf16 --eps 0",
    "--rows 2 --width 16384 --weight-dtype f32",
    "--rows 2 --width 16392 --fp8",
    "--rows 2 --width 32768 --dtype bf16 --weight-dtype f32",
    NULL,
};

static const ListedCase tiny[] = {
    {"--rows 3 --width 520", ""},
    {"--rows 2 --width 16392 --dtype bf16 --weight-dtype f32 --fp8 --padded", ""},
    {0},
};

const Operator norm_operator = {
    .name = "norm",
    .summary = "adding the residual, and the RMS norm",
    .library_operator = NO_VARIANTS,
    .params = params,
    .shape_params = 2,
    .params_size = sizeof(NormParams),
    .state_size = sizeof(NormState),
    .fixed = fixed,
    .tiny = tiny,
    .draw = draw,
    .describe = describe,
    .fill = fill,
    .expect = expect,
    .run = run,
};
