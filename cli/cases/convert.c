/* Cases for quantise, dequantise and repack. All three must match the reference bit for bit. */
#include "cases/fp4_matrix.h"
#include "reference/reference.h"

#define MATRIX_PARAMS(X)                                                                           \
    X(INT, rows, 4096, 0, MAX_SIZE, "rows")                                                        \
    X(INT, k, 4096, 0, MAX_SIZE, "columns, a multiple of 16, and for mxfp4 of 32")                 \
    X(INT, batch, 0, 0, MAX_SIZE, "the dimension L; 0 is none")                                    \
    FORMAT_PARAMS(X)                                                                               \
    ALIGNMENT_PARAMS(X)
#define SCALING_PARAMS(X)                                                                          \
    X(ENUM, dtype, FLOAT_TYPES, "type of the unquantised matrix")                                  \
    X(ENUM, global, FP4_GLOBALS, "global scale: each is per matrix, both is host times each")      \
    X(REAL, global_value, 0.003, -1e30, 1e30, "the global scale")
#define QUANTIZE_PARAMS(X)                                                                         \
    X(ENUM, out_layout, "plain|blocked", "layout of the scales")                                   \
    X(BOOL, find, "have the call find the global scale; needs --global device or each")            \
    X(ENUM, data, "normal|wide|ties|special|tiny|zeros",                                           \
      "ties: halfway cases; special: NaN and infinity; tiny: near underflow")
#define LAYOUT_PARAM(X) X(ENUM, layout, FP4_LAYOUTS, "layout of the input")

typedef struct {
    MATRIX_PARAMS(PARAM_FIELD)
    SCALING_PARAMS(PARAM_FIELD)
    QUANTIZE_PARAMS(PARAM_FIELD)
    LAYOUT_PARAM(PARAM_FIELD)
} ConvertParams;

#define PARAM_OWNER ConvertParams
static const Param quantize_params[] = {MATRIX_PARAMS(PARAM_ENTRY) SCALING_PARAMS(PARAM_ENTRY)
                                            QUANTIZE_PARAMS(PARAM_ENTRY){0}};
static const Param dequantize_params[] = {MATRIX_PARAMS(PARAM_ENTRY) SCALING_PARAMS(PARAM_ENTRY)
                                              LAYOUT_PARAM(PARAM_ENTRY){0}};
static const Param repack_params[] = {MATRIX_PARAMS(PARAM_ENTRY) LAYOUT_PARAM(
    PARAM_ENTRY) PARAM_ENTRY(ENUM, out_layout, FP4_LAYOUTS, "layout of the output"){0}};

enum { DATA_NORMAL, DATA_WIDE, DATA_TIES, DATA_SPECIAL, DATA_TINY, DATA_ZEROS };

typedef struct {
    Array *dense;
    Fp4Matrix in, out;
    Fp4Matrix plain; /* quantise: the reference's result. Repack: a prepack, undone */
} ConvertState;

static Fp4Matrix matrix_of(const ConvertParams *p, bool output) {
    return (Fp4Matrix){.is = FORMAT_OF(p, listed_dtype(p->dtype)),
                       .count = p->batch,
                       .rows = p->rows,
                       .k = p->k,
                       .layout = output ? p->out_layout : p->layout,
                       .pad = output ? p->out_pad : p->pad,
                       .shift = output ? p->out_shift : p->shift,
                       .global = p->global,
                       .global_count = p->batch,
                       .global_value = p->global_value,
                       .finds_globals = p->find};
}

static void describe_plain(Job *job, Role role) {
    const ConvertParams *p = job->params;
    ConvertState *s = job->state;
    s->plain = (Fp4Matrix){
        .is = FORMAT_OF(p, listed_dtype(p->dtype)), .count = p->batch, .rows = p->rows, .k = p->k};
    fp4_describe(job, &s->plain, role);
}

static const char *describe_matrix(Job *job, Fp4Matrix *x, Role role) {
    *x = matrix_of(job->params, role == ROLE_OUTPUT);
    return fp4_describe(job, x, role);
}

static void describe_dense(Job *job, const char *name, Role role) {
    const ConvertParams *p = job->params;
    ConvertState *s = job->state;
    bool output = role == ROLE_OUTPUT;
    tlf_tensor view = view_layout(listed_dtype(p->dtype), NULL, output ? p->out_pad : p->pad,
                                  SHAPE(max64(p->batch, 1), p->rows, p->k));
    s->dense = job_array(job, name, role, view, output ? p->out_shift : p->shift);
    s->dense->squeezed = !p->batch;
}

