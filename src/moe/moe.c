/* The public entry points of a layer of experts. */
#include "gemm/api.h"
#include "gemm/validate.h"
#include "gemm/variants.h"
#include "moe/plan.h"
#include "moe/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_moe_inputs inputs;
    tlf_moe_problem problem;
    tlf_moe_plan plan; /* on a GPU only */
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    const tlf_exec *exec = &p->inputs.args.exec;
    tlf_tensor_list tensors;
    TLF_TRY(tlf_moe_validate(args, &p->inputs, &p->problem, &tensors));
    TLF_TRY(tlf_check_runs_on(exec, &p->inputs.up));
    TLF_TRY(tlf_check_runs_on(exec, &p->inputs.down));
    TLF_TRY(tlf_call_resolve(exec, &tlf_gemm_variants, &p->call));
    p->call.tensors = tensors;
    p->call.empty = !tlf_elements(&p->problem.out);
    return TLF_OK;
}

static tlf_status plan(void *state, tlf_choice request) {
    prepared *p = state;
    TLF_TRY(tlf_moe_plan_for(&p->problem, &p->call, request, &p->plan));
    p->call.choice = p->plan.up.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    p->call.precision = p->plan.up.precision;
    return TLF_OK;
}

/* Users store keys, so a field is added only where it is 0 for all earlier calls. */
static void write_key(const void *state, tlf_key *key) {
    const tlf_moe_problem *p = &((const prepared *)state)->problem;
    tlf_key_add(key, "tokens", p->tokens);
    tlf_key_add(key, "top_k", p->top_k);
    tlf_key_add(key, "hidden", p->up.k);
    tlf_key_add(key, "inner", p->up.n);
    tlf_key_add(key, "experts", p->up.batch);
    tlf_key_add(key, "total", p->total_experts);
    tlf_key_add(key, "gated", p->up.gated);
    tlf_key_add(key, "prepacked", tlf_prepack_version(&p->up.b));
    tlf_key_add(key, "bf16", p->x.dtype == TLF_BF16);
    tlf_add_format_to_key(key, &((const prepared *)state)->inputs.up.matrix);
    tlf_key_add(key, "fp8", p->up.precision == TLF_FP8);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_moe_cpu(&p->problem, &p->call);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_moe_launch(&p->problem, &p->plan, scope, p->call.exec.workspace);
}

static const tlf_steps steps = {"moe", validate, plan, write_key, compute, launch};

tlf_status tlf_moe_query(const tlf_moe_args *args, tlf_call_info *info) {
    prepared p;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_moe(const tlf_moe_args *args) {
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
