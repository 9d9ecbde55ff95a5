/* The public entry point of the merge. */
#include "attention/validate.h"

tlf_status tlf_attention_merge(const tlf_attention_merge_args *args) {
    tlf_attention_merge_args given;
    tlf_merge_problem problem;
    tlf_call call;
    TLF_TRY(
        tlf_read_args(args, TLF_SIZE_THROUGH(tlf_attention_merge_args, lse), &given, sizeof given));
    TLF_TRY(tlf_merge_validate(&given, &problem));
    TLF_TRY(tlf_call_resolve(&given.exec, TLF_NO_VARIANTS, &call));
    TLF_TRY(tlf_call_commit(&call, "attention_merge", NULL, 0));
    if (!tlf_elements(&problem.out))
        return TLF_OK;
    if (!call.gpu) {
        tlf_merge_cpu(&problem, call.exec.threads);
        return TLF_OK;
    }
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(call.gpu, call.exec.stream, &scope));
    return tlf_cuda_leave(&scope, tlf_merge_launch(&problem, &scope));
}
