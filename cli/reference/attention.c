/* Attention, one query row at a time: logits, their softmax, and the weighted sum of values.
 *
 * The tolerance follows from what a kernel rounds. Each probability is rounded to q's type, or to
 * fp16 under an e4m3 q, and carries its logit's error. Those errors are independent, so they add as
 * a root of squares, and the bound stays below the weight of a single key. */
#include <stdlib.h>

#include "reference/reference.h"

enum { MAX_DIM = 576 };

/* A packed sequence's tokens, clamped to the tensor and cut to the longest allowed. */
static Range packed_range(const tlf_tensor *starts, int64_t batch, int64_t tokens,
                          int64_t longest) {
    int64_t begin = clamp64((int64_t)GET(starts, batch), 0, tokens);
    int64_t end = clamp64((int64_t)GET(starts, batch + 1), begin, tokens);
    return (Range){begin, longest ? min64(end, begin + longest) : end};
}

Sequence attention_sequence(const tlf_attention_args *args, int64_t batch) {
    Range q = {0, args->q.shape[1]}, k = {0, args->k.shape[1]};
    const tlf_tensor *cu_k = &args->cu_seqlens_k;
    if (args->cu_seqlens_q.dtype)
        q = packed_range(&args->cu_seqlens_q, batch, args->q.shape[0], args->max_seqlen_q);
    if (args->block_table.dtype) {
        k.end *= args->block_table.shape[1];
        if (cu_k->dtype) {
            Range packed = packed_range(cu_k, batch, INT32_MAX, 0);
            k.end = min64(k.end, packed.end - packed.begin);
        }
    } else if (cu_k->dtype) {
        k = packed_range(cu_k, batch, args->k.shape[0], args->max_seqlen_k);
    }
    int64_t keys = k.end - k.begin;
    if (args->kv_lengths.dtype)
        keys = clamp64((int64_t)GET(&args->kv_lengths, batch), 0, keys);
    return (Sequence){q.begin, q.end - q.begin, k.begin, keys};
}

Range attention_visible(const tlf_attention_args *args, Sequence sequence, int64_t query) {
    int64_t position = query + (args->top_left ? 0 : sequence.keys - sequence.queries);
    Range keys = {0, sequence.keys};
    if (args->causal)
        keys.end = min64(keys.end, position + 1);
    if (args->has_window && args->window_right >= 0)
        keys.end = min64(keys.end, position + args->window_right + 1);
    if (args->has_window && args->window_left >= 0)
        keys.begin = max64(0, position - args->window_left);
    return (Range){keys.begin, max64(keys.begin, keys.end)};
}

typedef struct {
    const tlf_attention_args *args;
    Sequence sequence;
    int64_t batch, query, head, kv_head, dim, v_dim;
    double scale, v_scale; /* the products of all that scale a logit, and a value */
    float q[MAX_DIM];
} Query;

/* Loads one key or value; `tensor` is k or v. */
static void load_token(const Query *query, const tlf_tensor *tensor, int64_t key, float *out) {
    static const uint16_t zeros[MAX_DIM];
    const tlf_attention_args *args = query->args;
    const void *address;
    if (args->block_table.dtype) {
        int64_t size = tensor->shape[1];
        int64_t page = (int64_t)GET(&args->block_table, query->batch, key / size);
        bool exists = page >= 0 && page < tensor->shape[0];
        address = exists ? AT(tensor, page, key % size, query->kv_head) : zeros;
    } else if (args->cu_seqlens_k.dtype) {
        address = AT(tensor, query->sequence.k_begin + key, query->kv_head);
    } else {
        address = AT(tensor, query->batch, key, query->kv_head);
    }
    load_floats(address, tensor->dtype, 1, tensor->shape[tensor->ndim - 1], out);
}

static double mask_term(const Query *query, int64_t key) {
    const tlf_tensor *mask = &query->args->mask;
    if (!mask->dtype)
        return 0;
    int64_t index[TLF_MAX_DIMS] = {query->batch, query->head, query->query, key};
    for (int dim = 0; dim < 4; dim++)
        index[dim] = mask->shape[dim] == 1 ? 0 : index[dim];
    double value = load_element(view_at(mask, index), mask->dtype);
    return mask->dtype != TLF_BOOL ? value : value != 0 ? 0 : -INFINITY;
}

