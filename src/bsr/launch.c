#include "bsr/launch.h"

#include "bsr/params.h"
#include "bsr/variants.h"
#include "cuda/launch.h"

enum { MAX_PASS_BLOCKS = 1 << 16 };

static_assert((int)TLF_BSR_SHARED_BYTES == (int)TLF_SM90_SHARED_BYTES, "a block has a whole SM");

extern tlf_image tlf_image_bsr_passes, tlf_image_bsr_sm90_f16, tlf_image_bsr_sm90_bf16;
extern tlf_image tlf_image_bsr_sm80_f16, tlf_image_bsr_sm80_bf16;

static tlf_kernel gather_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_gather_pieces"};
static tlf_kernel align_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_align_lines"};
static tlf_kernel stage_kernel = {.image = &tlf_image_bsr_passes, .name = "tlf_bsr_stage_cells"};

/* Each variant in fp16 and in bf16. */
static tlf_kernel kernels[][2] = {
#define HOPPER(id, ...) TLF_TYPED_KERNELS(bsr_sm90, "tlf_bsr_" #id),
#define PORTABLE(id, ...) TLF_TYPED_KERNELS(bsr_sm80, "tlf_bsr_" #id),
#include "bsr/variants.def"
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

static tlf_status describe_b(const tlf_bsr_dense *b, tlf_bsr_variant v, const tlf_cuda_scope *scope,
                             tlf_bsr_params *p) {
    if (v.arch == TLF_SM90)
        return map_b(b, v.columns, scope, p);
    p->b_layout = b->column_major ? TLF_BSR_B_COLUMNS : TLF_BSR_B_ROWS;
    p->b = b->data;
    p->b_stride = b->stride;
    p->b_end = (int32_t)(b->column_major ? b->length : b->lines);
    return TLF_OK;
}

static tlf_status describe_out(const tlf_bsr_dense *out, tlf_bsr_variant v, const tlf_gpu *gpu,
                               const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    p->out = out->data;
    p->out_stride = out->stride;
    p->rows = (int32_t)(out->column_major ? out->length : out->lines);
    p->n = (int32_t)(out->column_major ? out->lines : out->length);
    p->out_dtype = out->dtype;
    p->out_column_major = out->column_major;
    p->streams_out = tlf_bsr_crowds_l2(2 * out->lines * out->length, gpu);
    p->out_aligned =
        out->dtype != TLF_F32 && out->length % TLF_BSR_RUN == 0 && tlf_bsr_mappable(out);
    tlf_map_spec spec = {
        out->data, 2, 128, 2,
        .dims = {{out->length, 1, TLF_BSR_STRIP}, {out->lines, out->stride, TLF_BSR_STRIP}}};
    return p->out_aligned && v.arch == TLF_SM90 ? tlf_cuda_encode_map(scope, &spec, &p->out_map)
                                                : TLF_OK;
}

tlf_status tlf_bsr_launch(const tlf_bsr_problem *problem, const tlf_bsr_plan *plan,
                          const tlf_cuda_scope *scope, void *workspace) {
    const tlf_bsr *a = problem->a;
    tlf_bsr_variant v = tlf_bsr_variants[plan->choice.variant];
    int cluster = (int)tlf_max(plan->choice.cluster, 1);
    tlf_bsr_params params = {.bands = plan->listing->bands,
                             .steps = plan->listing->steps,
                             .pieces = a->pieces,
                             .schedule = plan->schedule,
                             .cluster_log2 = __builtin_ctz((unsigned)cluster),
                             .box = tlf_bsr_box(a->own.format),
                             .streams_a = plan->streams_a};
    tlf_bsr_dense b = problem->b;
    if (plan->workspace_bytes) {
        b.data = workspace;
        b.stride = plan->staged_stride;
    }
    if (a->own.counts.steps)
        TLF_TRY(describe_b(&b, v, scope, &params));
    TLF_TRY(describe_out(&problem->out, v, a->gpu, scope, &params));

    tlf_kernel *kernel = &kernels[plan->choice.variant][a->dtype == TLF_BF16];
    tlf_grid grid = {plan->schedule.clusters * cluster, v.threads, cluster, v.shared_bytes};
    if (plan->workspace_bytes) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(launch_align(&problem->b, &b, scope));
    }
    return tlf_cuda_launch(scope, kernel, grid, &params);
}

/* A line is eight rows of a piece. With pieces as the next dimension, a box lands as matrices of
 * 8 x 8 that are evenly spaced along both n and k, as wgmma needs. */
static tlf_status map_pieces(const tlf_bsr_product *product, const uint16_t *pieces,
                             const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    enum { LINE_ROWS = 8, LINE = LINE_ROWS * TLF_BSR_SLICE };
    int64_t height = product->b->own.format.height;
    p->box_columns = product->columns;
    p->b_cells_log2 = __builtin_ctzll((uint64_t)height / TLF_BSR_SLICE);
    tlf_map_spec spec = {
        pieces, 2, 0, 3,
        .dims = {{LINE, 1, LINE},
                 {product->b_pieces, height * TLF_BSR_SLICE, product->columns / TLF_BSR_SLICE},
                 {height / LINE_ROWS, LINE, product->box / LINE_ROWS}}};
    return tlf_cuda_encode_map(scope, &spec, &p->b_map);
}

static tlf_status describe_pieces(const tlf_bsr_product *product, const uint16_t *pieces,
                                  const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    if (tlf_bsr_variants[product->bound.variant].arch == TLF_SM90)
        return map_pieces(product, pieces, scope, p);
    int64_t cells = product->b->own.format.height / TLF_BSR_SLICE;
    p->b = pieces;
    p->b_stride = cells * TLF_BSR_CELL;
    p->b_end = (int32_t)(product->b_pieces * cells);
    return TLF_OK;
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
    tlf_bsr_variant v = tlf_bsr_variants[product->bound.variant];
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
        TLF_TRY(describe_pieces(product, b, scope, &params));
    TLF_TRY(describe_out(out, v, product->a->gpu, scope, &params));

    tlf_kernel *kernel = &kernels[product->bound.variant][product->a->dtype == TLF_BF16];
    tlf_grid grid = {(int)product->list_count, v.threads, 1, v.shared_bytes};
    if (tlf_bsr_product_workspace(product)) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(launch_stage(product, scope, workspace));
    }
    return tlf_cuda_launch(scope, kernel, grid, &params);
}
