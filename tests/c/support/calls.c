#include "support/calls.h"

#include "core/status.h"

#include <stdatomic.h>

enum { MAX_PLANS = 256 };

static const struct {
    const char *name;
    size_t size;
} entries[ALL_ENTRIES] = {{"attention", sizeof(tlf_attention_args)},
                          {"attention_merge", sizeof(tlf_attention_merge_args)},
                          {"nvfp4_gemm", sizeof(tlf_nvfp4_gemm_args)},
                          {"nvfp4_quantize", sizeof(tlf_nvfp4_quantize_args)},
                          {"nvfp4_dequantize", sizeof(tlf_nvfp4_dequantize_args)},
                          {"nvfp4_repack", sizeof(tlf_nvfp4_repack_args)},
                          {"bsr_create", sizeof(tlf_bsr_create_args)},
                          {"bsr_update", sizeof(tlf_bsr_update_args)},
                          {"bsr_matmul", sizeof(tlf_bsr_matmul_args)},
                          {"add_rms_norm", sizeof(tlf_add_rms_norm_args)},
                          {"kv_append", sizeof(tlf_kv_append_args)},
                          {"gemm", sizeof(tlf_gemm_args)},
                          {"quantize", sizeof(tlf_quantize_args)},
                          {"dequantize", sizeof(tlf_dequantize_args)},
                          {"repack", sizeof(tlf_repack_args)},
                          {"moe", sizeof(tlf_moe_args)}};

static tlf_bsr *plans[MAX_PLANS];
static atomic_int plan_count;

const char *name_of(entry entry) {
    return entries[entry].name;
}

bool has_query(entry entry) {
    return entry == ATTENTION || entry == GEMM || entry == QUANTIZE || entry == BSR_MATMUL ||
           entry == MATRIX_GEMM || entry == MATRIX_QUANTIZE || entry == MATRIX_MOE;
}

call blank_call(entry entry) {
    call c;
    memset(&c, 0, sizeof c);
    c.entry = entry;
    c.struct_size = entries[entry].size;
    c.exec = current_exec();
    return c;
}

static tlf_status create(const tlf_bsr_create_args *args) {
    tlf_bsr *const unwritten = (tlf_bsr *)plans, *plan = unwritten;
    tlf_status status = tlf_bsr_create(args, &plan);
    CHECK((status == TLF_OK) == (plan != unwritten));
    CHECK(plan_count < MAX_PLANS);
    if (status == TLF_OK)
        plans[plan_count++] = plan;
    return status;
}

tlf_status submit_args(entry entry, const void *args) {
    switch (entry) {
    case ATTENTION:
        return tlf_attention(args);
    case MERGE:
        return tlf_attention_merge(args);
    case GEMM:
        return tlf_nvfp4_gemm(args);
    case QUANTIZE:
        return tlf_nvfp4_quantize(args);
    case DEQUANTIZE:
        return tlf_nvfp4_dequantize(args);
    case REPACK:
        return tlf_nvfp4_repack(args);
    case BSR_CREATE:
        return create(args);
    case BSR_UPDATE:
        return tlf_bsr_update(args);
    case NORM:
        return tlf_add_rms_norm(args);
    case APPEND:
        return tlf_kv_append(args);
    case MATRIX_GEMM:
        return tlf_gemm(args);
    case MATRIX_QUANTIZE:
        return tlf_quantize(args);
    case MATRIX_DEQUANTIZE:
        return tlf_dequantize(args);
    case MATRIX_REPACK:
        return tlf_repack(args);
    case MATRIX_MOE:
        return tlf_moe(args);
    default:
        return tlf_bsr_matmul(args);
    }
}

tlf_status query_args(entry entry, const void *args, tlf_call_info *info) {
    switch (entry) {
    case ATTENTION:
        return tlf_attention_query(args, info);
    case GEMM:
        return tlf_nvfp4_gemm_query(args, info);
    case QUANTIZE:
        return tlf_nvfp4_quantize_query(args, info);
    case MATRIX_GEMM:
        return tlf_gemm_query(args, info);
    case MATRIX_QUANTIZE:
        return tlf_quantize_query(args, info);
    case MATRIX_MOE:
        return tlf_moe_query(args, info);
    default:
        CHECK(entry == BSR_MATMUL);
        return tlf_bsr_matmul_query(args, info);
    }
}

tlf_status submit(const call *c) {
    return submit_args(c->entry, c->bytes);
}

tlf_bsr *last_plan(void) {
    CHECK(plan_count > 0);
    return plans[plan_count - 1];
}

void destroy_plans(void) {
    while (plan_count)
        tlf_bsr_destroy(plans[--plan_count]);
}

tlf_status provide_workspace(call *c, tlf_call_info *info) {
    *info = (tlf_call_info){.struct_size = sizeof *info};
    if (has_query(c->entry))
        TLF_TRY(query_args(c->entry, c->bytes, info));
    c->exec.workspace_bytes = info->workspace_bytes;
    c->exec.workspace = info->workspace_bytes ? take(info->workspace_bytes) : NULL;
    return TLF_OK;
}

/* The message is cleared first, so that an earlier call's cannot pass for this one's. */
void check_outcome(place at, const call *c, tlf_status status, const char *text) {
    arena_poison();
    if (has_query(c->entry)) {
        tlf_call_info info = {.struct_size = sizeof info, .workspace_bytes = 7};
        tlf_set_error("unset");
        check_status(at, query_args(c->entry, c->bytes, &info), status, text);
        if (!arena_untouched() || (status != TLF_OK && info.workspace_bytes != 7))
            fail_at(at, "the query wrote what it should not");
    }
    tlf_set_error("unset");
    check_status(at, submit(c), status, text);
    if (status != TLF_OK && !arena_untouched())
        fail_at(at, "a refused call wrote to a tensor");
}
