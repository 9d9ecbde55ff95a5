/* The tlf_nvfp4_* calls, as fronts for those that take any format. What is checked here is what
 * these calls refuse beyond the others, or in other words. */
#include "gemm/api.h"
#include "quant/convert.h"

#include <inttypes.h>

enum { MAX_GROUPS = 512 };

static tlf_status check_layout(const char *name, int32_t layout) {
    if (layout < TLF_NVFP4_PLAIN || layout > TLF_NVFP4_PREPACKED_V2)
        return TLF_INVALID("%s has layout %d; expected a tlf_nvfp4_layout", name, layout);
    return TLF_OK;
}

static bool prepacked(const tlf_nvfp4 *x) {
    return x->layout == TLF_NVFP4_PREPACKED_V1 || x->layout == TLF_NVFP4_PREPACKED_V2;
}

static tlf_status adapt_matrix(const char *name, const tlf_nvfp4 *x, tlf_matrix *m) {
    *m = (tlf_matrix){.struct_size = sizeof *m,
                      .layout = x->layout,
                      .data = x->data,
                      .scales = x->scales,
                      .has_global_scale = x->has_global_scale,
                      .global_scale = x->global_scale,
                      .reserved = x->reserved,
                      .global_scales = x->global_scales,
                      .rows = prepacked(x) ? x->rows : 0,
                      .k = prepacked(x) ? x->k : 0};
    return check_layout(name, x->layout);
}

tlf_status tlf_nvfp4_bytes(tlf_nvfp4_layout layout, int64_t rows, int64_t k, int64_t *data_bytes,
                           int64_t *scale_bytes) {
    tlf_matrix m = {.struct_size = sizeof m, .layout = (int32_t)layout, .rows = rows, .k = k};
    int64_t zero_bytes = 0;
    TLF_TRY(check_layout("the matrix", m.layout));
    return tlf_matrix_bytes(&m, data_bytes, scale_bytes, &zero_bytes);
}

/* An optional matrix that is half filled in is a mistake, not an absence. */
static bool matrix_given(const tlf_nvfp4 *x) {
    return tlf_given(&x->data) || tlf_given(&x->scales) || tlf_given(&x->global_scales) ||
           x->reserved;
}

typedef struct gemm_call {
    tlf_gemm_args args;
    tlf_matrix a, b, b2;
} gemm_call;

static tlf_status adapt_gemm(const tlf_nvfp4_gemm_args *given, gemm_call *to) {
    tlf_nvfp4_gemm_args from;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_gemm_args, reserved), &from, sizeof from));
    if (from.reserved)
        return TLF_INVALID("reserved is %d; expected 0", from.reserved);
    if (from.activation != TLF_SILU && from.activation != TLF_GELU_TANH)
        return TLF_INVALID("activation is %d; expected TLF_SILU or TLF_GELU_TANH", from.activation);
    if (from.ends.dtype == TLF_I32 && from.ends.ndim == 1) {
        int64_t groups = from.ends.shape[0];
        if (groups == 0 || groups > MAX_GROUPS)
            return TLF_FAIL(groups ? TLF_UNSUPPORTED : TLF_INVALID_ARGUMENT,
                            "ends has %" PRId64 " groups; expected 1 to %d", groups, MAX_GROUPS);
    }
    to->args = (tlf_gemm_args){.struct_size = sizeof to->args,
                               .exec = from.exec,
                               .a = from.a,
                               .b = &to->b,
                               .out = from.out,
                               .bias = from.bias,
                               .ends = from.ends};
    if (matrix_given(&from.a_nvfp4)) {
        to->args.a_matrix = &to->a;
        TLF_TRY(adapt_matrix("a_nvfp4", &from.a_nvfp4, &to->a));
    } else {
        TLF_TRY(tlf_check_tensor("a", &from.a, TLF_TYPES_16, 2, 3));
    }
    if (matrix_given(&from.b2)) {
        if (tlf_given(&from.bias))
            return TLF_INVALID("bias is given with b2; expected no bias in a gated call");
        to->args.b2 = &to->b2;
        to->args.gate.activation = from.activation;
        TLF_TRY(adapt_matrix("b2", &from.b2, &to->b2));
    }
    return adapt_matrix("b", &from.b, &to->b);
}

tlf_status tlf_nvfp4_gemm_query(const tlf_nvfp4_gemm_args *args, tlf_call_info *info) {
    gemm_call c;
    TLF_TRY(adapt_gemm(args, &c));
    return tlf_gemm_query_as(&c.args, TLF_MATRIX_LABELS("a_nvfp4"), info);
}

tlf_status tlf_nvfp4_gemm(const tlf_nvfp4_gemm_args *args) {
    gemm_call c;
    TLF_TRY(adapt_gemm(args, &c));
    return tlf_gemm_as(&c.args, TLF_MATRIX_LABELS("a_nvfp4"));
}

static tlf_status adapt_quantize(const tlf_nvfp4_quantize_args *given, tlf_quantize_args *to,
                                 tlf_matrix *out) {
    tlf_nvfp4_quantize_args from;
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_quantize_args, reserved), &from,
                          sizeof from));
    if (prepacked(&from.out))
        return TLF_INVALID("out.layout is prepacked; expected plain or blocked, which "
                           "tlf_nvfp4_repack() can then prepack");
    *to = (tlf_quantize_args){sizeof *to,   from.exec, from.x, out, from.find_global_scale,
                              from.reserved};
    return adapt_matrix("out", &from.out, out);
}

tlf_status tlf_nvfp4_quantize_query(const tlf_nvfp4_quantize_args *args, tlf_call_info *info) {
    tlf_quantize_args to;
    tlf_matrix out;
    TLF_TRY(adapt_quantize(args, &to, &out));
    return tlf_quantize_query(&to, info);
}

tlf_status tlf_nvfp4_quantize(const tlf_nvfp4_quantize_args *args) {
    tlf_quantize_args to;
    tlf_matrix out;
    TLF_TRY(adapt_quantize(args, &to, &out));
    return tlf_convert(TLF_QUANTIZE, "nvfp4_quantize", &to);
}

tlf_status tlf_nvfp4_dequantize(const tlf_nvfp4_dequantize_args *args) {
    tlf_nvfp4_dequantize_args from;
    tlf_matrix x;
    TLF_TRY(
        tlf_read_args(args, TLF_SIZE_THROUGH(tlf_nvfp4_dequantize_args, out), &from, sizeof from));
    TLF_TRY(adapt_matrix("x", &from.x, &x));
    tlf_dequantize_args to = {sizeof to, from.exec, &x, from.out};
    return tlf_convert(TLF_DEQUANTIZE, "nvfp4_dequantize", &to);
}

tlf_status tlf_nvfp4_repack(const tlf_nvfp4_repack_args *args) {
    tlf_nvfp4_repack_args from;
    tlf_matrix x, out;
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_nvfp4_repack_args, out), &from, sizeof from));
    TLF_TRY(adapt_matrix("x", &from.x, &x));
    TLF_TRY(adapt_matrix("out", &from.out, &out));
    tlf_repack_args to = {sizeof to, from.exec, &x, &out};
    return tlf_convert(TLF_REPACK, "nvfp4_repack", &to);
}
