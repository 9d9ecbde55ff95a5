/* The public entry points that quantise, dequantise and repack. */
#include "quant/convert.h"

#include "call.h"
#include "quant/matrix.h"

typedef struct prepared {
    tlf_call call;
    union {
        tlf_nvfp4_quantize_args quantize;
        tlf_nvfp4_dequantize_args dequantize;
        tlf_nvfp4_repack_args repack;
    } args;
    tlf_conversion conversion;
    tlf_convert_params params;
} prepared;

static tlf_status check_same_shape(const char *name, const tlf_tensor *t, const tlf_tensor *x) {
    return tlf_check_shape(name, t, x->ndim, x->shape, "x's shape");
}

static tlf_status read_dense(const char *name, const tlf_tensor *t, tlf_dense_matrix *m) {
    TLF_TRY(tlf_check_tensor(name, t, TLF_TYPES_FLOAT, 2, 3));
    tlf_tensor full = tlf_with_ndim(t, 3);
    *m = (tlf_dense_matrix){full.data, full.strides[0], full.strides[1], full.dtype};
    return tlf_check_unit_stride(name, t);
}

/* Cells of `values` each over all that `to` stores. Its overlap check bounds their number. */
static tlf_cells padded_cells(const tlf_nvfp4_matrix *to, int values) {
    int64_t k = tlf_nvfp4_padded_blocks(to->layout, to->k) * TLF_NVFP4_BLOCK;
    return tlf_make_cells(to->batch, tlf_nvfp4_padded_rows(to->layout, to->rows),
                          tlf_ceil_div(k, values));
}

/* Ends every conversion's validation. */
static tlf_status resolve(const tlf_exec *exec, const tlf_tensor_list *tensors, prepared *p) {
    TLF_TRY(tlf_check_overlap(tensors));
    TLF_TRY(tlf_call_resolve(exec, NULL, &p->call));
    p->call.tensors = *tensors;
    return TLF_OK;
}

static tlf_status check_quantize_options(const tlf_nvfp4_quantize_args *args) {
    const tlf_nvfp4 *out = &args->out;
    if (args->reserved)
        return TLF_INVALID("reserved is %d; expected 0", args->reserved);
    if (out->layout == TLF_NVFP4_PREPACKED_V1)
        return TLF_INVALID("out.layout is prepacked; expected plain or blocked, which "
                           "tlf_nvfp4_repack() can then prepack");
    if (args->find_global_scale && out->has_global_scale)
        return TLF_INVALID("out.has_global_scale is %d; expected 0 with find_global_scale",
                           out->has_global_scale);
    if (args->find_global_scale && !tlf_present(&out->global_scales))
        return TLF_INVALID("out.global_scales is absent; expected fp32 [1] or [L] for "
                           "find_global_scale to write");
    if (out->has_global_scale && !(out->global_scale > 0))
        return TLF_INVALID("out.global_scale is %g; expected a finite positive number",
                           out->global_scale);
    return TLF_OK;
}

static tlf_status validate_quantize(void *state, const void *given) {
    prepared *p = state;
    tlf_nvfp4_quantize_args *args = &p->args.quantize;
    tlf_convert_params *params = &p->params;
    const tlf_nvfp4_labels *labels = TLF_NVFP4_LABELS("out");
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_quantize_args, reserved), args,
                          sizeof *args));
    TLF_TRY(check_quantize_options(args));
    TLF_TRY(read_dense("x", &args->x, &params->dense));
    TLF_TRY(tlf_nvfp4_read_matrix(labels, &args->out, &params->to));
    tlf_tensor out = tlf_nvfp4_shape_of(&args->out, &params->to);
    TLF_TRY(check_same_shape("out", &out, &args->x));
    TLF_TRY(tlf_nvfp4_read_global(labels, &args->out, params->to.batch, &params->to));
    tlf_tensor_list tensors =
        TLF_TENSORS(args->find_global_scale ? 3 : 2, {"out.data", &args->out.data},
                    {"out.scales", &args->out.scales},
                    {"out.global_scales", &args->out.global_scales}, {"x", &args->x});
    TLF_TRY(resolve(&args->exec, &tensors, p));
    params->cells = padded_cells(&params->to, TLF_NVFP4_BLOCK);
    if (args->find_global_scale) {
        params->globals = (int32_t)args->out.global_scales.shape[0];
        params->cells_per_global = params->cells.count / tlf_max(params->globals, 1);
    }
    if (p->call.gpu) {
        p->call.workspace_bytes = tlf_convert_plan(params, p->call.gpu);
        params->maxima = args->exec.workspace;
    }
    return TLF_OK;
}

