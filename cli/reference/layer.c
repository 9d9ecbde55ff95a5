/* The steps between a layer's products. */
#include "reference/reference.h"

/* The relative errors of a norm and of a few other steps in fp32. */
static const double NORM_ERROR = 0x1p-19, STEP_ERROR = 0x1p-22;

/* Divides by the root of the mean square, and multiplies by the weights. */
static void normalise(double *x, const tlf_tensor *weight, double eps, double weight_offset) {
    int64_t width = weight->shape[0];
    double squares = 0;
    for (int64_t i = 0; i < width; i++)
        squares += x[i] * x[i];
    double root = sqrt(squares / (double)width + eps);
    for (int64_t i = 0; i < width; i++)
        x[i] = x[i] / root * (GET(weight, i) + weight_offset);
}

/* Half the spacing of e4m3 at this magnitude. */
static double e4m3_error(double magnitude) {
    return ldexp(1, ilogb(fmin(fmax(magnitude, 0x1p-6), 448)) - 4);
}

/* A value, known within *tolerance, is divided by `scale` and stored as e4m3. */
static void store_as_e4m3(double scale, double *want, double *tolerance) {
    double value = *want / scale, error = *tolerance / scale + STEP_ERROR * fabs(value);
    bool saturates = isinf(value) || fabs(value) - error > 448;
    *want = fabs(value) > 448 ? copysign(448, value) : value;
    *tolerance = saturates ? 0 : error + e4m3_error(fabs(value) + error);
}

static void round_row_to_e4m3(int64_t width, Wanted row, Wanted scale) {
    double largest = 0, doubt = 0;
    for (int64_t i = 0; i < width; i++) {
        largest = isfinite(row.want[i]) ? fmax(largest, fabs(row.want[i])) : INFINITY;
        doubt = fmax(doubt, row.tolerance[i]);
    }
    *scale.want = isinf(largest) ? NAN : fmax(largest / 448, 0x1p-126);
    double share = largest > 0 ? doubt / largest + STEP_ERROR : 0;
    *scale.tolerance = share * *scale.want;
    for (int64_t i = 0; i < width; i++) {
        row.tolerance[i] = largest > 0 ? row.tolerance[i] + share * fabs(row.want[i]) : 0;
        store_as_e4m3(*scale.want, row.want + i, row.tolerance + i);
    }
}

void add_rms_norm_reference(const tlf_add_rms_norm_args *args, int64_t row, Wanted sum, Wanted out,
                            Wanted scale) {
    int64_t width = args->x.shape[1];
    int dtype = args->x.dtype;
    for (int64_t i = 0; i < width; i++) {
        double residual = args->residual.dtype ? GET(&args->residual, row, i) : 0;
        out.want[i] = round_to(dtype, GET(&args->x, row, i) + residual);
        if (sum.want) {
            sum.want[i] = out.want[i];
            sum.tolerance[i] = 0;
        }
    }
    normalise(out.want, &args->weight, args->eps, args->weight_offset);
    for (int64_t i = 0; i < width; i++)
        out.tolerance[i] = NORM_ERROR * fabs(out.want[i]) + rounding_error(dtype, out.want[i]);
    if (scale.want)
        round_row_to_e4m3(width, out, scale);
}

static void rotate(const tlf_kv_append_args *args, int64_t token, Wanted x) {
    int64_t pairs = args->cos.shape[1], row = token;
    if (args->positions.dtype)
        row = (int64_t)fmin(fmax(GET(&args->positions, token), 0), (double)args->cos.shape[0] - 1);
    for (int64_t pair = 0; pair < pairs; pair++) {
        int64_t i = args->rotary_start + (args->interleaved ? 2 * pair : pair);
        int64_t j = i + (args->interleaved ? 1 : pairs);
        double a = x.want[i], b = x.want[j];
        double cosine = GET(&args->cos, row, pair), sine = GET(&args->sin, row, pair);
        x.want[i] = a * cosine - b * sine;
        x.want[j] = b * cosine + a * sine;
        x.tolerance[i] = x.tolerance[j] =
            x.tolerance[i] + x.tolerance[j] + STEP_ERROR * (fabs(a) + fabs(b));
    }
}

static double scale_of(const tlf_tensor *scales, double number, int64_t head) {
    double entry = scales->dtype ? GET(scales, view_elements(scales) > 1 ? head : 0) : 1;
    return entry * (number != 0 ? number : 1);
}

void kv_append_reference(const tlf_kv_append_args *args, const tlf_tensor *from, int64_t token,
                         int64_t head, Wanted result) {
    bool is_q = from == &args->q, is_v = from == &args->v;
    const tlf_tensor *norm = is_q ? &args->q_norm : &args->k_norm;
    bool normalises = !is_v && norm->dtype;
    int64_t dim = from->shape[2];
    for (int64_t i = 0; i < dim; i++)
        result.want[i] = GET(from, token, head, i);
    if (normalises)
        normalise(result.want, norm, args->eps, args->weight_offset);
    for (int64_t i = 0; i < dim; i++)
        result.tolerance[i] = normalises ? NORM_ERROR * fabs(result.want[i]) : 0;
    if (!is_v && args->cos.dtype)
        rotate(args, token, result);

    int dtype = is_q ? args->q_out.dtype : is_v ? args->v_cache.dtype : args->k_cache.dtype;
    double scale = is_q   ? 1
                   : is_v ? scale_of(&args->v_scale, args->v_factor, head)
                          : scale_of(&args->k_scale, args->k_factor, head);
    for (int64_t i = 0; i < dim; i++) {
        if (dtype == TLF_E4M3)
            store_as_e4m3(scale, result.want + i, result.tolerance + i);
        else if (result.tolerance[i] > 0) /* anything else is a copy */
            result.tolerance[i] += rounding_error(dtype, result.want[i]);
    }
}
