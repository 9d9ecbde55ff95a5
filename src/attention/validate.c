#include "attention/validate.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static tlf_status check_heads(const char *name, const tlf_tensor *t, int most) {
    int64_t dim = t->shape[t->ndim - 1];
    int unit = t->dtype == TLF_E4M3 ? 16 : 8;
    if (dim < unit || dim > most || dim % unit)
        return TLF_REFUSE("%s has head dim %" PRId64 "; expected a multiple of %d from %d to %d",
                          name, dim, unit, unit, most);
    for (int i = 0; i < t->ndim - 1; i++)
        if (t->shape[i] > TLF_MAX_EXTENT)
            return TLF_REFUSE("%s.shape[%d] is %" PRId64 "; the limit is 2^30", name, i,
                              t->shape[i]);
    return tlf_check_rows_aligned(name, t);
}

tlf_status tlf_check_heads(const char *name, const tlf_tensor *t) {
    return check_heads(name, t, TLF_MAX_HEAD_DIM);
}

tlf_status tlf_check_lse_shape(const char *name, const tlf_tensor *lse, const tlf_tensor *out) {
    const int64_t *s = out->shape;
    return out->ndim == 3
               ? tlf_check_shape(name, lse, 2, (int64_t[]){s[1], s[0]}, "[heads, tokens]")
               : tlf_check_shape(name, lse, 3, (int64_t[]){s[0], s[2], s[1]},
                                 "[batch, heads, seq_q]");
}

tlf_status tlf_check_lse(const tlf_tensor *lse, const tlf_tensor *out) {
    TLF_TRY(tlf_check_optional("lse", lse, TLF_TYPE(TLF_F32), out->ndim - 1, out->ndim - 1));
    return tlf_check_lse_shape("lse", lse, out);
}

static tlf_status check_indices(const char *name, const tlf_tensor *t, int ndim) {
    TLF_TRY(tlf_check_optional(name, t, TLF_TYPE(TLF_I32), ndim, ndim));
    return tlf_check_unit_stride(name, t);
}

/* Requires the model's shape, but with `source`'s head dim. */
static tlf_status check_values(const char *name, const tlf_tensor *t, unsigned types,
                               tlf_tensor model, const tlf_tensor *source, const char *meaning) {
    TLF_TRY(tlf_check_tensor(name, t, types, model.ndim, model.ndim));
    model.shape[model.ndim - 1] = source->shape[source->ndim - 1];
    return tlf_check_shape(name, t, model.ndim, model.shape, meaning);
}

static tlf_status check_operands(const tlf_attention_args *args) {
    TLF_TRY(check_indices("kv_lengths", &args->kv_lengths, 1));
    TLF_TRY(check_indices("block_table", &args->block_table, 2));
    TLF_TRY(check_indices("cu_seqlens_q", &args->cu_seqlens_q, 1));
    TLF_TRY(check_indices("cu_seqlens_k", &args->cu_seqlens_k, 1));
    int q_ndim = tlf_present(&args->cu_seqlens_q) ? 3 : 4;
    int k_ndim = tlf_present(&args->cu_seqlens_k) && !tlf_present(&args->block_table) ? 3 : 4;
    TLF_TRY(tlf_check_tensor("q", &args->q, TLF_TYPES_16 | TLF_TYPE(TLF_E4M3), q_ndim, q_ndim));
    unsigned q_type = TLF_TYPE(args->q.dtype);
    TLF_TRY(tlf_check_tensor("k", &args->k, q_type | TLF_TYPE(TLF_E4M3), k_ndim, k_ndim));
    TLF_TRY(check_values("v", &args->v, TLF_TYPE(args->k.dtype), args->k, &args->v,
                         "k's shape, with any head dim"));
    TLF_TRY(check_values("out", &args->out, q_type & TLF_TYPES_16 ? q_type : TLF_TYPES_16, args->q,
                         &args->v, "q's shape, with v's head dim"));
    return tlf_check_lse(&args->lse, &args->out);
}