static tlf_status validate_dequantize(void *state, const void *given) {
    prepared *p = state;
    tlf_nvfp4_dequantize_args *args = &p->args.dequantize;
    tlf_nvfp4_matrix *from = &p->params.from;
    const tlf_nvfp4_labels *labels = TLF_NVFP4_LABELS("x");
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_dequantize_args, out), args, sizeof *args));
    TLF_TRY(tlf_nvfp4_read_matrix(labels, &args->x, from));
    TLF_TRY(tlf_nvfp4_read_global(labels, &args->x, from->batch, from));
    TLF_TRY(read_dense("out", &args->out, &p->params.dense));
    tlf_tensor x = tlf_nvfp4_shape_of(&args->x, from);
    TLF_TRY(check_same_shape("out", &args->out, &x));
    tlf_tensor_list tensors =
        TLF_TENSORS(1, {"out", &args->out}, {"x.data", &args->x.data},
                    {"x.scales", &args->x.scales}, {"x.global_scales", &args->x.global_scales});
    TLF_TRY(resolve(&args->exec, &tensors, p));
    p->params.cells = tlf_make_cells(from->batch, from->rows, from->k / TLF_DEQUANTIZE_VALUES);
    return TLF_OK;
}

static tlf_status validate_repack(void *state, const void *given) {
    prepared *p = state;
    tlf_nvfp4_repack_args *args = &p->args.repack;
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_repack_args, out), args, sizeof *args));
    TLF_TRY(tlf_nvfp4_read_matrix(TLF_NVFP4_LABELS("x"), &args->x, &p->params.from));
    TLF_TRY(tlf_nvfp4_read_matrix(TLF_NVFP4_LABELS("out"), &args->out, &p->params.to));
    tlf_tensor x = tlf_nvfp4_shape_of(&args->x, &p->params.from);
    tlf_tensor out = tlf_nvfp4_shape_of(&args->out, &p->params.to);
    TLF_TRY(check_same_shape("out", &out, &x));
    tlf_tensor_list tensors =
        TLF_TENSORS(2, {"out.data", &args->out.data}, {"out.scales", &args->out.scales},
                    {"x.data", &args->x.data}, {"x.scales", &args->x.scales});
    TLF_TRY(resolve(&args->exec, &tensors, p));
    p->params.cells = padded_cells(&p->params.to, TLF_REPACK_VALUES);
    return TLF_OK;
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    tlf_convert_cpu(p->conversion, &p->params, p->call.exec.threads);
    return TLF_OK;
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_convert_launch(p->conversion, &p->params, p->call.gpu, scope);
}

static const tlf_steps steps[] = {
    [TLF_QUANTIZE] = {"nvfp4_quantize", validate_quantize, NULL, NULL, compute, launch},
    [TLF_DEQUANTIZE] = {"nvfp4_dequantize", validate_dequantize, NULL, NULL, compute, launch},
    [TLF_REPACK] = {"nvfp4_repack", validate_repack, NULL, NULL, compute, launch}};

static tlf_status convert(tlf_conversion conversion, const void *args) {
    prepared p = {.conversion = conversion};
    return tlf_call_run(&steps[conversion], args, &p.call);
}

tlf_status tlf_nvfp4_quantize_query(const tlf_nvfp4_quantize_args *args, tlf_call_info *info) {
    prepared p = {.conversion = TLF_QUANTIZE};
    return tlf_call_query(&steps[TLF_QUANTIZE], args, &p.call, info);
}

tlf_status tlf_nvfp4_quantize(const tlf_nvfp4_quantize_args *args) {
    return convert(TLF_QUANTIZE, args);
}

tlf_status tlf_nvfp4_dequantize(const tlf_nvfp4_dequantize_args *args) {
    return convert(TLF_DEQUANTIZE, args);
}

tlf_status tlf_nvfp4_repack(const tlf_nvfp4_repack_args *args) {
    return convert(TLF_REPACK, args);
}
