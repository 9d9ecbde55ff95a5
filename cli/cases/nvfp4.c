/* Cases for the NVFP4 GEMM: plain, gated, batched and grouped. */
#include <stdlib.h>

#include "cases/fp4_matrix.h"
#include "device.h"
#include "reference/reference.h"

#define NVFP4_PARAMS(X)                                                                            \
    X(INT, m, 256, 0, MAX_SIZE, "rows of a; when grouped, of all groups together")                 \
    X(INT, n, 4096, 0, MAX_SIZE, "rows of the weights")                                            \
    X(INT, k, 4096, 0, MAX_SIZE, "depth, a multiple of 16")                                        \
    X(ENUM, dtype, HALF_TYPES "|nvfp4", "type of a")                                               \
    X(ENUM, out_dtype, OUT_TYPES, "type of the output; same is f16 for an nvfp4 a")                \
    X(BOOL, gated, "activation(a b^T) * (a b2^T)")                                                 \
    X(ENUM, activation, "silu|gelu", "the gate's activation")                                      \
    X(ENUM, layout, FP4_LAYOUTS, "layout of the weights")                                          \
    X(BOOL, mixed_layouts, "b2 is blocked where b is plain, and the reverse")                      \
    X(ENUM, a_layout, FP4_LAYOUTS, "layout of an nvfp4 a")                                         \
    X(ENUM, bias, OPTIONAL_TYPES, "type of the bias")                                              \
    X(BOOL, bias_each, "one bias per batch entry or group")                                        \
    X(INT, batch, 0, 0, MAX_SIZE, "the dimension L; 0 is none")                                    \
    X(ENUM, shared, "none|a|b", "the operand of a batch that lacks L")                             \
    X(INT, groups, 0, 0, 4096, "groups; 0 is not grouped")                                         \
    X(ENUM, ends, "equal|random|short|bad", "short leaves rows over; bad falls and overshoots")    \
    X(TEXT, group_rows, "each group's rows, as 80,176,128; replaces --m and --groups")             \
    X(ENUM, global, FP4_GLOBALS, "global scales: each is per matrix, both is host times each")     \
    X(REAL, global_a, 1.3, -1e30, 1e30, "global scale of an nvfp4 a")                              \
    X(REAL, global_b, 0.3, -1e30, 1e30, "global scale of b")                                       \
    X(REAL, global_b2, 0.7, -1e30, 1e30, "global scale of b2")                                     \
    X(ENUM, data, "model|gpumode|wide|exact",                                                      \
      "gpumode: also within 1e-3; wide: all scales; exact: identity times all pairs")              \
    ALIGNMENT_PARAMS(X)

typedef struct {
    NVFP4_PARAMS(PARAM_FIELD)
} Nvfp4Params;

#define PARAM_OWNER Nvfp4Params
static const Param params[] = {NVFP4_PARAMS(PARAM_ENTRY){0}};

enum { A_NVFP4 = 2 };
enum { SHARED_NONE, SHARED_A, SHARED_B };
enum { ENDS_EQUAL, ENDS_RANDOM, ENDS_SHORT, ENDS_BAD };

typedef struct {
    int64_t *listed_ends;
    Array *a, *out, *bias, *ends;
    Fp4Matrix a_nvfp4, b, b2;
} Nvfp4State;

/* Sets m and groups from --group-rows, and the running totals too if `ends` is not NULL. */
static bool read_group_rows(Nvfp4Params *p, int64_t *ends) {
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
    Nvfp4Params *p = values;
    if (p->group_rows[0])
        read_group_rows(p, NULL);
}

static const char *describe_operand(Job *job, Fp4Matrix *x, int64_t count, int64_t rows,
                                    int64_t layout, double global_value) {
    const Nvfp4Params *p = job->params;
    *x = (Fp4Matrix){.count = count,
                     .rows = rows,
                     .k = p->k,
                     .layout = layout,
                     .pad = p->pad,
                     .shift = p->shift,
                     .global = p->global,
                     .global_count = p->groups ? p->groups : count,
                     .global_value = global_value};
    return fp4_describe(job, x, ROLE_INPUT);
}

/* [count, rows, cols], where a count of 0 hides the first dimension. */
static Array *matrix_array(Job *job, const char *name, Role role, int dtype, int64_t count,
                           int64_t rows, int64_t cols) {
    const Nvfp4Params *p = job->params;
    bool output = role == ROLE_OUTPUT;
    tlf_tensor view =
        view_layout(dtype, NULL, output ? p->out_pad : p->pad, SHAPE(max64(count, 1), rows, cols));
    Array *array = job_array(job, name, role, view, output ? p->out_shift : p->shift);
    array->squeezed = !count;
    return array;
}

