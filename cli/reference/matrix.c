/* 4-bit matrices: decoding and quantising. A code times its block's scale has at most 15
 * significant bits, so decoded rows are exact as floats. */
#include <stdlib.h>

#include "reference/products.h"

int64_t blocked_scale_bytes(int64_t rows, int64_t k) {
    return ceil_div(rows, 128) * ceil_div(k, 64) * 512;
}

int64_t blocked_scale_offset(int64_t k, int64_t row, int64_t block) {
    int64_t tile = row / 128 * ceil_div(k, 64) + block / 4;
    return tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

int64_t block_length(int64_t format, int64_t block, int64_t k) {
    if (format == TLF_FORMAT_INT4)
        return block ? block : max64(k, 1);
    return format == TLF_FORMAT_MXFP4 ? 32 : 16;
}

void *row_of(const tlf_tensor *view, int64_t matrix, int64_t row) {
    return view->ndim == 3 ? AT(view, matrix, row) : AT(view, row);
}

float global_scale(const tlf_matrix *x, int64_t matrix) {
    const tlf_tensor *scales = &x->global_scales;
    float host = x->has_global_scale ? x->global_scale : 1;
    return scales->dtype ? host * (float)GET(scales, scales->shape[0] == 1 ? 0 : matrix) : host;
}

/* One row of a plain matrix. */
typedef struct {
    const tlf_matrix *x;
    uint8_t *codes, *scales, *zeros;
    int64_t length, blocks;
} Stored;

static Stored stored_row(const tlf_matrix *x, int64_t matrix, int64_t row) {
    int64_t length = block_length(x->format, x->block, x->k);
    return (Stored){x,
                    row_of(&x->data, matrix, row),
                    row_of(&x->scales, matrix, row),
                    x->has_zeros ? row_of(&x->zeros, matrix, row) : NULL,
                    length,
                    ceil_div(x->k, length)};
}

static Range block_span(const Stored *s, int64_t block) {
    return (Range){block * s->length, min64((block + 1) * s->length, s->x->k)};
}

static float scale_of(const Stored *s, int64_t block) {
    if (s->x->format == TLF_FORMAT_INT4)
        return (float)load_element(s->scales + 2 * block, s->x->scale_dtype);
    return (s->x->format == TLF_FORMAT_MXFP4 ? e8m0_value : e4m3_value)(s->scales[block]);
}

/* What each of the 16 codes means under a scale. */
static void tabulate(const Stored *s, int64_t block, float scale, float table[16]) {
    int zero = s->zeros ? s->zeros[block] & 15 : 8;
    if (s->x->format == TLF_FORMAT_INT4) {
        for (int code = 0; code < 16; code++)
            table[code] = (float)(code - zero) * scale;
    } else {
        for (int code = 0; code < 16; code++)
            table[code] = e2m1_values[code] * scale;
    }
}

static void look_up(const Stored *s, int64_t block, const float table[16], float *out) {
    Range span = block_span(s, block);
    for (int64_t i = span.begin / 2; i < span.end / 2; i++) {
        out[2 * i] = table[s->codes[i] & 15];
        out[2 * i + 1] = table[s->codes[i] >> 4];
    }
}

/* Of a row of MXFP4, among the blocks that hold more than zeros. */
static double largest_scale(const Stored *s) {
    unsigned top = 0;
    for (int64_t block = 0; block < s->blocks; block++)
        for (int i = 0; i < 16 && s->scales[block] > top; i++)
            top = s->codes[16 * block + i] & 0x77 ? s->scales[block] : top;
    return e8m0_value(top);
}

void decode_row(const tlf_matrix *x, int64_t matrix, int64_t row, Arithmetic how, Row *out) {
    Stored s = stored_row(x, matrix, row);
    bool mxfp4 = x->format == TLF_FORMAT_MXFP4;
    bool narrow = how.kind == ON_GPU && x->format == TLF_FORMAT_INT4;
    double top = mxfp4 ? largest_scale(&s) : 0, unit = mxfp4 ? top / 64 : 6;
    double faint = how.kind != ON_GPU ? 0 : top * (how.dtype == TLF_F16 ? 0x1p-24 : 0x1p-126);
    out->scale = global_scale(x, matrix);
    out->doubted = false;
    for (int64_t block = 0; block < s.blocks; block++) {
        float scale = scale_of(&s, block), table[16];
        tabulate(&s, block, narrow ? (float)round_to(how.dtype, scale) : scale, table);
        for (int code = 0; narrow && code < 16; code++)
            table[code] = (float)round_to(how.dtype, table[code]);
        for (int code = 0; how.kind == IN_FP8 && code < 8; code++) {
            table[code] = (float)(round_to(TLF_E4M3, table[code] / unit) * unit);
            table[code + 8] = -table[code];
        }
        look_up(&s, block, table, out->values);
        out->doubted |= mxfp4 && scale < faint;
    }
    for (int64_t i = 0; out->doubted && i < x->k; i++)
        out->doubts[i] = scale_of(&s, i / 32) < faint ? fabsf(out->values[i]) : 0;
    if (how.kind == BEFORE_FP8)
        doubt_as_e4m3(out, x->k, unit);
}

void dequantize_reference(const tlf_matrix *x, int64_t matrix, int64_t row, int dtype,
                          double *want) {
    Stored s = stored_row(x, matrix, row);
    float *values = allocate_zeros((size_t)x->k, sizeof *values), table[16];
    for (int64_t block = 0; block < s.blocks; block++) {
        tabulate(&s, block, scale_of(&s, block) * global_scale(x, matrix), table);
        look_up(&s, block, table, values);
    }
    for (int64_t i = 0; i < x->k; i++)
        want[i] = round_to(dtype, values[i]);
    free(values);
}

static unsigned mxfp4_scale(float ratio) {
    unsigned scale = 0;
    for (unsigned step = 128; step; step /= 2)
        if (scale + step < E8M0_NAN && ratio > 7.0 * e8m0_value(scale + step - 1))
            scale += step;
    return scale;
}

/* `low` and `high` span the block and 0. Both are NaN if the scale is to be. */
static void store_scale(const Stored *s, int64_t block, float low, float high, float global) {
    float amax = fmaxf(-low, high);
    if (s->x->format == TLF_FORMAT_INT4) {
        int dtype = s->x->scale_dtype;
        float scale = amax == 0 ? 1 : (s->zeros ? (high - low) / 15 : amax / 7.5f) / global;
        double kept =
            fmin(fmax(scale, dtype == TLF_F16 ? 0x1p-24 : 0x1p-133), largest_finite(dtype));
        store_element(s->scales + 2 * block, dtype, isnan(amax) ? NAN : kept);
    } else if (s->x->format == TLF_FORMAT_MXFP4) {
        s->scales[block] = isnan(amax) ? E8M0_NAN : mxfp4_scale(amax / global);
    } else {
        unsigned scale = amax == 0 ? E4M3_ONE : e4m3_encode(fmaxf(amax / 6 / global, 0x1p-9f));
        s->scales[block] = isnan(amax) ? E4M3_NAN : scale;
    }
}

static float quotient(float x, float step) {
    return x == 0 ? x : x / step;
}

static unsigned int4_code(float steps, unsigned zero) {
    return (unsigned)fminf(fmaxf(rintf(steps) + (float)zero, 0), 15);
}

/* A block with a NaN scale gets codes of no meaning. */
static void quantize_block(const Stored *s, int64_t block, const float *x, float global) {
    Range span = block_span(s, block);
    float low = 0, high = 0;
    bool finite = isfinite(global) && global > 0;
    for (int64_t i = span.begin; i < span.end; i++) {
        finite = finite && isfinite(x[i]);
        low = fminf(low, x[i]);
        high = fmaxf(high, x[i]);
    }
    store_scale(s, block, finite ? low : NAN, finite ? high : NAN, global);
    float step = scale_of(s, block) * global;
    unsigned zero = s->zeros ? int4_code(quotient(-low, step), 0) : 8;
    if (s->zeros)
        s->zeros[block] = (uint8_t)zero;
    for (int64_t i = span.begin; i < span.end; i++) {
        float steps = quotient(x[i], step);
        unsigned code =
            s->x->format == TLF_FORMAT_INT4 ? int4_code(steps, zero) : e2m1_encode(steps);
        s->codes[i / 2] = (uint8_t)(i % 2 ? s->codes[i / 2] | code << 4 : code);
    }
}

/* `number` counts the rows of all matrices. The caller frees the result. */
static float *widen_row(const tlf_tensor *x, int64_t number) {
    int64_t rows = x->shape[x->ndim - 2], k = x->shape[x->ndim - 1];
    float *values = allocate((size_t)k * sizeof *values);
    load_floats(row_of(x, number / rows, number % rows), x->dtype, 1, k, values);
    return values;
}

static float find_global_scale(const tlf_tensor *x, Range matrices) {
    int64_t rows = x->shape[x->ndim - 2];
    float amax = 0;
#pragma omp parallel for reduction(max : amax)
    for (int64_t number = matrices.begin * rows; number < matrices.end * rows; number++) {
        float *values = widen_row(x, number);
        for (int64_t i = 0; i < x->shape[x->ndim - 1]; i++)
            amax = isfinite(values[i]) && fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
        free(values);
    }
    return amax == 0 ? 1 : fmaxf(amax / (6 * 448), 0x1p-117f);
}

void quantize_reference(const tlf_quantize_args *args) {
    const tlf_tensor *x = &args->x, *globals = &args->out->global_scales;
    int64_t matrices = x->ndim == 3 ? x->shape[0] : 1, rows = x->shape[x->ndim - 2];
    for (int64_t i = 0; args->find_global_scale && i < globals->shape[0]; i++) {
        Range covered = globals->shape[0] == 1 ? (Range){0, matrices} : (Range){i, i + 1};
        SET(globals, find_global_scale(x, covered), i);
    }
#pragma omp parallel for
    for (int64_t number = 0; number < matrices * rows; number++) {
        Stored s = stored_row(args->out, number / rows, number % rows);
        float *values = widen_row(x, number), global = global_scale(args->out, number / rows);
        for (int64_t block = 0; block < s.blocks; block++)
            quantize_block(&s, block, values, global);
        free(values);
    }
}
