/* The public entry points of the GEMM. */
#include "gemm/api.h"

#include "gemm/plan.h"
#include "gemm/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_matrix_labels a_labels;
    tlf_gemm_inputs inputs;
    tlf_gemm_problem problem;
    tlf_gemm_plan plan; /* on a GPU only */
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    const tlf_exec *exec = &p->inputs.args.exec;
    tlf_tensor_list tensors;
    TLF_TRY(tlf_gemm_validate(args, p->a_labels, &p->inputs, &p->problem, &tensors));
    TLF_TRY(tlf_check_runs_on(exec, &p->inputs.b));
    TLF_TRY(tlf_call_resolve(exec, &tlf_gemm_variants, &p->call));
    p->call.tensors = tensors;
    p->call.empty = !tlf_elements(&p->problem.out);
    return TLF_OK;
}

static tlf_status plan(void *state, tlf_choice request) {
    prepared *p = state;
    TLF_TRY(tlf_gemm_plan_for(&p->problem, &p->call, request, &p->plan));
    p->call.choice = p->plan.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    p->call.precision = p->plan.precision;
    return TLF_OK;
}

void tlf_add_format_to_key(tlf_key *key, const tlf_matrix *weights) {
    tlf_key_add(key, "mxfp4", weights->format == TLF_FORMAT_MXFP4);
    tlf_key_add(key, "int4", weights->format == TLF_FORMAT_INT4);
    tlf_key_add(key, "block", weights->block);
    tlf_key_add(key, "zeros", weights->has_zeros != 0);
}

/* Users store keys, so a field is added only where it is 0 for all earlier calls. */
static void write_key(const void *state, tlf_key *key) {
    const tlf_gemm_problem *p = &((const prepared *)state)->problem;
    tlf_key_add(key, "m", p->m);
    tlf_key_add(key, "n", p->n);
    tlf_key_add(key, "k", p->k);
    tlf_key_add(key, "batch", p->ends || p->batch == 1 ? 0 : p->batch);
    tlf_key_add(key, "groups", p->ends ? p->batch : 0);
    tlf_key_add(key, "gated", p->gated);
    tlf_key_add(key, "prepacked", tlf_prepack_version(&p->b));
    tlf_key_add(key, "bf16", tlf_gemm_dtype(p) == TLF_BF16);
    tlf_key_add(key, "nvfp4_a", !tlf_present(&p->a));
    tlf_key_add(key, "f32_out", p->out.dtype == TLF_F32);
    tlf_add_format_to_key(key, &((const prepared *)state)->inputs.b.matrix);
    tlf_key_add(key, "e4m3_a", p->a.dtype == TLF_E4M3);
    tlf_key_add(key, "fp8", p->precision == TLF_FP8);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_gemm_cpu(&p->problem, &p->call);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    tlf_gemm_launches launches;
    TLF_TRY(tlf_gemm_get_ready(&p->problem, &p->plan, scope, p->call.exec.workspace, &launches));
    return tlf_gemm_start(&launches, scope);
}

/* The name begins every stored key, whatever the format. */
static const tlf_steps steps = {"nvfp4_gemm", validate, plan, write_key, compute, launch};

tlf_status tlf_gemm_query_as(const tlf_gemm_args *args, tlf_matrix_labels a_labels,
                             tlf_call_info *info) {
    prepared p;
    p.a_labels = a_labels;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_gemm_as(const tlf_gemm_args *args, tlf_matrix_labels a_labels) {
    prepared p;
    p.a_labels = a_labels;
    return tlf_call_run(&steps, args, &p.call);
}

tlf_status tlf_gemm_query(const tlf_gemm_args *args, tlf_call_info *info) {
    return tlf_gemm_query_as(args, TLF_MATRIX_LABELS("a_matrix"), info);
}

tlf_status tlf_gemm(const tlf_gemm_args *args) {
    return tlf_gemm_as(args, TLF_MATRIX_LABELS("a_matrix"));
}
