/* From a planned attention problem to kernel parameters, and up to four launches: the lists of key
 * blocks, the first pass, the main kernel, and the join of partial results. */
#include "attention/plan.h"

#include <math.h>

enum {
    LIGHT_SHARE_BYTES = 512 << 10, /* enough to hide a share's start and its partial results */
    ZEROING_BLOCK_BYTES = 256 << 10,
    JOIN_BLOCKS_PER_SM = 5, /* that its registers allow */
    SECTION_ROUNDS = 3 /* a section then outlasts its longest tile, and its keys still fit L2 */
};

extern tlf_image tlf_image_attention_lists, tlf_image_attention_prepare, tlf_image_attention_join;

static tlf_kernel lists_kernel = {.image = &tlf_image_attention_lists, .name = "attention_lists"};
static tlf_kernel prepare_kernel = {.image = &tlf_image_attention_prepare,
                                    .name = "attention_prepare"};
static tlf_kernel join_kernel = {.image = &tlf_image_attention_join, .name = "attention_join"};

static void set_schedule(const tlf_attention_problem *problem, const tlf_attention_plan *plan,
                         tlf_attention_params *p) {
    tlf_tile tile = plan->choice.variant->tile;
    p->batch = problem->batch;
    p->splits = tlf_make_divisor(plan->choice.splits);
    p->head_tiles = tlf_make_divisor(problem->heads / plan->pack);
    p->pack = tlf_make_divisor(plan->pack);
    p->group = tlf_make_divisor(problem->heads / problem->kv_heads);
    p->tile_queries = tlf_make_divisor(tile.rows / plan->pack);
    p->block_keys = tlf_make_divisor(tile.columns);
    p->page_size = tlf_make_divisor(tlf_max(p->batch.page_size, 1));
    p->units = (int32_t)plan->units;
    p->paired = plan->paired;
    p->cluster = plan->cluster;
    p->prefetches = plan->prefetches;
    p->slot_rows = plan->slot_rows;
    p->draws = plan->choice.queue == TLF_ON;
    p->balanced = plan->choice.balance == TLF_ON;
    p->workers = (int32_t)plan->workers;
    if ((p->draws || p->balanced) && p->batch.right != TLF_OPEN_SIDE)
        p->section_tiles = SECTION_ROUNDS * p->workers;
    p->most_cuts = plan->most_cuts;
    p->light_share = LIGHT_SHARE_BYTES /
                     tlf_attention_block_bytes(plan->choice.variant, problem->dim, problem->v_dim);
}

static void set_logits(const tlf_attention_problem *problem, tlf_attention_params *p) {
    p->transform = tlf_attention_transforms(problem);
    p->to_logit = p->transform ? 1 : problem->scale;
    p->to_log2 = (float)(p->to_logit * M_LOG2E);
    p->softcap = problem->softcap;
    p->scale = problem->softcap > 0 ? problem->scale / problem->softcap : problem->scale;
    p->mask = problem->mask.data;
    p->mask_dtype = problem->mask.dtype;
    p->mask_aligned = problem->mask.strides[3] == 1 && tlf_rows_aligned(&problem->mask);
    for (int i = 0; i < 4; i++)
        p->mask_strides[i] = problem->mask.strides[i];
    p->sinks = problem->sinks.data;
    p->sinks_dtype = problem->sinks.dtype;
    p->sinks_stride = problem->sinks.strides[0];
}

static tlf_row_source source_of(const tlf_tensor *t) {
    return (tlf_row_source){t->data, {t->strides[0], t->strides[1], t->strides[2]}};
}

static void set_tensors(const tlf_attention_problem *problem, tlf_attention_params *p) {
    const int64_t *lse = problem->lse.strides;
    p->dtype = problem->out.dtype;
    p->q_dtype = problem->q.dtype;
    p->dim = problem->dim;
    p->v_dim = problem->v_dim;
    p->q = source_of(&problem->q);
    p->k = source_of(&problem->k);
    p->v = source_of(&problem->v);
    const tlf_tensor *scales[] = {&problem->q_scale, &problem->k_scale, &problem->v_scale};
    for (int i = 0; i < TLF_COUNT(scales); i++)
        p->scales[i] = (tlf_head_scales){scales[i]->data, scales[i]->strides[0]};
    p->v_factor = problem->v_factor;
    p->out = problem->out.data;
    p->out_strides = source_of(&problem->out).strides;
    p->lse = problem->lse.data;
    p->lse_strides = (struct tlf_row_strides){lse[0], lse[2], lse[1]};
}

