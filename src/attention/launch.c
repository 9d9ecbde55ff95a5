/* From a planned attention problem to kernel parameters and launches. */
#include "attention/merge.h"
#include "attention/plan.h"

#include <math.h>

static void set_schedule(const tlf_attention_problem *problem, const tlf_attention_plan *plan,
                         const tlf_variant *v, tlf_attention_params *p) {
    p->batch = problem->batch;
    p->splits = tlf_make_divisor(plan->choice.splits);
    p->head_tiles = tlf_make_divisor(problem->heads / plan->pack);
    p->pack = tlf_make_divisor(plan->pack);
    p->group = tlf_make_divisor(problem->heads / problem->kv_heads);
    p->tile_queries = tlf_make_divisor(v->tile.rows / plan->pack);
    p->page_size = tlf_make_divisor(tlf_max(p->batch.page_size, 1));
    p->units = (int32_t)plan->units;
    p->paired = plan->paired;
    p->cluster = plan->cluster;
    p->segment = (int32_t)tlf_gcd(v->tile.columns, p->batch.page_size);
    p->dim = problem->dim;
    p->prefetches = plan->prefetches;
    p->streams =
        plan->pack == (int)p->group.value && p->batch.max_queries <= (int)p->tile_queries.value;
}

static void set_logits(const tlf_attention_problem *problem, tlf_attention_params *p) {
    p->transform = tlf_attention_transforms(problem);
    p->to_logit = p->transform ? 1 : problem->scale;
    p->to_log2 = (float)(p->to_logit * M_LOG2E);
    p->softcap = problem->softcap;
    p->scale = problem->softcap > 0 ? problem->scale / problem->softcap : problem->scale;
    p->mask = problem->mask.data;
    p->mask_dtype = problem->mask.dtype;
    for (int i = 0; i < 4; i++)
        p->mask_strides[i] = problem->mask.strides[i];
    p->sinks = problem->sinks.data;
    p->sinks_dtype = problem->sinks.dtype;
    p->sinks_stride = problem->sinks.strides[0];
}

static void write_to_outputs(const tlf_attention_problem *problem, tlf_attention_params *p) {
    const int64_t *out = problem->out.strides, *lse = problem->lse.strides;
    p->out = problem->out.data;
    p->lse = problem->lse.data;
    p->out_strides = (struct tlf_row_strides){0, out[0], out[1], out[2]};
    p->lse_strides = (struct tlf_row_strides){0, lse[0], lse[2], lse[1]};
}

/* The layout is the one that tlf_attention_join_splits() reads. */
static void write_to_workspace(const tlf_attention_problem *problem, float *workspace,
                               tlf_attention_params *p) {
    const int64_t *shape = problem->out.shape;
    int64_t per_batch = shape[1] * shape[2], dim = problem->dim;
    struct tlf_row_strides rows = {shape[0] * per_batch, shape[0] > 1 ? per_batch : 0, shape[2], 1};
    p->out = workspace;
    p->lse = workspace + p->splits.value * rows.split * dim;
    p->lse_strides = rows;
    p->out_strides =
        (struct tlf_row_strides){rows.split * dim, rows.batch * dim, rows.row * dim, dim};
}

tlf_status tlf_attention_launch(const tlf_attention_problem *problem,
                                const tlf_attention_plan *plan, const tlf_cuda_scope *scope,
                                void *workspace) {
    if (!plan->units)
        return TLF_OK;
    const tlf_variant *v = plan->choice.variant;
    bool joins = plan->choice.splits > plan->cluster;
    tlf_attention_params p = {0};
    set_schedule(problem, plan, v, &p);
    set_logits(problem, &p);
    if (joins) {
        write_to_workspace(problem, workspace, &p);
        TLF_TRY(tlf_attention_prepare_join(scope));
    } else {
        write_to_outputs(problem, &p);
    }
    tlf_grid grid = {plan->blocks, v->threads, plan->cluster, v->shared_bytes};
    TLF_TRY(tlf_attention_family_of(v)->describe(problem, scope, &p));
    if (plan->cluster > 1)
        grid.shared_bytes += 4 * TLF_ATTENTION_WARP_INBOX_BYTES(v->tile.depth);
    tlf_kernel *kernel = tlf_kernel_for(v, problem->q.dtype);
    TLF_TRY(tlf_cuda_launch(scope, kernel, grid, &p));
    return joins ? tlf_attention_join_splits(problem, plan->choice.splits, p.out, p.lse, scope)
                 : TLF_OK;
}
