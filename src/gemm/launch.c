/* From a planned GEMM to kernel parameters and launches. */
#include "gemm/cost.h"
#include "gemm/fp4/host.h"
#include "gemm/plan.h"
#include "quant/rows.h"

#include <math.h>

extern tlf_image tlf_image_gemm_stage;

/* The [L, M, K] that the main kernel reads: a itself, or its copy in the workspace. */
static tlf_tensor activations(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                              char *workspace) {
    if (!plan->staged)
        return problem->a;
    int64_t shape[] = {tlf_gemm_a_batch(problem), problem->m, tlf_round_up(problem->k, TLF_UNIT_K)};
    return tlf_contiguous(workspace + plan->rows_at, (tlf_dtype)plan->dtype, 3, shape);
}

/* A pass that starts early would crowd onto the SMs that come free first, and run there alone. So
 * its blocks ask for so much shared memory that an SM takes only its share of them, or two. */
static int spreading_bytes(const tlf_gpu *gpu, int64_t blocks) {
    int64_t each = tlf_max(tlf_ceil_div(blocks, gpu->sms), 2);
    int64_t too_few = gpu->sm_shared_bytes / (each + 1) - TLF_RESERVED_SHARED_BYTES;
    return TLF_STAGE_SHARED_BYTES +
           (tlf_families[gpu->family].starts_early ? (int)tlf_max(too_few, 0) : 0);
}

static void set_first_pass(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_tensor *to, char *workspace, const tlf_gpu *gpu,
                           tlf_gemm_launches *l) {
    static tlf_kernel rewrite = {.image = &tlf_image_gemm_stage, .name = "gemm_rewrite"};
    static tlf_kernel round = {.image = &tlf_image_gemm_stage, .name = "gemm_round"};
    enum { MAX_BLOCKS = 1 << 16, SM_THREADS = 2048 };
    tlf_stage_params *p = &l->first_params;
    int64_t columns = !plan->staged ? 0 : plan->rounds ? 1 : to->shape[2] / 8;
    *p =
        (tlf_stage_params){.cells = tlf_make_cells(to->shape[0], to->shape[1], columns),
                           .a_nvfp4 = problem->a_nvfp4,
                           .a = problem->a.data,
                           .batch_stride = problem->a.strides[0],
                           .row_stride = problem->a.strides[1],
                           .to = to->data,
                           .scales = (float *)(workspace + plan->scales_at),
                           .counter = plan->scales_at ? (int32_t *)workspace : NULL,
                           .rows = problem->keeps_spare ? problem->ends + problem->batch - 1 : NULL,
                           .k = problem->k,
                           .dtype = problem->a.dtype,
                           .to_dtype = plan->dtype,
                           .for_raw = !tlf_prepacked(&problem->b)};
    int threads =
        plan->rounds ? tlf_row_threads(p->cells.count, p->k, gpu->sms) : TLF_STAGE_THREADS;
    int64_t blocks = plan->rounds ? p->cells.count : tlf_ceil_div(p->cells.count, threads);
    /* Where few of the rows may be in use, blocks with none must not cost much. */
    int64_t most = p->rows ? (int64_t)gpu->sms * tlf_min(SM_THREADS / threads, 32) : MAX_BLOCKS;
    l->first_kernel = plan->rounds ? &round : &rewrite;
    blocks = tlf_clamp(blocks, 1, most);
    l->first_grid = (tlf_grid){(int)blocks, threads, 1, spreading_bytes(gpu, blocks)};
}

static bool scales_by_word(const tlf_packed *m) {
    return m->k % (4 * TLF_NVFP4_BLOCK) == 0 && (uintptr_t)m->scales % 4 == 0 &&
           m->scale_batch_stride % 4 == 0 && m->scale_row_stride % 4 == 0;
}

static void set_matrices(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                         tlf_gemm_params *p) {
    p->a_nvfp4 = problem->a_nvfp4;
    p->halves[0] = problem->b;
    p->halves[1] = problem->gated ? problem->b2 : problem->b;
    p->half_offset = problem->gated ? 0 : plan->rows / 2;
}

static tlf_status set_operands(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                               const tlf_tensor *a, const tlf_cuda_scope *scope,
                               tlf_gemm_params *p) {
    const tlf_variant *v = plan->choice.variant;
    p->a_batched = a->shape[0] > 1;
    p->unit_step_bytes = tlf_unit_offset(&problem->b, 0, TLF_UNIT_K);
    tlf_tensor codes[] = {tlf_gemm_codes_of(&p->halves[0]), tlf_gemm_codes_of(&p->halves[1])};
    p->codes_aligned = problem->k && !tlf_prepacked(&problem->b) && tlf_rows_aligned(&codes[0]) &&
                       tlf_rows_aligned(&codes[1]);
    p->scales_by_word = scales_by_word(&p->halves[0]) && scales_by_word(&p->halves[1]);
    return tlf_gemm_family_of(v)->describe(problem, plan, a, codes, scope, p);
}

static bool reads_weights_once(const tlf_gemm_problem *p, int tokens) {
    if (p->ends)
        return (p->usual_m ? p->usual_m : p->m) / p->batch < tokens * 3 / 4;
    return p->m <= tokens && (p->batch == 1 || p->b.batch > 1);
}