static void set_workspace(const tlf_attention_plan *plan, char *workspace,
                          tlf_attention_params *p) {
    if (plan->lists_at)
        p->work = (tlf_attention_work *)workspace;
    if (p->balanced && p->work) {
        p->cuts = (tlf_cut *)(p->work + 1);
        p->whole_ends = (int32_t *)(p->cuts + p->batch.size);
        p->whole_sequences = p->whole_ends + p->batch.size;
    }
    if (plan->list_counts[0])
        p->lists = (int32_t *)(workspace + plan->lists_at);
    for (int64_t i = 2, stride = plan->list_entries; i >= 0; stride *= plan->list_counts[i--])
        p->list_strides[i] = plan->list_counts[i] > 1 ? (int32_t)stride : 0;
    if (plan->partial_rows) {
        p->partials = (float *)(workspace + plan->partials_at);
        p->partial_lses = p->partials + plan->partial_rows * p->v_dim;
    }
}

static tlf_status launch_lists(const tlf_attention_problem *problem, const tlf_attention_plan *plan,
                               const tlf_attention_params *p, const tlf_cuda_scope *scope) {
    const int64_t *counts = plan->list_counts;
    tlf_lists_params l = {*p, problem->key_blocks, tlf_make_divisor(counts[2]),
                          tlf_make_divisor(counts[1])};
    bool reads_much =
        p->mask && (int64_t)p->batch.max_keys * (p->mask_strides[2] ? plan->slot_rows : 1) > 8192;
    tlf_grid grid = {.blocks = (int)(counts[0] * counts[1] * counts[2]),
                     reads_much ? TLF_LISTS_THREADS : 128};
    return tlf_cuda_launch(scope, &lists_kernel, grid, &l);
}

static tlf_grid prepare_grid(const tlf_attention_problem *problem, const tlf_gpu *gpu) {
    int64_t bytes = problem->zeroes_rows ? 2 * tlf_elements(&problem->out) : 0;
    int zeroing = (int)tlf_min(tlf_ceil_div(bytes, ZEROING_BLOCK_BYTES), gpu->sms);
    return (tlf_grid){.blocks = 1 + zeroing, TLF_PREPARE_THREADS};
}

static tlf_grid join_grid(const tlf_attention_plan *plan, int v_dim, const tlf_gpu *gpu) {
    int64_t jobs =
        (plan->shares ? plan->shares : plan->units) * tlf_join_bands(plan->slot_rows, v_dim);
    return (tlf_grid){.blocks = (int)tlf_min(jobs, JOIN_BLOCKS_PER_SM * (int64_t)gpu->sms),
                      TLF_JOIN_THREADS};
}

tlf_status tlf_attention_launch(const tlf_attention_problem *problem,
                                const tlf_attention_plan *plan, const tlf_cuda_scope *scope,
                                void *workspace) {
    const tlf_variant *v = plan->choice.variant;
    tlf_attention_params p = {0};
    set_schedule(problem, plan, &p);
    set_logits(problem, &p);
    set_tensors(problem, &p);
    set_workspace(plan, workspace, &p);
    tlf_grid first = prepare_grid(problem, scope->gpu), last = join_grid(plan, p.v_dim, scope->gpu);
    if (!plan->units)
        return problem->zeroes_rows ? tlf_cuda_launch(scope, &prepare_kernel, first, &p) : TLF_OK;
    if (tlf_attention_family_of(v)->describe)
        TLF_TRY(tlf_attention_family_of(v)->describe(problem, scope, &p));

    tlf_kernel *kernel = tlf_kernel_for(v, problem->q.dtype);
    tlf_grid grid = {(int)plan->blocks, v->threads, plan->cluster, plan->shared_bytes};
    TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
    if (p.partials)
        TLF_TRY(tlf_cuda_prepare(scope, &join_kernel, last));
    if (p.lists)
        TLF_TRY(launch_lists(problem, plan, &p, scope));
    if (p.work || problem->zeroes_rows)
        TLF_TRY(tlf_cuda_launch(scope, &prepare_kernel, first, &p));
    TLF_TRY(tlf_cuda_launch(scope, kernel, grid, &p));
    return p.partials ? tlf_cuda_launch(scope, &join_kernel, last, &p) : TLF_OK;
}