/* Whether the query's list names a block of keys. */
static bool is_listed(const Query *query, int64_t block) {
    const tlf_attention_args *args = query->args;
    const tlf_tensor *indices = &args->key_block_indices;
    int64_t heads = args->q.shape[args->q.ndim - 2];
    int64_t batch = indices->shape[0] == 1 ? 0 : query->batch;
    int64_t head = query->head * indices->shape[1] / heads;
    int64_t row =
        indices->shape[2] == 1 ? 0 : query->query / (args->query_block ? args->query_block : 128);
    int64_t count =
        min64((int64_t)GET(&args->key_block_counts, batch, head, row), indices->shape[3]);
    for (int64_t i = 0; i < count; i++)
        if ((int64_t)GET(indices, batch, head, row, i) == block)
            return true;
    return false;
}

typedef struct {
    double value, error;
} Logit;

static Logit logit_of(const Query *query, int64_t key) {
    const tlf_attention_args *args = query->args;
    double mask = mask_term(query, key);
    if (mask == -INFINITY)
        return (Logit){-INFINITY, 0};
    float k[MAX_DIM];
    load_token(query, &args->k, key, k);
    Sum sum = dot(query->q, k, query->dim);
    /* One product may dominate, and then every 16-deep tensor-core step can truncate a full ulp. */
    double share = 0x1p-23 * (8 + (double)query->dim / 8);
    /* FP8 tensor cores cut each addend to about 14 bits, and addends of one sign all err alike. */
    if (args->q.dtype == TLF_E4M3 && args->exec.backend == TLF_CUDA)
        share = 0x1p-16 * fmax((double)query->dim, 128);
    Logit logit = {query->scale * sum.value, share * fabs(query->scale) * sum.magnitude};
    if (args->softcap > 0) {
        logit.value = args->softcap * tanh(logit.value / args->softcap);
        logit.error += 0x1p-20 * fmin(args->softcap, 8 * fabs(logit.value));
    }
    return (Logit){logit.value + mask, logit.error + 0x1p-21 * fabs(mask)};
}

VECTORISED static void add_value(const float *v, int64_t dim, double weight, double weight_error,
                                 double *restrict out, double *restrict squares) {
    for (int64_t d = 0; d < dim; d++) {
        out[d] += weight * v[d];
        squares[d] += (weight_error * v[d]) * (weight_error * v[d]);
    }
}

static void write_empty_row(AttentionRow row, int64_t dim, double lse) {
    for (int64_t d = 0; d < dim; d++)
        row.out[d] = row.out_tolerance[d] = 0;
    *row.lse = lse;
    *row.lse_tolerance = isinf(lse) ? 0 : 0x1p-20 * (1 + fabs(lse));
}

static void weigh_values(const Query *query, Range keys, const Logit *logits, double top,
                         double sink, AttentionRow row) {
    int dtype = query->args->q.dtype == TLF_E4M3 ? TLF_F16 : query->args->q.dtype;
    double unit = unit_roundoff(dtype);
    /* Weights may be 2^60 over a row's reference, and are lost if that then rises by 2^126. */
    double underflow = fmax(4 * rounding_error(dtype, 0), 0x1p-66);
    double total = exp(sink - top), total_error = 0, out[MAX_DIM] = {0}, squares[MAX_DIM] = {0};
    for (int64_t key = keys.begin; key < keys.end; key++) {
        Logit logit = logits[key - keys.begin];
        if (logit.value == -INFINITY)
            continue;
        float v[MAX_DIM];
        load_token(query, &query->args->v, key, v);
        double weight = exp(logit.value - top);
        /* A large error lifts a faint key by far more than its first order. */
        double lifted = exp(fmin(logit.value + logit.error - top, 0)) - weight;
        double weight_error =
            4 * unit * weight + 2 * fmax(weight * logit.error, lifted) + underflow;
        add_value(v, query->v_dim, weight, weight_error, out, squares);
        total += weight;
        total_error += weight * logit.error;
    }
    for (int64_t d = 0; d < query->v_dim; d++) {
        row.out[d] = query->v_scale * out[d] / total;
        row.out_tolerance[d] = fabs(query->v_scale) * sqrt(squares[d]) / total +
                               rounding_error(query->args->out.dtype, row.out[d]) +
                               (unit + total_error / total) * fabs(row.out[d]);
    }
    *row.lse = top + log(total);
    *row.lse_tolerance = 0x1p-12 + total_error / total + 0x1p-21 * fabs(*row.lse);
    /* Where every key has the lowest finite mask, fp32 has lost the logits. */
    if (top < -1e30)
        *row.lse_tolerance = -1;
}

