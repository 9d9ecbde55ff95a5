/* The public entry points of attention: validate, plan, run. */
#include "attention/plan.h"
#include "attention/validate.h"

typedef struct prepared {
    tlf_attention_args args;
    tlf_attention_problem problem;
    tlf_call call;
    tlf_attention_plan plan; /* on a GPU only */
} prepared;

/* All that a query and a call have in common. */
static tlf_status prepare(const tlf_attention_args *args, prepared *p) {
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_attention_args, max_seqlen_k), &p->args,
                          sizeof p->args));
    TLF_TRY(tlf_attention_validate(&p->args, &p->problem));
    TLF_TRY(tlf_call_resolve(&p->args.exec, tlf_attention_names, &p->call));
    if (!p->call.gpu)
        return TLF_OK;
    TLF_TRY(tlf_attention_plan_for(&p->problem, p->call.gpu, p->call.choice, &p->plan));
    p->call.choice = p->plan.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    return TLF_OK;
}

tlf_status tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info) {
    prepared p;
    TLF_TRY(prepare(args, &p));
    return tlf_call_describe(&p.call, info);
}

tlf_status tlf_attention(const tlf_attention_args *args) {
    prepared p;
    TLF_TRY(prepare(args, &p));
    tlf_attention_tensors tensors = tlf_attention_tensors_of(&p.args);
    TLF_TRY(tlf_call_commit(&p.call, "attention", tensors.list, TLF_COUNT(tensors.list)));
    /* A packed out can have rows and yet no sequence. */
    if (!tlf_elements(&p.problem.out) || !p.problem.batch.size)
        return TLF_OK;
    if (!p.call.gpu)
        return tlf_attention_cpu(&p.problem, &p.call);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(p.call.gpu, p.call.exec.stream, &scope));
    return tlf_cuda_leave(&scope,
                          tlf_attention_launch(&p.problem, &p.plan, &scope, p.call.exec.workspace));
}