static tlf_status read_heads(const tlf_attention_args *args, tlf_attention_problem *p) {
    int64_t heads = p->q.shape[2], kv_heads = p->k.shape[2], dim = p->q.shape[3];
    if (p->k.shape[3] != dim)
        return TLF_INVALID("k has head dim %" PRId64 "; expected q's, %" PRId64, p->k.shape[3],
                           dim);
    if (kv_heads ? heads % kv_heads : heads)
        return TLF_INVALID("k has %" PRId64 " heads; expected a divisor of q's %" PRId64 " heads",
                           kv_heads, heads);
    p->latent = p->v.data == p->k.data && p->v.shape[3] <= dim &&
                !memcmp(p->v.strides, p->k.strides, 3 * sizeof *p->k.strides);
    if (!p->latent && dim > TLF_MAX_HEAD_DIM && dim <= TLF_MAX_LATENT_DIM)
        return TLF_REFUSE("k has head dim %" PRId64 "; over %d, v must be the first columns of k",
                          dim, TLF_MAX_HEAD_DIM);
    TLF_TRY(check_heads("q", &args->q, p->latent ? TLF_MAX_LATENT_DIM : TLF_MAX_HEAD_DIM));
    TLF_TRY(check_heads("k", &args->k, TLF_MAX_LATENT_DIM));
    TLF_TRY(tlf_check_heads("v", &args->v));
    TLF_TRY(tlf_check_heads("out", &args->out));
    p->heads = (int32_t)heads;
    p->kv_heads = (int32_t)kv_heads;
    p->dim = (int32_t)dim;
    p->v_dim = (int32_t)p->v.shape[3];
    return TLF_OK;
}

static tlf_status read_batch_size(const tlf_attention_args *args, tlf_batch *batch) {
    int64_t size =
        tlf_present(&args->cu_seqlens_q) ? args->cu_seqlens_q.shape[0] - 1 : args->q.shape[0];
    if (size < 0)
        return TLF_INVALID("cu_seqlens_q has 0 entries; expected batch + 1");
    TLF_TRY(tlf_check_extent("the batch of cu_seqlens_q", size));
    TLF_TRY(tlf_check_shape("kv_lengths", &args->kv_lengths, 1, &size, "[batch]"));
    TLF_TRY(tlf_check_shape("cu_seqlens_k", &args->cu_seqlens_k, 1, (int64_t[]){size + 1},
                            "[batch + 1]"));
    TLF_TRY(tlf_check_shape("block_table", &args->block_table, 2,
                            (int64_t[]){size, args->block_table.shape[1]}, "[batch, max_pages]"));
    if (!tlf_present(&args->cu_seqlens_k) && !tlf_present(&args->block_table) &&
        args->k.shape[0] != size)
        return TLF_INVALID("k has batch %" PRId64 "; expected q's, %" PRId64, args->k.shape[0],
                           size);
    batch->size = (int32_t)size;
    return TLF_OK;
}

static tlf_status read_pages(const tlf_attention_args *args, tlf_batch *batch) {
    int64_t page_size = args->k.shape[1], max_pages = args->block_table.shape[1];
    if (!page_size)
        return TLF_INVALID("k has page size 0; expected 1 or more");
    TLF_TRY(tlf_check_extent("block_table.shape[1]", max_pages));
    TLF_TRY(tlf_check_extent("block_table.shape[1] * the page size", max_pages * page_size));
    batch->block_table = args->block_table.data;
    batch->table_stride = batch->size > 1 ? args->block_table.strides[0] : 0;
    batch->pages = (int32_t)args->k.shape[0];
    batch->page_size = (int32_t)page_size;
    batch->max_keys = (int32_t)(max_pages * page_size);
    return TLF_OK;
}

/* A packed side's length as the caller counts it, which may be more than its tokens. */
static int64_t stated_length(int64_t max_seqlen, int32_t tokens) {
    return max_seqlen ? max_seqlen : tokens;
}

static tlf_status check_max_seqlen(const char *name, int64_t value) {
    return value < 0 ? TLF_INVALID("%s is %" PRId64 "; expected 0 or more", name, value) : TLF_OK;
}

static tlf_status read_lengths(const tlf_attention_args *args, tlf_attention_problem *p) {
    tlf_batch *batch = &p->batch;
    batch->cu_seqlens_q = args->cu_seqlens_q.data;
    batch->cu_seqlens_k = args->cu_seqlens_k.data;
    batch->kv_lengths = args->kv_lengths.data;
    batch->q_tokens = batch->max_queries = (int32_t)p->q.shape[1];
    batch->k_tokens = batch->max_keys = (int32_t)p->k.shape[1];
    TLF_TRY(check_max_seqlen("max_seqlen_q", args->max_seqlen_q));
    if (batch->cu_seqlens_q)
        batch->max_queries =
            (int32_t)tlf_min(stated_length(args->max_seqlen_q, batch->q_tokens), batch->q_tokens);
    if (tlf_present(&args->block_table))
        return read_pages(args, batch);
    TLF_TRY(check_max_seqlen("max_seqlen_k", args->max_seqlen_k));
    if (batch->cu_seqlens_k)
        batch->max_keys =
            (int32_t)tlf_min(stated_length(args->max_seqlen_k, batch->k_tokens), batch->k_tokens);
    return TLF_OK;
}