static const char *describe_operands(Job *job, int dtype) {
    const Nvfp4Params *p = job->params;
    Nvfp4State *s = job->state;
    int64_t a_count = p->shared == SHARED_A ? 0 : p->batch;
    int64_t b_count = p->groups ? p->groups : p->shared == SHARED_B ? 0 : p->batch;
    bool swaps = p->mixed_layouts && p->layout != TLF_NVFP4_PREPACKED_V1;
    const char *problem = describe_operand(job, &s->b, b_count, p->n, p->layout, p->global_b);
    if (!problem && p->gated)
        problem = describe_operand(job, &s->b2, b_count, p->n, p->layout ^ swaps, p->global_b2);
    if (!problem && p->dtype == A_NVFP4)
        problem = describe_operand(job, &s->a_nvfp4, a_count, p->m, p->a_layout, p->global_a);
    if (p->dtype != A_NVFP4)
        s->a = matrix_array(job, "a", ROLE_INPUT, dtype, a_count, p->m, p->k);
    return problem;
}

static const char *describe(Job *job) {
    const Nvfp4Params *p = job->params;
    Nvfp4State *s = job->state;
    if (p->group_rows[0]) {
        Nvfp4Params copy = *p;
        s->listed_ends = job_allocate(job, sizeof p->group_rows / 2, sizeof *s->listed_ends);
        if (!read_group_rows(&copy, s->listed_ends))
            return "--group-rows must be row counts with commas between them, such as 80,0,176";
    }
    if (p->groups && p->batch)
        return "a grouped case takes no --batch";
    if (p->k % 16)
        job->refusal = "multiple of 16";

    int dtype = p->dtype == A_NVFP4 ? TLF_F16 : listed_dtype(p->dtype);
    s->out = matrix_array(job, "out", ROLE_OUTPUT, p->out_dtype ? (int)p->out_dtype : dtype,
                          p->batch, p->m, p->n);
    if (p->bias) {
        int64_t count = p->bias_each ? max64(p->batch, p->groups) : 0;
        tlf_tensor view = view_layout((int)p->bias, NULL, p->pad, SHAPE(max64(count, 1), p->n));
        s->bias = job_array(job, "bias", ROLE_INPUT, view, p->shift);
        s->bias->squeezed = !count;
    }
    if (p->groups)
        s->ends = job_array(job, "ends", ROLE_INPUT, DENSE(TLF_I32, p->groups), 1);
    return describe_operands(job, dtype);
}

static tlf_nvfp4_gemm_args make_args(const Job *job, int set) {
    const Nvfp4Params *p = job->params;
    const Nvfp4State *s = job->state;
    return (tlf_nvfp4_gemm_args){.struct_size = sizeof(tlf_nvfp4_gemm_args),
                                 .exec = job->exec,
                                 .a = array_tensor(s->a, set),
                                 .a_nvfp4 = fp4_operand(&s->a_nvfp4, set),
                                 .b = fp4_operand(&s->b, set),
                                 .b2 = fp4_operand(&s->b2, set),
                                 .out = array_tensor(s->out, set),
                                 .bias = array_tensor(s->bias, set),
                                 .ends = array_tensor(s->ends, set),
                                 .activation = (int32_t)p->activation};
}

static void fill_ends(Job *job) {
    const Nvfp4Params *p = job->params;
    const Nvfp4State *s = job->state;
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
            palette.bits[i] = encode(a.dtype, e2m1_value(i & 0xB) * scale);
        }
        view_fill(a, &palette, &job->rng);
    } else {
        view_fill_normal(a, 1, &job->rng);
    }
}

/* Rows past the last end, and the weights of empty groups, are no work. */
static void count_work(Job *job) {
    const Nvfp4Params *p = job->params;
    const Nvfp4State *s = job->state;
    double rows = (double)(max64(p->batch, 1) * p->m), matrices = (double)max64(s->b.count, 1);
    if (p->groups) {
        Range *groups = job_allocate(job, p->groups, sizeof *groups);
        nvfp4_group_rows(&s->ends->host, p->m, groups);
        rows = (double)groups[p->groups - 1].end;
        for (int64_t g = 0; g < p->groups; g++)
            matrices -= groups[g].begin == groups[g].end;
    }
    double products = p->gated ? 2 : 1, a_rows = p->shared == SHARED_A ? (double)p->m : rows;
    job->flops = 2 * products * rows * (double)p->n * (double)p->k;
    job->bytes_read = products * matrices * fp4_bytes_per_matrix(&s->b) +
                      a_rows * (double)p->k * (s->a ? 2 : 9.0 / 16);
    job->bytes_written = (double)(view_elements(&s->out->host) * dtype_size(s->out->host.dtype));
}

