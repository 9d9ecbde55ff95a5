#include "gemm/validate.h"

#include <inttypes.h>
#include <math.h>

tlf_status tlf_check_precision(int32_t precision) {
    if (precision != TLF_EXACT && precision != TLF_FP8)
        return TLF_INVALID("precision is %d; expected TLF_EXACT or TLF_FP8", precision);
    return TLF_OK;
}

tlf_status tlf_check_gate(const char *name, const tlf_gate *gate, bool gated) {
    if (gate->activation < TLF_SILU || gate->activation > TLF_CLAMPED_SILU)
        return TLF_INVALID("%s.activation is %d; expected a tlf_activation", name,
                           gate->activation);
    bool clamped = gate->activation == TLF_CLAMPED_SILU;
    if (clamped && !gated)
        return TLF_INVALID("%s.activation is TLF_CLAMPED_SILU, which needs a gated product", name);
    if (clamped ? isfinite(gate->slope) && gate->limit > 0 && isfinite(gate->offset)
                : gate->slope == 0 && gate->limit == 0 && gate->offset == 0)
        return TLF_OK;
    return TLF_INVALID("%s has slope %g, limit %g and offset %g; expected %s", name, gate->slope,
                       gate->limit, gate->offset,
                       clamped ? "a finite slope and offset, and a positive limit"
                               : "all 0, except with TLF_CLAMPED_SILU");
}

tlf_status tlf_check_gated_pair(const tlf_matrix_arg *second, const tlf_matrix_arg *first) {
    const char *name = second->labels.name, *other = first->labels.name;
    TLF_TRY(tlf_check_shape(name, &second->shape, first->shape.ndim, first->shape.shape,
                            first->labels.shape));
    TLF_TRY(tlf_check_same_format(second, first));
    int32_t layout = second->matrix.layout, wanted = first->matrix.layout;
    if (layout != wanted && tlf_max(layout, wanted) >= TLF_PREPACKED_V1)
        return TLF_INVALID(
            "%s has layout %d and %s has %d; expected %s", name, layout, other, wanted,
            tlf_min(layout, wanted) >= TLF_PREPACKED_V1 ? "the same version of prepack"
                                                        : "both prepacked or neither");
    return TLF_OK;
}

tlf_status tlf_check_runs_on(const tlf_exec *exec, const tlf_matrix_arg *weights) {
    const tlf_matrix *x = &weights->matrix;
    if (exec->backend == TLF_CUDA && x->format != TLF_FORMAT_NVFP4 && x->layout == TLF_PLAIN)
        return TLF_REFUSE("%s is plain %s; a GPU needs it prepacked, which tlf_repack() does",
                          weights->labels.name, tlf_format_name(x->format));
    return TLF_OK;
}

static tlf_status read_gate(tlf_gemm_inputs *in, tlf_gemm_problem *p) {
    const tlf_gemm_args *args = &in->args;
    p->gate = args->gate;
    p->gated = args->b2 != NULL;
    p->activated = p->gated || args->activate;
    TLF_TRY(tlf_check_gate("gate", &p->gate, p->gated));
    if (!p->activated && p->gate.activation)
        return TLF_INVALID("gate.activation is %d; expected 0, with neither b2 nor activate",
                           p->gate.activation);
    if (!p->gated)
        return tlf_given(&args->bias2) ? TLF_INVALID("bias2 is given; expected it only with b2")
                                       : TLF_OK;
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("b2"), args->b2, &in->b2, &p->b2));
    return tlf_check_gated_pair(&in->b2, &in->b);
}

static tlf_status read_groups(const tlf_gemm_inputs *in, tlf_gemm_problem *p) {
    const tlf_gemm_args *args = &in->args;
    TLF_TRY(tlf_check_optional("ends", &args->ends, TLF_TYPE(TLF_I32), 1, 1));
    if (!tlf_present(&args->ends))
        return TLF_OK;
    int64_t groups = args->ends.shape[0];
    if (groups < 1 || groups > TLF_MAX_GROUPS)
        return TLF_FAIL(groups ? TLF_UNSUPPORTED : TLF_INVALID_ARGUMENT,
                        "ends has %" PRId64 " groups; expected 1 to %d", groups, TLF_MAX_GROUPS);
    if (in->b.shape.ndim == 2)
        return TLF_INVALID("b is a single matrix; expected [L, N, K] in a call with ends");
    TLF_TRY(tlf_check_shape("ends", &args->ends, 1, (int64_t[]){p->b.batch}, "b's [L]"));
    p->ends = args->ends.data;
    return tlf_check_unit_stride("ends", &args->ends);
}

static tlf_status read_a_scale(const tlf_gemm_args *args, tlf_gemm_problem *p) {
    if (!tlf_given(&args->a_scale))
        return TLF_OK;
    if (args->a.dtype != TLF_E4M3)
        return TLF_INVALID("a_scale is given, and a is %s; expected it only with e4m3",
                           tlf_dtype_name(args->a.dtype));
    TLF_TRY(tlf_check_tensor("a_scale", &args->a_scale, TLF_TYPE(TLF_F32), 1, 2));
    p->a_scale = tlf_with_ndim(&args->a_scale, 2);
    return tlf_check_shape("a_scale", &args->a_scale, args->a.ndim - 1, args->a.shape,
                           args->a.ndim == 3 ? "[L, M]" : "[M]");
}