static tlf_status read_side(const char *name, int64_t keys, int32_t *side) {
    if (keys < -1)
        return TLF_INVALID("%s is %" PRId64 "; expected 0 or more, or -1 for no limit", name, keys);
    *side = keys == -1 ? TLF_OPEN_SIDE : (int32_t)tlf_min(keys, TLF_OPEN_SIDE);
    return TLF_OK;
}

static tlf_status read_window(const tlf_attention_args *args, tlf_batch *batch) {
    TLF_TRY(read_side("window_left", args->has_window ? args->window_left : -1, &batch->left));
    TLF_TRY(read_side("window_right", args->has_window ? args->window_right : -1, &batch->right));
    if (args->causal)
        batch->right = 0;
    batch->top_left = args->top_left != 0;
    return TLF_OK;
}

static tlf_status read_logits(const tlf_attention_args *args, tlf_attention_problem *p) {
    p->scale = args->has_scale ? args->scale : (float)(1 / sqrt(p->dim));
    if (!isfinite(p->scale))
        return TLF_INVALID("scale is %g; expected a finite number", p->scale);
    if (!isfinite(args->softcap) || args->softcap < 0)
        return TLF_INVALID("softcap is %g; expected a finite positive number, or 0 for none",
                           args->softcap);
    p->softcap = args->softcap;
    TLF_TRY(tlf_check_optional("sinks", &args->sinks, TLF_TYPE(TLF_F32) | TLF_TYPE(args->out.dtype),
                               1, 1));
    TLF_TRY(tlf_check_shape("sinks", &args->sinks, 1, (int64_t[]){p->heads}, "[heads]"));
    p->sinks = tlf_with_ndim(&args->sinks, 1);
    return TLF_OK;
}

static tlf_status check_scaled(const char *name, const tlf_tensor *operand) {
    if (operand->dtype != TLF_E4M3)
        return TLF_INVALID("%s is given for an operand of type %s; expected e4m3", name,
                           tlf_dtype_name(operand->dtype));
    return TLF_OK;
}

static tlf_status read_scale(const char *name, const tlf_tensor *given, const tlf_tensor *operand,
                             int32_t kv_heads, tlf_tensor *scale) {
    TLF_TRY(tlf_read_head_scales(name, given, kv_heads, scale));
    return tlf_present(given) ? check_scaled(name, operand) : TLF_OK;
}

static tlf_status read_scales(const tlf_attention_args *args, tlf_attention_problem *p) {
    TLF_TRY(read_scale("q_scale", &args->q_scale, &args->q, p->kv_heads, &p->q_scale));
    TLF_TRY(read_scale("k_scale", &args->k_scale, &args->k, p->kv_heads, &p->k_scale));
    TLF_TRY(read_scale("v_scale", &args->v_scale, &args->v, p->kv_heads, &p->v_scale));
    p->v_factor = args->has_v_factor ? args->v_factor : 1;
    if (!isfinite(p->v_factor))
        return TLF_INVALID("v_factor is %g; expected a finite number", p->v_factor);
    return args->has_v_factor ? check_scaled("v_factor", &args->v) : TLF_OK;
}

static tlf_status read_mask(const tlf_attention_args *args, tlf_attention_problem *p) {
    static const char *const meanings[] = {"batch", "heads", "seq_q", "seq_k"};
    const tlf_batch *batch = &p->batch;
    unsigned types =
        TLF_TYPE(TLF_BOOL) | TLF_TYPE(TLF_F32) | (TLF_TYPE(args->q.dtype) & TLF_TYPES_16);
    TLF_TRY(tlf_check_optional("mask", &args->mask, types, 4, 4));
    if (!tlf_present(&args->mask))
        return TLF_OK;
    int64_t used[] = {batch->size, p->heads, batch->max_queries, batch->max_keys};
    int64_t stated[] = {used[0], used[1], used[2], used[3]};
    if (batch->cu_seqlens_q)
        stated[2] = stated_length(args->max_seqlen_q, batch->q_tokens);
    if (batch->cu_seqlens_k && !batch->page_size)
        stated[3] = stated_length(args->max_seqlen_k, batch->k_tokens);
    p->mask = tlf_with_ndim(&args->mask, 4);
    for (int i = 0; i < 4; i++) {
        if (p->mask.shape[i] != 1 && p->mask.shape[i] != stated[i])
            return TLF_INVALID("mask.shape[%d] is %" PRId64 "; expected 1 or %s = %" PRId64, i,
                               p->mask.shape[i], meanings[i], stated[i]);
        p->mask.shape[i] = used[i];
    }
    return TLF_OK;
}

