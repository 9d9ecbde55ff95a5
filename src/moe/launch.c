/* From a planned layer of experts to its chain of launches. */
#include "moe/params.h"
#include "moe/plan.h"
#include "quant/rows.h"

enum { MOST_SLOTS_SORTED_IN_PASSING = 2048, LEAST_RUN = 128, MAX_BLOCKS = 1 << 20 };

extern tlf_image tlf_image_moe;

static tlf_kernel sort = {.image = &tlf_image_moe, .name = "moe_sort"};
static tlf_kernel gather = {.image = &tlf_image_moe, .name = "moe_gather"};
static tlf_kernel combine = {.image = &tlf_image_moe, .name = "moe_combine"};

static tlf_moe_view view_of(const tlf_tensor *t) {
    return (tlf_moe_view){t->data, t->strides[0], t->strides[1], t->dtype};
}

static tlf_moe_params params_of(const tlf_moe_problem *p, const tlf_moe_plan *plan, int sms,
                                char *workspace) {
    int32_t slots = p->tokens * p->top_k;
    int64_t run = tlf_round_up(tlf_ceil_div(slots, sms), LEAST_RUN);
    return (tlf_moe_params){view_of(&p->x),
                            view_of(&p->ids),
                            view_of(&p->weights),
                            view_of(&p->out),
                            .states = workspace + plan->states_at,
                            .scales =
                                plan->gathers_fp8 ? (float *)(workspace + plan->scales_at) : NULL,
                            .rows = (int32_t *)(workspace + plan->rows_at),
                            .ends = (int32_t *)(workspace + plan->ends_at),
                            .counters = (int32_t *)workspace,
                            .pieces = tlf_make_cells(1, p->tokens, p->up.k / 8),
                            .top_k = tlf_make_divisor(tlf_max(p->top_k, 1)),
                            .slots = slots,
                            .first_expert = p->first_expert,
                            .experts = p->up.batch,
                            .weights_first = p->weights_first,
                            .run = slots > MOST_SLOTS_SORTED_IN_PASSING ? (int32_t)run : 0};
}

/* Everything but the last sum, for a layer that has slots. */
static tlf_status run_experts(const tlf_moe_problem *problem, const tlf_moe_plan *plan,
                              const tlf_moe_params *p, const tlf_cuda_scope *scope,
                              char *workspace) {
    tlf_gemm_problem up, down;
    tlf_gemm_launches first, second;
    tlf_moe_products(problem, plan, workspace, &up, &down);
    if (up.n)
        TLF_TRY(tlf_gemm_get_ready(&up, &plan->up, scope, workspace + plan->products_at, &first));
    TLF_TRY(tlf_gemm_get_ready(&down, &plan->down, scope, workspace + plan->products_at, &second));
    if (p->run) {
        tlf_grid grid = {(int)tlf_ceil_div(p->slots, p->run), TLF_MOE_SORT_THREADS, 1, 0};
        TLF_TRY(tlf_cuda_launch(scope, &sort, grid, p));
    }
    int threads = tlf_row_threads(problem->tokens, up.k, scope->gpu->sms);
    TLF_TRY(tlf_cuda_launch(
        scope, &gather, (tlf_grid){problem->tokens, (int)tlf_max(threads, p->run ? 32 : 256), 1, 0},
        p));
    if (up.n)
        TLF_TRY(tlf_gemm_start(&first, scope));
    return tlf_gemm_start(&second, scope);
}

/* Only the last launch writes out, so a failure before it leaves out as it was. */
tlf_status tlf_moe_launch(const tlf_moe_problem *problem, const tlf_moe_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace) {
    tlf_moe_params p = params_of(problem, plan, scope->gpu->sms, workspace);
    if (p.slots)
        TLF_TRY(run_experts(problem, plan, &p, scope, workspace));
    int blocks = (int)tlf_min(tlf_ceil_div(p.pieces.count, TLF_MOE_COMBINE_THREADS), MAX_BLOCKS);
    return tlf_cuda_launch(scope, &combine, (tlf_grid){blocks, TLF_MOE_COMBINE_THREADS, 1, 0}, &p);
}
