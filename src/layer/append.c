/* tlf_kv_append: its checks, its CPU path and its launch. */
#include "layer/append.h"

#include "call.h"
#include "cuda/launch.h"
#include "layer/checks.h"

#include <inttypes.h>

/* Fewer heads than this take less time than waking the threads. */
enum { MIN_THREADED_HEADS = 128 };

typedef struct prepared {
    tlf_call call;
    tlf_append_params params;
} prepared;

/* `t` has k's type and shape, but for the size of dimension `own`. */
static tlf_status check_beside_k(const char *name, const tlf_tensor *t, tlf_tensor k, int own,
                                 const char *meaning) {
    k.shape[own] = t->shape[own];
    return tlf_check_shaped_as(name, t, TLF_TYPE(k.dtype), &k, meaning);
}

static tlf_status check_inputs(const tlf_kv_append_args *a) {
    TLF_TRY(tlf_check_tensor("k", &a->k, TLF_TYPES_16, 3, 3));
    TLF_TRY(tlf_check_pieces("k", &a->k));
    TLF_TRY(check_beside_k("v", &a->v, a->k, 2, "[tokens, kv_heads, v's dim]"));
    TLF_TRY(check_beside_k("q", &a->q, a->k, 1, "[tokens, heads, dim]"));
    TLF_TRY(tlf_check_together("q", &a->q, "q_out", &a->q_out));
    TLF_TRY(tlf_check_shaped_as("q_out", &a->q_out, TLF_TYPE(a->k.dtype), &a->q, "q's shape"));
    TLF_TRY(tlf_check_tensor("slots", &a->slots, TLF_TYPES_INDEX, 1, 1));
    return tlf_check_shape("slots", &a->slots, 1, a->k.shape, "[tokens]");
}

static tlf_status check_caches(const tlf_kv_append_args *a) {
    unsigned types = TLF_TYPE(a->k.dtype) | TLF_TYPE(TLF_E4M3);
    TLF_TRY(tlf_check_tensor("k_cache", &a->k_cache, types, 3, 4));
    tlf_tensor model = a->k_cache;
    model.shape[model.ndim - 2] = a->k.shape[1];
    model.shape[model.ndim - 1] = a->k.shape[2];
    TLF_TRY(tlf_check_shaped_as("k_cache", &a->k_cache, types, &model, "[..., kv_heads, dim]"));
    TLF_TRY(tlf_check_together("v", &a->v, "v_cache", &a->v_cache));
    model.shape[model.ndim - 1] = a->v.shape[2];
    return tlf_check_shaped_as("v_cache", &a->v_cache, types, &model,
                               "k_cache's shape with v's dim");
}

static tlf_status check_rotary(const tlf_kv_append_args *a) {
    TLF_TRY(tlf_check_optional("cos", &a->cos, TLF_TYPES_FLOAT, 2, 2));
    TLF_TRY(tlf_check_pieces("cos", &a->cos));
    TLF_TRY(tlf_check_together("cos", &a->cos, "sin", &a->sin));
    TLF_TRY(tlf_check_optional("positions", &a->positions, TLF_TYPES_INDEX, 1, 1));
    if (!tlf_present(&a->cos)) {
        const char *stray = a->sin.data                  ? "sin"
                            : tlf_present(&a->positions) ? "positions"
                            : a->interleaved             ? "interleaved"
                            : a->rotary_start            ? "rotary_start"
                                                         : NULL;
        return stray ? TLF_INVALID("%s is set, but cos is absent; expected its tables", stray)
                     : TLF_OK;
    }
    TLF_TRY(tlf_check_shaped_as("sin", &a->sin, TLF_TYPE(a->cos.dtype), &a->cos, "cos's shape"));
    TLF_TRY(tlf_check_shape("positions", &a->positions, 1, a->k.shape, "[tokens]"));
    int64_t tokens = a->k.shape[0], dim = a->k.shape[2], pairs = a->cos.shape[1];
    if (!tlf_present(&a->positions))
        TLF_TRY(tlf_check_shape("cos", &a->cos, 2, (int64_t[]){tokens, pairs},
                                "without positions, [tokens, pairs]"));
    if (tokens && !a->cos.shape[0])
        return TLF_INVALID("cos has no rows; expected one for each position");
    if (a->rotary_start < 0 || a->rotary_start + 2 * pairs > dim)
        return TLF_INVALID("cos has %" PRId64 " pairs and rotary_start is %d; expected the pairs "
                           "to lie within the head dim, %" PRId64,
                           pairs, a->rotary_start, dim);
    if (a->rotary_start % TLF_APPEND_UNIT)
        return TLF_REFUSE("rotary_start is %d; expected a multiple of %d", a->rotary_start,
                          TLF_APPEND_UNIT);
    return TLF_OK;
}