static double quantized_bytes(const Fp4Matrix *x) {
    return (double)max64(x->count, 1) * fp4_bytes_per_matrix(x);
}

static double dense_bytes(const Array *array) {
    return (double)(view_elements(&array->host) * dtype_size(array->host.dtype));
}

static void draw_matrix(ConvertParams *p, Size size, Rng *rng) {
    Fp4Format format = fp4_draw_format(rng);
    SET_FORMAT(p, format);
    p->rows = size == SIZE_WIDE ? rng_int(rng, 2000, 3000) : rng_size(rng, 300);
    p->k = 16 * (size == SIZE_DEEP ? rng_int(rng, 300, 600) : rng_int(rng, 1, 36));
    p->k = fp4_round_k(p->format, p->k);
    p->batch = size == SIZE_DEEP ? 0 : rng_maybe(rng, 0.4, 1, 3);
    DRAW_ALIGNMENT(p, rng);
}

static void draw_scaling(ConvertParams *p, Rng *rng) {
    p->dtype = rng_int(rng, 0, 2);
    p->global = rng_int(rng, GLOBAL_NONE, GLOBAL_BOTH);
    p->global_value = RNG_PICK(rng, 0.003, 0.003, 0.125, 1.7, 40);
}

/* --------------------------------------------------------------------------------- Quantise */

static const char *quantize_describe(Job *job) {
    const ConvertParams *p = job->params;
    ConvertState *s = job->state;
    if (p->find && p->global != GLOBAL_DEVICE && p->global != GLOBAL_EACH)
        return "--find needs --global device or --global each";
    if (p->find && p->format != TLF_FORMAT_NVFP4)
        return "--find needs --format nvfp4";
    describe_dense(job, "x", ROLE_INPUT);
    describe_plain(job, ROLE_HOST);
    return describe_matrix(job, &s->out, ROLE_OUTPUT);
}

static double sample_value(int64_t data, int i) {
    switch (data) {
    case DATA_WIDE: /* rare large values, so that the blocks' maxima cover every scale */
        return ldexp(normal_sample(i), (int)(26 * pow((double)i / PALETTE_SIZE, 24)) - 14);
    case DATA_TIES: /* under a scale of 1 these are the codes and the points between them */
        return i % 5 ? 0.25 * (i % 49 - 24) : 6;
    case DATA_SPECIAL:
        return i >= 24 ? normal_sample(i) : i % 3 == 0 ? NAN : i % 3 == 1 ? INFINITY : -INFINITY;
    case DATA_TINY:
        return ldexp(normal_sample(i), -124);
    case DATA_ZEROS:
        return i < 100 ? normal_sample(i) : 0;
    default:
        return normal_sample(i);
    }
}

static void quantize_fill(Job *job) {
    const ConvertParams *p = job->params;
    const ConvertState *s = job->state;
    Palette palette;
    for (int i = 0; i < PALETTE_SIZE; i++)
        palette.bits[i] = encode(s->dense->host.dtype, sample_value(p->data, i));
    view_fill(s->dense->host, &palette, &job->rng);
    fp4_fill_globals(&s->out);
    job->bytes_read = dense_bytes(s->dense);
    job->bytes_written = quantized_bytes(&s->out);
}

/* The arguments point to `out`. */
static tlf_quantize_args quantize_args(const Job *job, int set, tlf_matrix *out) {
    const ConvertParams *p = job->params;
    const ConvertState *s = job->state;
    *out = fp4_operand(&s->out, set);
    return (tlf_quantize_args){.struct_size = sizeof(tlf_quantize_args),
                               .exec = job->exec,
                               .x = array_tensor(s->dense, set),
                               .out = out,
                               .find_global_scale = (int32_t)p->find};
}

static void quantize_expect(Job *job) {
    const ConvertState *s = job->state;
    tlf_matrix out;
    tlf_quantize_args args = quantize_args(job, HOST_SET, &out);
    out.data = array_tensor(s->plain.codes, HOST_SET);
    out.scales = array_tensor(s->plain.scales, HOST_SET);
    out.zeros = array_tensor(s->plain.zeros, HOST_SET);
    quantize_reference(&args);
    fp4_expect(job, &s->out, &s->plain, true);
    if (!args.find_global_scale)
        return;
    Expectation *e = job_expect(job, s->out.globals, 1, out.global_scales.shape[0]);
    for (int64_t i = 0; i < e->cols; i++)
        e->want[i] = GET(&out.global_scales, i);
}

