/* Attention cases: their tensors, the call and its expected result. A packed tensor is described
 * as a batch of one whose first dimension the library does not see. */
#include "cases/attention.h"

#include "reference/reference.h"

#define PARAM_OWNER AttentionParams
static const Param params[] = {ATTENTION_PARAMS(PARAM_ENTRY){0}};

static int64_t kv_heads_of(const AttentionParams *p) {
    return p->kv_heads ? p->kv_heads : p->heads;
}

static int64_t v_dim_of(const AttentionParams *p) {
    return p->v_dim ? p->v_dim : min64(p->dim, MAX_V_DIM);
}

static int q_dtype_of(const AttentionParams *p) {
    return p->dtype == Q_E4M3 ? TLF_E4M3 : listed_dtype(p->dtype);
}

static int kv_dtype_of(const AttentionParams *p) {
    return p->kv_dtype ? TLF_E4M3 : q_dtype_of(p);
}

static int out_dtype_of(const AttentionParams *p) {
    return p->out_dtype ? (int)p->out_dtype : p->dtype == Q_E4M3 ? TLF_BF16 : q_dtype_of(p);
}

static int option_dtype(const AttentionParams *p, int64_t type) {
    return type == TYPE_SAME ? out_dtype_of(p) : type == TYPE_F32 ? TLF_F32 : TLF_BOOL;
}

/* Where each packed sequence starts. Both sides draw from one stream, so equal maximum lengths give
 * self-attention. */
static int64_t *draw_starts(Job *job, Rng rng, int64_t longest, double singles, int64_t *tokens) {
    const AttentionParams *p = job->params;
    int64_t *starts = job_allocate(job, p->batch + 1, sizeof *starts);
    int64_t full = rng_int(&rng, 0, max64(p->batch - 1, 0));
    int64_t empty = p->ragged && p->batch > 1 ? (full + 1 + longest % 2) % p->batch : -1;
    starts[0] = p->ragged && !p->bad_indices ? 3 : 0;
    for (int64_t b = 0; b < p->batch; b++) {
        int64_t length = rng_int(&rng, min64(1, longest), longest);
        if (singles > 0 && rng_chance(&rng, singles))
            length = min64(1, longest);
        starts[b + 1] = starts[b] + (b == full ? longest : b == empty ? 0 : length);
    }
    *tokens = starts[p->batch] + (p->ragged ? 5 : 0);
    return starts;
}

static int64_t declared_length(const AttentionParams *p, int64_t longest) {
    return p->max_seqlen == MAX_SEQLEN_ZERO  ? 0
           : p->max_seqlen == MAX_SEQLEN_CUT ? longest - longest / 3
                                             : longest;
}

static void describe_sequences(Job *job) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    Rng lengths = {rng_next(&job->rng)};
    s->q_tokens = p->seq_q;
    s->k_tokens = p->seq_k;
    if (p->varlen & VARLEN_Q) {
        s->q_starts = draw_starts(job, lengths, p->seq_q, p->decodes, &s->q_tokens);
        s->max_seqlen_q = declared_length(p, p->seq_q);
        s->cu_q = job_array(job, "cu_seqlens_q", ROLE_INPUT, DENSE(TLF_I32, p->batch + 1), 1);
    }
    if (p->varlen & VARLEN_K) {
        s->k_starts = draw_starts(job, lengths, p->seq_k, 0, &s->k_tokens);
        s->max_seqlen_k = declared_length(p, p->seq_k);
        s->cu_k = job_array(job, "cu_seqlens_k", ROLE_INPUT, DENSE(TLF_I32, p->batch + 1), 1);
    }
    if (p->kv_lengths)
        s->kv_lengths = job_array(job, "kv_lengths", ROLE_INPUT, DENSE(TLF_I32, p->batch), 1);
    if (p->page) {
        tlf_tensor table = view_layout(TLF_I32, NULL, p->layout == LAYOUT_PADDED,
                                       SHAPE(p->batch, ceil_div(p->seq_k, p->page)));
        s->block_table = job_array(job, "block_table", ROLE_INPUT, table, 1);
    }
}

