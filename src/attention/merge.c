/* The public entry point of the merge. */
#include "attention/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_merge_problem problem;
} prepared;

static tlf_status validate(void *state, const void *given) {
    prepared *p = state;
    tlf_attention_merge_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_attention_merge_args, lse), &args, sizeof args));
    TLF_TRY(tlf_merge_validate(&args, &p->problem));
    TLF_TRY(tlf_call_resolve(&args.exec, TLF_NO_VARIANTS, &p->call));
    p->call.empty = !tlf_elements(&p->problem.out);
    return TLF_OK;
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    tlf_merge_cpu(&p->problem, p->call.exec.threads);
    return TLF_OK;
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    return tlf_merge_launch(&((const prepared *)state)->problem, scope);
}

tlf_status tlf_attention_merge(const tlf_attention_merge_args *args) {
    static const tlf_steps steps = {"attention_merge", validate, NULL, NULL, compute, launch};
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
