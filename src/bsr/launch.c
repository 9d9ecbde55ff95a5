#include "bsr/launch.h"

#include "bsr/params.h"
#include "bsr/variants.h"
#include "cuda/launch.h"

enum { MAX_PASS_BLOCKS = 1 << 16 };

static_assert((int)TLF_BSR_SHARED_BYTES == (int)TLF_SM90_SHARED_BYTES, "a block has a whole SM");

extern tlf_image tlf_image_bsr_passes, tlf_image_bsr_sm90_f16, tlf_image_bsr_sm90_bf16;

static tlf_kernel gather_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_gather_pieces"};
static tlf_kernel align_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_align_lines"};

/* Each variant in fp16 and in bf16. */
static tlf_kernel kernels[][2] = {
#define VARIANT(id, height, stack, columns)                                                        \
    {{.image = &tlf_image_bsr_sm90_f16, .name = "tlf_bsr_" #id},                                   \
     {.image = &tlf_image_bsr_sm90_bf16, .name = "tlf_bsr_" #id}},
#include "bsr/variants.def"
#undef VARIANT
};

static tlf_grid pass_grid(int64_t blocks) {
    return (tlf_grid){.blocks = (int)tlf_min(blocks, MAX_PASS_BLOCKS),
                      .threads = TLF_BSR_PASS_THREADS};
}

tlf_status tlf_bsr_launch_gather(const tlf_bsr_gather *gather, const tlf_cuda_scope *scope) {
    return tlf_cuda_launch(scope, &gather_kernel, pass_grid(gather->step_count), gather);
}

static tlf_status launch_align(const tlf_bsr_dense *from, const tlf_bsr_dense *to,
                               const tlf_cuda_scope *scope) {
    tlf_bsr_align_params params = {from->data, to->data,    from->stride,
                                   to->stride, from->lines, from->length};
    int64_t runs = to->lines * to->stride / TLF_BSR_RUN;
    return tlf_cuda_launch(scope, &align_kernel,
                           pass_grid(tlf_ceil_div(runs, TLF_BSR_PASS_THREADS)), &params);
}

/* The view in strips would read past the end of a ragged row, so it needs whole ones. */
static tlf_status map_b(const tlf_bsr_dense *b, int columns, const tlf_cuda_scope *scope,
                        tlf_bsr_params *p) {
    tlf_map_spec spec = {b->data, 2, 128, 3,
                         .dims = {{b->length, 1, TLF_BSR_STRIP},
                                  {b->lines, b->stride, p->box},
                                  {1, TLF_BSR_STRIP, 1}}};
    if (b->column_major) {
        p->b_layout = TLF_BSR_B_COLUMNS;
        p->box_columns = (int32_t)tlf_min(columns, TLF_BSR_MAX_BOX);
        spec.swizzle_bytes = 2 * p->box;
        spec.dims[0].box = p->box;
        spec.dims[1].box = p->box_columns;
    } else if (b->length % TLF_BSR_STRIP) {
        p->b_layout = TLF_BSR_B_ROWS;
        p->box_columns = TLF_BSR_STRIP;
    } else {
        p->b_layout = TLF_BSR_B_STRIPS;
        p->box_columns = columns;
        spec.dims[0].size = TLF_BSR_STRIP;
        spec.dims[2].size = b->length / TLF_BSR_STRIP;
        spec.dims[2].box = columns / TLF_BSR_STRIP;
    }
    return tlf_cuda_encode_map(scope, &spec, &p->b_map);
}

static tlf_status map_out(const tlf_bsr_dense *out, const tlf_cuda_scope *scope,
                          tlf_bsr_params *p) {
    p->out_aligned =
        out->dtype != TLF_F32 && out->length % TLF_BSR_RUN == 0 && tlf_bsr_mappable(out);
    tlf_map_spec spec = {
        out->data, 2, 128, 2,
        .dims = {{out->length, 1, TLF_BSR_STRIP}, {out->lines, out->stride, TLF_BSR_STRIP}}};
    return p->out_aligned ? tlf_cuda_encode_map(scope, &spec, &p->out_map) : TLF_OK;
}

tlf_status tlf_bsr_launch(const tlf_bsr_problem *problem, const tlf_bsr_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace) {
    const tlf_bsr *a = problem->a;
    tlf_bsr_params params = {.bands = a->bands,
                             .steps = a->steps,
                             .pieces = a->pieces,
                             .schedule = plan->schedule,
                             .cluster_log2 = __builtin_ctz((unsigned)plan->choice.cluster),
                             .box = tlf_bsr_box(a->format),
                             .out = problem->out.data,
                             .out_stride = problem->out.stride,
                             .rows = (int32_t)a->rows,
                             .n = (int32_t)problem->n,
                             .out_dtype = problem->out.dtype,
                             .out_column_major = problem->out.column_major,
                             .streams_a = plan->streams_a,
                             .streams_out = plan->streams_out};
    tlf_bsr_dense b = problem->b;
    if (plan->workspace_bytes) {
        b.data = workspace;
        b.stride = plan->staged_stride;
    }
    if (a->counts.steps)
        TLF_TRY(map_b(&b, tlf_bsr_variants[plan->choice.variant].columns, scope, &params));
    TLF_TRY(map_out(&problem->out, scope, &params));

    tlf_kernel *kernel = &kernels[plan->choice.variant][a->dtype == TLF_BF16];
    tlf_grid grid = {plan->schedule.clusters * plan->choice.cluster, TLF_BSR_THREADS,
                     plan->choice.cluster, TLF_BSR_SHARED_BYTES};
    if (plan->workspace_bytes) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(launch_align(&problem->b, &b, scope));
    }
    return tlf_cuda_launch(scope, kernel, grid, &params);
}
