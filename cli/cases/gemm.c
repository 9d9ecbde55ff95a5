/* GEMM cases: their tensors, the call and its expected result. */
#include "cases/gemm.h"

#include <stdlib.h>

#define PARAM_OWNER GemmParams
static const Param params[] = {GEMM_PARAMS(PARAM_ENTRY){0}};

enum { B, B2, A, MATRICES };

typedef struct {
    int64_t *listed_ends;
    Array *a, *a_scale, *out, *bias, *bias2, *ends;
    Fp4Matrix matrices[MATRICES]; /* those that the case lacks have no codes */
} GemmState;

/* Sets m and groups from --group-rows, and the running totals too if `ends` is not NULL. */
static bool read_group_rows(GemmParams *p, int64_t *ends) {
    p->m = p->groups = 0;
    for (const char *next = p->group_rows;;) {
        char *end;
        int64_t rows = strtoll(next, &end, 10);
        if (end == next || (*end && *end != ',') || rows < 0 || rows > MAX_SIZE - p->m)
            return false;
        p->m += rows;
        if (ends)
            ends[p->groups] = p->m;
        p->groups++;
        if (!*end)
            return true;
        next = end + 1;
    }
}

/* describe() reports a list that is malformed. */
static void settle(void *values) {
    GemmParams *p = values;
    if (p->group_rows[0])
        read_group_rows(p, NULL);
}

static int a_dtype(const GemmParams *p) {
    return p->dtype == A_E4M3 ? TLF_E4M3 : p->dtype == A_NVFP4 ? TLF_F16 : listed_dtype(p->dtype);
}

/* FP4 tensor cores take no negative scale. Other cases give those to every decoder. */
static bool suits_fp4_cores(const GemmParams *p) {
    return p->dtype == A_NVFP4 && LAYOUT_OF(p) <= TLF_BLOCKED;
}

static const char *describe_operand(Job *job, int which, int64_t count, int64_t layout,
                                    double global_value) {
    const GemmParams *p = job->params;
    Fp4Matrix *x = &((GemmState *)job->state)->matrices[which];
    *x = (Fp4Matrix){.is = FORMAT_OF(p, a_dtype(p)),
                     .count = count,
                     .rows = which == A ? p->m : p->n,
                     .k = p->k,
                     .layout = layout,
                     .pad = p->pad,
                     .shift = p->shift,
                     .global = p->global,
                     .global_count = p->groups ? p->groups : count,
                     .global_value = global_value,
                     .unsigned_scales = suits_fp4_cores(p)};
    return fp4_describe(job, x, ROLE_INPUT);
}

/* [count, rows, cols], where a count of 0 hides the first dimension. */
static Array *matrix_array(Job *job, const char *name, Role role, int dtype, int64_t count,
                           int64_t rows, int64_t cols) {
    const GemmParams *p = job->params;
    bool output = role == ROLE_OUTPUT;
    tlf_tensor view =
        view_layout(dtype, NULL, output ? p->out_pad : p->pad, SHAPE(max64(count, 1), rows, cols));
    Array *array = job_array(job, name, role, view, output ? p->out_shift : p->shift);
    array->squeezed = !count;
    return array;
}

static const char *describe_operands(Job *job) {
    const GemmParams *p = job->params;
    GemmState *s = job->state;
    int64_t a_count = p->shared == SHARED_A ? 0 : p->batch, layout = LAYOUT_OF(p);
    int64_t b_count = p->groups ? p->groups : p->shared == SHARED_B ? 0 : p->batch;
    bool swaps = p->mixed_layouts && layout <= TLF_BLOCKED;
    const char *problem = describe_operand(job, B, b_count, layout, p->global_b);
    if (!problem && p->gated)
        problem = describe_operand(job, B2, b_count, layout ^ swaps, p->global_b2);
    if (!problem && p->dtype == A_NVFP4)
        problem = describe_operand(job, A, a_count, p->a_layout, p->global_a);
    if (p->dtype != A_NVFP4)
        s->a = matrix_array(job, "a", ROLE_INPUT, a_dtype(p), a_count, p->m, p->k);
    if (p->a_scale)
        s->a_scale = vector_array(job, "a_scale", TLF_F32, a_count, p->m, p->pad, p->shift);
    return problem;
}

