/* Products as the public header says that a GPU rounds them: INT4 in 16 bits, and the other formats
 * in FP8, with sums cut as Hopper's tensor cores cut them. No CPU kernel rounds so, and this is
 * what tries the command's references for both. */
#include <stdlib.h>
#include <string.h>

#include "base/view.h"
#include "mock.h"

enum { STEP = 32, KEPT_BITS = 14 };

__typeof__(tlf_repack) __real_tlf_repack;

/* Rows of rounded values over all matrices, each with the factor that restores it. */
typedef struct {
    float *values, *factors;
    int64_t matrices, rows, k;
    bool fp8;
} Weights;

static float to_e4m3(double x) {
    return (float)(mock_fault("unrounded") ? x : round_to(TLF_E4M3, x));
}

static float global_of(const tlf_matrix *x, int64_t matrix) {
    const tlf_tensor *each = &x->global_scales;
    float host = x->has_global_scale ? x->global_scale : 1;
    return each->dtype ? host * (float)GET(each, matrix % each->shape[0]) : host;
}

/* Returns the row's unit. */
static double round_weight_row(bool mxfp4, const uint8_t *codes, const uint8_t *scales, int64_t k,
                               float *out) {
    unsigned top = 0;
    for (int64_t i = 0; mxfp4 && i < k / 2; i++)
        top = codes[i] & 0x77 && scales[i / 16] > top ? scales[i / 16] : top;
    double unit = mxfp4 ? e8m0_value(top) / 64.0 : 6;
    for (int64_t i = 0; i < k; i++) {
        double scale = mxfp4 ? e8m0_value(scales[i / 32]) : e4m3_value(scales[i / 16]);
        out[i] = to_e4m3(e2m1_values[codes[i / 2] >> 4 * (i % 2) & 15] * scale / unit);
    }
    return unit;
}

static void round_int4_row(const tlf_matrix *x, int64_t matrix, int64_t row, int dtype,
                           float *out) {
    for (int64_t i = 0; i < x->k; i++) {
        int64_t block = x->block ? i / x->block : 0;
        int code = (int)GET(&x->data, matrix, row, i / 2) >> 4 * (i % 2) & 15;
        int zero = x->has_zeros ? (int)GET(&x->zeros, matrix, row, block) & 15 : 8;
        double scale = round_to(dtype, GET(&x->scales, matrix, row, block));
        out[i] = (float)round_to(dtype, (code - zero) * scale);
    }
}

/* A plain [matrices, rows, K] copy. Free its data. */
static tlf_matrix unpack(const tlf_matrix *x, int64_t matrices) {
    bool int4 = x->format == TLF_FORMAT_INT4;
    int64_t length = !int4 ? 16 << x->format : x->block ? x->block : max64(x->k, 1);
    int64_t blocks = ceil_div(x->k, length), room = matrices * x->rows * x->k;
    uint8_t *bytes = allocate(3 * (size_t)room);
    tlf_matrix from = *x, plain = *x;
    plain.layout = TLF_PLAIN;
    plain.data = tlf_contiguous(bytes, TLF_U8, SHAPE(matrices, x->rows, x->k / 2));
    plain.scales = tlf_contiguous(bytes + room, int4 ? x->scale_dtype : TLF_U8,
                                  SHAPE(matrices, x->rows, blocks));
    if (x->has_zeros)
        plain.zeros = tlf_contiguous(bytes + 2 * room, TLF_U8, SHAPE(matrices, x->rows, blocks));
    if (x->data.ndim == 1)
        from.data = tlf_contiguous(x->data.data, TLF_U8, SHAPE(1, x->data.shape[0]));
    if (__real_tlf_repack(&(tlf_repack_args){sizeof(tlf_repack_args), .x = &from, .out = &plain}))
        fatal(EXIT_DEVICE, "%s", tlf_last_error());
    return plain;
}

