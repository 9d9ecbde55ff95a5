/* The pretend library's calls on 4-bit matrices. Its GEMM variants have a choice, `tokens`. With a
 * workspace they take FP8 when it is allowed, and without one they are exact. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/view.h"
#include "mock.h"

enum { WORKSPACE_BYTES = 64, MOST_MATRICES = 3 };

/* A call on the CPU, with copies of the matrices that its arguments pointed to. */
typedef struct Call {
    union {
        tlf_gemm_args gemm;
        tlf_moe_args moe;
        tlf_quantize_args quantize;
        tlf_dequantize_args dequantize;
        tlf_repack_args repack;
    } args;
    tlf_matrix matrices[MOST_MATRICES];
    size_t places[MOST_MATRICES]; /* of the pointers within `args`; 0 is none */
    char variant[64];
    long tokens;
    tlf_status (*run)(struct Call *call);
} Call;

static const tlf_matrix **pointer_at(Call *call, int which) {
    return (const tlf_matrix **)((char *)&call->args + call->places[which]);
}

static void point_at_copies(Call *call) {
    for (int which = 0; which < MOST_MATRICES; which++)
        if (call->places[which] && *pointer_at(call, which))
            *pointer_at(call, which) = &call->matrices[which];
    call->args.gemm.exec.variant = call->variant[0] ? call->variant : NULL;
}

/* Returns whether the variant takes its choices. Every argument struct starts alike. */
static bool adopt(Call *call) {
    tlf_exec *exec = &call->args.gemm.exec;
    const char *variant = exec->variant ? exec->variant : "", *choice = strstr(variant, ",tokens=");
    snprintf(call->variant, sizeof call->variant, "%.*s", (int)strcspn(variant, ","), variant);
    call->tokens = choice ? strtol(choice + strlen(",tokens="), NULL, 10) : 256;
    for (int which = 0; which < MOST_MATRICES; which++)
        if (call->places[which] && *pointer_at(call, which))
            call->matrices[which] = **pointer_at(call, which);
    point_at_copies(call);
    return mock_move_to_cpu(exec) && call->tokens % 16 == 0 && !(choice && mock_fault("no-widths"));
}

static void replay(void *recorded) {
    Call call = *(Call *)recorded;
    point_at_copies(&call);
    call.run(&call);
}

static tlf_status make(Call call) {
    if (!adopt(&call))
        return TLF_UNSUPPORTED;
    return mock_capture(replay, &call, sizeof call) ? TLF_OK : call.run(&call);
}

static bool in_fp8(int32_t precision, const tlf_matrix *weights) {
    return precision == TLF_FP8 && weights->layout == TLF_PREPACKED_V2 &&
           weights->format != TLF_FORMAT_INT4;
}

static tlf_status finish_query(tlf_status status, const Call *call, const tlf_matrix *weights,
                               bool fp8, tlf_call_info *info) {
    if (status != TLF_OK)
        return status;
    if (weights->format != TLF_FORMAT_NVFP4 && weights->layout != TLF_PREPACKED_V2)
        return TLF_UNSUPPORTED;
    size_t used = strlen(info->variant);
    snprintf(info->variant + used, sizeof info->variant - used, ",tokens=%ld", call->tokens);
    info->workspace_bytes = WORKSPACE_BYTES;
    info->precision = fp8 && !mock_fault("secret-fp8") ? TLF_FP8 : TLF_EXACT;
    return TLF_OK;
}

__typeof__(tlf_gemm) __real_tlf_gemm;
__typeof__(tlf_gemm_query) __real_tlf_gemm_query;

static tlf_status run_gemm(Call *call) {
    tlf_gemm_args *args = &call->args.gemm;
    bool bare = !args->exec.workspace;
    if (mock_fault("needy") && bare)
        return TLF_INVALID_ARGUMENT;
    if (mock_fault("drop-slice") || (mock_fault("frugal") && bare) ||
        (mock_fault("one-width") && call->tokens == 224 && args->out.shape[0] > 2 * 192))
        view_fill_bytes(view_slice(args->a, args->a.ndim - 1, 0, 16), 0);
    tlf_status status = __real_tlf_gemm(args);
    bool fp8 = !bare && args->a.dtype && in_fp8(args->precision, args->b);
    if (status == TLF_OK && (fp8 || args->b->format == TLF_FORMAT_INT4))
        mock_rounded_gemm(args);
    return status;
}

__typeof__(tlf_moe) __real_tlf_moe;
__typeof__(tlf_moe_query) __real_tlf_moe_query;

static tlf_status run_moe(Call *call) {
    tlf_moe_args *args = &call->args.moe;
    if (mock_fault("drop-slot"))
        args->expert_ids.shape[1] = --args->expert_weights.shape[1];
    if (mock_fault("whole-layer"))
        args->first_expert = 0;
    if (mock_fault("weights-last"))
        args->weights_first = 0;
    tlf_status status = __real_tlf_moe(args);
    bool fp8 = args->exec.workspace && in_fp8(args->precision, args->up);
    if (status == TLF_OK && (fp8 || args->up->format == TLF_FORMAT_INT4))
        mock_rounded_moe(args);
    return status;
}

#define PLACE(name, field) offsetof(tlf_##name##_args, field)
#define CALL(name, ...) ((Call){.args.name = *args, .places = {__VA_ARGS__}, .run = run_##name})
#define GEMM_CALL CALL(gemm, PLACE(gemm, a_matrix), PLACE(gemm, b), PLACE(gemm, b2))
#define MOE_CALL CALL(moe, PLACE(moe, gate), PLACE(moe, up), PLACE(moe, down))

tlf_status __wrap_tlf_gemm(const tlf_gemm_args *args) {
    return make(GEMM_CALL);
}

tlf_status __wrap_tlf_gemm_query(const tlf_gemm_args *args, tlf_call_info *info) {
    Call call = GEMM_CALL;
    tlf_status status =
        adopt(&call) ? __real_tlf_gemm_query(&call.args.gemm, info) : TLF_UNSUPPORTED;
    return finish_query(status, &call, args->b, args->a.dtype && in_fp8(args->precision, args->b),
                        info);
}

tlf_status __wrap_tlf_moe(const tlf_moe_args *args) {
    return make(MOE_CALL);
}

tlf_status __wrap_tlf_moe_query(const tlf_moe_args *args, tlf_call_info *info) {
    Call call = MOE_CALL;
    tlf_status status = adopt(&call) ? __real_tlf_moe_query(&call.args.moe, info) : TLF_UNSUPPORTED;
    return finish_query(status, &call, args->up, in_fp8(args->precision, args->up), info);
}

#define WRAP_CONVERSION(name, ...)                                                                 \
    __typeof__(tlf_##name) __real_tlf_##name;                                                      \
    static tlf_status run_##name(Call *call) {                                                     \
        return __real_tlf_##name(&call->args.name);                                                \
    }                                                                                              \
    tlf_status __wrap_tlf_##name(const tlf_##name##_args *args) {                                  \
        return make(CALL(name, __VA_ARGS__));                                                      \
    }

WRAP_CONVERSION(quantize, PLACE(quantize, out))
WRAP_CONVERSION(dequantize, PLACE(dequantize, x))
WRAP_CONVERSION(repack, PLACE(repack, x), PLACE(repack, out))