static tlf_append_part part_of(const tlf_tensor *from, const tlf_tensor *to, int64_t first_head) {
    tlf_tensor source = tlf_with_ndim(from, 3), target = tlf_with_ndim(to, 4);
    return (tlf_append_part){.from = source.data,
                             .from_token_stride = source.strides[0],
                             .from_head_stride = source.strides[1],
                             .to = target.data,
                             .page_stride = target.strides[0],
                             .row_stride = target.strides[1],
                             .head_stride = target.strides[2],
                             .to_dtype = target.dtype,
                             .first_head = (int32_t)first_head,
                             .dim = (int32_t)source.shape[2]};
}

/* `name` is that of the tensor, and `side` is "k" or "v". */
static tlf_status read_scale(const char *side, const char *name, const tlf_tensor *scales,
                             float scale, int64_t kv_heads, tlf_append_part *part) {
    tlf_tensor row;
    TLF_TRY(tlf_read_head_scales(name, scales, kv_heads, &row));
    if (!isfinite(scale) || scale < 0)
        return TLF_INVALID("%s_factor is %g; expected a positive finite number", side, scale);
    if (part->to_dtype != TLF_E4M3 && (tlf_present(scales) || scale != 0))
        return TLF_INVALID("%s has a scale, but %s_cache is %s; expected e4m3", side, side,
                           tlf_dtype_name(part->to_dtype));
    part->scales = row.data;
    part->scale_stride = row.strides[0];
    part->scale = scale != 0 ? scale : 1;
    return TLF_OK;
}

static tlf_status read_norms(const tlf_kv_append_args *a, tlf_append_part *q, tlf_append_part *k) {
    TLF_TRY(tlf_read_rms("q_norm", &a->q_norm, k->dim, a->eps, a->weight_offset, &q->rms));
    TLF_TRY(tlf_read_rms("k_norm", &a->k_norm, k->dim, a->eps, a->weight_offset, &k->rms));
    if (q->rms.weight && !tlf_present(&a->q))
        return TLF_INVALID("q_norm is given, but q is absent; expected q too");
    if (!q->rms.weight && !k->rms.weight && (a->eps != 0 || a->weight_offset != 0))
        return TLF_INVALID("eps is %g and weight_offset %g; expected 0 without q_norm or k_norm",
                           a->eps, a->weight_offset);
    return TLF_OK;
}

static tlf_indices indices_of(const tlf_tensor *t) {
    bool wide = t->dtype == TLF_I64;
    return (tlf_indices){t->data, tlf_elements(t) > 1 ? t->strides[0] << wide : 0, wide};
}

