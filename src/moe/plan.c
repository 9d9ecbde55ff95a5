/* Plans a layer's two products for the slots that its shard can expect. */
#include "moe/plan.h"

#include <stdalign.h>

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

static void lay_out(const tlf_moe_problem *p, tlf_moe_plan *plan) {
    size_t slots = (size_t)p->tokens * p->top_k, *used = &plan->workspace_bytes;
    size_t state_bytes = tlf_max(2 * (int64_t)p->up.k, p->up.k ? TLF_UNIT_K : 0);
    size_t up = plan->up.workspace_bytes, down = plan->down.workspace_bytes;
    tlf_reserve(used, 2 * sizeof *p->up.counter);
    plan->ends_at = tlf_reserve(used, 4 * (size_t)p->up.batch);
    plan->rows_at = tlf_reserve(used, 4 * slots);
    plan->scales_at = tlf_reserve(used, plan->gathers_fp8 ? 4 * slots : 0);
    plan->states_at = tlf_reserve(used, slots * state_bytes);
    plan->hidden_at = tlf_reserve(used, 2 * slots * p->up.n);
    plan->products_at = tlf_reserve(used, up > down ? up : down);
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