static tlf_status quantize_query(Job *job, tlf_call_info *info) {
    tlf_matrix out;
    tlf_quantize_args args = quantize_args(job, 0, &out);
    return tlf_quantize_query(&args, info);
}

static tlf_status quantize_run(Job *job, int set) {
    tlf_matrix out;
    tlf_quantize_args args = quantize_args(job, set, &out);
    return tlf_quantize(&args);
}

static void quantize_draw(void *params, Size size, Rng *rng) {
    ConvertParams *p = params;
    draw_matrix(p, size, rng);
    draw_scaling(p, rng);
    if (p->format == TLF_FORMAT_NVFP4) {
        p->out_layout = rng_int(rng, TLF_PLAIN, TLF_BLOCKED);
        p->find = (p->global == GLOBAL_DEVICE || p->global == GLOBAL_EACH) && rng_chance(rng, 0.7);
    }
    p->data = rng_int(rng, DATA_NORMAL, DATA_ZEROS);
}

static const char *const quantize_fixed[] = {
    "--rows 40 --k 256 --data ties",
    "--rows 200 --k 512 --data wide --dtype f32",
    "--rows 40 --k 256 --data special --global device --find",
    "--rows 40 --k 64 --data tiny --dtype f32 --global device --find",
    "--rows 40 --k 64 --data tiny --global device --find",
    "--rows 5 --k 64 --global device --global-value 0",
    "--rows 5 --k 64 --global device --global-value -1",
    "--rows 40 --k 256 --data ties --format mxfp4",
    "--rows 200 --k 512 --data wide --dtype f32 --format mxfp4",
    "--rows 40 --k 64 --data tiny --dtype f32 --format mxfp4",
    "--rows 40 --k 256 --data special --format mxfp4",
    "--rows 40 --k 256 --data ties --format int4 --block 32",
    "--rows 40 --k 272 --data special --format int4 --block 64 --zeros",
    "--rows 40 --k 272 --data tiny --dtype f32 --format int4 --block 0 --zeros",
    "--rows 4 --k 232",
    "--rows 4 --k 48 --format mxfp4",
    NULL,
};

static const ListedCase quantize_tiny[] = {
    {"--rows 5 --k 48 --global device --find", ""},
    {"--rows 9 --k 256 --batch 2 --dtype f32 --out-layout blocked --shift 1", ""},
    {"--rows 5 --k 96 --format mxfp4", ""},
    {"--rows 5 --k 144 --format int4 --zeros", ""},
    {0},
};

const Operator quantize_operator = {
    .name = "quantize",
    .summary = "quantising to a 4-bit format",
    .library_operator = NO_VARIANTS,
    .params = quantize_params,
    .shape_params = 2,
    .params_size = sizeof(ConvertParams),
    .state_size = sizeof(ConvertState),
    .fixed = quantize_fixed,
    .tiny = quantize_tiny,
    .draw = quantize_draw,
    .describe = quantize_describe,
    .query = quantize_query,
    .fill = quantize_fill,
    .expect = quantize_expect,
    .run = quantize_run,
};

/* ------------------------------------------------------------------------------- Dequantise */

static tlf_status prepack_input(Job *job) {
    const ConvertState *s = job->state;
    return fp4_prepack(job, &s->in, 1);
}

static const char *dequantize_describe(Job *job) {
    ConvertState *s = job->state;
    describe_dense(job, "out", ROLE_OUTPUT);
    return describe_matrix(job, &s->in, ROLE_INPUT);
}

static void fill_input(Job *job) {
    const ConvertState *s = job->state;
    fp4_fill(job, &s->in, FP4_ANY_BYTE);
    job->bytes_read = quantized_bytes(&s->in);
    job->bytes_written = s->dense ? dense_bytes(s->dense) : job->bytes_read;
}

static void dequantize_expect(Job *job) {
    const ConvertParams *p = job->params;
    const ConvertState *s = job->state;
    int64_t count, total = max64(p->batch, 1) * p->rows;
    const int64_t *rows = job_sample_rows(job, total, 100 * (double)p->k, &count);
    Expectation *e = job_expect(job, s->dense, count, p->k);
    tlf_matrix x = fp4_operand(&s->in, HOST_SET);
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++) {
        e->first[i] = rows[i] * p->k;
        dequantize_reference(&x, rows[i] / p->rows, rows[i] % p->rows, s->dense->host.dtype,
                             e->want + i * p->k);
    }
}