static const char *describe(Job *job) {
    const GemmParams *p = job->params;
    GemmState *s = job->state;
    if (p->group_rows[0]) {
        GemmParams copy = *p;
        s->listed_ends = job_allocate(job, sizeof p->group_rows / 2, sizeof *s->listed_ends);
        if (!read_group_rows(&copy, s->listed_ends))
            return "--group-rows must be row counts with commas between them, such as 80,0,176";
    }
    if (p->groups && p->batch)
        return "a grouped case takes no --batch";
    if (p->dtype == A_NVFP4 && p->format != TLF_FORMAT_NVFP4)
        return "--dtype nvfp4 needs --format nvfp4";

    /* The first release ran these with no workspace. */
    bool in_place = LAYOUT_OF(p) == TLF_PREPACKED_V1 && p->format == TLF_FORMAT_NVFP4 &&
                    p->dtype < A_NVFP4 && p->pad % 8 == 0 && p->shift % 8 == 0;
    job->without_workspace = in_place ? MUST_RUN : RUNS_OR_REFUSES;

    int same = p->dtype == A_E4M3 ? TLF_BF16 : a_dtype(p);
    s->out = matrix_array(job, "out", ROLE_OUTPUT, p->out_dtype ? (int)p->out_dtype : same,
                          p->batch, p->m, p->n);
    int64_t biases = p->bias_each ? max64(p->batch, p->groups) : 0;
    s->bias = vector_array(job, "bias", p->bias, biases, p->n, p->pad, p->shift);
    s->bias2 = vector_array(job, "bias2", p->bias2, biases, p->n, p->pad, p->shift);
    if (p->groups)
        s->ends = job_array(job, "ends", ROLE_INPUT, DENSE(TLF_I32, p->groups), 1);
    return describe_operands(job);
}

/* The arguments point into `matrices`. */
static tlf_gemm_args make_args(const Job *job, int set, tlf_matrix matrices[MATRICES]) {
    const GemmParams *p = job->params;
    const GemmState *s = job->state;
    for (int which = 0; which < MATRICES; which++)
        if (s->matrices[which].codes)
            matrices[which] = fp4_operand(&s->matrices[which], set);
    return (tlf_gemm_args){.struct_size = sizeof(tlf_gemm_args),
                           .exec = job->exec,
                           .a = array_tensor(s->a, set),
                           .a_scale = array_tensor(s->a_scale, set),
                           .a_matrix = s->a ? NULL : &matrices[A],
                           .b = &matrices[B],
                           .b2 = p->gated ? &matrices[B2] : NULL,
                           .out = array_tensor(s->out, set),
                           .bias = array_tensor(s->bias, set),
                           .bias2 = array_tensor(s->bias2, set),
                           .ends = array_tensor(s->ends, set),
                           .gate = p->gated || p->activate ? GATE_OF(p) : (tlf_gate){0},
                           .activate = (int32_t)p->activate,
                           .precision = (int32_t)p->precision};
}

static void fill_ends(Job *job) {
    const GemmParams *p = job->params;
    const GemmState *s = job->state;
    double *totals = job_allocate(job, p->groups, sizeof *totals), total = 0;
    for (int64_t g = 0; g < p->groups; g++) {
        bool empty = p->ends != ENDS_EQUAL && rng_chance(&job->rng, 0.25);
        totals[g] = total += p->ends == ENDS_EQUAL ? 1 : empty ? 0 : pow(rng_unit(&job->rng), 2);
    }
    double rows = (double)(p->ends == ENDS_SHORT ? p->m * 2 / 3 : p->m);
    for (int64_t g = 0; g < p->groups; g++) {
        double end = s->listed_ends ? (double)s->listed_ends[g]
                                    : round(total > 0 ? rows * totals[g] / total : rows);
        if (p->ends == ENDS_BAD && g % 3 == 1)
            end = RNG_PICK(&job->rng, -1, INT32_MIN, floor(end / 2));
        if (p->ends == ENDS_BAD && g == p->groups - 1 - p->groups / 5)
            end = RNG_PICK(&job->rng, rows + 1, INT32_MAX);
        SET(&s->ends->host, end, g);
    }
}

