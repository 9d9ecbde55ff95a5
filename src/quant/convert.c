/* The public entry points that quantise, dequantise and repack. */
#include "quant/convert.h"

#include "call.h"
#include "quant/matrix.h"

typedef struct prepared {
    tlf_call call;
    union {
        tlf_quantize_args quantize;
        tlf_dequantize_args dequantize;
        tlf_repack_args repack;
    } args;
    tlf_matrix_arg x, out;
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

/* Ends every conversion's validation. */
static tlf_status resolve(const tlf_exec *exec, const tlf_tensor_list *tensors, prepared *p) {
    TLF_TRY(tlf_check_overlap(tensors));
    TLF_TRY(tlf_call_resolve(exec, NULL, &p->call));
    p->call.tensors = *tensors;
    return TLF_OK;
}

static tlf_status check_quantize_options(const tlf_quantize_args *args, const tlf_matrix *out) {
    if (args->reserved)
        return TLF_INVALID("reserved is %d; expected 0", args->reserved);
    if (out->layout == TLF_PREPACKED_V1 || out->layout == TLF_PREPACKED_V2)
        return TLF_INVALID("out.layout is prepacked; expected plain or blocked, which "
                           "tlf_repack() can then prepack");
    if (args->find_global_scale && out->format != TLF_FORMAT_NVFP4)
        return TLF_INVALID("find_global_scale is %d; expected 0, since out is not NVFP4",
                           args->find_global_scale);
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

/* In each conversion, the output's overlap check bounds the number of cells. */
static tlf_status validate_quantize(void *state, const void *given) {
    prepared *p = state;
    tlf_quantize_args *args = &p->args.quantize;
    tlf_convert_params *params = &p->params;
    tlf_packed *to = &params->to;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_quantize_args, reserved), args, sizeof *args));
    TLF_TRY(tlf_copy_matrix(TLF_MATRIX_LABELS("out"), args->out, &p->out));
    TLF_TRY(check_quantize_options(args, &p->out.matrix));
    TLF_TRY(read_dense("x", &args->x, &params->dense));
    TLF_TRY(tlf_read_matrix(&p->out, to));
    TLF_TRY(check_same_shape("out", &p->out.shape, &args->x));
    TLF_TRY(tlf_read_global(&p->out, to->batch, to));
    tlf_tensor_list tensors =
        TLF_TENSORS(args->find_global_scale ? 4 : 3, TLF_MATRIX_TENSORS(p->out), {"x", &args->x});
    TLF_TRY(resolve(&args->exec, &tensors, p));
    params->cells = tlf_make_cells(to->batch, tlf_stored_rows(to), tlf_stored_blocks(to));
    if (args->find_global_scale) {
        params->globals = (int32_t)p->out.matrix.global_scales.shape[0];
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
    tlf_dequantize_args *args = &p->args.dequantize;
    tlf_packed *from = &p->params.from;
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_dequantize_args, out), args, sizeof *args));
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("x"), args->x, &p->x, from));
    TLF_TRY(read_dense("out", &args->out, &p->params.dense));
    TLF_TRY(check_same_shape("out", &args->out, &p->x.shape));
    tlf_tensor_list tensors = TLF_TENSORS(1, {"out", &args->out}, TLF_MATRIX_TENSORS(p->x));
    TLF_TRY(resolve(&args->exec, &tensors, p));
    p->params.cells = tlf_make_cells(from->batch, from->rows, from->k / TLF_DEQUANTIZE_VALUES);
    return TLF_OK;
}

static tlf_status validate_repack(void *state, const void *given) {
    prepared *p = state;
    tlf_repack_args *args = &p->args.repack;
    tlf_packed *to = &p->params.to;
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_repack_args, out), args, sizeof *args));
    TLF_TRY(tlf_copy_matrix(TLF_MATRIX_LABELS("x"), args->x, &p->x));
    TLF_TRY(tlf_copy_matrix(TLF_MATRIX_LABELS("out"), args->out, &p->out));
    TLF_TRY(tlf_read_matrix(&p->x, &p->params.from));
    TLF_TRY(tlf_read_matrix(&p->out, to));
    TLF_TRY(tlf_check_same_format(&p->out, &p->x));
    TLF_TRY(check_same_shape("out", &p->out.shape, &p->x.shape));
    tlf_tensor_list tensors = TLF_TENSORS(3, TLF_STORED_TENSORS(p->out), TLF_STORED_TENSORS(p->x));
    TLF_TRY(resolve(&args->exec, &tensors, p));
    p->params.tops = tlf_make_cells(to->batch, tlf_stored_tops(to), 1);
    p->params.cells = tlf_make_cells(to->batch, tlf_ceil_div(tlf_stored_rows(to), TLF_UNIT_ROWS),
                                     tlf_ceil_div(to->k, TLF_UNIT_K) * TLF_UNIT_ROWS);
    return TLF_OK;
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    tlf_convert_cpu(p->conversion, &p->params, p->call.exec.threads);
    return TLF_OK;
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_convert_launch(p->conversion, &p->params, scope);
}

static tlf_steps steps_of(tlf_conversion conversion, const char *name) {
    static tlf_status (*const validators[])(void *, const void *) = {
        validate_quantize, validate_dequantize, validate_repack};
    return (tlf_steps){name, validators[conversion], NULL, NULL, compute, launch};
}

tlf_status tlf_convert(tlf_conversion conversion, const char *name, const void *args) {
    prepared p = {.conversion = conversion};
    tlf_steps steps = steps_of(conversion, name);
    return tlf_call_run(&steps, args, &p.call);
}

tlf_status tlf_quantize_query(const tlf_quantize_args *args, tlf_call_info *info) {
    prepared p = {.conversion = TLF_QUANTIZE};
    tlf_steps steps = steps_of(TLF_QUANTIZE, "quantize");
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_quantize(const tlf_quantize_args *args) {
    return tlf_convert(TLF_QUANTIZE, "quantize", args);
}

tlf_status tlf_dequantize(const tlf_dequantize_args *args) {
    return tlf_convert(TLF_DEQUANTIZE, "dequantize", args);
}

tlf_status tlf_repack(const tlf_repack_args *args) {
    return tlf_convert(TLF_REPACK, "repack", args);
}
