/* The contents of an attention case: lengths and page tables first, then q, k and v, then NaN in
 * every key and value that the call has no business using. */
#include "cases/attention.h"
#include "reference/reference.h"

static void fill_starts(const Job *job, const Array *cu, const int64_t *starts) {
    const AttentionParams *p = job->params;
    for (int64_t b = 0; b <= p->batch; b++)
        SET(&cu->host, (double)starts[b], b);
    if (p->bad_indices) {
        SET(&cu->host, -7, 0);
        SET(&cu->host, 1 << 30, p->batch);
    }
}

static void fill_kv_lengths(Job *job, const tlf_tensor *lengths) {
    const AttentionParams *p = job->params;
    for (int64_t b = 0; b < p->batch; b++) {
        double length = (double)p->seq_k;
        if (p->kv_lengths == LENGTHS_RANDOM)
            length = rng_chance(&job->rng, 0.1) ? 0 : (double)rng_int(&job->rng, 0, p->seq_k);
        if (p->kv_lengths == LENGTHS_SKEWED && b != p->batch / 2)
            length = floor(pow(length, 0.3 + 0.6 * rng_unit(&job->rng)));
        if (p->bad_indices && b % 2 == 0)
            length = RNG_PICK(&job->rng, -1, INT32_MIN, INT32_MAX, (double)p->seq_k + 1);
        SET(lengths, length, b);
    }
}

static void fill_block_table(Job *job, const tlf_tensor *table, int64_t pages) {
    const AttentionParams *p = job->params;
    int64_t *order = job_allocate(job, pages, sizeof *order);
    for (int64_t page = 0; page < pages; page++)
        order[page] = page;
    for (int64_t i = 0, next = 0; i < view_elements(table); i++) {
        if (i == 0 || (p->pool && i % table->shape[1] == 0)) {
            rng_shuffle(&job->rng, order, pages);
            next = 0;
        }
        double page = (double)order[next++];
        if (p->bad_indices && rng_chance(&job->rng, 0.25))
            page = RNG_PICK(&job->rng, -1, (double)pages, 1 << 28, INT32_MAX, INT32_MIN);
        SET(table, page, i / table->shape[1], i % table->shape[1]);
    }
}

/* Logits that grow along the keys of one sequence and fall along the next, so that the running
 * maximum keeps moving whichever way a kernel walks. */
static void make_logits_rise(const AttentionParams *p, const AttentionState *s) {
    view_fill_value(view_slice(s->q->host, 3, 0, 1), sqrt((double)p->dim));
    const tlf_tensor *k = &s->k->host;
    for (int64_t outer = 0; outer < k->shape[0]; outer++) {
        for (int64_t token = 0; token < k->shape[1]; token++) {
            double slope = (outer + p->seq_k) % 2 ? 0.05 : -0.05;
            for (int64_t head = 0; head < k->shape[2]; head++)
                SET(k, slope * (double)token, outer, token, head);
        }
    }
}

/* The first column of k lifts one key of each sequence to the weight of all its others. */
static void plant_needles(Job *job) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    const tlf_tensor *k = &s->k->host;
    tlf_attention_args args = attention_args(job, HOST_SET);
    view_fill_value(view_slice(s->q->host, 3, 0, 1), 8);
    view_fill_value(view_slice(*k, 3, 0, 1), 0);
    for (int64_t b = 0; b < p->batch; b++) {
        Sequence sequence = attention_sequence(&args, b);
        if (!sequence.keys)
            continue;
        int64_t row = sequence.k_begin + rng_int(&job->rng, 0, sequence.keys - 1);
        int64_t outer = p->page   ? (int64_t)GET(&args.block_table, b, row / p->page)
                        : s->cu_k ? 0
                                  : b;
        double logit = log((double)sequence.keys) + 0.5;
        for (int64_t head = 0; head < k->shape[2] && outer >= 0 && outer < k->shape[0]; head++)
            SET(k, logit * sqrt((double)p->dim) / 8, outer, p->page ? row % p->page : row, head);
    }
}

static void fill_scales(Job *job, const tlf_tensor *scales, double typical) {
    static const double factors[] = {[ODD_NONE] = 1, [ODD_NEGATIVE] = -1, [ODD_TINY] = 1e-20};
    const AttentionParams *p = job->params;
    for (int64_t i = 0; i < scales->shape[0]; i++) {
        double scale = typical * (0.6 + 0.8 * rng_unit(&job->rng));
        SET(scales, scale * (rng_chance(&job->rng, 0.5) ? factors[p->odd_scales] : 1), i);
    }
}