/* [outer, tokens, heads, dim] in one of the layouts, with stride 0 along `repeated` if not -1. */
static Array *head_array(Job *job, const char *name, Role role, int64_t layout, int64_t outer,
                         int64_t tokens, int64_t heads, int repeated) {
    const AttentionParams *p = job->params;
    int64_t dim = *name == 'v' || role == ROLE_OUTPUT ? v_dim_of(p) : p->dim;
    int dtype = role == ROLE_OUTPUT ? out_dtype_of(p)
                : *name == 'q'      ? q_dtype_of(p)
                                    : kv_dtype_of(p);
    int64_t shape[] = {outer, tokens, heads, dim}, stored[] = {outer, tokens, heads, dim};
    if (repeated >= 0)
        stored[repeated] = 1;
    int64_t pad = layout == LAYOUT_PADDED || layout == LAYOUT_MIXED ? 16 / dtype_size(dtype) : 0;
    bool heads_first = layout == LAYOUT_HEADS_FIRST || layout == LAYOUT_MIXED;
    tlf_tensor view = view_layout(dtype, heads_first ? "0213" : NULL, pad, 4, stored);
    if (repeated >= 0) {
        view.shape[repeated] = shape[repeated];
        view.strides[repeated] = 0;
    }
    Array *array = job_array(job, name, role, view, pad);
    if (layout == LAYOUT_FAR && outer > 1 && repeated != 0)
        array_spread(array, 1 << 30);
    return array;
}

static void describe_packed_qkv(Job *job, int64_t outer) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    int64_t k_head = p->heads, v_head = k_head + kv_heads_of(p), end = v_head + kv_heads_of(p);
    Array *qkv = head_array(job, "qkv", ROLE_INPUT, LAYOUT_DENSE, outer,
                            max64(s->q_tokens, s->k_tokens), end, -1);
    s->q = job_subarray(job, qkv, 2, 0, k_head);
    s->k = job_subarray(job, qkv, 2, k_head, v_head);
    s->v = job_subarray(job, qkv, 2, v_head, end);
    s->q->host.shape[1] = s->q_tokens;
    s->k->host.shape[1] = s->v->host.shape[1] = s->k_tokens;
}

static void describe_heads(Job *job) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    int64_t q_outer = s->cu_q ? 1 : p->batch, k_outer = s->cu_k ? 1 : p->batch;
    int64_t layout = p->layout == LAYOUT_MIXED ? LAYOUT_DENSE : p->layout;
    if (p->layout == LAYOUT_PACKED) {
        describe_packed_qkv(job, q_outer);
    } else {
        int64_t outer = p->pool   ? p->pool
                        : p->page ? p->batch * ceil_div(p->seq_k, p->page) + 1
                                  : k_outer;
        int64_t tokens = p->page ? p->page : s->k_tokens, heads = kv_heads_of(p);
        int repeated = p->repeat == REPEAT_KV_BATCH ? 0 : p->repeat == REPEAT_KV_HEADS ? 2 : -1;
        s->q = head_array(job, "q", ROLE_INPUT, layout, q_outer, s->q_tokens, p->heads,
                          p->repeat == REPEAT_Q ? (int)(p->seq_q % 3) : -1);
        s->k = head_array(job, "k", ROLE_INPUT, p->layout, outer, tokens, heads, repeated);
        s->v = p->latent ? job_subarray(job, s->k, 3, 0, v_dim_of(p))
                         : head_array(job, "v", ROLE_INPUT, layout, outer, tokens, heads, repeated);
    }
    s->out = head_array(job, "out", ROLE_OUTPUT, layout, q_outer, s->q_tokens, p->heads, -1);
    s->q->squeezed = s->out->squeezed = s->cu_q;
    s->k->squeezed = s->v->squeezed = s->cu_k && !p->page;
    if (p->lse) {
        tlf_tensor lse = view_layout(TLF_F32, NULL, p->layout == LAYOUT_PADDED,
                                     SHAPE(q_outer, p->heads, s->q_tokens));
        s->lse = job_array(job, "lse", ROLE_OUTPUT, lse, p->layout == LAYOUT_PADDED);
        s->lse->squeezed = s->cu_q;
    }
}

