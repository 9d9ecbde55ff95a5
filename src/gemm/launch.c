/* From a planned GEMM to kernel parameters and launches. */
#include "gemm/plan.h"

#include <math.h>

extern tlf_image tlf_image_gemm_stage;

/* The 16-bit [L, M, K] that the main kernel reads: a itself, or its copy in the workspace. */
static tlf_tensor activations(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                              void *workspace) {
    if (!plan->staged)
        return problem->a;
    int64_t shape[] = {tlf_gemm_a_batch(problem), problem->m, tlf_round_up(problem->k, TLF_UNIT_K)};
    return tlf_contiguous(workspace, (tlf_dtype)tlf_gemm_dtype(problem), 3, shape);
}

static tlf_status stage(const tlf_gemm_problem *problem, const tlf_tensor *to, bool for_raw,
                        const tlf_cuda_scope *scope) {
    static tlf_kernel kernel = {.image = &tlf_image_gemm_stage, .name = "nvfp4_stage"};
    enum { MAX_BLOCKS = 1 << 16 };
    tlf_stage_params p = {.cells = tlf_make_cells(to->shape[0], to->shape[1], to->shape[2] / 8),
                          .a_nvfp4 = problem->a_nvfp4,
                          .a = problem->a.data,
                          .batch_stride = problem->a.strides[0],
                          .row_stride = problem->a.strides[1],
                          .to = to->data,
                          .k = problem->k,
                          .aligned = tlf_rows_aligned(&problem->a),
                          .for_raw = for_raw};
    int blocks = (int)tlf_min(tlf_ceil_div(p.cells.count, TLF_STAGE_THREADS), MAX_BLOCKS);
    return tlf_cuda_launch(scope, &kernel, (tlf_grid){blocks, TLF_STAGE_THREADS, 1, 0}, &p);
}

static tlf_tensor codes_of(const tlf_nvfp4_matrix *m) {
    return (tlf_tensor){m->data,
                        TLF_U8,
                        3,
                        {m->data_batch_stride ? m->batch : 1, m->rows, m->k / 2},
                        {m->data_batch_stride, m->data_row_stride, 1}};
}

static bool scales_by_word(const tlf_nvfp4_matrix *m) {
    return m->k % (4 * TLF_NVFP4_BLOCK) == 0 && (uintptr_t)m->scales % 4 == 0 &&
           m->scale_batch_stride % 4 == 0 && m->scale_row_stride % 4 == 0;
}

static tlf_status set_operands(const tlf_gemm_problem *problem, const tlf_variant *v,
                               const tlf_tensor *a, const tlf_cuda_scope *scope,
                               tlf_gemm_params *p) {
    p->a_nvfp4 = problem->a_nvfp4;
    p->a_batched = a->shape[0] > 1;
    p->halves[0] = problem->b;
    p->halves[1] = problem->gated ? problem->b2 : problem->b;
    p->half_offset = problem->gated ? 0 : v->tile.columns / 2;
    if (!problem->k)
        return TLF_OK;
    tlf_tensor codes[] = {codes_of(&p->halves[0]), codes_of(&p->halves[1])};
    p->codes_aligned =
        (v->features & TLF_GEMM_raw) && tlf_rows_aligned(&codes[0]) && tlf_rows_aligned(&codes[1]);
    p->scales_by_word = scales_by_word(&p->halves[0]) && scales_by_word(&p->halves[1]);
    return tlf_gemm_family_of(v)->describe(v, a, codes, scope, p);
}

static void set_schedule(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                         const tlf_variant *v, tlf_gemm_params *p) {
    int64_t column_tiles = tlf_ceil_div(problem->n, tlf_gemm_tile_columns(v, problem->gated));
    p->ends = problem->ends;
    p->batch = problem->batch;
    p->m = problem->m;
    p->n = problem->n;
    p->steps = (int32_t)tlf_ceil_div(problem->k, TLF_UNIT_K);
    p->tile_columns = tlf_gemm_tile_columns(v, problem->gated);
    p->column_tiles = tlf_make_divisor(column_tiles);
    p->entry_tiles = tlf_make_divisor(column_tiles * tlf_ceil_div(problem->m, v->tile.rows));
    p->tokens = tlf_make_divisor(v->tile.rows);
    p->narrow = v->tile.part_rows;
    p->band = tlf_make_divisor(plan->choice.band);
    p->stages = plan->choice.stages;
    p->streams = problem->m <= v->tile.rows && (problem->batch == 1 || problem->b.batch > 1);
    p->splits = tlf_make_divisor(tlf_max(plan->choice.splits, 1));
}

static void set_epilogue(const tlf_gemm_problem *problem, tlf_gemm_params *p) {
    /* tanh-GELU is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
    bool gelu = problem->activation == TLF_GELU_TANH;
    double linear = -M_LOG2E * (gelu ? 2 * sqrt(M_2_PI) : 1);
    p->gated = problem->gated;
    p->gate_linear = (float)linear;
    p->gate_cubic = gelu ? (float)(linear * 0.044715) : 0;
    p->out = problem->out.data;
    p->out_dtype = problem->out.dtype;
    p->out_batch_stride = problem->out.strides[0];
    p->out_row_stride = problem->out.strides[1];
    p->out_by_16_bytes =
        problem->out.dtype != TLF_F32 && problem->n % 8 == 0 && tlf_rows_aligned(&problem->out);
    p->bias = problem->bias.data;
    p->bias_dtype = problem->bias.dtype;
    p->bias_batch_stride = problem->bias.strides[0];
    p->bias_stride = problem->bias.strides[1];
}

tlf_status tlf_gemm_launch(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_cuda_scope *scope, void *workspace) {
    const tlf_variant *v = plan->choice.variant;
    tlf_tensor a = activations(problem, plan, workspace);
    tlf_gemm_params p = {0};
    set_schedule(problem, plan, v, &p);
    TLF_TRY(set_operands(problem, v, &a, scope, &p));
    set_epilogue(problem, &p);
    tlf_kernel *kernel = tlf_kernel_for(v, a.dtype);
    tlf_grid grid = {plan->blocks, v->threads, plan->choice.splits, v->shared_bytes};
    if (plan->staged) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(stage(problem, &a, v->features & TLF_GEMM_raw, scope));
    }
    return tlf_cuda_launch(scope, kernel, grid, &p);
}
