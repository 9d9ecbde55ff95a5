/* NVFP4: decoding, quantising and the three GEMMs. A code times its block scale has at most six
 * significant bits, so decoded rows are exact as floats. */
#include <stdlib.h>

#include "reference/reference.h"

int64_t blocked_scale_bytes(int64_t rows, int64_t k) {
    return ceil_div(rows, 128) * ceil_div(k, 64) * 512;
}

int64_t blocked_scale_offset(int64_t k, int64_t row, int64_t block) {
    int64_t tile = row / 128 * ceil_div(k, 64) + block / 4;
    return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

/* A row of a matrix that may lack the leading dimension, and then serves every entry. */
static void *row_of(const tlf_tensor *view, int64_t matrix, int64_t row) {
    return view->ndim == 3 ? AT(view, matrix, row) : AT(view, row);
}

static int64_t depth_of(const tlf_nvfp4 *x) {
    return 2 * x->data.shape[x->data.ndim - 1];
}

static float global_scale(const tlf_nvfp4 *x, int64_t matrix) {
    const tlf_tensor *scales = &x->global_scales;
    float host = x->has_global_scale ? x->global_scale : 1;
    return scales->dtype ? host * (float)GET(scales, scales->shape[0] == 1 ? 0 : matrix) : host;
}

/* out = code * (block scale * factor). */
static void decode_row(const tlf_nvfp4 *x, int64_t matrix, int64_t row, float factor, float *out) {
    const uint8_t *codes = row_of(&x->data, matrix, row), *scales = row_of(&x->scales, matrix, row);
    float values[16];
    for (unsigned code = 0; code < 16; code++)
        values[code] = e2m1_value(code);
    for (int64_t block = 0; block < depth_of(x) / 16; block++) {
        float scale = e4m3_value(scales[block]) * factor;
        for (int64_t i = 8 * block; i < 8 * block + 8; i++) {
            out[2 * i] = values[codes[i] & 15] * scale;
            out[2 * i + 1] = values[codes[i] >> 4] * scale;
        }
    }
}

void dequantize_reference(const tlf_nvfp4 *x, int64_t matrix, int64_t row, int dtype,
                          double *want) {
    float *values = allocate((size_t)depth_of(x) * sizeof *values);
    decode_row(x, matrix, row, global_scale(x, matrix), values);
    for (int64_t i = 0; i < depth_of(x); i++)
        want[i] = round_to(dtype, values[i]);
    free(values);
}

/* Returns the block's scale. A NaN block's codes are left as zeros. */
static uint8_t quantize_block(const float x[16], float global, uint8_t codes[8]) {
    float amax = 0;
    bool finite = isfinite(global) && global > 0;
    for (int i = 0; i < 16; i++) {
        finite = finite && isfinite(x[i]);
        amax = fmaxf(amax, fabsf(x[i]));
        codes[i / 2] = 0;
    }
    if (!finite)
        return E4M3_NAN;
    unsigned scale = amax == 0 ? E4M3_ONE : e4m3_encode(fmaxf(amax / 6 / global, 0x1p-9f));
    float divisor = e4m3_value(scale) * global;
    for (int i = 0; i < 16; i++)
        codes[i / 2] |= (uint8_t)(e2m1_encode(x[i] / divisor) << i % 2 * 4);
    return (uint8_t)scale;
}

static void load_block(const tlf_tensor *x, int64_t matrix, int64_t row, int64_t block,
                       float out[16]) {
    const char *start = row_of(x, matrix, row);
    load_floats(start + 16 * block * dtype_size(x->dtype), x->dtype, 1, 16, out);
}

static float find_global_scale(const tlf_tensor *x, Range matrices) {
    int64_t rows = x->shape[x->ndim - 2], blocks = x->shape[x->ndim - 1] / 16;
    float amax = 0;
#pragma omp parallel for reduction(max : amax)
    for (int64_t row = matrices.begin * rows; row < matrices.end * rows; row++) {
        for (int64_t block = 0; block < blocks; block++) {
            float values[16];
            load_block(x, row / rows, row % rows, block, values);
            for (int i = 0; i < 16; i++)
                amax = isfinite(values[i]) && fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
        }
    }
    return amax == 0 ? 1 : fmaxf(amax / (6 * 448), 0x1p-117f);
}

void quantize_reference(const tlf_nvfp4_quantize_args *args) {
    const tlf_tensor *x = &args->x, *globals = &args->out.global_scales;
    int64_t matrices = x->ndim == 3 ? x->shape[0] : 1, rows = x->shape[x->ndim - 2];
    for (int64_t i = 0; args->find_global_scale && i < globals->shape[0]; i++) {
        Range covered = globals->shape[0] == 1 ? (Range){0, matrices} : (Range){i, i + 1};
        SET(globals, find_global_scale(x, covered), i);
    }
#pragma omp parallel for
    for (int64_t number = 0; number < matrices * rows; number++) {
        int64_t matrix = number / rows, row = number % rows;
        uint8_t *codes = row_of(&args->out.data, matrix, row);
        uint8_t *scales = row_of(&args->out.scales, matrix, row);
        float global = global_scale(&args->out, matrix), values[16];
        for (int64_t block = 0; block < depth_of(&args->out) / 16; block++) {
            load_block(x, matrix, row, block, values);
            scales[block] = quantize_block(values, global, codes + 8 * block);
        }
    }
}

void nvfp4_group_rows(const tlf_tensor *ends, int64_t m, Range *groups) {
    for (int64_t group = 0, begin = 0; group < ends->shape[0]; begin = groups[group++].end)
        groups[group] = (Range){begin, clamp64((int64_t)GET(ends, group), begin, m)};
}

typedef struct {
    double value, error;
} Estimate;

static Estimate product(const float *a, const float *b, int64_t k, double scale) {
    Sum sum = dot(a, b, k);
    return (Estimate){scale * sum.value, fabs(scale) * accumulation_error(sum.magnitude, k)};
}

static Estimate gate(int activation, Estimate x, Estimate up) {
    /* tanh-GELU is x * sigmoid(2 * inner), which loses nothing far below zero. */
    double inner = sqrt(2 / M_PI) * (x.value + 0.044715 * x.value * x.value * x.value);
    double active = x.value / (1 + exp(activation == TLF_SILU ? -x.value : -2 * inner));
    double active_error = 1.2 * x.error + 0x1p-20 * fabs(x.value); /* no slope is above 1.2 */
    return (Estimate){active * up.value,
                      active_error * (fabs(up.value) + up.error) + fabs(active) * up.error};
}

/* Column `col` of the sampled rows `a`, all of which meet one matrix of b. */
static void gemm_column(const tlf_nvfp4_gemm_args *args, int64_t matrix, int64_t col,
                        const float *a, Range rows, double *want, double *tolerance) {
    const tlf_tensor *bias = &args->bias;
    int64_t k = depth_of(&args->b), n = args->out.shape[args->out.ndim - 1];
    bool gated = args->b2.data.dtype;
    float *b = allocate(2 * (size_t)k * sizeof *b), *b2 = b + k;
    decode_row(&args->b, matrix, col, 1, b);
    if (gated)
        decode_row(&args->b2, matrix, col, 1, b2);
    double a_scale = global_scale(&args->a_nvfp4, matrix);
    double scale = a_scale * global_scale(&args->b, matrix);
    double scale2 = a_scale * global_scale(&args->b2, matrix);
    double offset = !bias->dtype ? 0 : bias->ndim == 2 ? GET(bias, matrix, col) : GET(bias, col);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        Estimate x = product(a + row * k, b, k, scale);
        if (gated)
            x = gate(args->activation, x, product(a + row * k, b2, k, scale2));
        x.value += offset;
        want[row * n + col] = x.value;
        tolerance[row * n + col] =
            x.error + rounding_error(args->out.dtype, fabs(x.value) + x.error);
    }
    free(b);
}

