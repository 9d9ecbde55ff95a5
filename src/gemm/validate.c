#include "gemm/validate.h"

#include "quant/matrix.h"

#include <inttypes.h>

tlf_tensor_list tlf_nvfp4_tensors(const tlf_nvfp4_gemm_args *args) {
    return TLF_TENSORS(
        1, {"out", &args->out}, {"a", &args->a}, {"a_nvfp4.data", &args->a_nvfp4.data},
        {"a_nvfp4.scales", &args->a_nvfp4.scales},
        {"a_nvfp4.global_scales", &args->a_nvfp4.global_scales}, {"b.data", &args->b.data},
        {"b.scales", &args->b.scales}, {"b.global_scales", &args->b.global_scales},
        {"b2.data", &args->b2.data}, {"b2.scales", &args->b2.scales},
        {"b2.global_scales", &args->b2.global_scales}, {"bias", &args->bias},
        {"ends", &args->ends});
}

static bool tensor_given(const tlf_tensor *t) {
    return tlf_present(t) || t->data;
}

/* An optional matrix that is half filled in is a mistake, not an absence. */
static bool matrix_given(const tlf_nvfp4 *x) {
    return tensor_given(&x->data) || tensor_given(&x->scales) || tensor_given(&x->global_scales) ||
           x->reserved;
}

static tlf_status read_weights(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                               tlf_nvfp4_matrix *m) {
    TLF_TRY(tlf_nvfp4_read_matrix(labels, x, m));
    return tlf_nvfp4_read_global(labels, x, m->batch, m);
}

static tlf_status read_gate(const tlf_nvfp4_gemm_args *args, tlf_gemm_problem *p) {
    if (args->activation != TLF_SILU && args->activation != TLF_GELU_TANH)
        return TLF_INVALID("activation is %d; expected TLF_SILU or TLF_GELU_TANH",
                           args->activation);
    p->activation = args->activation;
    p->gated = matrix_given(&args->b2);
    if (!p->gated)
        return TLF_OK;
    TLF_TRY(read_weights(TLF_NVFP4_LABELS("b2"), &args->b2, &p->b2));
    tlf_tensor b = tlf_nvfp4_shape_of(&args->b, &p->b), b2 = tlf_nvfp4_shape_of(&args->b2, &p->b2);
    TLF_TRY(tlf_check_shape("b2", &b2, b.ndim, b.shape, "b's shape"));
    if ((p->b.layout == TLF_NVFP4_PREPACKED_V1) != (p->b2.layout == TLF_NVFP4_PREPACKED_V1))
        return TLF_INVALID("b2 has layout %d and b has %d; expected both prepacked or neither",
                           p->b2.layout, p->b.layout);
    if (tensor_given(&args->bias))
        return TLF_INVALID("bias is given with b2; expected no bias in a gated call");
    return TLF_OK;
}

static tlf_status read_groups(const tlf_nvfp4_gemm_args *args, tlf_gemm_problem *p) {
    TLF_TRY(tlf_check_optional("ends", &args->ends, TLF_TYPE(TLF_I32), 1, 1));
    if (!tlf_present(&args->ends))
        return TLF_OK;
    int64_t groups = args->ends.shape[0];
    if (groups < 1 || groups > TLF_MAX_GROUPS)
        return TLF_FAIL(groups ? TLF_UNSUPPORTED : TLF_INVALID_ARGUMENT,
                        "ends has %" PRId64 " groups; expected 1 to %d", groups, TLF_MAX_GROUPS);
    if (!tlf_nvfp4_batched(&args->b))
        return TLF_INVALID("b is a single matrix; expected [L, N, K] in a call with ends");
    TLF_TRY(tlf_check_shape("ends", &args->ends, 1, (int64_t[]){p->b.batch}, "b's [L]"));
    p->ends = args->ends.data;
    return tlf_check_unit_stride("ends", &args->ends);
}