static void describe_mask(Job *job) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    int64_t queries = s->max_seqlen_q ? s->max_seqlen_q : s->q_tokens;
    int64_t keys = p->page           ? round_up(p->seq_k, p->page)
                   : s->max_seqlen_k ? s->max_seqlen_k
                                     : s->k_tokens;
    int64_t full[] = {p->batch, p->heads, queries, keys}, shape[4];
    for (int dim = 0; dim < 4; dim++)
        shape[dim] = p->mask_broadcast & 8 >> dim ? 1 : full[dim];
    bool padded = p->mask_layout == MASK_PADDED;
    tlf_tensor view =
        view_layout(option_dtype(p, p->mask), p->mask_layout == MASK_TRANSPOSED ? "0132" : NULL,
                    padded, 4, shape);
    for (int dim = 0; dim < 4 && p->mask_layout == MASK_EXPANDED; dim++) {
        view.strides[dim] = shape[dim] == 1 ? 0 : view.strides[dim];
        view.shape[dim] = full[dim];
    }
    s->mask = job_array(job, "mask", ROLE_INPUT, view, padded);
}

/* Bad indices get room of their own. */
static void describe_lists(Job *job) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    int64_t batch = p->lists == LISTS_SHARED ? 1 : p->batch;
    int64_t heads = p->lists == LISTS_HEADS      ? p->heads
                    : p->lists == LISTS_KV_HEADS ? kv_heads_of(p)
                                                 : 1;
    int64_t blocks = ceil_div(s->max_seqlen_q ? s->max_seqlen_q : s->q_tokens, p->query_block);
    int64_t most =
        (int64_t)ceil(p->density * (double)ceil_div(p->seq_k, p->key_block)) + 2 * p->bad_indices;
    bool padded = p->layout == LAYOUT_PADDED;
    s->indices = job_array(
        job, "key_block_indices", ROLE_INPUT,
        view_layout(TLF_I32, padded ? "0132" : NULL, padded, SHAPE(batch, heads, blocks, most)), 1);
    s->counts = job_array(job, "key_block_counts", ROLE_INPUT,
                          view_layout(TLF_I32, NULL, padded, SHAPE(batch, heads, blocks)), 1);
}

static Array *scale_array(Job *job, const char *name, const Array *operand) {
    const AttentionParams *p = job->params;
    if (operand->host.dtype != TLF_E4M3)
        return NULL;
    bool mixed = p->scales == SCALES_MIXED;
    int64_t kind = mixed ? rng_int(&job->rng, SCALES_NONE, SCALES_KV_HEADS) : p->scales;
    tlf_tensor view = DENSE(TLF_F32, kind == SCALES_ONE ? 1 : kv_heads_of(p));
    view.strides[0] = mixed ? rng_int(&job->rng, 0, 3) : 1;
    return kind ? job_array(job, name, ROLE_INPUT, view, 1) : NULL;
}

static const char *clash_of(const AttentionParams *p) {
    bool one_side_packed = p->varlen == VARLEN_Q || p->varlen == VARLEN_K;
    if (p->layout == LAYOUT_PACKED && (p->page || one_side_packed || p->repeat || p->v_dim))
        return "--layout packed goes with neither --page, --repeat, --v-dim, nor --varlen on one side";
    if (p->layout == LAYOUT_FAR && (p->page || p->batch > 4))
        return "--layout far needs a --batch of at most 4, and no --page";
    if (p->page && p->repeat == REPEAT_KV_BATCH)
        return "--repeat kv-batch does not go with --page";
    if (p->layout == LAYOUT_PACKED && (p->latent || q_dtype_of(p) != kv_dtype_of(p)))
        return "--layout packed needs one type for q, k and v, and no --latent";
    if (p->latent && p->v_dim > p->dim)
        return "--latent needs a --v-dim of at most --dim";
    if (p->pool && (!p->page || p->pool * p->page < p->seq_k))
        return "--pool needs --page, and enough pages for --seq-k";
    if ((p->scales || !isnan(p->v_factor)) && kv_dtype_of(p) != TLF_E4M3)
        return "--scales and --v-factor need --kv-dtype e4m3 or --dtype e4m3";
    if (p->out_dtype && p->dtype != Q_E4M3)
        return "--out-dtype needs --dtype e4m3";
    if (p->mask == TYPE_SAME && p->dtype == Q_E4M3)
        return "--mask same does not go with --dtype e4m3";
    return NULL;
}

