/* The public entry points of the NVFP4 GEMM. */
#include "gemm/plan.h"
#include "gemm/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_nvfp4_gemm_args args;
    tlf_gemm_problem problem;
    tlf_gemm_plan plan; /* on a GPU only */
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_nvfp4_gemm_args, reserved), &p->args,
                          sizeof p->args));
    TLF_TRY(tlf_nvfp4_validate(&p->args, &p->problem));
    TLF_TRY(tlf_call_resolve(&p->args.exec, &tlf_gemm_variants, &p->call));
    p->call.tensors = tlf_nvfp4_tensors(&p->args);
    p->call.empty = !tlf_elements(&p->problem.out);
    return TLF_OK;
}

static tlf_status plan(void *state, tlf_choice request) {
    prepared *p = state;
    TLF_TRY(tlf_gemm_plan_for(&p->problem, p->call.gpu, request, &p->plan));
    p->call.choice = p->plan.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    return TLF_OK;
}

static void write_key(const void *state, tlf_key *key) {
    const tlf_gemm_problem *p = &((const prepared *)state)->problem;
    tlf_key_add(key, "m", p->m);
    tlf_key_add(key, "n", p->n);
    tlf_key_add(key, "k", p->k);
    tlf_key_add(key, "batch", p->ends || p->batch == 1 ? 0 : p->batch);
    tlf_key_add(key, "groups", p->ends ? p->batch : 0);
    tlf_key_add(key, "gated", p->gated);
    tlf_key_add(key, "prepacked", p->b.layout == TLF_NVFP4_PREPACKED_V1);
    tlf_key_add(key, "bf16", p->a.dtype == TLF_BF16);
    tlf_key_add(key, "nvfp4_a", !tlf_present(&p->a));
    tlf_key_add(key, "f32_out", p->out.dtype == TLF_F32);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_gemm_cpu(&p->problem, &p->call);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_gemm_launch(&p->problem, &p->plan, scope, p->call.exec.workspace);
}

static const tlf_steps steps = {"nvfp4_gemm", validate, plan, write_key, compute, launch};

tlf_status tlf_nvfp4_gemm_query(const tlf_nvfp4_gemm_args *args, tlf_call_info *info) {
    prepared p;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_nvfp4_gemm(const tlf_nvfp4_gemm_args *args) {
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
