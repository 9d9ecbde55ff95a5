/* From a planned NVFP4 GEMM to kernel parameters and launches. */
#include "cuda/launch.h"
#include "nvfp4/params.h"
#include "nvfp4/plan.h"

#include <math.h>

extern tlf_image tlf_image_nvfp4_f16, tlf_image_nvfp4_bf16, tlf_image_nvfp4_stage;
extern tlf_image tlf_image_nvfp4_sm80_f16, tlf_image_nvfp4_sm80_bf16;

/* By variant, then fp16 or bf16. */
static tlf_kernel kernels[][2] = {
#define HOPPER(tokens, narrow, rows, consumers, weights, cycles)                                   \
    TLF_TYPED_KERNELS(nvfp4, "nvfp4_" TLF_NVFP4_NAME(sm90, tokens, rows, weights)),
#define PORTABLE(tokens, rows, parts, teams, stages, weights, cycles)                              \
    TLF_TYPED_KERNELS(nvfp4_sm80, "nvfp4_" TLF_NVFP4_NAME(sm80, tokens, rows, weights)),
#include "nvfp4/variants.def"
};

/* The 16-bit [L, M, K] that the main kernel reads: a itself, or its copy in the workspace. */
static tlf_tensor activations(const tlf_nvfp4_problem *problem, const tlf_nvfp4_plan *plan,
                              void *workspace) {
    if (!plan->staged)
        return problem->a;
    int64_t shape[] = {tlf_nvfp4_a_batch(problem), problem->m,
                       tlf_round_up(problem->k, TLF_UNIT_K)};
    return tlf_contiguous(workspace, problem->a.dtype == TLF_BF16 ? TLF_BF16 : TLF_F16, 3, shape);
}

static tlf_status stage(const tlf_nvfp4_problem *problem, const tlf_tensor *to, bool for_raw,
                        const tlf_cuda_scope *scope) {
    static tlf_kernel kernel = {.image = &tlf_image_nvfp4_stage, .name = "nvfp4_stage"};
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

static tlf_status encode(const tlf_cuda_scope *scope, const tlf_tensor *t, int swizzle_bytes,
                         int rows, tlf_tensor_map *map) {
    tlf_map_spec spec = {.base = t->data,
                         .element_bytes = tlf_dtype_bytes(t->dtype),
                         .swizzle_bytes = swizzle_bytes,
                         .rank = 3,
                         .dims = {{t->shape[2], 1, 64},
                                  {t->shape[1], t->strides[1], rows},
                                  {t->shape[0], t->strides[0], 1}}};
    return tlf_cuda_encode_map(scope, &spec, map);
}

static void set_pointers(const tlf_nvfp4_problem *problem, const tlf_tensor *a,
                         tlf_nvfp4_params *p) {
    p->a = a->data;
    p->a_batch_stride = p->a_batched ? a->strides[0] : 0;
    p->a_row_stride = a->strides[1];
    p->a_k = (int32_t)a->shape[2];
    p->unit_step_bytes = tlf_unit_offset(problem->n, 0, TLF_UNIT_K);
    /* Unlike TMA, cp.async would read past a row that ends within its 16 bytes. */
    p->codes_aligned = p->codes_aligned && problem->k % 32 == 0;
}

static tlf_status set_operands(const tlf_nvfp4_problem *problem, const tlf_nvfp4_variant *v,
                               const tlf_tensor *a, const tlf_cuda_scope *scope,
                               tlf_nvfp4_params *p) {
    p->a_nvfp4 = problem->a_nvfp4;
    p->a_batched = a->shape[0] > 1;
    p->halves[0] = problem->b;
    p->halves[1] = problem->gated ? problem->b2 : problem->b;
    p->half_offset = problem->gated ? 0 : v->rows / 2;
    if (!problem->k)
        return TLF_OK;
    tlf_tensor codes[] = {codes_of(&p->halves[0]), codes_of(&p->halves[1])};
    p->codes_aligned = !v->prepacked && tlf_rows_aligned(&codes[0]) && tlf_rows_aligned(&codes[1]);
    p->scales_by_word = scales_by_word(&p->halves[0]) && scales_by_word(&p->halves[1]);
    if (v->arch == TLF_SM80) {
        set_pointers(problem, a, p);
        return TLF_OK;
    }
    for (int half = 0; p->codes_aligned && half < 2; half++)
        TLF_TRY(encode(scope, &codes[half], 0, v->rows / 2, &p->code_maps[half]));
    TLF_TRY(encode(scope, a, 128, TLF_NVFP4_CHUNK, &p->chunk_map));
    if (v->narrow < v->tokens)
        TLF_TRY(encode(scope, a, 128, v->narrow, &p->narrow_map));
    return encode(scope, a, 128, v->tokens, &p->a_map);
}

static void set_schedule(const tlf_nvfp4_problem *problem, const tlf_nvfp4_plan *plan,
                         const tlf_nvfp4_variant *v, tlf_nvfp4_params *p) {
    int64_t column_tiles = tlf_ceil_div(problem->n, plan->tile_columns);
    p->ends = problem->ends;
    p->batch = problem->batch;
    p->m = problem->m;
    p->n = problem->n;
    p->steps = (int32_t)tlf_ceil_div(problem->k, TLF_UNIT_K);
    p->tile_columns = plan->tile_columns;
    p->column_tiles = tlf_make_divisor(column_tiles);
    p->entry_tiles = tlf_make_divisor(column_tiles * tlf_ceil_div(problem->m, v->tokens));
    p->tokens = tlf_make_divisor(v->tokens);
    p->narrow = v->narrow;
    p->band = tlf_make_divisor(plan->choice.band);
    p->stages = plan->choice.stages;
    p->streams = problem->m <= v->tokens && (problem->batch == 1 || problem->b.batch > 1);
    p->splits = tlf_make_divisor(plan->choice.splits);
}

static void set_epilogue(const tlf_nvfp4_problem *problem, tlf_nvfp4_params *p) {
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

tlf_status tlf_nvfp4_launch(const tlf_nvfp4_problem *problem, const tlf_nvfp4_plan *plan,
                            const tlf_cuda_scope *scope, void *workspace) {
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[plan->choice.variant];
    tlf_tensor a = activations(problem, plan, workspace);
    tlf_nvfp4_params p = {0};
    set_schedule(problem, plan, v, &p);
    TLF_TRY(set_operands(problem, v, &a, scope, &p));
    set_epilogue(problem, &p);
    tlf_kernel *kernel = &kernels[plan->choice.variant][a.dtype == TLF_BF16];
    tlf_grid grid = {plan->blocks, v->threads, plan->choice.splits, v->shared_bytes};
    if (plan->staged) {
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
        TLF_TRY(stage(problem, &a, !v->prepacked, scope));
    }
    return tlf_cuda_launch(scope, kernel, grid, &p);
}
