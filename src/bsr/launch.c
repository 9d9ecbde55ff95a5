#include "bsr/launch.h"

enum { MAX_PASS_BLOCKS = 1 << 16 };

extern tlf_image tlf_image_bsr_passes;

static tlf_kernel gather_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_gather_pieces"};
static tlf_kernel align_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_align_lines"};
static tlf_kernel stage_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_stage_cells"};

static tlf_grid pass_grid(int64_t blocks) {
    return (tlf_grid){.blocks = (int)tlf_min(blocks, MAX_PASS_BLOCKS),
                      .threads = TLF_BSR_PASS_THREADS};
}

tlf_status tlf_bsr_launch_gather(const tlf_bsr_gather *gather, const tlf_cuda_scope *scope) {
    return tlf_cuda_launch(scope, &gather_kernel, pass_grid(gather->step_count), gather);
}

static tlf_status launch_align(const tlf_bsr_dense *from, const tlf_bsr_dense *to, int32_t *counter,
                               const tlf_cuda_scope *scope) {
    tlf_bsr_align_params params = {
        from->data,   to->data, from->stride, to->stride, from->data == to->data ? 0 : from->lines,
        from->length, counter};
    int64_t runs = tlf_max(params.lines * to->stride / TLF_BSR_RUN, 1);
    return tlf_cuda_launch(scope, &align_kernel,
                           pass_grid(tlf_ceil_div(runs, TLF_BSR_PASS_THREADS)), &params);
}

static tlf_status describe_out(const tlf_bsr_dense *out, const tlf_variant *v,
                               const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    p->out = out->data;
    p->out_stride = out->stride;
    p->rows = (int32_t)(out->column_major ? out->length : out->lines);
    p->n = (int32_t)(out->column_major ? out->lines : out->length);
    p->out_dtype = out->dtype;
    p->out_column_major = out->column_major;
    p->streams_out = tlf_bsr_crowds_l2(2 * out->lines * out->length, scope->gpu);
    p->out_aligned =
        out->dtype != TLF_F32 && out->length % TLF_BSR_RUN == 0 && tlf_bsr_mappable(out);
    const tlf_bsr_family *family = tlf_bsr_family_of(v);
    return p->out_aligned && family->describe_out ? family->describe_out(out, scope, p) : TLF_OK;
}

tlf_status tlf_bsr_launch(const tlf_bsr_problem *problem, const tlf_bsr_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace) {
    const tlf_bsr *a = plan->a;
    const tlf_variant *v = plan->choice.variant;
    int cluster = (int)tlf_max(plan->choice.cluster, 1);
    tlf_bsr_params params = {.bands = plan->listing->bands,
                             .steps = plan->listing->steps,
                             .pieces = a->pieces,
                             .schedule = plan->schedule,
                             .cluster_log2 = __builtin_ctz((unsigned)cluster),
                             .box = tlf_bsr_box(a->own.format),
                             .streams_a = plan->streams_a};
    tlf_bsr_dense b = problem->b;
    if (plan->choice.queue == TLF_ON)
        params.counter = (int32_t *)((char *)workspace + plan->counter_at);
    if (plan->staged_stride) {
        b.data = workspace;
        b.stride = plan->staged_stride;
    }
    if (a->own.counts.steps)
        TLF_TRY(tlf_bsr_family_of(v)->describe_b(&b, v->tile.columns, scope, &params));
    TLF_TRY(describe_out(&problem->out, v, scope, &params));

    tlf_kernel *kernel = tlf_kernel_for(v, a->dtype);
    tlf_grid grid = {plan->schedule.clusters * cluster, v->threads, cluster, v->shared_bytes};
    if (plan->workspace_bytes) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(launch_align(&problem->b, &b, params.counter, scope));
    }
    return tlf_cuda_launch(scope, kernel, grid, &params);
}

static tlf_status launch_stage(const tlf_bsr_product *product, const tlf_cuda_scope *scope,
                               void *workspace) {
    enum { BLOCK_CELLS = 4 * TLF_BSR_PASS_THREADS * TLF_BSR_RUN / TLF_BSR_CELL };
    tlf_bsr_stage_params params = {.a = product->a->pieces,
                                   .b = product->b->pieces,
                                   .sources = product->staged_sources,
                                   .to = workspace,
                                   .a_count = (int32_t)product->staged_a,
                                   .count = (int32_t)(product->staged_a + product->staged_b)};
    return tlf_cuda_launch(scope, &stage_kernel, pass_grid(tlf_ceil_div(params.count, BLOCK_CELLS)),
                           &params);
}

tlf_status tlf_bsr_launch_product(const tlf_bsr_product *product, const tlf_bsr_dense *out,
                                  const tlf_cuda_scope *scope, void *workspace) {
    const tlf_variant *v = product->bound.variant;
    const uint16_t *staged = workspace;
    const uint16_t *b =
        product->staged_b ? staged + product->staged_a * TLF_BSR_CELL : product->b->pieces;
    tlf_bsr_params params = {.pieces = product->staged_a ? staged : product->a->pieces,
                             .lists = product->lists,
                             .tiles = product->tiles,
                             .pair_steps = product->steps,
                             .zeros = product->zeros,
                             .b_layout = TLF_BSR_B_PIECES,
                             .box = product->box};
    if (product->step_count)
        TLF_TRY(tlf_bsr_family_of(v)->describe_pieces(product, b, scope, &params));
    TLF_TRY(describe_out(out, v, scope, &params));

    tlf_kernel *kernel = tlf_kernel_for(v, product->a->dtype);
    tlf_grid grid = {(int)product->list_count, v->threads, 1, v->shared_bytes};
    if (tlf_bsr_product_workspace(product)) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(launch_stage(product, scope, workspace));
    }
    return tlf_cuda_launch(scope, kernel, grid, &params);
}