static void fill_dense_a(Job *job, tlf_tensor a, int64_t data) {
    if (data == FP4_EVERY_PAIR) {
        view_fill_bytes(a, 0);
        for (int64_t row = 0; row < a.shape[0] * a.shape[1]; row++) {
            if (row % a.shape[1] < a.shape[2])
                SET(&a, 1, row / a.shape[1], row % a.shape[1], row % a.shape[1]);
        }
    } else if (data == FP4_GPUMODE) {
        Palette palette;
        for (int i = 0; i < PALETTE_SIZE; i++) {
            double scale = e4m3_value(e4m3_encode((double)i / PALETTE_SIZE));
            palette.bits[i] = encode(a.dtype, e2m1_values[i & 0xB] * scale);
        }
        view_fill(a, &palette, &job->rng);
    } else if (data == FP4_WIDE) { /* rows differ in size, and the second is all zeros */
        for (int64_t row = 0; row < a.shape[0] * a.shape[1]; row++) {
            double size = row == 1 ? 0 : ldexp(1, (int)rng_int(&job->rng, -8, 7));
            char *start = AT(&a, row / a.shape[1], row % a.shape[1]);
            for (int64_t k = 0; k < a.shape[2]; k++)
                store_element(start + k * dtype_size(a.dtype), a.dtype,
                              size * normal_sample((int)(rng_next(&job->rng) % PALETTE_SIZE)));
        }
    } else {
        view_fill_normal(a, 1, &job->rng);
    }
}

static void add_nans(const GemmParams *p, const GemmState *s) {
    if (!p->m || !p->n || !p->k)
        return;
    fp4_spoil_row(&s->matrices[B], p->n / 2);
    if (s->a)
        SET(&s->a->host, NAN, 0, p->m / 2, p->k - 1);
    else
        fp4_spoil_row(&s->matrices[A], p->m / 2);
}

/* Rows past the last end, and the weights of empty groups, are no work. */
static void count_work(Job *job) {
    const GemmParams *p = job->params;
    const GemmState *s = job->state;
    double rows = (double)(max64(p->batch, 1) * p->m),
           matrices = (double)max64(s->matrices[B].count, 1);
    if (p->groups) {
        Range *groups = job_allocate(job, p->groups, sizeof *groups);
        gemm_group_rows(&s->ends->host, p->m, groups);
        rows = (double)groups[p->groups - 1].end;
        for (int64_t g = 0; g < p->groups; g++)
            matrices -= groups[g].begin == groups[g].end;
    }
    double products = p->gated ? 2 : 1, a_rows = p->shared == SHARED_A ? (double)p->m : rows;
    job->flops = 2 * products * rows * (double)p->n * (double)p->k;
    job->bytes_read = products * matrices * fp4_bytes_per_matrix(&s->matrices[B]) +
                      a_rows * (double)p->k * (s->a ? (double)dtype_size(a_dtype(p)) : 9.0 / 16);
    job->bytes_written = (double)(view_elements(&s->out->host) * dtype_size(s->out->host.dtype));
}