static tlf_status read_block_size(const char *name, int32_t given, int32_t *size) {
    *size = given ? given : 128;
    if (*size != 64 && *size != 128)
        return TLF_FAIL(given < 0 ? TLF_INVALID_ARGUMENT : TLF_UNSUPPORTED,
                        "%s is %d; expected 64 or 128", name, given);
    return TLF_OK;
}

static tlf_status read_key_blocks(const tlf_attention_args *args, tlf_attention_problem *p) {
    const tlf_tensor *indices = &args->key_block_indices, *counts = &args->key_block_counts;
    tlf_key_blocks *k = &p->key_blocks;
    if (!tlf_given(indices) && !tlf_given(counts) && !args->query_block && !args->key_block)
        return TLF_OK;
    TLF_TRY(tlf_check_tensor("key_block_indices", indices, TLF_TYPE(TLF_I32), 4, 4));
    TLF_TRY(tlf_check_tensor("key_block_counts", counts, TLF_TYPE(TLF_I32), 3, 3));
    TLF_TRY(tlf_check_shape("key_block_counts", counts, 3, indices->shape,
                            "the first three sizes of key_block_indices"));
    TLF_TRY(tlf_check_extent("key_block_indices.shape[3]", indices->shape[3]));
    TLF_TRY(read_block_size("query_block", args->query_block, &k->queries));
    TLF_TRY(read_block_size("key_block", args->key_block, &k->keys));
    int64_t queries = p->batch.cu_seqlens_q ? stated_length(args->max_seqlen_q, p->batch.q_tokens)
                                            : p->batch.max_queries;
    const int64_t full[] = {p->batch.size, p->heads,
                            queries / k->queries + (queries % k->queries > 0)};
    static const char *const meanings[] = {"batch", "kv_heads or heads", "query blocks"};
    for (int i = 0; i < 3; i++)
        if (counts->shape[i] != 1 && counts->shape[i] != full[i] &&
            (i != 1 || counts->shape[i] != p->kv_heads))
            return TLF_INVALID("key_block_indices.shape[%d] is %" PRId64
                               "; expected 1 or %s = %" PRId64,
                               i, counts->shape[i], meanings[i], full[i]);
    memcpy(k->index_strides, tlf_with_ndim(indices, 4).strides, sizeof k->index_strides);
    memcpy(k->count_strides, tlf_with_ndim(counts, 3).strides, sizeof k->count_strides);
    k->indices = indices->data;
    k->counts = counts->data;
    k->most = (int32_t)indices->shape[3];
    bool by_head = k->index_strides[1] || k->count_strides[1];
    k->group = (int32_t)tlf_max(p->heads / (by_head ? tlf_max(counts->shape[1], 1) : 1), 1);
    return TLF_OK;
}

tlf_status tlf_attention_validate(const tlf_attention_args *args, tlf_attention_problem *problem,
                                  tlf_tensor_list *tensors) {
    if (args->reserved)
        return TLF_INVALID("reserved is %d; expected 0", args->reserved);
    TLF_TRY(check_operands(args));
    *problem = (tlf_attention_problem){.q = tlf_with_ndim(&args->q, 4),
                                       .k = tlf_with_ndim(&args->k, 4),
                                       .v = tlf_with_ndim(&args->v, 4),
                                       .out = tlf_with_ndim(&args->out, 4),
                                       .lse = tlf_with_ndim(&args->lse, 3)};
    TLF_TRY(read_heads(args, problem));
    TLF_TRY(read_batch_size(args, &problem->batch));
    TLF_TRY(read_lengths(args, problem));
    TLF_TRY(read_window(args, &problem->batch));
    TLF_TRY(read_logits(args, problem));
    TLF_TRY(read_scales(args, problem));
    TLF_TRY(read_mask(args, problem));
    TLF_TRY(read_key_blocks(args, problem));
    problem->zeroes_rows = args->zero_unused_rows && problem->batch.cu_seqlens_q;
    *tensors =
        TLF_TENSORS(2, {"out", &args->out}, {"lse", &args->lse}, {"q", &args->q}, {"k", &args->k},
                    {"v", &args->v}, {"sinks", &args->sinks}, {"mask", &args->mask},
                    {"kv_lengths", &args->kv_lengths}, {"block_table", &args->block_table},
                    {"cu_seqlens_q", &args->cu_seqlens_q}, {"cu_seqlens_k", &args->cu_seqlens_k},
                    {"key_block_indices", &args->key_block_indices},
                    {"key_block_counts", &args->key_block_counts}, {"q_scale", &args->q_scale},
                    {"k_scale", &args->k_scale}, {"v_scale", &args->v_scale});
    return tlf_check_overlap(tensors);
}