static void fill(Job *job) {
    const Nvfp4Params *p = job->params;
    const Nvfp4State *s = job->state;
    Fp4Data data = (Fp4Data)p->data;
    fp4_fill(job, &s->b, data);
    if (p->gated)
        fp4_fill(job, &s->b2, data);
    if (s->a)
        fill_dense_a(job, s->a->host, data);
    else
        fp4_fill(job, &s->a_nvfp4, data == FP4_EVERY_PAIR ? FP4_IDENTITY : data);
    if (s->bias)
        view_fill_normal(s->bias->host, 2, &job->rng);
    if (s->ends)
        fill_ends(job);
    count_work(job);
}

static void expect(Job *job) {
    const Nvfp4Params *p = job->params;
    const Nvfp4State *s = job->state;
    int64_t count, total = max64(p->batch, 1) * p->m;
    double row_cost = (double)p->n * (double)(p->k + 200) * (p->gated ? 2 : 1);
    const int64_t *rows = job_sample_rows(job, total, row_cost, &count);
    Expectation *e = job_expect(job, s->out, count, p->n);
    for (int64_t i = 0; i < count; i++)
        e->first[i] = rows[i] * p->n;
    tlf_nvfp4_gemm_args args = make_args(job, HOST_SET);
    nvfp4_gemm_reference(&args, rows, count, e->want, e->tolerance);

    bool exact = p->data == FP4_EVERY_PAIR && !p->gated && !p->bias && !p->global;
    bool capped = p->data == FP4_GPUMODE && s->out->host.dtype != TLF_BF16;
    for (int64_t i = 0; (exact || capped) && i < count * p->n; i++)
        e->tolerance[i] = exact ? 0 : fmin(e->tolerance[i], 1e-3 + 1e-3 * fabs(e->want[i]));
}

static tlf_status derive(Job *job) {
    const Nvfp4State *s = job->state;
    const Fp4Matrix *operands[] = {&s->a_nvfp4, &s->b, &s->b2};
    tlf_status status = TLF_OK;
    for (size_t i = 0; i < COUNT(operands) && status == TLF_OK; i++)
        status = fp4_prepack(job, operands[i]);
    return status;
}

static tlf_status query(Job *job, tlf_call_info *info) {
    tlf_nvfp4_gemm_args args = make_args(job, 0);
    return tlf_nvfp4_gemm_query(&args, info);
}

static tlf_status run(Job *job, int set) {
    tlf_nvfp4_gemm_args args = make_args(job, set);
    return tlf_nvfp4_gemm(&args);
}

static void draw_shape(Nvfp4Params *p, Size size, Rng *rng) {
    if (size == SIZE_SMALL) {
        p->m = rng_size(rng, (int64_t)RNG_PICK(rng, 16, 70, 300, 600));
        p->n = rng_size(rng, p->m > 300 ? 280 : 520);
        p->k = rng_chance(rng, 0.5) ? 128 * rng_int(rng, 1, 8) : 16 * rng_int(rng, 1, 64);
    } else if (size == SIZE_DEEP) {
        p->m = rng_size(rng, device.is_gpu ? 300 : 60);
        p->n = rng_int(rng, 200, 400);
        p->k = 16 * rng_int(rng, 300, 512);
    } else if (!device.is_gpu) {
        p->m = rng_int(rng, 300, 500);
        p->n = rng_int(rng, 600, 1100);
        p->k = 16 * rng_int(rng, 20, 40);
    } else { /* 400 tiles of 256 x 128, or as many of one short row */
        bool flat = rng_chance(rng, 0.2);
        p->m = flat ? rng_size(rng, 16) : rng_int(rng, 1850, 2048);
        p->n = flat ? rng_int(rng, 52000, 54000) : rng_int(rng, 6400, 6600);
        p->k = 16 * rng_int(rng, 36, 56);
    }
    if (rng_chance(rng, 0.5))
        p->n = round_up(p->n, 8);
    if (size != SIZE_SMALL && rng_chance(rng, 0.5))
        p->k = round_up(p->k, 256);
}

static void draw_batch(Nvfp4Params *p, Size size, Rng *rng) {
    if (rng_chance(rng, 0.25) && p->n < 10000) {
        p->groups = rng_int(rng, 1, 9);
        p->ends = rng_int(rng, ENDS_EQUAL, ENDS_BAD);
        if (size == SIZE_SMALL && rng_chance(rng, 0.2)) {
            p->groups = (int64_t)RNG_PICK(rng, 33, 130, 512);
            p->n = min64(p->n, 72);
            p->k = min64(p->k, 128);
        }
    } else if (rng_chance(rng, 0.2)) {
        p->batch = rng_int(rng, 1, 3);
        p->shared = rng_maybe(rng, 0.5, SHARED_A, SHARED_B);
        p->n = size == SIZE_WIDE ? p->n / p->batch : p->n;
    }
}