static void fill(Job *job) {
    const GemmParams *p = job->params;
    const GemmState *s = job->state;
    Fp4Data data = (Fp4Data)p->data;
    fp4_fill(job, &s->matrices[B], data);
    if (p->gated)
        fp4_fill(job, &s->matrices[B2], data);
    if (s->a)
        fill_dense_a(job, s->a->host, data);
    else
        fp4_fill(job, &s->matrices[A], data == FP4_EVERY_PAIR ? FP4_IDENTITY : data);
    if (s->a_scale)
        view_fill_normal(s->a_scale->host, 1, &job->rng);
    if (s->bias)
        view_fill_normal(s->bias->host, 2, &job->rng);
    if (s->bias2)
        view_fill_normal(s->bias2->host, 2, &job->rng);
    if (s->ends)
        fill_ends(job);
    if (p->nan)
        add_nans(p, s);
    count_work(job);
}

/* `thrift` divides the share of the rows that a large case can afford. */
static void expect_in(Job *job, Arithmetic how, double thrift) {
    const GemmParams *p = job->params;
    const GemmState *s = job->state;
    int64_t count, total = max64(p->batch, 1) * p->m;
    double row_cost = (double)p->n * (double)(p->k + 200) * (p->gated ? 2 : 1);
    const int64_t *rows = job_sample_rows(job, total, thrift * row_cost, &count);
    Estimate *results = allocate((size_t)(count * p->n) * sizeof *results);
    tlf_matrix matrices[MATRICES];
    tlf_gemm_args args = make_args(job, HOST_SET, matrices);
    gemm_reference(&args, how, rows, count, results);
    expect_estimates(job, s->out, rows, count, results);
    free(results);
}

/* The type in which a GPU takes exact products. */
static int exact_dtype(const Job *job) {
    const Fp4Format *weights = &((const GemmState *)job->state)->matrices[B].is;
    int dtype = a_dtype(job->params);
    return dtype != TLF_E4M3 ? dtype : weights->scale_dtype ? (int)weights->scale_dtype : TLF_BF16;
}

static void expect(Job *job) {
    const GemmParams *p = job->params;
    if (job->precision == TLF_FP8 && p->precision == TLF_FP8) {
        expect_in(job, (Arithmetic){.kind = IN_FP8}, 1);
        expect_in(job, (Arithmetic){.kind = BEFORE_FP8}, 100);
        return;
    }
    Arithmetic how = exact_arithmetic(exact_dtype(job));
    how.one_term = p->data == FP4_EVERY_PAIR && !p->gated && !p->global && !p->a_scale;
    expect_in(job, how, 1);
    const Expectation *e = &job->expectations[job->expectation_count - 1];
    bool capped = p->data == FP4_GPUMODE && e->array->host.dtype != TLF_BF16;
    for (int64_t i = 0; capped && i < e->rows * e->cols; i++)
        e->tolerance[i] = fmin(e->tolerance[i], 1e-3 + 1e-3 * fabs(e->want[i]));
}

static tlf_status derive(Job *job) {
    const GemmState *s = job->state;
    return fp4_prepack(job, s->matrices, MATRICES);
}

static tlf_status query(Job *job, tlf_call_info *info) {
    tlf_matrix matrices[MATRICES];
    tlf_gemm_args args = make_args(job, 0, matrices);
    return tlf_gemm_query(&args, info);
}

static tlf_status run(Job *job, int set) {
    tlf_matrix matrices[MATRICES];
    tlf_gemm_args args = make_args(job, set, matrices);
    return tlf_gemm(&args);
}

const Operator gemm_operator = {
    .name = "gemm",
    .first_name = "nvfp4",
    .summary = "4-bit GEMM, also named nvfp4",
    .library_operator = TLF_OP_GEMM,
    .may_round = true,
    .choices_may_clash = true,
    .params = params,
    .shape_params = 3,
    .params_size = sizeof(GemmParams),
    .state_size = sizeof(GemmState),
    .fixed = gemm_fixed,
    .tiny = gemm_tiny,
    .swept = gemm_swept,
    .draw = gemm_draw,
    .draw_choice = gemm_draw_choice,
    .settle = settle,
    .needs = product_needs,
    .describe = describe,
    .query = query,
    .fill = fill,
    .expect = expect,
    .derive = derive,
    .run = run,
};
