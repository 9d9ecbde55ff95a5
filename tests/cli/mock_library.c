/* Shows the command an H100 whose variants are the library's CPU kernels. MOCK_FAULT breaks them in
 * the ways that `check` and `bench` must notice. The linker's --wrap sends the calls here. */
#include <stdio.h>
#include <string.h>

#include "base/view.h"
#include "mock.h"

enum { WORKSPACE_FOR_FAULTS = 64 };

__typeof__(tlf_variant_get) __real_tlf_variant_get;
tlf_status __wrap_tlf_variant_get(tlf_operator op, int32_t index, int32_t device,
                                  tlf_variant_info *info) {
    tlf_status status = __real_tlf_variant_get(op, index, device, info);
    info->available &= info->backend == TLF_CPU;
    info->backend = TLF_CUDA;
    return status;
}

bool mock_move_to_cpu(tlf_exec *exec) {
    mock_require_stream(exec->stream);
    exec->backend = TLF_CPU;
    exec->stream = NULL;
    return !exec->variant || !(strchr(exec->variant, ',') || mock_fault("picky"));
}

#define WRAP_WITH_RESULT(name, Args, Result)                                                       \
    __typeof__(name) __real_##name;                                                                \
    tlf_status __wrap_##name(const Args *args, __typeof__(Result) *result) {                       \
        Args moved = *args;                                                                        \
        return mock_move_to_cpu(&moved.exec) ? __real_##name(&moved, result) : TLF_UNSUPPORTED;    \
    }

/* `run` makes the moved call, now or in each replay of the graph being captured. */
#define WRAP_CALL(name, run)                                                                       \
    static void replay_##name(void *args) {                                                        \
        name##_args copy = *(name##_args *)args;                                                   \
        run(&copy);                                                                                \
    }                                                                                              \
    tlf_status __wrap_##name(const name##_args *args) {                                            \
        name##_args moved = *args;                                                                 \
        if (!mock_move_to_cpu(&moved.exec))                                                        \
            return TLF_UNSUPPORTED;                                                                \
        return mock_capture(replay_##name, &moved, sizeof moved) ? TLF_OK : run(&moved);           \
    }
#define WRAP_UNCHANGED(name)                                                                       \
    __typeof__(name) __real_##name;                                                                \
    WRAP_CALL(name, __real_##name)

__typeof__(tlf_attention) __real_tlf_attention;
static tlf_status faulty_attention(tlf_attention_args *args) {
    static int calls;
    char *out = args->out.data;
    if (mock_fault("hang"))
        sleep_seconds(60);
    if (mock_fault("drop-key"))
        args->k.shape[1] = --args->v.shape[1];
    if (mock_fault("coarse-tanh"))
        args->softcap *= 1 + 0x1p-12F;
    if (mock_fault("first-scale"))
        args->k_scale.shape[0] = 1;
    if (mock_fault("no-v-factor"))
        args->has_v_factor = 0;
    if (mock_fault("skip-row"))
        args->q.shape[1] = --args->out.shape[1];
    tlf_status status = __real_tlf_attention(args);
    if (mock_fault("between-rows"))
        out[2 * args->out.shape[3]] = 0;
    if (mock_fault("unstable"))
        out[0] = (char)(out[0] ^ calls++ % 2);
    if (mock_fault("workspace"))
        ((char *)args->exec.workspace)[args->exec.workspace_bytes] = 0;
    return status;
}

__typeof__(tlf_attention_query) __real_tlf_attention_query;
tlf_status __wrap_tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info) {
    tlf_attention_args moved = *args;
    if (!mock_move_to_cpu(&moved.exec) || (mock_fault("portable") && args->q.dtype == TLF_E4M3))
        return TLF_UNSUPPORTED;
    tlf_status status = __real_tlf_attention_query(&moved, info);
    info->workspace_bytes += WORKSPACE_FOR_FAULTS;
    if (mock_fault("no-splits"))
        snprintf(info->variant, sizeof info->variant, "cpu_generic,splits=1");
    return status;
}

__typeof__(tlf_bsr_matmul) __real_tlf_bsr_matmul;
static tlf_status faulty_bsr_matmul(tlf_bsr_matmul_args *args) {
    if (mock_fault("drop-slice"))
        view_fill_bytes(view_slice(args->b, 0, 0, 1), 0);
    return __real_tlf_bsr_matmul(args);
}

__typeof__(tlf_bsr_destroy) __real_tlf_bsr_destroy;
void __wrap_tlf_bsr_destroy(tlf_bsr *plan) {
    if (plan && !mock_fault("no-wait"))
        mock_wait();
    __real_tlf_bsr_destroy(plan);
}

WRAP_CALL(tlf_attention, faulty_attention)
WRAP_CALL(tlf_bsr_matmul, faulty_bsr_matmul)
WRAP_UNCHANGED(tlf_attention_merge)
WRAP_UNCHANGED(tlf_add_rms_norm)
WRAP_UNCHANGED(tlf_kv_append)
WRAP_UNCHANGED(tlf_bsr_update)
WRAP_WITH_RESULT(tlf_quantize_query, tlf_quantize_args, tlf_call_info)
WRAP_WITH_RESULT(tlf_bsr_matmul_query, tlf_bsr_matmul_args, tlf_call_info)
WRAP_WITH_RESULT(tlf_bsr_create, tlf_bsr_create_args, tlf_bsr *)
WRAP_UNCHANGED(tlf_bsr_product_matmul)
WRAP_WITH_RESULT(tlf_bsr_product_matmul_query, tlf_bsr_product_matmul_args, tlf_call_info)
WRAP_WITH_RESULT(tlf_bsr_product_create, tlf_bsr_product_create_args, tlf_bsr_product *)