/* Reads whichever a is given. */
static tlf_status read_a(tlf_gemm_inputs *in, tlf_matrix_labels labels, tlf_gemm_problem *p) {
    const tlf_gemm_args *args = &in->args;
    if (!args->a_matrix) {
        TLF_TRY(tlf_check_tensor("a", &args->a, TLF_TYPES_16 | TLF_TYPE(TLF_E4M3), 2, 3));
        p->a = tlf_with_ndim(&args->a, 3);
        p->a_nvfp4.global_scale = 1;
        return tlf_check_unit_stride("a", &args->a);
    }
    if (tlf_given(&args->a))
        return TLF_INVALID("a and %s are both given; expected one of them", labels.name);
    TLF_TRY(tlf_copy_matrix(labels, args->a_matrix, &in->a_matrix));
    TLF_TRY(tlf_read_matrix(&in->a_matrix, &p->a_nvfp4));
    if (p->a_nvfp4.format != TLF_FORMAT_NVFP4 || p->b.format != TLF_FORMAT_NVFP4)
        return TLF_REFUSE("%s is %s and b is %s; expected both NVFP4", labels.name,
                          tlf_format_name(p->a_nvfp4.format), tlf_format_name(p->b.format));
    return tlf_read_global(&in->a_matrix, p->ends ? p->b.batch : p->a_nvfp4.batch, &p->a_nvfp4);
}

/* The L of the first operand that has one, or -1. */
static int64_t find_batch(const tlf_gemm_inputs *in, const tlf_tensor *a) {
    const tlf_tensor *bias = &in->args.bias, *bias2 = &in->args.bias2;
    if (in->b.shape.ndim == 3)
        return in->b.shape.shape[0];
    if (a->ndim == 3)
        return a->shape[0];
    if (tlf_present(bias) && bias->ndim == 2)
        return bias->shape[0];
    return tlf_present(bias2) && bias2->ndim == 2 ? bias2->shape[0] : -1;
}

/* `shape` has `ndim` sizes, of which the first is L and is expected only if `batched`. */
static tlf_status check_operand(const char *name, const tlf_tensor *t, bool batched, int ndim,
                                const int64_t *shape, const char *with_l, const char *without_l) {
    return batched ? tlf_check_shape(name, t, ndim, shape, with_l)
                   : tlf_check_shape(name, t, ndim - 1, shape + 1, without_l);
}

static tlf_status read_shapes(const tlf_gemm_inputs *in, tlf_gemm_problem *p) {
    const tlf_gemm_args *args = &in->args;
    const tlf_tensor *a = args->a_matrix ? &in->a_matrix.shape : &args->a;
    TLF_TRY(tlf_check_optional("bias", &args->bias, TLF_TYPES_FLOAT, 1, 2));
    TLF_TRY(tlf_check_optional("bias2", &args->bias2, TLF_TYPES_FLOAT, 1, 2));
    TLF_TRY(tlf_check_tensor("out", &args->out, TLF_TYPES_FLOAT, 2, 3));
    int64_t l = find_batch(in, a), m = a->shape[a->ndim - 2], n = p->b.rows, k = p->b.k;
    TLF_TRY(check_operand(args->a_matrix ? in->a_matrix.labels.name : "a", a,
                          a->ndim == 3 && !p->ends, 3, (int64_t[]){l, m, k}, "[L, M, K]",
                          "[M, K]"));
    TLF_TRY(check_operand("bias", &args->bias, args->bias.ndim == 2, 2, (int64_t[]){l, n}, "[L, N]",
                          "[N]"));
    TLF_TRY(check_operand("bias2", &args->bias2, args->bias2.ndim == 2, 2, (int64_t[]){l, n},
                          "[L, N]", "[N]"));
    TLF_TRY(check_operand("out", &args->out, l >= 0 && !p->ends, 3, (int64_t[]){l, m, n},
                          "[L, M, N]", "[M, N]"));
    TLF_TRY(tlf_check_extent("out's L", l));
    TLF_TRY(tlf_check_extent("out's M", m));
    p->batch = l < 0 ? 1 : (int32_t)l;
    p->m = (int32_t)m;
    p->n = (int32_t)n;
    p->k = (int32_t)k;
    p->bias = tlf_with_ndim(&args->bias, 2);
    p->bias2 = tlf_with_ndim(&args->bias2, 2);
    p->out = tlf_with_ndim(&args->out, 3);
    return tlf_check_unit_stride("out", &args->out);
}

tlf_status tlf_gemm_validate(const tlf_gemm_args *args, tlf_matrix_labels a_labels,
                             tlf_gemm_inputs *inputs, tlf_gemm_problem *problem,
                             tlf_tensor_list *tensors) {
    *inputs = (tlf_gemm_inputs){0};
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_gemm_args, precision), &inputs->args,
                          sizeof inputs->args));
    args = &inputs->args;
    *problem = (tlf_gemm_problem){.precision = args->precision};
    TLF_TRY(tlf_check_precision(args->precision));
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("b"), args->b, &inputs->b, &problem->b));
    TLF_TRY(read_gate(inputs, problem));
    TLF_TRY(read_groups(inputs, problem));
    TLF_TRY(read_a(inputs, a_labels, problem));
    TLF_TRY(read_a_scale(args, problem));
    TLF_TRY(read_shapes(inputs, problem));
    *tensors = TLF_TENSORS(1, {"out", &args->out}, {"a", &args->a}, {"a_scale", &args->a_scale},
                           TLF_MATRIX_TENSORS(inputs->a_matrix), TLF_MATRIX_TENSORS(inputs->b),
                           TLF_MATRIX_TENSORS(inputs->b2), {"bias", &args->bias},
                           {"bias2", &args->bias2}, {"ends", &args->ends});
    return tlf_check_overlap(tensors);
}
