/* tlf_add_rms_norm: its checks, its CPU path and its launch. */
#include "layer/norm.h"

#include "call.h"
#include "cpu/tasks.h"
#include "cuda/launch.h"
#include "layer/checks.h"

#include <inttypes.h>

/* Fewer pieces than this take less time than waking the threads. */
enum { MIN_THREADED_PIECES = 2048 };

typedef struct prepared {
    tlf_call call;
    tlf_norm_params params;
    int64_t rows;
} prepared;

static tlf_status check_tensors(const tlf_add_rms_norm_args *a) {
    TLF_TRY(tlf_check_tensor("x", &a->x, TLF_TYPES_16, 2, 2));
    TLF_TRY(tlf_check_pieces("x", &a->x));
    TLF_TRY(tlf_check_extent("the number of rows in x", a->x.shape[0]));
    if (a->x.shape[1] > TLF_NORM_MAX_WIDTH)
        return TLF_REFUSE("x has a width of %" PRId64 "; the limit is %d", a->x.shape[1],
                          TLF_NORM_MAX_WIDTH);
    unsigned own = TLF_TYPE(a->x.dtype), out_types = own | TLF_TYPE(TLF_E4M3);
    TLF_TRY(tlf_check_tensor("weight", &a->weight, TLF_TYPES_FLOAT, 1, 1));
    TLF_TRY(tlf_check_tensor("out", &a->out, out_types, 2, 2));
    TLF_TRY(tlf_check_shaped_as("residual", &a->residual, own, &a->x, "x's shape"));
    TLF_TRY(tlf_check_shaped_as("sum", &a->sum, own, &a->x, "x's shape"));
    TLF_TRY(tlf_check_shaped_as("out", &a->out, out_types, &a->x, "x's shape"));
    TLF_TRY(tlf_check_optional("out_scale", &a->out_scale, TLF_TYPE(TLF_F32), 1, 1));
    if (tlf_present(&a->out_scale) != (a->out.dtype == TLF_E4M3))
        return TLF_INVALID("out_scale is %s, and out is %s; expected scales for e4m3 alone",
                           tlf_dtype_name(a->out_scale.dtype), tlf_dtype_name(a->out.dtype));
    return tlf_check_shape("out_scale", &a->out_scale, 1, a->x.shape, "[rows]");
}

static const tlf_tensor *unless_in_place(const tlf_add_rms_norm_args *a, const tlf_tensor *input) {
    return tlf_unless_same(tlf_unless_same(input, &a->sum), &a->out);
}

static tlf_rows rows_of(const tlf_tensor *t) {
    return (tlf_rows){t->data, tlf_present(t) && t->shape[0] > 1 ? t->strides[0] : 0};
}

static tlf_status validate(void *state, const void *given) {
    prepared *p = state;
    tlf_add_rms_norm_args a;
    tlf_rms rms;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_add_rms_norm_args, weight_offset), &a, sizeof a));
    TLF_TRY(check_tensors(&a));
    TLF_TRY(tlf_read_rms("weight", &a.weight, a.x.shape[1], a.eps, a.weight_offset, &rms));
    TLF_TRY(tlf_check_overlap(
        &TLF_TENSORS(3, {"out", &a.out}, {"sum", &a.sum}, {"out_scale", &a.out_scale},
                     {"x", unless_in_place(&a, &a.x)},
                     {"residual", unless_in_place(&a, &a.residual)}, {"weight", &a.weight})));
    TLF_TRY(tlf_call_resolve(&a.exec, NULL, &p->call));
    p->rows = a.x.shape[0];
    p->call.empty = !p->rows;
    p->params = (tlf_norm_params){.x = rows_of(&a.x),
                                  .residual = rows_of(&a.residual),
                                  .sum = rows_of(&a.sum),
                                  .out = rows_of(&a.out),
                                  .scales = rows_of(&a.out_scale),
                                  .rms = rms,
                                  .dtype = a.x.dtype,
                                  .pieces = (int32_t)(a.x.shape[1] / 8)};
    return TLF_OK;
}

static void round_to_e4m3(const tlf_norm_params *p, int64_t row, const tlf_piece *held) {
    float x[8];
    int64_t largest = 0;
    for (int piece = 0; piece < p->pieces; piece++) {
        tlf_unpack(held[piece], p->dtype, x);
        for (int i = 0; i < 8; i++)
            largest = tlf_max(largest, tlf_magnitude_of(x[i]));
    }
    float scale = tlf_row_scale(tlf_float_of((uint32_t)largest)), inverse = 1 / scale;
    for (int piece = 0; piece < p->pieces; piece++) {
        tlf_unpack(held[piece], p->dtype, x);
        for (int i = 0; i < 8; i++)
            x[i] *= inverse;
        tlf_put_e4m3(x, p->out.data, tlf_piece_index(p->out, row, piece));
    }
    ((float *)p->scales.data)[row * p->scales.stride] = scale;
}

static void normalise_row(const void *context, int64_t row, void *scratch) {
    const tlf_norm_params *p = context;
    tlf_piece *held = scratch;
    double squares = 0;
    for (int piece = 0; piece < p->pieces; piece++) {
        held[piece] = tlf_norm_add(p, row, piece, tlf_norm_fetch(p, p->x, row, piece),
                                   tlf_norm_fetch(p, p->residual, row, piece));
        squares += tlf_squares(held[piece], p->dtype);
    }
    float factor = tlf_rms_factor(&p->rms, (float)squares);
    for (int piece = 0; piece < p->pieces; piece++)
        held[piece] =
            tlf_norm_finish(p, row, piece, held[piece], factor, tlf_norm_weights(p, piece));
    if (p->scales.data)
        round_to_e4m3(p, row, held);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    int threads = p->rows * p->params.pieces < MIN_THREADED_PIECES ? 1 : p->call.exec.threads;
    return tlf_cpu_run_tasks(normalise_row, &p->params, p->rows, threads,
                             (size_t)p->params.pieces * sizeof(tlf_piece));
}

extern tlf_image tlf_image_layer;

/* The threads depend on the width alone, and so does the order of a row's sum. */
static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    static tlf_kernel kernel = {.image = &tlf_image_layer, .name = "add_rms_norm"};
    const prepared *p = state;
    int threads = tlf_row_threads(1, 8 * (int64_t)p->params.pieces, scope->gpu->sms);
    return tlf_cuda_launch(scope, &kernel, (tlf_grid){(int)p->rows, threads, 1, 0}, &p->params);
}

tlf_status tlf_add_rms_norm(const tlf_add_rms_norm_args *args) {
    static const tlf_steps steps = {"add_rms_norm", validate, NULL, NULL, compute, launch};
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