/* Plain data that has scales is stored as a quantiser would, high in e4m3's range. */
static void fill_operand(Job *job, const Array *operand, const Array *scales, double deviation) {
    const AttentionParams *p = job->params;
    int dtype = operand->host.dtype;
    double gain = scales && p->data == LOGITS_NORMAL ? 100 : 1;
    Palette palette;
    palette_normal(&palette, dtype, 0, gain * deviation);
    for (int i = 0; p->data == LOGITS_OUTLIERS && i < 8; i++)
        palette.bits[i] = encode(dtype, 30 * normal_sample(i));
    view_fill(operand->host, &palette, &job->rng);
    if (scales)
        fill_scales(job, &scales->host, 1 / gain);
}

static void fill_qkv(Job *job) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    double deviation = p->data == LOGITS_LARGE ? 12 : 1;
    fill_operand(job, s->v, s->v_scale, 1); /* first, as k may hold it */
    fill_operand(job, s->q, s->q_scale, p->q_gain * deviation);
    fill_operand(job, s->k, s->k_scale, deviation);
    if (p->data == LOGITS_NEEDLE)
        plant_needles(job);
    if (p->data == LOGITS_NEGATIVE) {
        view_fill_value(view_slice(s->q->host, 3, 0, 1), 16);
        view_fill_value(view_slice(s->k->host, 3, 0, 1), -20 * sqrt((double)p->dim));
    }
    if (p->data == LOGITS_RISING)
        make_logits_rise(p, s);
}

/* Lists are shuffled. One in eight is shorter than its room, and past its count lie good indices.
 */
static void fill_lists(Job *job, const tlf_tensor *indices, const tlf_tensor *counts) {
    const AttentionParams *p = job->params;
    int64_t blocks = ceil_div(p->seq_k, p->key_block), most = indices->shape[3],
            at[TLF_MAX_DIMS] = {0};
    int64_t *order = job_allocate(job, blocks + 1, sizeof *order);
    for (int64_t block = 0; block < blocks; block++)
        order[block] = block;
    for (int64_t list = 0; list < view_elements(counts); list++) {
        view_unravel(counts, list, at);
        rng_shuffle(&job->rng, order, blocks);
        double count = (double)(rng_chance(&job->rng, 0.125) ? rng_int(&job->rng, 0, most) : most);
        if (p->bad_indices && rng_chance(&job->rng, 0.2))
            count = RNG_PICK(&job->rng, -1, INT32_MIN, INT32_MAX, (double)most + 1);
        SET(counts, count, at[0], at[1], at[2]);
        for (int64_t i = 0; i < most; i++) {
            double index = (double)order[i % max64(blocks, 1)];
            if (p->bad_indices && rng_chance(&job->rng, 0.25))
                index = RNG_PICK(&job->rng, -1, (double)blocks, 1 << 25, INT32_MAX, INT32_MIN,
                                 (double)order[0]);
            SET(indices, index, at[0], at[1], at[2], i);
        }
    }
}

/* Two runs in three of some queries by some keys are left all hidden or all shown. */
static void flatten_runs(Job *job, tlf_tensor mask, double hidden) {
    for (int64_t query = 0, height; query < mask.shape[2]; query += height) {
        height = mask.strides[2] ? rng_int(&job->rng, 100, 400) : mask.shape[2];
        tlf_tensor rows = view_slice(mask, 2, query, min64(query + height, mask.shape[2]));
        for (int64_t key = 0, width; key < mask.shape[3]; key += width) {
            width = rng_int(&job->rng, 100, 400);
            if (rng_chance(&job->rng, 2.0 / 3))
                view_fill_value(view_slice(rows, 3, key, min64(key + width, mask.shape[3])),
                                rng_chance(&job->rng, 0.5) ? hidden : mask.dtype == TLF_BOOL);
        }
    }
}

static void fill_mask(Job *job, tlf_tensor mask) {
    const AttentionParams *p = job->params;
    bool boolean = mask.dtype == TLF_BOOL;
    double hidden = boolean ? 0 : -INFINITY;
    /* Frameworks often hide a key with the lowest finite number instead. */
    double faint = boolean || p->data != LOGITS_NEGATIVE ? hidden : -largest_finite(mask.dtype);
    Palette palette;
    for (int i = 0; i < PALETTE_SIZE; i++) {
        double shown = boolean ? (i % 2 ? 1 : 1 + i % 255) : normal_sample(i);
        palette.bits[i] = encode(mask.dtype, i < PALETTE_SIZE / 4 ? faint : shown);
    }
    view_fill(mask, &palette, &job->rng);
    if (p->mask_blocks)
        flatten_runs(job, mask, hidden);
    if (mask.shape[2] > 1 && mask.strides[2]) {
        int64_t row = rng_int(&job->rng, 0, min64(mask.shape[2], max64(p->seq_q, 1)) - 1);
        view_fill_value(view_slice(mask, 2, row, row + 1), hidden);
    }
}