/* Reads whichever a is given, and leaves its shape in `shape`. */
static tlf_status read_a(const tlf_nvfp4_gemm_args *args, tlf_gemm_problem *p, tlf_tensor *shape) {
    if (!matrix_given(&args->a_nvfp4)) {
        TLF_TRY(tlf_check_tensor("a", &args->a, TLF_TYPES_16, 2, 3));
        *shape = args->a;
        p->a = tlf_with_ndim(&args->a, 3);
        p->a_nvfp4.global_scale = 1;
        return tlf_check_unit_stride("a", &args->a);
    }
    if (tensor_given(&args->a))
        return TLF_INVALID("a and a_nvfp4 are both given; expected one of them");
    const tlf_nvfp4_labels *labels = TLF_NVFP4_LABELS("a_nvfp4");
    TLF_TRY(tlf_nvfp4_read_matrix(labels, &args->a_nvfp4, &p->a_nvfp4));
    *shape = tlf_nvfp4_shape_of(&args->a_nvfp4, &p->a_nvfp4);
    return tlf_nvfp4_read_global(labels, &args->a_nvfp4, p->ends ? p->b.batch : p->a_nvfp4.batch,
                                 &p->a_nvfp4);
}

/* The L of the first operand that has one, or -1. */
static int64_t find_batch(const tlf_nvfp4_gemm_args *args, const tlf_tensor *a) {
    if (tlf_nvfp4_batched(&args->b))
        return args->b.data.shape[0];
    if (a->ndim == 3)
        return a->shape[0];
    return tlf_present(&args->bias) && args->bias.ndim == 2 ? args->bias.shape[0] : -1;
}

/* `shape` has `ndim` sizes, of which the first is L and is expected only if `batched`. */
static tlf_status check_operand(const char *name, const tlf_tensor *t, bool batched, int ndim,
                                const int64_t *shape, const char *with_l, const char *without_l) {
    return batched ? tlf_check_shape(name, t, ndim, shape, with_l)
                   : tlf_check_shape(name, t, ndim - 1, shape + 1, without_l);
}

static tlf_status read_shapes(const tlf_nvfp4_gemm_args *args, const tlf_tensor *a,
                              tlf_gemm_problem *p) {
    TLF_TRY(tlf_check_optional("bias", &args->bias, TLF_TYPES_FLOAT, 1, 2));
    TLF_TRY(tlf_check_tensor("out", &args->out, TLF_TYPES_FLOAT, 2, 3));
    int64_t l = find_batch(args, a), m = a->shape[a->ndim - 2], n = p->b.rows, k = p->b.k;
    TLF_TRY(check_operand(tlf_present(&args->a) ? "a" : "a_nvfp4", a, a->ndim == 3 && !p->ends, 3,
                          (int64_t[]){l, m, k}, "[L, M, K]", "[M, K]"));
    TLF_TRY(check_operand("bias", &args->bias, args->bias.ndim == 2, 2, (int64_t[]){l, n}, "[L, N]",
                          "[N]"));
    TLF_TRY(check_operand("out", &args->out, l >= 0 && !p->ends, 3, (int64_t[]){l, m, n},
                          "[L, M, N]", "[M, N]"));
    TLF_TRY(tlf_check_extent("out's L", l));
    TLF_TRY(tlf_check_extent("out's M", m));
    p->batch = l < 0 ? 1 : (int32_t)l;
    p->m = (int32_t)m;
    p->n = (int32_t)n;
    p->k = (int32_t)k;
    p->bias = tlf_with_ndim(&args->bias, 2);
    p->out = tlf_with_ndim(&args->out, 3);
    return tlf_check_unit_stride("out", &args->out);
}

tlf_status tlf_nvfp4_validate(const tlf_nvfp4_gemm_args *args, tlf_gemm_problem *problem) {
    if (args->reserved)
        return TLF_INVALID("reserved is %d; expected 0", args->reserved);
    *problem = (tlf_gemm_problem){0};
    tlf_tensor a;
    TLF_TRY(read_weights(TLF_NVFP4_LABELS("b"), &args->b, &problem->b));
    TLF_TRY(read_gate(args, problem));
    TLF_TRY(read_groups(args, problem));
    TLF_TRY(read_a(args, problem, &a));
    TLF_TRY(read_shapes(args, &a, problem));
    tlf_tensor_list tensors = tlf_nvfp4_tensors(args);
    return tlf_check_overlap(&tensors);
}
