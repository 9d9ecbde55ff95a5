/* The formats, layouts and arrays of 4-bit operands. */
#include "cases/fp4_matrix.h"

#include "reference/reference.h"

Fp4Format fp4_format(Fp4Format given, int dtype) {
    if (given.format == TLF_FORMAT_INT4 && !given.scale_dtype)
        given.scale_dtype = dtype == TLF_F16 ? TLF_F16 : TLF_BF16;
    return given;
}

Fp4Format fp4_draw_format(Rng *rng) {
    Fp4Format f = {.format = (int64_t)RNG_PICK(rng, 0, 0, 1, 2), .block = USUAL_BLOCK};
    if (f.format == TLF_FORMAT_INT4) {
        f.block = (int64_t)RNG_PICK(rng, 32, 64, 128, 0);
        f.zeros = rng_chance(rng, 0.5);
        f.scale_dtype = rng_maybe(rng, 0.5, TLF_F16, TLF_BF16);
    }
    return f;
}

int64_t fp4_draw_layout(int64_t format, Rng *rng) {
    if (format == TLF_FORMAT_NVFP4)
        return (int64_t)RNG_PICK(rng, 0, 1, 2, 3, 3);
    return rng_chance(rng, 0.35) ? TLF_PLAIN : TLF_PREPACKED_V2;
}

int64_t fp4_round_k(int64_t format, int64_t k) {
    return round_up(k, format == TLF_FORMAT_MXFP4 ? 32 : 16);
}

int64_t fp4_blocks(const Fp4Matrix *x) {
    return ceil_div(x->k, block_length(x->is.format, x->is.block, x->k));
}

static int scale_dtype(const Fp4Matrix *x) {
    return x->is.format == TLF_FORMAT_INT4 ? (int)x->is.scale_dtype : TLF_U8;
}

static tlf_matrix without_tensors(const Fp4Matrix *x, int64_t layout) {
    return (tlf_matrix){.struct_size = sizeof(tlf_matrix),
                        .format = (int32_t)x->is.format,
                        .layout = (int32_t)layout,
                        .block = x->is.format == TLF_FORMAT_INT4 ? (int32_t)x->is.block : 0,
                        .scale_dtype = (int32_t)x->is.scale_dtype,
                        .has_zeros = (int32_t)x->is.zeros,
                        .rows = x->rows,
                        .k = x->k};
}

/* [matrices, ...]. Without a leading dimension, it is there but hidden from the library. */
static Array *add_array(Job *job, const Fp4Matrix *x, const char *name, Role role, int dtype,
                        int ndim, const int64_t *shape) {
    Array *array =
        job_array(job, name, role, view_layout(dtype, NULL, x->pad, ndim, shape), x->shift);
    array->squeezed = !x->count;
    return array;
}

static const char *describe_prepack(Job *job, Fp4Matrix *x, Role role) {
    tlf_matrix shape = without_tensors(x, x->layout);
    int64_t bytes, unused;
    if (tlf_matrix_bytes(&shape, &bytes, &unused, &unused) != TLF_OK)
        return tlf_last_error();
    Fp4Matrix aligned = {.count = x->count, .pad = 16 * x->pad, .shift = 16 * x->shift};
    x->packed = add_array(job, &aligned, "prepack", role == ROLE_OUTPUT ? role : ROLE_DERIVED,
                          TLF_U8, SHAPE(max64(x->count, 1), bytes));
    return NULL;
}

static const char *check_format(Job *job, const Fp4Matrix *x) {
    Fp4Format f = x->is;
    if (f.format != TLF_FORMAT_INT4 && (f.block != USUAL_BLOCK || f.zeros || f.scale_dtype))
        return "--block, --zeros and --scale-dtype need --format int4";
    if (f.block && f.block != 32 && f.block != 64 && f.block != 128)
        return "--block must be 32, 64 or 128, or 0 for a whole row";
    if (f.format != TLF_FORMAT_NVFP4 && x->layout == TLF_BLOCKED)
        return "only nvfp4 has a blocked layout";
    if (x->k != fp4_round_k(f.format, x->k))
        job->refusal = f.format == TLF_FORMAT_MXFP4 ? "multiple of 32" : "multiple of 16";
    return NULL;
}