static void draw(void *params, Size size, Rng *rng) {
    Nvfp4Params *p = params;
    draw_shape(p, size, rng);
    draw_batch(p, size, rng);
    p->dtype = (int64_t)RNG_PICK(rng, 0, 0, 1, 1, A_NVFP4);
    p->out_dtype = rng_maybe(rng, 0.5, TLF_F16, TLF_F32);
    p->layout = (int64_t)RNG_PICK(rng, 0, 1, 2, 2);
    p->a_layout = p->dtype == A_NVFP4 ? rng_int(rng, 0, 2) : 0;
    p->global = rng_int(rng, GLOBAL_NONE, GLOBAL_BOTH);
    p->gated = rng_chance(rng, 0.5);
    if (p->gated) {
        p->activation = rng_int(rng, TLF_SILU, TLF_GELU_TANH);
        p->mixed_layouts = p->layout != TLF_NVFP4_PREPACKED_V1 && rng_chance(rng, 0.2);
    } else {
        p->bias = rng_maybe(rng, 0.5, TLF_F16, TLF_F32);
        p->bias_each = p->bias && (p->batch || p->groups) && rng_chance(rng, 0.5);
    }
    if (size == SIZE_SMALL && rng_chance(rng, 0.15)) {
        p->data = FP4_WIDE;
        p->out_dtype = rng_int(rng, TLF_BF16, TLF_F32);
    }
    DRAW_ALIGNMENT(p, rng);
}

static void draw_choice(Text *variant, Rng *rng) {
    if (rng_chance(rng, 1.0 / 3))
        text_add(variant, ",splits=%g", RNG_PICK(rng, 2, 3, 4, 8));
}

/* A variant may serve one layout alone. */
#define EVERY_LAYOUT(flags) flags, flags " --layout blocked", flags " --layout prepacked"

static const char *const fixed[] = {
    EVERY_LAYOUT("--m 16 --n 254 --k 16 --data exact"),
    EVERY_LAYOUT("--m 128 --n 254 --k 128 --data exact --dtype bf16"),
    EVERY_LAYOUT("--m 16 --n 254 --k 128 --data exact --gated --out-dtype f32"),
    EVERY_LAYOUT("--m 9 --n 130 --k 256 --gated --global host --global-b 0.01 --global-b2 0.1"),
    EVERY_LAYOUT("--m 1 --n 100 --k 48"),
    EVERY_LAYOUT("--m 1 --n 100 --k 48 --gated"),
    EVERY_LAYOUT("--group-rows 0,3,0,130 --n 136 --k 128 --global each"),
    EVERY_LAYOUT("--group-rows 0,3,0,130 --n 136 --k 128 --global each --gated"),
    "--m 64 --n 254 --k 64 --data exact --dtype nvfp4",
    "--m 4 --n 64 --k 232",
    "--m 3 --n 20 --k 0 --bias f32",
    "--m 0 --n 20 --k 64",
    NULL,
};

static const TinyCase tiny[] = {
    {"--m 20 --n 136 --k 1536 --bias f32", ",splits=1"},
    {"--m 20 --n 136 --k 1536 --bias f32 --layout prepacked", ",splits=1"},
    {"--m 9 --n 70 --k 512 --gated --dtype bf16 --layout blocked", ",splits=2"},
    {"--m 9 --n 70 --k 512 --gated --dtype bf16 --layout prepacked", ",splits=2"},
    {"--group-rows 0,3,18 --n 40 --k 256 --global each --dtype nvfp4", ""},
    /* The last matrix starts on 32 bytes, or initcheck would look past its end: docs/stress.md. */
    {"--group-rows 0,3,5,13 --n 40 --k 48 --global each --shift 1 --pad 1 --layout prepacked", ""},
    {0},
};

const Operator nvfp4_operator = {
    .name = "nvfp4",
    .summary = "NVFP4 GEMM: plain, gated, batched or grouped",
    .library_operator = TLF_OP_NVFP4_GEMM,
    .params = params,
    .shape_params = 3,
    .params_size = sizeof(Nvfp4Params),
    .state_size = sizeof(Nvfp4State),
    .fixed = fixed,
    .tiny = tiny,
    .draw = draw,
    .draw_choice = draw_choice,
    .settle = settle,
    .describe = describe,
    .query = query,
    .fill = fill,
    .expect = expect,
    .derive = derive,
    .run = run,
};