static tlf_status dequantize_run(Job *job, int set) {
    const ConvertState *s = job->state;
    tlf_matrix x = fp4_operand(&s->in, set);
    tlf_dequantize_args args = {
        .struct_size = sizeof args, .exec = job->exec, .x = &x, .out = array_tensor(s->dense, set)};
    return tlf_dequantize(&args);
}

static void dequantize_draw(void *params, Size size, Rng *rng) {
    ConvertParams *p = params;
    draw_matrix(p, size, rng);
    draw_scaling(p, rng);
    p->layout = fp4_draw_layout(p->format, rng);
}

static const char *const dequantize_fixed[] = {
    "--rows 256 --k 512",
    "--rows 256 --k 512 --dtype bf16 --layout prepacked",
    "--rows 256 --k 512 --dtype f32 --format mxfp4 --layout prepacked",
    "--rows 100 --k 400 --format int4 --block 0 --zeros --layout prepacked",
    "--rows 0 --k 64",
    NULL,
};

static const ListedCase dequantize_tiny[] = {
    {"--rows 5 --k 48 --shift 1", ""},
    {"--rows 9 --k 256 --dtype bf16 --layout prepacked", ""},
    {"--rows 9 --k 160 --format mxfp4 --layout prepacked", ""},
    {0},
};

const Operator dequantize_operator = {
    .name = "dequantize",
    .summary = "decoding a 4-bit matrix",
    .library_operator = NO_VARIANTS,
    .params = dequantize_params,
    .shape_params = 2,
    .params_size = sizeof(ConvertParams),
    .state_size = sizeof(ConvertState),
    .fixed = dequantize_fixed,
    .tiny = dequantize_tiny,
    .draw = dequantize_draw,
    .describe = dequantize_describe,
    .fill = fill_input,
    .expect = dequantize_expect,
    .derive = prepack_input,
    .run = dequantize_run,
};

/* ----------------------------------------------------------------------------------- Repack */

static const char *repack_describe(Job *job) {
    ConvertState *s = job->state;
    const char *problem = describe_matrix(job, &s->in, ROLE_INPUT);
    if (!problem)
        problem = describe_matrix(job, &s->out, ROLE_OUTPUT);
    if (s->out.packed)
        describe_plain(job, ROLE_OUTPUT);
    return problem;
}

static void repack_expect(Job *job) {
    const ConvertState *s = job->state;
    fp4_expect(job, s->out.packed ? &s->plain : &s->out, &s->in, false);
}

static tlf_status repack_run(Job *job, int set) {
    const ConvertState *s = job->state;
    return fp4_repack(job, fp4_operand(&s->in, set), fp4_operand(&s->out, set));
}

/* A prepack is opaque, so it is judged by what undoing it gives. */
static tlf_status repack_finish(Job *job, int set) {
    const ConvertState *s = job->state;
    return s->out.packed ? fp4_repack(job, fp4_operand(&s->out, set), fp4_operand(&s->plain, set))
                         : TLF_OK;
}

static void repack_draw(void *params, Size size, Rng *rng) {
    ConvertParams *p = params;
    draw_matrix(p, size, rng);
    p->layout = fp4_draw_layout(p->format, rng);
    p->out_layout = fp4_draw_layout(p->format, rng);
}

static const char *const repack_fixed[] = {
    "--rows 100 --k 48 --out-layout prepacked",
    "--rows 100 --k 48 --layout prepacked --out-layout blocked",
    "--rows 100 --k 48 --layout prepacked --out-layout prepacked2",
    "--rows 100 --k 416 --format mxfp4 --out-layout prepacked",
    "--rows 100 --k 400 --format int4 --block 0 --zeros --out-layout prepacked",
    NULL,
};

static const ListedCase repack_tiny[] = {
    {"--rows 5 --k 48 --out-layout prepacked", ""},
    {"--rows 9 --k 256 --layout prepacked --out-layout blocked", ""},
    {"--rows 9 --k 160 --format mxfp4 --out-layout prepacked", ""},
    {"--rows 9 --k 144 --format int4 --zeros --out-layout prepacked", ""},
    {0},
};

const Operator repack_operator = {
    .name = "repack",
    .summary = "changing a 4-bit matrix's layout",
    .library_operator = NO_VARIANTS,
    .params = repack_params,
    .shape_params = 2,
    .params_size = sizeof(ConvertParams),
    .state_size = sizeof(ConvertState),
    .fixed = repack_fixed,
    .tiny = repack_tiny,
    .draw = repack_draw,
    .describe = repack_describe,
    .fill = fill_input,
    .expect = repack_expect,
    .derive = prepack_input,
    .run = repack_run,
    .finish = repack_finish,
};
