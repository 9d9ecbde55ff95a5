/* The public entry points that quantise, dequantise and repack: validate, then run. */
#include "nvfp4/convert.h"

#include "call.h"
#include "nvfp4/matrix.h"

typedef struct prepared {
    tlf_convert_params params;
    tlf_named_tensor tensors[4]; /* outputs first */
    tlf_call call;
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

static tlf_status resolve(const tlf_exec *exec, prepared *p) {
    TLF_TRY(tlf_call_resolve(exec, TLF_NO_VARIANTS, &p->call));
    if (p->call.gpu)
        p->call.workspace_bytes = tlf_convert_plan(&p->params, p->call.gpu);
    return TLF_OK;
}

static tlf_status run(tlf_conversion conversion, prepared *p) {
    static const char *const names[] = {"nvfp4_quantize", "nvfp4_dequantize", "nvfp4_repack"};
    TLF_TRY(tlf_call_commit(&p->call, names[conversion], p->tensors, TLF_COUNT(p->tensors)));
    if (!p->call.gpu) {
        tlf_convert_cpu(conversion, &p->params, p->call.exec.threads);
        return TLF_OK;
    }
    p->params.maxima = p->call.exec.workspace;
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(p->call.gpu, p->call.exec.stream, &scope));
    return tlf_cuda_leave(&scope, tlf_convert_launch(conversion, &p->params, p->call.gpu, &scope));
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

/* `p` points into `args`, which receives a copy of the caller's. */
static tlf_status prepare_quantize(const tlf_nvfp4_quantize_args *given,
                                   tlf_nvfp4_quantize_args *args, prepared *p) {
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_nvfp4_quantize_args, reserved), args,
                          sizeof *args));
    *p = (prepared){.tensors = {{"out.data", &args->out.data},
                                {"out.scales", &args->out.scales},
                                {"out.global_scales", &args->out.global_scales},
                                {"x", &args->x}}};
    tlf_convert_params *params = &p->params;
    const tlf_nvfp4_labels *labels = TLF_NVFP4_LABELS("out");
    TLF_TRY(check_quantize_options(args));
    TLF_TRY(read_dense("x", &args->x, &params->dense));
    TLF_TRY(tlf_nvfp4_read_matrix(labels, &args->out, &params->to));
    tlf_tensor out = tlf_nvfp4_shape_of(&args->out, &params->to);
    TLF_TRY(check_same_shape("out", &out, &args->x));
    TLF_TRY(tlf_nvfp4_read_global(labels, &args->out, params->to.batch, &params->to));
    TLF_TRY(tlf_check_overlap(p->tensors, args->find_global_scale ? 3 : 2, TLF_COUNT(p->tensors)));
    params->cells = padded_cells(&params->to, TLF_NVFP4_BLOCK);
    if (args->find_global_scale) {
        params->globals = (int32_t)args->out.global_scales.shape[0];
        params->cells_per_global = params->cells.count / tlf_max(params->globals, 1);
    }
    return resolve(&args->exec, p);
}

tlf_status tlf_nvfp4_quantize_query(const tlf_nvfp4_quantize_args *args, tlf_call_info *info) {
    tlf_nvfp4_quantize_args copy;
    prepared p;
    TLF_TRY(prepare_quantize(args, &copy, &p));
    return tlf_call_describe(&p.call, info);
}

tlf_status tlf_nvfp4_quantize(const tlf_nvfp4_quantize_args *args) {
    tlf_nvfp4_quantize_args copy;
    prepared p;
    TLF_TRY(prepare_quantize(args, &copy, &p));
    return run(TLF_QUANTIZE, &p);
}

tlf_status tlf_nvfp4_dequantize(const tlf_nvfp4_dequantize_args *args) {
    tlf_nvfp4_dequantize_args copy;
    TLF_TRY(
        tlf_read_args(args, TLF_SIZE_THROUGH(tlf_nvfp4_dequantize_args, out), &copy, sizeof copy));
    prepared p = {.tensors = {{"out", &copy.out},
                              {"x.data", &copy.x.data},
                              {"x.scales", &copy.x.scales},
                              {"x.global_scales", &copy.x.global_scales}}};
    tlf_nvfp4_matrix *from = &p.params.from;
    const tlf_nvfp4_labels *labels = TLF_NVFP4_LABELS("x");
    TLF_TRY(tlf_nvfp4_read_matrix(labels, &copy.x, from));
    TLF_TRY(tlf_nvfp4_read_global(labels, &copy.x, from->batch, from));
    TLF_TRY(read_dense("out", &copy.out, &p.params.dense));
    tlf_tensor x = tlf_nvfp4_shape_of(&copy.x, from);
    TLF_TRY(check_same_shape("out", &copy.out, &x));
    TLF_TRY(tlf_check_overlap(p.tensors, 1, TLF_COUNT(p.tensors)));
    p.params.cells = tlf_make_cells(from->batch, from->rows, from->k / TLF_DEQUANTIZE_VALUES);
    TLF_TRY(resolve(&copy.exec, &p));
    return run(TLF_DEQUANTIZE, &p);
}

tlf_status tlf_nvfp4_repack(const tlf_nvfp4_repack_args *args) {
    tlf_nvfp4_repack_args copy;
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_nvfp4_repack_args, out), &copy, sizeof copy));
    prepared p = {.tensors = {{"out.data", &copy.out.data},
                              {"out.scales", &copy.out.scales},
                              {"x.data", &copy.x.data},
                              {"x.scales", &copy.x.scales}}};
    TLF_TRY(tlf_nvfp4_read_matrix(TLF_NVFP4_LABELS("x"), &copy.x, &p.params.from));
    TLF_TRY(tlf_nvfp4_read_matrix(TLF_NVFP4_LABELS("out"), &copy.out, &p.params.to));
    tlf_tensor x = tlf_nvfp4_shape_of(&copy.x, &p.params.from);
    tlf_tensor out = tlf_nvfp4_shape_of(&copy.out, &p.params.to);
    TLF_TRY(check_same_shape("out", &out, &x));
    TLF_TRY(tlf_check_overlap(p.tensors, 2, TLF_COUNT(p.tensors)));
    p.params.cells = padded_cells(&p.params.to, TLF_REPACK_VALUES);
    TLF_TRY(resolve(&copy.exec, &p));
    return run(TLF_REPACK, &p);
}