static void set_schedule(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                         void *workspace, tlf_gemm_params *p) {
    tlf_choice choice = plan->choice;
    p->ends = problem->ends;
    if (choice.queue == TLF_ON)
        p->counter = problem->counter ? problem->counter : workspace;
    p->batch = problem->batch;
    p->m = problem->m;
    p->n = problem->n;
    p->spare_end = problem->keeps_spare ? 0 : problem->m;
    p->steps = (int32_t)tlf_ceil_div(problem->k, TLF_UNIT_K);
    p->tile_columns = plan->rows >> problem->gated;
    int64_t column_tiles = tlf_ceil_div(problem->n, p->tile_columns);
    p->column_tiles = tlf_make_divisor(column_tiles);
    p->entry_tiles = tlf_make_divisor(column_tiles * tlf_ceil_div(problem->m, plan->tokens));
    p->tokens = tlf_make_divisor(plan->tokens);
    p->band = tlf_make_divisor(choice.band);
    p->streams = reads_weights_once(problem, plan->tokens);
    p->splits = tlf_make_divisor(tlf_max(choice.splits, 1));
}

static tlf_gemm_gate gate_of(tlf_gate given) {
    tlf_gemm_gate gate = {.linear = (float)-M_LOG2E, .floor = -INFINITY, .limit = INFINITY};
    if (given.activation == TLF_GELU_TANH) {
        /* It is x * sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3)). */
        gate.linear = (float)(-M_LOG2E * 2 * sqrt(M_2_PI));
        gate.cubic = gate.linear * 0.044715F;
    } else if (given.activation == TLF_RELU_SQUARED) {
        gate.squares = true;
        gate.floor = 0;
    } else if (given.activation == TLF_CLAMPED_SILU) {
        gate.linear *= given.slope;
        gate.limit = given.limit;
        gate.offset = given.offset;
    }
    return gate;
}

static tlf_gemm_vector vector_of(const tlf_tensor *t) {
    return (tlf_gemm_vector){t->data, t->strides[0], t->strides[1], t->dtype};
}

static void set_epilogue(const tlf_gemm_problem *problem, tlf_gemm_params *p) {
    p->gated = problem->gated;
    p->activated = problem->activated;
    p->gate = gate_of(problem->gate);
    p->out = problem->out.data;
    p->out_dtype = problem->out.dtype;
    p->out_batch_stride = problem->out.strides[0];
    p->out_row_stride = problem->out.strides[1];
    p->out_by_16_bytes = tlf_gemm_stores_lines(problem);
    p->biases[0] = vector_of(&problem->bias);
    p->biases[1] = vector_of(problem->gated ? &problem->bias2 : &problem->bias);
    p->a_scale = vector_of(&problem->a_scale);
}

static tlf_status get_fp4_ready(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                                const tlf_cuda_scope *scope, void *workspace,
                                tlf_gemm_launches *l) {
    TLF_TRY(tlf_fp4_describe(problem, plan, scope, workspace, &l->fp4_params, &l->arrange_params));
    if (plan->workspace_bytes) {
        l->first_kernel = tlf_fp4_first_pass(&l->arrange_params, scope->gpu, &l->first_grid);
        TLF_TRY(tlf_cuda_prepare(scope, l->first_kernel, l->first_grid));
    }
    return tlf_cuda_prepare(scope, l->kernel, l->grid);
}

tlf_status tlf_gemm_get_ready(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                              const tlf_cuda_scope *scope, void *workspace, tlf_gemm_launches *l) {
    const tlf_variant *v = plan->choice.variant;
    tlf_tensor a = activations(problem, plan, workspace);
    l->params = (tlf_gemm_params){0};
    set_schedule(problem, plan, workspace, &l->params);
    set_epilogue(problem, &l->params);
    set_matrices(problem, plan, &l->params);
    l->kernel = tlf_kernel_for(v, plan->dtype);
    l->grid =
        (tlf_grid){plan->blocks, v->threads, tlf_gemm_cluster(plan->choice), plan->shared_bytes};
    l->first_kernel = NULL;
    if (tlf_gemm_in_fp4(v))
        return get_fp4_ready(problem, plan, scope, workspace, l);
    TLF_TRY(set_operands(problem, plan, &a, scope, &l->params));
    if (plan->workspace_bytes) {
        set_first_pass(problem, plan, &a, workspace, scope->gpu, l);
        TLF_TRY(tlf_cuda_prepare(scope, l->first_kernel, l->first_grid));
    }
    if (plan->rounds)
        l->params.a_scale =
            (tlf_gemm_vector){l->first_params.scales, a.shape[0] > 1 ? problem->m : 0, 1, TLF_F32};
    return tlf_cuda_prepare(scope, l->kernel, l->grid);
}

tlf_status tlf_gemm_start(const tlf_gemm_launches *l, const tlf_cuda_scope *scope) {
    if (l->first_kernel)
        TLF_TRY(tlf_cuda_launch(scope, l->first_kernel, l->first_grid, &l->first_params));
    return tlf_cuda_launch(scope, l->kernel, l->grid, &l->params);
}
