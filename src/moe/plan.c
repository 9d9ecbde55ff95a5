/* Plans a layer's two products for the slots that its shard can expect. */
#include "moe/plan.h"

#include <stdalign.h>

enum { LINE_BYTES = 128 };

static tlf_tensor rows_of(char *data, int32_t dtype, int64_t rows, int64_t columns) {
    tlf_tensor t = tlf_contiguous(data, (tlf_dtype)dtype, 2, (int64_t[]){rows, columns});
    return tlf_with_ndim(&t, 3);
}

void tlf_moe_products(const tlf_moe_problem *p, const tlf_moe_plan *plan, char *workspace,
                      tlf_gemm_problem *up, tlf_gemm_problem *down) {
    int32_t slots = p->tokens * p->top_k;
    tlf_gemm_problem *products[] = {up, down};
    *up = p->up;
    *down = p->down;
    for (int i = 0; i < TLF_COUNT(products); i++) {
        products[i]->m = slots;
        products[i]->usual_m = (int32_t)tlf_ceil_div((int64_t)slots * up->batch, p->total_experts);
        products[i]->ends = (const int32_t *)(workspace + plan->ends_at);
        products[i]->counter = (int32_t *)workspace + i;
    }
    up->a = down->out = rows_of(workspace + plan->states_at, p->x.dtype, slots, up->k);
    up->out = down->a = rows_of(workspace + plan->hidden_at, p->x.dtype, slots, up->n);
    if (plan->gathers_fp8) {
        up->a =
            rows_of(workspace + plan->states_at, TLF_E4M3, slots, tlf_round_up(up->k, TLF_UNIT_K));
        up->interleaved = true;
        up->a_scale =
            tlf_contiguous(workspace + plan->scales_at, TLF_F32, 2, (int64_t[]){1, slots});
        up->a_scale.strides[0] = 0;
    }
}

static size_t after(size_t at, int64_t bytes) {
    return at + (size_t)tlf_round_up(bytes, LINE_BYTES);
}

static void lay_out(const tlf_moe_problem *p, tlf_moe_plan *plan) {
    int64_t slots = (int64_t)p->tokens * p->top_k;
    plan->ends_at = LINE_BYTES;
    plan->rows_at = after(plan->ends_at, 4 * (int64_t)p->up.batch);
    plan->scales_at = after(plan->rows_at, 4 * slots);
    plan->states_at = after(plan->scales_at, plan->gathers_fp8 ? 4 * slots : 0);
    plan->hidden_at =
        after(plan->states_at, slots * tlf_max(2 * (int64_t)p->up.k, p->up.k ? TLF_UNIT_K : 0));
    plan->products_at = after(plan->hidden_at, 2 * slots * p->up.n);
    plan->workspace_bytes =
        plan->products_at +
        (size_t)tlf_max((int64_t)plan->up.workspace_bytes, (int64_t)plan->down.workspace_bytes);
}

tlf_status tlf_moe_plan_for(const tlf_moe_problem *p, const tlf_call *call, tlf_choice request,
                            tlf_moe_plan *plan) {
    /* Planning reads addresses only for their alignment, so all offsets can still be 0. */
    alignas(16) char anywhere[16] = {0};
    tlf_gemm_problem up, down;
    *plan = (tlf_moe_plan){.gathers_fp8 = p->up.precision == TLF_FP8};
    tlf_moe_products(p, plan, anywhere, &up, &down);
    TLF_TRY(tlf_gemm_plan_for(&up, call, request, &plan->up));
    if (plan->gathers_fp8 && plan->up.precision != TLF_FP8) {
        plan->gathers_fp8 = false;
        tlf_moe_products(p, plan, anywhere, &up, &down);
        up.precision = TLF_EXACT;
        TLF_TRY(tlf_gemm_plan_for(&up, call, request, &plan->up));
    }
    /* A query reports one precision, which both products then keep to where they can. */
    down.precision = plan->up.precision;
    TLF_TRY(tlf_gemm_plan_for(&down, call, request, &plan->down));
    lay_out(p, plan);
    return TLF_OK;
}