static const char *describe(Job *job) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    const char *clash = clash_of(p);
    if (clash)
        return clash;
    job->without_workspace = p->key_block ? RUNS_OR_REFUSES : MUST_RUN;
    describe_sequences(job);
    describe_heads(job);
    s->q_scale = scale_array(job, "q_scale", s->q);
    s->k_scale = scale_array(job, "k_scale", s->k);
    s->v_scale = scale_array(job, "v_scale", s->v);
    if (p->mask)
        describe_mask(job);
    if (p->key_block)
        describe_lists(job);
    if (p->sinks) {
        tlf_tensor sinks = DENSE(option_dtype(p, p->sinks), p->heads);
        s->sinks = job_array(job, "sinks", ROLE_INPUT, sinks, 1);
    }
    return NULL;
}

tlf_attention_args attention_args(const Job *job, int set) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    bool has_window = p->window_left >= 0 || p->window_right >= 0;
    return (tlf_attention_args){
        .struct_size = sizeof(tlf_attention_args),
        .exec = job->exec,
        .q = array_tensor(s->q, set),
        .k = array_tensor(s->k, set),
        .v = array_tensor(s->v, set),
        .out = array_tensor(s->out, set),
        .lse = array_tensor(s->lse, set),
        .has_scale = !isnan(p->scale),
        .scale = isnan(p->scale) ? 0 : (float)p->scale,
        .softcap = (float)p->softcap,
        .causal = (int32_t)p->causal,
        .top_left = (int32_t)p->top_left,
        .has_window = has_window,
        .window_left = has_window ? p->window_left : 0,
        .window_right = has_window ? p->window_right : 0,
        .sinks = array_tensor(s->sinks, set),
        .mask = array_tensor(s->mask, set),
        .kv_lengths = array_tensor(s->kv_lengths, set),
        .block_table = array_tensor(s->block_table, set),
        .cu_seqlens_q = array_tensor(s->cu_q, set),
        .cu_seqlens_k = array_tensor(s->cu_k, set),
        .max_seqlen_q = s->max_seqlen_q,
        .max_seqlen_k = s->max_seqlen_k,
        .zero_unused_rows = (int32_t)p->zero_rows,
        .key_block_indices = array_tensor(s->indices, set),
        .key_block_counts = array_tensor(s->counts, set),
        .query_block = p->key_block ? (int32_t)p->query_block : 0,
        .key_block = (int32_t)p->key_block,
        .q_scale = array_tensor(s->q_scale, set),
        .k_scale = array_tensor(s->k_scale, set),
        .v_scale = array_tensor(s->v_scale, set),
        .has_v_factor = !isnan(p->v_factor),
        .v_factor = isnan(p->v_factor) ? 0 : (float)p->v_factor,
    };
}

static tlf_status query(Job *job, tlf_call_info *info) {
    tlf_attention_args args = attention_args(job, 0);
    return tlf_attention_query(&args, info);
}

static tlf_status run(Job *job, int set) {
    tlf_attention_args args = attention_args(job, set);
    return tlf_attention(&args);
}

static void expect_zero_rows(Job *job, const bool *used) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    int64_t unused = 0, i = 0;
    for (int64_t token = 0; token < s->q_tokens; token++)
        unused += !used[token];
    Expectation *out = job_expect(job, s->out, unused * p->heads, v_dim_of(p));
    Expectation *lse = s->lse ? job_expect(job, s->lse, unused * p->heads, 1) : NULL;
    for (int64_t row = 0; row < s->q_tokens * p->heads; row++) {
        if (used[row / p->heads])
            continue;
        if (lse) {
            lse->first[i] = row % p->heads * s->q_tokens + row / p->heads;
            lse->want[i] = -INFINITY;
        }
        out->first[i++] = row * v_dim_of(p);
    }
}

