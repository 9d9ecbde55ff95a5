/* From a planned attention problem to kernel parameters and launches. */
#include "cuda/launch.h"
#include "attention/merge.h"
#include "attention/plan.h"

#include <math.h>

extern tlf_image tlf_image_attention_sm90_f16, tlf_image_attention_sm90_bf16;
extern tlf_image tlf_image_attention_sm80_f16, tlf_image_attention_sm80_bf16;

/* By variant, then fp16 or bf16. */
static tlf_kernel kernels[][2] = {
#define VARIANT(arch, dim, rows, keys, stages, q_stages, kind, cycles)                             \
    TLF_TYPED_KERNELS(attention_##arch,                                                            \
                      "attention_" #arch "_d" #dim "_q" #rows "_k" #keys "_" #kind),
#include "attention/variants.def"
#undef VARIANT
};

static tlf_status encode(const tlf_cuda_scope *scope, const tlf_tensor *t, int heads, int rows,
                         tlf_tensor_map *map) {
    tlf_map_spec spec = {.base = t->data,
                         .element_bytes = 2,
                         .swizzle_bytes = 128,
                         .rank = 4,
                         .dims = {{t->shape[3], 1, 64},
                                  {t->shape[2], t->strides[2], heads},
                                  {t->shape[1], t->strides[1], rows},
                                  {t->shape[0], t->strides[0], 1}}};
    return tlf_cuda_encode_map(scope, &spec, map);
}

static tlf_status encode_maps(const tlf_attention_problem *problem, const tlf_cuda_scope *scope,
                              tlf_attention_params *p) {
    /* A map cannot be empty. With no keys every load is out of range, so any memory will do. */
    bool has_keys = tlf_elements(&problem->k) > 0;
    TLF_TRY(encode(scope, &problem->q, (int)p->pack.value, (int)p->tile_queries.value, &p->q_map));
    TLF_TRY(encode(scope, has_keys ? &problem->k : &problem->q, 1, p->segment, &p->k_map));
    return encode(scope, has_keys ? &problem->v : &problem->q, 1, p->segment, &p->v_map);
}

static tlf_row_source source_of(const tlf_tensor *t) {
    return (tlf_row_source){t->data, {0, t->strides[0], t->strides[1], t->strides[2]}};
}

static void set_schedule(const tlf_attention_problem *problem, const tlf_attention_plan *plan,
                         const tlf_attention_variant *v, tlf_attention_params *p) {
    p->batch = problem->batch;
    p->splits = tlf_make_divisor(plan->choice.splits);
    p->head_tiles = tlf_make_divisor(problem->heads / plan->pack);
    p->pack = tlf_make_divisor(plan->pack);
    p->group = tlf_make_divisor(problem->heads / problem->kv_heads);
    p->tile_queries = tlf_make_divisor(v->rows / plan->pack);
    p->page_size = tlf_make_divisor(tlf_max(p->batch.page_size, 1));
    p->units = (int32_t)plan->units;
    p->paired = plan->paired;
    p->cluster = plan->cluster;
    p->segment = (int32_t)tlf_gcd(v->keys, p->batch.page_size);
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
    const tlf_attention_variant *v = &tlf_attention_variants[plan->choice.variant];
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
    tlf_grid grid = {plan->blocks, 128 + 2 * v->rows, plan->cluster,
                     tlf_attention_variant_bytes(v)};
    if (v->arch == TLF_SM90) {
        TLF_TRY(encode_maps(problem, scope, &p));
    } else {
        p.q = source_of(&problem->q);
        p.k = source_of(&problem->k);
        p.v = source_of(&problem->v);
        grid.threads = TLF_ATTENTION_SM80_THREADS(v->dim, v->rows);
    }
    if (plan->cluster > 1)
        grid.shared_bytes += 4 * TLF_ATTENTION_WARP_INBOX_BYTES(v->dim);
    tlf_kernel *kernel = &kernels[plan->choice.variant][problem->q.dtype == TLF_BF16];
    TLF_TRY(tlf_cuda_launch(scope, kernel, grid, &p));
    return joins ? tlf_attention_join_splits(problem, plan->choice.splits, p.out, p.lse, scope)
                 : TLF_OK;
}