static float *decode_a(const tlf_nvfp4_gemm_args *args, const int64_t *rows, int64_t count) {
    int64_t k = depth_of(&args->b), m = args->out.shape[args->out.ndim - 2];
    float *a = allocate((size_t)(count * k) * sizeof *a);
#pragma omp parallel for if (count * k > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count; i++) {
        if (args->a.dtype)
            load_floats(row_of(&args->a, rows[i] / m, rows[i] % m), args->a.dtype, 1, k, a + i * k);
        else
            decode_row(&args->a_nvfp4, rows[i] / m, rows[i] % m, 1, a + i * k);
    }
    return a;
}

void nvfp4_gemm_reference(const tlf_nvfp4_gemm_args *args, const int64_t *rows, int64_t count,
                          double *want, double *tolerance) {
    const tlf_tensor *out = &args->out;
    int64_t m = out->shape[out->ndim - 2], n = out->shape[out->ndim - 1];
    int64_t matrices = args->ends.dtype ? args->ends.shape[0] : out->ndim == 3 ? out->shape[0] : 1;
    Range *ranges = allocate_zeros((size_t)matrices, sizeof *ranges);
    if (args->ends.dtype)
        nvfp4_group_rows(&args->ends, m, ranges);

    /* Turn each matrix's rows into its share of the sample. What is left is past the last end. */
    int64_t next = 0;
    for (int64_t matrix = 0; matrix < matrices; matrix++) {
        int64_t begin = next, end = args->ends.dtype ? ranges[matrix].end : (matrix + 1) * m;
        while (next < count && rows[next] < end)
            next++;
        ranges[matrix] = (Range){begin, next};
    }
    for (int64_t i = next * n; i < count * n; i++)
        want[i] = tolerance[i] = 0;

    float *a = decode_a(args, rows, count);
#pragma omp parallel for schedule(dynamic, 8)
    for (int64_t task = 0; task < matrices * n; task++) {
        Range range = ranges[task / n];
        if (range.begin < range.end)
            gemm_column(args, task / n, task % n, a, range, want, tolerance);
    }
    free(a);
    free(ranges);
}