/* Counts the keys in use in each row of k's first dimension, or marks packed tokens one by one. */
static void mark_used_keys(const Job *job, const tlf_attention_args *args, int64_t *used) {
    const AttentionParams *p = job->params;
    for (int64_t b = 0; b < p->batch; b++) {
        Sequence sequence = attention_sequence(args, b);
        if (p->nan_neighbour && b == 1)
            continue;
        if (p->page) {
            for (int64_t key = 0; key < sequence.keys; key += p->page) {
                int64_t page = (int64_t)GET(&args->block_table, b, key / p->page);
                if (page >= 0 && page < args->k.shape[0])
                    used[page] = max64(used[page], min64(p->page, sequence.keys - key));
            }
        } else if (args->cu_seqlens_k.dtype) {
            for (int64_t key = 0; key < sequence.keys; key++)
                used[sequence.k_begin + key] = args->k.shape[1];
        } else {
            used[b] = sequence.keys;
        }
    }
}

static void plant_nan(Job *job, const tlf_attention_args *args) {
    if (args->k.strides[0] == 0)
        return;
    int64_t *used = job_allocate(job, args->k.shape[0], sizeof *used), room = args->k.shape[1];
    mark_used_keys(job, args, used);
    for (int64_t i = 0; i < args->k.shape[0]; i++) {
        if (used[i] == room)
            continue;
        view_fill_bytes(view_slice(view_select(args->k, i), 0, used[i], room), NAN_BYTE);
        view_fill_bytes(view_slice(view_select(args->v, i), 0, used[i], room), NAN_BYTE);
    }
}

/* Only what causal, window, lengths and the density leave visible counts, whatever a mask hides. */
static void count_work(Job *job, const tlf_attention_args *args) {
    const AttentionParams *p = job->params;
    double pairs = 0, queries = 0, keys = 0;
    for (int64_t b = 0; b < p->batch; b++) {
        Sequence sequence = attention_sequence(args, b);
        Range seen = {sequence.keys, 0};
        for (int64_t i = 0; i < sequence.queries; i++) {
            Range visible = attention_visible(args, sequence, i);
            pairs += (double)(visible.end - visible.begin);
            seen = (Range){min64(seen.begin, visible.begin), max64(seen.end, visible.end)};
        }
        queries += (double)sequence.queries;
        keys += (double)max64(min64(seen.end, sequence.keys) - seen.begin, 0);
    }
    double heads = (double)p->heads, kv_heads = (double)args->k.shape[args->k.ndim - 2];
    double dim = (double)p->dim, v_dim = (double)args->v.shape[args->v.ndim - 1];
    double q_bytes = dim * (double)dtype_size(args->q.dtype);
    double kv_bytes = (p->latent ? dim : dim + v_dim) * (double)dtype_size(args->k.dtype);
    job->flops = 2 * pairs * heads * (dim + v_dim) * (p->key_block ? p->density : 1);
    job->bytes_read = queries * heads * q_bytes + keys * kv_heads * kv_bytes +
                      (double)view_span_bytes(&args->mask);
    job->bytes_written = queries * heads * (2 * v_dim + 4 * (double)p->lse);
}

void attention_fill(Job *job) {
    const AttentionState *s = job->state;
    if (s->cu_q)
        fill_starts(job, s->cu_q, s->q_starts);
    if (s->cu_k)
        fill_starts(job, s->cu_k, s->k_starts);
    if (s->kv_lengths)
        fill_kv_lengths(job, &s->kv_lengths->host);
    if (s->block_table)
        fill_block_table(job, &s->block_table->host, s->k->host.shape[0]);
    if (s->mask)
        fill_mask(job, s->mask->host);
    if (s->indices)
        fill_lists(job, &s->indices->host, &s->counts->host);
    if (s->sinks)
        view_fill_normal(s->sinks->host, 3, &job->rng);
    if (s->q->parent) /* q, k and v may be shorter than the tensor that holds them */
        view_fill_bytes(s->q->parent->host, NAN_BYTE);
    fill_qkv(job);
    tlf_attention_args args = attention_args(job, HOST_SET);
    plant_nan(job, &args);
    count_work(job, &args);
}
