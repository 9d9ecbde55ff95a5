/* Rows times 4-bit weights, with a bound on the error carried through biases and gates. */
#include "reference/products.h"

#include <stdlib.h>

Row *rows_create(int64_t count, int64_t k) {
    Row *rows = allocate((size_t)count * (sizeof(Row) + 2 * (size_t)k * sizeof(float)));
    float *floats = (float *)(rows + count);
    for (int64_t i = 0; i < count; i++)
        rows[i] = (Row){floats + i * k, floats + (count + i) * k, false, 1, ANY_ERRORS};
    return rows;
}

/* The extra sixteenth stands for the product of both sides' errors. */
void doubt_as_e4m3(Row *row, int64_t k, double unit) {
    for (int64_t i = 0; i < k; i++) {
        double relative = 0x1p-4 * fabsf(row->values[i]), least = 0x1p-10 * unit;
        double doubt = (row->doubted ? row->doubts[i] : 0) + (relative > least ? relative : least);
        row->doubts[i] = (float)(doubt * 17 / 16);
    }
    row->doubted = true;
}

/* The header's s. */
static float row_scale(const Row *row, int64_t k) {
    float amax = 0;
    for (int64_t i = 0; i < k; i++) {
        if (!isfinite(row->values[i]))
            return NAN;
        amax = fmaxf(amax, fabsf(row->values[i]) + (row->doubted ? row->doubts[i] : 0));
    }
    return fmaxf(amax / 448, 0x1p-126f);
}

/* Where the values are in doubt so is their scale, and with it every rounding. So those stay as
 * they are, and the rounding counts as doubt. */
void prepare_row(Row *row, int64_t k, Arithmetic how) {
    if (how.kind != IN_FP8 && how.kind != BEFORE_FP8)
        return;
    float scale = row_scale(row, k);
    if (how.kind == BEFORE_FP8 || row->doubted) {
        doubt_as_e4m3(row, k, scale);
        row->scale *= isnan(scale) ? NAN : 1;
        return;
    }
    for (int64_t i = 0; i < k; i++)
        row->values[i] = (float)round_to(TLF_E4M3, row->values[i] * (1 / scale));
    row->scale *= scale;
}

static Estimate product(const Row *a, const Row *b, int64_t k, Arithmetic how) {
    Estimate x;
    if (how.kind == IN_FP8 || how.kind == BEFORE_FP8) {
        x = dot_in_fp8(a->values, b->values, k);
    } else {
        Sum sum = dot(a->values, b->values, k);
        x = (Estimate){sum.value, how.one_term ? 0 : accumulation_error(sum.magnitude, k)};
    }
    x.error += a->doubted ? scattered_error(a->doubts, b->values, k, a->spread) : 0;
    x.error += b->doubted ? scattered_error(b->doubts, a->values, k, b->spread) : 0;
    double scale = a->scale * b->scale;
    return (Estimate){scale * x.value, fabs(scale) * x.error};
}

static Estimate add(Estimate x, double offset) {
    x.value += offset;
    x.error += offset == 0 ? 0 : 0x1p-24 * fabs(x.value);
    return x;
}

/* These comparisons let NaN through. */
static Estimate clamp(Estimate x, double low, double high) {
    if (x.value - x.error > high || x.value + x.error < low)
        x.error = 0;
    x.value = x.value > high ? high : x.value < low ? low : x.value;
    return x;
}

static Estimate activate(const tlf_gate *gate, Estimate x) {
    if (gate->activation == TLF_RELU_SQUARED) {
        x = clamp(x, 0, INFINITY);
        double square = x.value * x.value;
        return (Estimate){square, (2 * x.value + x.error) * x.error + 0x1p-22 * square};
    }
    double slope = 1;
    if (gate->activation == TLF_CLAMPED_SILU) {
        x = clamp(x, -INFINITY, gate->limit);
        slope = gate->slope;
    } else if (gate->activation == TLF_GELU_TANH) { /* as a sigmoid, it loses nothing below zero */
        slope = 2 * sqrt(2 / M_PI) * (1 + 0.044715 * x.value * x.value);
    }
    /* None of these has a derivative above 1.2. */
    return (Estimate){x.value / (1 + exp(-slope * x.value)),
                      1.2 * x.error + 0x1p-20 * fabs(x.value)};
}

static Estimate gated(const tlf_gate *gate, Estimate x, Estimate up) {
    if (gate->activation == TLF_CLAMPED_SILU)
        up = add(clamp(up, -gate->limit, gate->limit), gate->offset);
    x = activate(gate, x);
    /* In fp32 either factor may be subnormal, though the other lifts their product into range. */
    x.error += 0x1p-149;
    up.error += 0x1p-149;
    return (Estimate){x.value * up.value,
                      x.error * (fabs(up.value) + up.error) + fabs(x.value) * up.error};
}

static double bias_at(const tlf_tensor *bias, int64_t matrix, int64_t col) {
    return !bias->dtype ? 0 : bias->ndim == 2 ? GET(bias, matrix, col) : GET(bias, col);
}

/* `weights` is room for two rows. */
static void multiply_column(const tlf_gemm_args *args, Arithmetic how, const Row *rows, Range range,
                            int64_t matrix, int64_t col, Row *weights, Estimate *results) {
    int64_t k = args->b->k;
    double bias = bias_at(&args->bias, matrix, col), bias2 = bias_at(&args->bias2, matrix, col);
    decode_row(args->b, matrix, col, how, weights);
    if (args->b2)
        decode_row(args->b2, matrix, col, how, weights + 1);
    for (int64_t row = range.begin; row < range.end; row++) {
        Estimate x = add(product(rows + row, weights, k, how), bias);
        if (args->b2)
            x = gated(&args->gate, x, add(product(rows + row, weights + 1, k, how), bias2));
        else if (args->activate)
            x = activate(&args->gate, x);
        results[row * args->b->rows + col] = x;
    }
}

void multiply_rows(const tlf_gemm_args *args, Arithmetic how, const Row *rows, const Range *ranges,
                   int64_t matrices, Estimate *results) {
    int64_t n = args->b->rows;
#pragma omp parallel
    {
        Row *weights = rows_create(2, args->b->k);
#pragma omp for schedule(dynamic, 8)
        for (int64_t task = 0; task < matrices * n; task++) {
            Range range = ranges[task / n];
            if (range.begin < range.end)
                multiply_column(args, how, rows, range, task / n, task % n, weights, results);
        }
        free(weights);
    }
}