const char *fp4_describe(Job *job, Fp4Matrix *x, Role role) {
    const char *problem = check_format(job, x);
    if (problem)
        return problem;
    if (x->is.format != TLF_FORMAT_NVFP4 && x->layout == TLF_PREPACKED_V1)
        x->layout = TLF_PREPACKED_V2;
    int64_t matrices = max64(x->count, 1), blocks = fp4_blocks(x);
    bool output = role == ROLE_OUTPUT, packed = x->layout >= TLF_PREPACKED_V1;
    bool blocked = x->layout == TLF_BLOCKED;
    Role plain = packed ? ROLE_SOURCE : role;
    if (!(output && packed))
        x->codes = add_array(job, x, "data", plain, TLF_U8, SHAPE(matrices, x->rows, x->k / 2));
    if (!(output && (packed || blocked)))
        x->scales = add_array(job, x, "scales", blocked ? ROLE_HOST : plain, scale_dtype(x),
                              SHAPE(matrices, x->rows, blocks));
    if (!(output && packed) && x->is.zeros)
        x->zeros = add_array(job, x, "zeros", plain, TLF_U8, SHAPE(matrices, x->rows, blocks));
    if (blocked)
        x->blocked = add_array(job, x, "scales", role, TLF_U8,
                               SHAPE(matrices, blocked_scale_bytes(x->rows, x->k)));
    problem = packed ? describe_prepack(job, x, role) : NULL;
    if (x->global >= GLOBAL_DEVICE) {
        int64_t count = x->global == GLOBAL_DEVICE ? 1 : max64(x->global_count, 1);
        x->globals = job_array(job, "global_scales", x->finds_globals ? ROLE_OUTPUT : ROLE_INPUT,
                               DENSE(TLF_F32, count), 1);
    }
    return problem;
}

static tlf_matrix in_layout(const Fp4Matrix *x, int64_t layout, int set) {
    tlf_matrix m = without_tensors(x, layout);
    if (layout >= TLF_PREPACKED_V1) {
        m.data = array_tensor(x->packed, set);
        return m;
    }
    m.data = array_tensor(x->codes, set);
    m.scales = array_tensor(layout == TLF_BLOCKED ? x->blocked : x->scales, set);
    m.zeros = array_tensor(x->zeros, set);
    return m;
}

tlf_matrix fp4_operand(const Fp4Matrix *x, int set) {
    tlf_matrix m = in_layout(x, set == HOST_SET ? TLF_PLAIN : x->layout, set);
    m.has_global_scale = x->global == GLOBAL_HOST || x->global == GLOBAL_BOTH;
    m.global_scale = m.has_global_scale ? (float)x->global_value : 0;
    m.global_scales = array_tensor(x->globals, set);
    return m;
}

tlf_status fp4_repack(const Job *job, tlf_matrix from, tlf_matrix to) {
    tlf_repack_args args = {.struct_size = sizeof args, .exec = job->exec, .x = &from, .out = &to};
    args.exec.variant = NULL;
    return tlf_repack(&args);
}

tlf_status fp4_prepack(const Job *job, const Fp4Matrix *matrices, int count) {
    tlf_status status = TLF_OK;
    for (const Fp4Matrix *x = matrices; x < matrices + count && status == TLF_OK; x++)
        if (x->packed)
            status = fp4_repack(job, in_layout(x, TLF_PLAIN, 0), fp4_operand(x, 0));
    return status;
}

double fp4_bytes_per_matrix(const Fp4Matrix *x) {
    int64_t row_bytes = x->k / 2 + fp4_blocks(x) * (dtype_size(scale_dtype(x)) + x->is.zeros);
    return (double)x->rows * (double)row_bytes;
}