static tlf_status read_params(const tlf_kv_append_args *a, tlf_append_params *p) {
    tlf_tensor cache = tlf_with_ndim(&a->k_cache, 4), cos = tlf_with_ndim(&a->cos, 2);
    int64_t tokens = a->k.shape[0], kv_heads = a->k.shape[1];
    int64_t q_heads = tlf_with_ndim(&a->q, 3).shape[1];
    TLF_TRY(tlf_check_extent("the number of tokens in k", tokens));
    TLF_TRY(tlf_check_extent("the number of heads in k", kv_heads));
    TLF_TRY(tlf_check_extent("the number of heads in q", q_heads));
    int64_t heads = q_heads + kv_heads * (1 + tlf_present(&a->v));
    TLF_TRY(tlf_check_extent("the number of heads in q, k and v, over all tokens",
                             tlf_max(tokens, 1) * heads));
    TLF_TRY(tlf_check_extent("the number of slots in k_cache",
                             tlf_max(cache.shape[0], 1) * cache.shape[1]));
    *p = (tlf_append_params){.parts = {part_of(&a->q, &a->q_out, 0),
                                       part_of(&a->k, &a->k_cache, q_heads),
                                       part_of(&a->v, &a->v_cache, q_heads + kv_heads)},
                             .slots = indices_of(&a->slots),
                             .positions = indices_of(&a->positions),
                             .cos = cos.data,
                             .sin = a->sin.data,
                             .cos_stride = cos.strides[0],
                             .sin_stride = tlf_with_ndim(&a->sin, 2).strides[0],
                             .capacity = cache.shape[0] * cache.shape[1],
                             .last_position = cos.shape[0] - 1,
                             .page_size = tlf_make_divisor(tlf_max(cache.shape[1], 1)),
                             .heads = tlf_make_divisor(tlf_max(heads, 1)),
                             .count = (int32_t)(tokens * heads),
                             .dtype = a->k.dtype,
                             .table_dtype = cos.dtype,
                             .interleaved = a->interleaved != 0,
                             .rotary_start = a->rotary_start};
    tlf_append_part *q = &p->parts[TLF_APPEND_Q], *k = &p->parts[TLF_APPEND_K],
                    *v = &p->parts[TLF_APPEND_V];
    q->pairs = k->pairs = (int32_t)cos.shape[1];
    k->cached = v->cached = true;
    while (p->lane_bits < 5 && TLF_APPEND_UNIT << p->lane_bits < tlf_max(k->dim, v->dim))
        p->lane_bits++;
    TLF_TRY(read_scale("k", "k_scale", &a->k_scale, a->k_factor, kv_heads, k));
    TLF_TRY(read_scale("v", "v_scale", &a->v_scale, a->v_factor, kv_heads, v));
    return read_norms(a, q, k);
}

static tlf_status validate(void *state, const void *given) {
    prepared *p = state;
    tlf_kv_append_args a;
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_kv_append_args, rotary_start), &a, sizeof a));
    TLF_TRY(check_inputs(&a));
    TLF_TRY(check_caches(&a));
    TLF_TRY(check_rotary(&a));
    TLF_TRY(read_params(&a, &p->params));
    TLF_TRY(tlf_check_overlap(&TLF_TENSORS(
        3, {"k_cache", &a.k_cache}, {"v_cache", &a.v_cache}, {"q_out", &a.q_out}, {"k", &a.k},
        {"v", &a.v}, {"q", tlf_unless_same(&a.q, &a.q_out)}, {"slots", &a.slots},
        {"k_scale", &a.k_scale}, {"v_scale", &a.v_scale}, {"q_norm", &a.q_norm},
        {"k_norm", &a.k_norm}, {"cos", &a.cos}, {"sin", &a.sin}, {"positions", &a.positions})));
    TLF_TRY(tlf_call_resolve(&a.exec, NULL, &p->call));
    p->call.empty = !p->params.count;
    return TLF_OK;
}

static void append_head(const tlf_append_params *p, tlf_head head) {
    tlf_head_facts facts = tlf_facts_of(p, head);
    int64_t to = tlf_destination(p, head, facts.slot);
    if (to < 0)
        return;
    float squares = head.part->rms.weight ? tlf_squares_from(p, head, 0, TLF_APPEND_UNIT) : 0;
    tlf_finish_from(p, head, 0, TLF_APPEND_UNIT, facts, squares, to);
}

static tlf_status compute(const void *state) {
    const prepared *call = state;
    const tlf_append_params *p = &call->params;
#pragma omp parallel for num_threads(call->call.exec.threads) if (p->count >= MIN_THREADED_HEADS)
    for (int32_t number = 0; number < p->count; number++)
        append_head(p, tlf_head_at(p, number));
    return TLF_OK;
}

extern tlf_image tlf_image_layer;

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    static tlf_kernel kernel = {.image = &tlf_image_layer, .name = "kv_append"};
    const tlf_append_params *p = &((const prepared *)state)->params;
    int blocks = (int)tlf_ceil_div(p->count, TLF_APPEND_THREADS >> p->lane_bits);
    return tlf_cuda_launch(scope, &kernel, (tlf_grid){blocks, TLF_APPEND_THREADS, 1, 0}, p);
}

tlf_status tlf_kv_append(const tlf_kv_append_args *args) {
    static const tlf_steps steps = {"kv_append", validate, NULL, NULL, compute, launch};
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