/* `x` is prepacked, and will meet rows of `dtype`. */
static Weights round_weights(const tlf_matrix *x, int dtype) {
    Weights w = {.matrices = x->data.ndim == 2 ? x->data.shape[0] : 1,
                 .rows = x->rows,
                 .k = x->k,
                 .fp8 = x->format != TLF_FORMAT_INT4};
    tlf_matrix plain = unpack(x, w.matrices);
    w.values = allocate_zeros((size_t)(w.matrices * w.rows * (w.k + 1)), sizeof(float));
    w.factors = w.values + w.matrices * w.rows * w.k;
    for (int64_t i = 0; i < w.matrices * w.rows; i++) {
        int64_t matrix = i / w.rows, row = i % w.rows;
        double unit = 1;
        if (w.fp8)
            unit = round_weight_row(x->format == TLF_FORMAT_MXFP4, AT(&plain.data, matrix, row),
                                    AT(&plain.scales, matrix, row), w.k, w.values + i * w.k);
        else
            round_int4_row(&plain, matrix, row, dtype == TLF_E4M3 ? x->scale_dtype : dtype,
                           w.values + i * w.k);
        w.factors[i] = (float)(unit * global_of(x, matrix));
    }
    free(plain.data.data);
    return w;
}

/* Returns the row's scale. */
static float round_token(const Weights *w, float *a) {
    int64_t k = w->k;
    if (!w->fp8)
        return 1;
    float amax = 0;
    for (int64_t i = 0; i < k; i++)
        amax = isfinite(a[i]) && !isnan(amax) ? fmaxf(amax, fabsf(a[i])) : NAN;
    float scale = isnan(amax) ? NAN : fmaxf(amax / 448, 0x1p-126f);
    for (int64_t i = 0; i < k; i++)
        a[i] = to_e4m3(a[i] * (1 / scale));
    return scale;
}

/* The last place that is kept of a number of this size. */
static float last_place(float largest) {
    return largest > 0 && isfinite(largest) ? ldexpf(2, ilogbf(largest) - KEPT_BITS) : 1;
}

VECTORISED static float cut_dot(const float *a, const float *b, int64_t k) {
    float sum = 0;
    for (int64_t first = 0; first < k; first += STEP) {
        int64_t end = min64(k, first + STEP);
        float largest = fabsf(sum);
#pragma omp simd reduction(max : largest)
        for (int64_t i = first; i < end; i++)
            largest = fabsf(a[i] * b[i]) > largest ? fabsf(a[i] * b[i]) : largest;
        float place = last_place(largest), places = truncf(sum / place);
#pragma omp simd reduction(+ : places)
        for (int64_t i = first; i < end; i++)
            places += truncf(a[i] * b[i] / place);
        sum = places * place;
        sum = truncf(sum / last_place(fabsf(sum))) * last_place(fabsf(sum));
    }
    return sum;
}

static float affine(const Weights *w, const tlf_tensor *bias, int64_t matrix, int64_t col,
                    const float *a, float scale) {
    int64_t row = (w->matrices > 1 ? matrix : 0) * w->rows + col;
    double offset = !bias->dtype ? 0 : bias->ndim == 2 ? GET(bias, matrix, col) : GET(bias, col);
    const float *b = w->values + row * w->k;
    double sum = w->fp8 ? cut_dot(a, b, w->k) : 0;
    for (int64_t i = 0; !w->fp8 && i < w->k; i++)
        sum += (double)a[i] * b[i];
    return (float)(sum * w->factors[row] * scale + offset);
}

static float apply_gate(tlf_gate gate, float g, float u) {
    if (gate.activation == TLF_RELU_SQUARED)
        return (g < 0 ? 0 : g * g) * u;
    if (gate.activation == TLF_GELU_TANH)
        return g / (1 + expf(-1.5957691f * (g + 0.044715f * g * g * g))) * u;
    if (gate.activation == TLF_SILU)
        return g / (1 + expf(-g)) * u;
    g = g > gate.limit ? gate.limit : g;
    u = fabsf(u) > gate.limit ? copysignf(gate.limit, u) : u;
    return g / (1 + expf(-gate.slope * g)) * (u + gate.offset);
}

static float element(const tlf_gemm_args *args, const Weights *w, int64_t matrix, int64_t col,
                     const float *a, float scale) {
    float g = affine(w, &args->bias, matrix, col, a, scale);
    float u = args->b2 ? affine(w + 1, &args->bias2, matrix, col, a, scale) : 1;
    return args->b2 || args->activate ? apply_gate(args->gate, g, u) : g;
}

