/* The public entry point of the merge. */
#include "attention/merge.h"

#include "attention/validate.h"

#include <inttypes.h>
#include <stdio.h>

static tlf_status read_part(const tlf_attention_merge_args *args, int index, tlf_merge_part *part) {
    const tlf_tensor *out = &args->outs[index], *lse = &args->lses[index];
    char out_name[24], lse_name[24];
    (void)snprintf(out_name, sizeof out_name, "outs[%d]", index);
    (void)snprintf(lse_name, sizeof lse_name, "lses[%d]", index);
    int ndim = args->out.ndim;
    TLF_TRY(tlf_check_tensor(out_name, out, TLF_TYPE(args->out.dtype), ndim, ndim));
    TLF_TRY(tlf_check_shape(out_name, out, ndim, args->out.shape, "out's shape"));
    TLF_TRY(tlf_check_rows_aligned(out_name, out));
    TLF_TRY(tlf_check_tensor(lse_name, lse, TLF_TYPE(TLF_F32), ndim - 1, ndim - 1));
    TLF_TRY(tlf_check_lse_shape(lse_name, lse, out));
    *part = tlf_merge_part_of(out, lse);
    return tlf_check_overlap(&TLF_TENSORS(2, {"out", &args->out}, {"lse", &args->lse},
                                          {out_name, out}, {lse_name, lse}));
}

static tlf_status read_merge(const tlf_attention_merge_args *args, tlf_merge_problem *problem) {
    if (args->parts < 1 || args->parts > TLF_MAX_MERGE_PARTS)
        return TLF_INVALID("parts is %" PRId64 "; expected 1 to %d", args->parts,
                           TLF_MAX_MERGE_PARTS);
    if (!args->outs || !args->lses)
        return TLF_INVALID("%s is NULL; expected an array of %" PRId64 " views",
                           args->outs ? "lses" : "outs", args->parts);
    TLF_TRY(tlf_check_tensor("out", &args->out, TLF_TYPES_16, 3, 4));
    TLF_TRY(tlf_check_lse(&args->lse, &args->out));
    TLF_TRY(tlf_check_heads("out", &args->out));
    *problem = (tlf_merge_problem){.out = tlf_with_ndim(&args->out, 4),
                                   .lse = tlf_with_ndim(&args->lse, 3),
                                   .count = (int32_t)args->parts};
    for (int i = 0; i < problem->count; i++)
        TLF_TRY(read_part(args, i, &problem->parts[i]));
    return TLF_OK;
}

typedef struct prepared {
    tlf_call call;
    tlf_merge_problem problem;
} prepared;

static tlf_status validate(void *state, const void *given) {
    prepared *p = state;
    tlf_attention_merge_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_attention_merge_args, lse), &args, sizeof args));
    TLF_TRY(read_merge(&args, &p->problem));
    TLF_TRY(tlf_call_resolve(&args.exec, NULL, &p->call));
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