static double scale_of(const tlf_tensor *scales, int64_t kv_head) {
    return scales->dtype ? GET(scales, scales->shape[0] == 1 ? 0 : kv_head) : 1;
}

void attention_reference(const tlf_attention_args *args, int64_t batch, int64_t index, int64_t head,
                         AttentionRow row) {
    const tlf_tensor *q = &args->q;
    int64_t group = q->shape[q->ndim - 2] / args->k.shape[args->k.ndim - 2];
    Query query = {args,
                   attention_sequence(args, batch),
                   batch,
                   index,
                   head,
                   head / group,
                   .dim = q->shape[q->ndim - 1],
                   .v_dim = args->v.shape[args->v.ndim - 1]};
    query.scale = (args->has_scale ? args->scale : 1 / sqrt((double)query.dim)) *
                  scale_of(&args->q_scale, query.kv_head) * scale_of(&args->k_scale, query.kv_head);
    query.v_scale =
        (args->has_v_factor ? args->v_factor : 1) * scale_of(&args->v_scale, query.kv_head);
    load_floats(q->ndim == 3 ? AT(q, query.sequence.q_begin + index, head)
                             : AT(q, batch, index, head),
                q->dtype, 1, query.dim, query.q);

    Range keys = attention_visible(args, query.sequence, index);
    Logit *logits = allocate_zeros((size_t)(keys.end - keys.begin), sizeof *logits);
    double top = -INFINITY, sink = args->sinks.dtype ? GET(&args->sinks, head) : -INFINITY;
    int64_t block = args->key_block ? args->key_block : 128;
    bool listed = true;
    for (int64_t key = keys.begin; key < keys.end; key++) {
        if (args->key_block_indices.dtype && (key == keys.begin || key % block == 0))
            listed = is_listed(&query, key / block);
        logits[key - keys.begin] = listed ? logit_of(&query, key) : (Logit){-INFINITY, 0};
        top = fmax(top, logits[key - keys.begin].value);
    }
    if (top == -INFINITY)
        write_empty_row(row, query.v_dim, sink);
    else
        weigh_values(&query, keys, logits, fmax(top, sink), sink, row);
    free(logits);
}

void merge_reference(const tlf_attention_merge_args *args, int64_t batch, int64_t query,
                     int64_t head, AttentionRow row) {
    int64_t dim = args->out.shape[3];
    double lses[TLF_MAX_MERGE_PARTS], top = -INFINITY, total = 0;
    for (int64_t part = 0; part < args->parts; part++) {
        lses[part] = GET(&args->lses[part], batch, head, query);
        top = fmax(top, lses[part]);
    }
    write_empty_row(row, dim, -INFINITY);
    if (top == -INFINITY)
        return;
    for (int64_t part = 0; part < args->parts; part++)
        total += exp(lses[part] - top);
    *row.lse = top + log(total);
    *row.lse_tolerance = 0x1p-18 + 0x1p-21 * fabs(top);
    for (int64_t part = 0; part < args->parts; part++) {
        double weight = exp(lses[part] - *row.lse);
        for (int64_t d = 0; d < dim && lses[part] != -INFINITY; d++) {
            double term = weight * GET(&args->outs[part], batch, query, head, d);
            row.out[d] += term;
            row.out_tolerance[d] += 2 * *row.lse_tolerance * fabs(term);
        }
    }
    for (int64_t d = 0; d < dim; d++)
        row.out_tolerance[d] += rounding_error(args->out.dtype, row.out[d]);
}