/* -1 past the last end. */
static int64_t group_of(const tlf_tensor *ends, int64_t row) {
    for (int64_t group = 0; group < ends->shape[0]; group++)
        if (GET(ends, group) > (double)row)
            return group;
    return -1;
}

static tlf_tensor entry_of(tlf_tensor x, int ndim, int64_t entry) {
    return x.ndim > ndim ? view_select(x, entry) : x;
}

void mock_rounded_gemm(const tlf_gemm_args *args) {
    Weights w[2] = {round_weights(args->b, args->a.dtype),
                    round_weights(args->b2 ? args->b2 : args->b, args->a.dtype)};
    float *a = allocate_zeros((size_t)w->k, sizeof *a);
    for (int64_t entry = 0; entry < (args->out.ndim == 3 ? args->out.shape[0] : 1); entry++) {
        tlf_tensor rows = entry_of(args->a, 2, entry), out = entry_of(args->out, 2, entry);
        tlf_tensor scales = entry_of(args->a_scale, 1, entry);
        for (int64_t row = 0; row < out.shape[0]; row++) {
            int64_t matrix = args->ends.dtype ? group_of(&args->ends, row) : entry;
            load_floats(AT(&rows, row), rows.dtype, 1, w->k, a);
            float scale = scales.dtype ? (float)GET(&scales, row) : 1;
            scale = rows.dtype == TLF_E4M3 ? scale : round_token(w, a);
            for (int64_t col = 0; col < w->rows; col++)
                SET(&out, matrix < 0 ? 0 : element(args, w, matrix, col, a, scale), row, col);
        }
    }
    free(a);
    free(w[0].values);
    free(w[1].values);
}

/* `w` are the first product's two matrices, and then the second's. */
static void add_slot(const tlf_moe_args *args, const Weights w[3], int64_t token, int64_t expert,
                     float weight, float *sums) {
    tlf_gemm_args down = {.bias = args->down_bias};
    tlf_gemm_args up = {.bias = args->gate ? args->gate_bias : args->up_bias,
                        .b2 = args->gate,
                        .bias2 = args->up_bias,
                        .gate = args->activation,
                        .activate = 1};
    int dtype = args->x.dtype;
    float *x = allocate_zeros((size_t)(w->k + w->rows), sizeof *x), *hidden = x + w->k;
    for (int64_t i = 0; i < w->k; i++)
        x[i] = (float)round_to(dtype,
                               (float)GET(&args->x, token, i) * (args->weights_first ? weight : 1));
    float scale = round_token(w, x);
    for (int64_t i = 0; i < w->rows; i++)
        hidden[i] = (float)round_to(dtype, element(&up, w, expert, i, x, scale));
    scale = round_token(w + 2, hidden);
    for (int64_t i = 0; i < w->k; i++)
        sums[i] += (args->weights_first ? 1 : weight) *
                   (float)round_to(dtype, element(&down, w + 2, expert, i, hidden, scale));
    free(x);
}

void mock_rounded_moe(const tlf_moe_args *args) {
    Weights w[3] = {round_weights(args->gate ? args->gate : args->up, args->x.dtype),
                    round_weights(args->up, args->x.dtype),
                    round_weights(args->down, args->x.dtype)};
    float *sums = allocate_zeros((size_t)w->k, sizeof *sums);
    for (int64_t token = 0; token < args->x.shape[0]; token++) {
        memset(sums, 0, (size_t)w->k * sizeof *sums);
        for (int64_t slot = 0; slot < args->expert_ids.shape[1]; slot++) {
            double expert = GET(&args->expert_ids, token, slot) - (double)args->first_expert;
            if (expert >= 0 && expert < (double)w->matrices)
                add_slot(args, w, token, (int64_t)expert,
                         (float)GET(&args->expert_weights, token, slot), sums);
        }
        for (int64_t i = 0; i < w->k; i++)
            SET(&args->out, sums[i], token, i);
    }
    free(sums);
    for (size_t i = 0; i < COUNT(w); i++)
        free(w[i].values);
}