/* Tokens that belong to no sequence must be zeroed, or else left as they were. */
static void mark_written_tokens(Job *job, const tlf_attention_args *args) {
    const AttentionParams *p = job->params;
    AttentionState *s = job->state;
    bool *written = job_allocate(job, s->q_tokens, sizeof *written);
    for (int64_t b = 0; b < p->batch; b++) {
        Sequence sequence = attention_sequence(args, b);
        for (int64_t i = 0; i < sequence.queries; i++)
            written[sequence.q_begin + i] = true;
    }
    if (p->zero_rows) {
        expect_zero_rows(job, written);
        return;
    }
    s->out->written = written;
    s->out->written_dim = 1;
    if (s->lse) {
        s->lse->written = written;
        s->lse->written_dim = 2;
    }
}

/* Fills row `i` of both expectations. `row` counts the heads of the sequence's queries. */
static void expect_row(const Job *job, const tlf_attention_args *args, int64_t batch, int64_t row,
                       int64_t i, Expectation *out, Expectation *lse) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    int64_t query = row / p->heads, head = row % p->heads, outer = s->cu_q ? 0 : batch;
    int64_t token = attention_sequence(args, batch).q_begin + query;
    double unused[2];
    AttentionRow result = {out->want + i * out->cols, out->tolerance + i * out->cols,
                           lse ? lse->want + i : unused, lse ? lse->tolerance + i : unused + 1};
    attention_reference(args, batch, query, head, result);
    out->first[i] = ((outer * s->q_tokens + token) * p->heads + head) * out->cols;
    if (lse)
        lse->first[i] = (outer * p->heads + head) * s->q_tokens + token;
    if (p->nan_neighbour && batch == 1) {
        for (int64_t d = 0; d < out->cols; d++)
            result.out_tolerance[d] = -1;
        *result.lse_tolerance = -1;
    }
}

static void expect(Job *job) {
    const AttentionParams *p = job->params;
    const AttentionState *s = job->state;
    tlf_attention_args args = attention_args(job, HOST_SET);
    if (s->cu_q)
        mark_written_tokens(job, &args);

    int64_t *first_row = job_allocate(job, p->batch + 1, sizeof *first_row), count;
    for (int64_t b = 0; b < p->batch; b++)
        first_row[b + 1] = first_row[b] + attention_sequence(&args, b).queries * p->heads;
    int64_t total = first_row[p->batch];
    /* Finding a key and taking its exponential cost about as much as 64 more dimensions. */
    double row_cost = job->flops / (double)max64(total, 1) * (1 + 64.0 / (double)p->dim);
    const int64_t *rows = job_sample_rows(job, total, row_cost, &count);
    int64_t *batches = job_allocate(job, count, sizeof *batches);
    for (int64_t i = 0, b = 0; i < count; batches[i++] = b) {
        while (rows[i] >= first_row[b + 1])
            b++;
    }

    Expectation *out = job_expect(job, s->out, count, v_dim_of(p));
    Expectation *lse = s->lse ? job_expect(job, s->lse, count, 1) : NULL;
#pragma omp parallel for schedule(dynamic, 2)
    for (int64_t i = 0; i < count; i++)
        expect_row(job, &args, batches[i], rows[i] - first_row[batches[i]], i, out, lse);
}

static const Need needs[] = {
    {"--query-block", "--key-block"},
    {"--density", "--key-block"},
    {"--lists", "--key-block"},
    {"--mask-blocks", "--mask"},
    {"--decodes", "--varlen"},
    {"--odd-scales", "--scales"},
    {0},
};

const Operator attention_operator = {
    .name = "attention",
    .summary = "fused attention",
    .library_operator = TLF_OP_ATTENTION,
    .params = params,
    .shape_params = 5,
    .params_size = sizeof(AttentionParams),
    .state_size = sizeof(AttentionState),
    .fixed = attention_fixed,
    .needs_hopper = attention_needs_hopper,
    .tiny = attention_tiny,
    .draw = attention_draw,
    .draw_choice = attention_draw_choice,
    .needs = needs,
    .describe = describe,
    .query = query,
    .fill = attention_fill,
    .expect = expect,
    .run = run,
};
