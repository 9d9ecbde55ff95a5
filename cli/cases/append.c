/* Cases for tlf_kv_append. Every byte of the caches outside the tokens' slots must stay as it was.
 */
#include "cases/cases.h"
#include "reference/reference.h"

#define APPEND_PARAMS(X)                                                                           \
    X(INT, tokens, 1, 0, 1 << 24, "new tokens")                                                    \
    X(INT, heads, 32, 0, 4096, "query heads; 0 leaves q out")                                      \
    X(INT, kv_heads, 8, 1, 4096, "key and value heads")                                            \
    X(INT, dim, 128, 1, 4096, "head dimension")                                                    \
    X(INT, v_dim, -1, -1, 4096, "that of v; -1 is dim, and 0 leaves v out")                        \
    X(ENUM, dtype, HALF_TYPES, "element type")                                                     \
    X(INT, page_size, 16, 0, MAX_SIZE, "slots in a page; 0 is a cache of three dimensions")        \
    X(ENUM, layout, "rows|heads|padded", "the caches' order: slots first, heads first, or gaps")   \
    X(BOOL, fused, "make q, k and v the columns of one buffer")                                    \
    X(ENUM, fp8, "none|both|k|v", "which caches are e4m3")                                         \
    X(REAL, scale, 0, 0, 1e30, "their scale as a number; 0 is none")                               \
    X(ENUM, scales, "none|one|heads", "their scales on the device")                                \
    X(ENUM, norm, "none|both|q|k", "which heads get an RMS norm")                                  \
    X(ENUM, norm_dtype, OUT_TYPES, "the type of its weights")                                      \
    X(REAL, eps, 1e-6, 0, 1e6, "added to its mean square")                                         \
    X(REAL, weight_offset, 0, -1e3, 1e3, "added to its weights")                                   \
    X(INT, rotary, 0, 0, 4096, "elements of a head that turn")                                     \
    X(INT, rotary_start, 0, 0, 4096, "the first of them")                                          \
    X(BOOL, interleaved, "pair neighbours, and not halves")                                        \
    X(ENUM, table_dtype, OUT_TYPES, "the type of cos and sin")                                     \
    X(INT, positions, 2048, 0, MAX_SIZE, "their rows; 0 is one for each token, with no positions") \
    X(ENUM, int64, "none|both|slots|positions", "which indices are int64")                         \
    X(REAL, outside, 0, 0, 1, "the share of slots and positions that are out of range")            \
    X(BOOL, special, "put NaN and infinity in the values")

typedef struct {
    APPEND_PARAMS(PARAM_FIELD)
} AppendParams;

#define PARAM_OWNER AppendParams
static const Param params[] = {APPEND_PARAMS(PARAM_ENTRY){0}};

/* Whether a parameter of the form "none|both|first|second" names that one. */
static bool names(int64_t value, bool second) {
    return value == 1 || value == 2 + second;
}

enum { Q, K, V, PARTS };

typedef struct {
    struct {
        Array *from, *to, *norm, *scales;
    } parts[PARTS];
    Array *slots, *positions, *cos, *sin;
    int64_t page_size, capacity;
} AppendState;

static int64_t heads_of(const AppendParams *p, int part) {
    return part == Q ? p->heads : p->kv_heads;
}

static int64_t dim_of(const AppendParams *p, int part) {
    return part == V && p->v_dim >= 0 ? p->v_dim : p->dim;
}

static int type_or_own(const AppendParams *p, int64_t type) {
    return type ? (int)type : listed_dtype(p->dtype);
}

static void describe_inputs(Job *job) {
    static const char *const labels[] = {"q", "k", "v"};
    const AppendParams *p = job->params;
    AppendState *s = job->state;
    int dtype = listed_dtype(p->dtype);
    int64_t width = p->heads * p->dim + p->kv_heads * (p->dim + dim_of(p, V)), first = 0;
    Array *all =
        p->fused ? job_array(job, "qkv", ROLE_INPUT, DENSE(dtype, p->tokens, width), 0) : 0;
    for (int part = Q; part < PARTS; part++) {
        int64_t heads = heads_of(p, part), dim = dim_of(p, part);
        if (!heads || !dim)
            continue;
        tlf_tensor layout = view_layout(dtype, p->layout == 1 ? "102" : NULL, 8 * (p->layout == 2),
                                        SHAPE(p->tokens, heads, dim));
        Array *from = all ? job_subarray(job, all, 1, first, first + heads * dim)
                          : job_array(job, labels[part], ROLE_INPUT, layout, 0);
        if (all)
            from->host = (tlf_tensor){NULL, dtype, 3, {p->tokens, heads, dim}, {width, dim, 1}};
        s->parts[part].from = from;
        first += heads * dim;
    }
}

static void describe_cache(Job *job, int part) {
    const AppendParams *p = job->params;
    AppendState *s = job->state;
    bool fp8 = names(p->fp8, part == V);
    int64_t dim = dim_of(p, part), pad = 16 * (p->layout == 2);
    tlf_tensor layout =
        view_layout(fp8 ? TLF_E4M3 : listed_dtype(p->dtype), p->layout == 1 ? "0213" : NULL, pad,
                    SHAPE(s->capacity / s->page_size, s->page_size, p->kv_heads,
                          fp8 ? round_up(dim, 16) : dim));
    layout.shape[3] = dim;
    s->parts[part].to = job_array(job, part == K ? "k_cache" : "v_cache", ROLE_OUTPUT, layout, pad);
    s->parts[part].to->squeezed = !p->page_size;
    if (fp8 && p->scales)
        s->parts[part].scales = job_array(job, "scales", ROLE_INPUT,
                                          DENSE(TLF_F32, p->scales == 1 ? 1 : p->kv_heads), 1);
}

static Array *index_array(Job *job, const char *name, bool wide) {
    const AppendParams *p = job->params;
    tlf_tensor layout = DENSE(wide ? TLF_I64 : TLF_I32, p->tokens);
    layout.strides[0] += p->layout == 2;
    return job_array(job, name, ROLE_INPUT, layout, p->layout == 2);
}

static const char *describe(Job *job) {
    const AppendParams *p = job->params;
    AppendState *s = job->state;
    if (!p->heads && p->norm && !names(p->norm, true))
        return "--norm q needs --heads";
    s->page_size = p->page_size ? p->page_size : p->tokens + 3;
    s->capacity = round_up(p->tokens + 3, s->page_size);
    describe_inputs(job);
    if (p->heads)
        s->parts[Q].to = job_array(job, "q_out", ROLE_OUTPUT,
                                   view_layout(listed_dtype(p->dtype), NULL, 16 * (p->layout == 2),
                                               SHAPE(p->tokens, p->heads, p->dim)),
                                   0);
    for (int part = K; part < PARTS && s->parts[part].from; part++)
        describe_cache(job, part);
    for (int part = p->heads ? Q : K; part <= K; part++)
        if (names(p->norm, part == K))
            s->parts[part].norm =
                job_array(job, "norm", ROLE_INPUT, DENSE(type_or_own(p, p->norm_dtype), p->dim), 0);
    s->slots = index_array(job, "slots", names(p->int64, false));
    if (!p->rotary)
        return NULL;
    if (p->rotary % 2)
        return "--rotary must be even";
    int dtype = type_or_own(p, p->table_dtype);
    int64_t rows = p->positions ? p->positions : p->tokens;
    s->cos = job_array(job, "cos", ROLE_INPUT, DENSE(dtype, rows, p->rotary / 2), 0);
    s->sin =
        job_array(job, "sin", ROLE_INPUT,
                  view_layout(dtype, NULL, 8 * (p->layout == 2), SHAPE(rows, p->rotary / 2)), 0);
    s->positions = p->positions ? index_array(job, "positions", names(p->int64, true)) : NULL;
    return NULL;
}

/* `inside`, or by chance an index that is not under `end`. Some would be if cut to 32 bits. */
static void set_index(Job *job, const Array *array, int64_t token, int64_t inside, int64_t end) {
    const AppendParams *p = job->params;
    double far = array->host.dtype == TLF_I64 ? 0x1p32 + (double)inside : INT32_MAX;
    double outside = RNG_PICK(&job->rng, -1, (double)end, far, 2 * (double)inside - far);
    SET(&array->host, rng_chance(&job->rng, p->outside) ? outside : (double)inside, token);
}

static void fill_indices(Job *job) {
    const AppendParams *p = job->params;
    const AppendState *s = job->state;
    int64_t *order = job_allocate(job, s->capacity, sizeof *order);
    for (int64_t i = 0; i < s->capacity; i++)
        order[i] = i;
    rng_shuffle(&job->rng, order, s->capacity);
    for (int64_t token = 0; token < p->tokens; token++) {
        set_index(job, s->slots, token, order[token], s->capacity);
        if (s->positions)
            set_index(job, s->positions, token, rng_int(&job->rng, 0, p->positions - 1),
                      p->positions);
    }
}

static void fill(Job *job) {
    const AppendParams *p = job->params;
    const AppendState *s = job->state;
    for (int part = Q; part < PARTS; part++) {
        const Array *from = s->parts[part].from, *scales = s->parts[part].scales;
        if (!from)
            continue;
        view_fill_normal(from->host, 1, &job->rng);
        if (s->parts[part].norm)
            view_fill_normal(s->parts[part].norm->host, 1, &job->rng);
        for (int64_t i = 0; scales && i < scales->host.shape[0]; i++)
            SET(&scales->host, exp2(-9 * rng_unit(&job->rng)), i);
        for (int64_t token = 0; p->special && token < min64(p->tokens, 2); token++)
            SET(&from->host, token ? NAN : -INFINITY, token, 0,
                rng_int(&job->rng, 0, dim_of(p, part) - 1));
        double values = (double)view_elements(&from->host);
        job->bytes_read += 2 * values;
        job->bytes_written += values * (double)dtype_size(s->parts[part].to->host.dtype);
    }
    for (int64_t row = 0; s->cos && row < s->cos->host.shape[0]; row++)
        for (int64_t pair = 0; pair < p->rotary / 2; pair++) {
            double angle = 2 * M_PI * rng_unit(&job->rng);
            SET(&s->cos->host, cos(angle), row, pair);
            SET(&s->sin->host, sin(angle), row, pair);
        }
    fill_indices(job);
}

static tlf_kv_append_args arguments(const Job *job, int set) {
    const AppendParams *p = job->params;
    const AppendState *s = job->state;
    bool normalises = s->parts[Q].norm || s->parts[K].norm;
    return (tlf_kv_append_args){
        .struct_size = sizeof(tlf_kv_append_args),
        .exec = job->exec,
        .k = array_tensor(s->parts[K].from, set),
        .v = array_tensor(s->parts[V].from, set),
        .k_cache = array_tensor(s->parts[K].to, set),
        .v_cache = array_tensor(s->parts[V].to, set),
        .slots = array_tensor(s->slots, set),
        .k_scale = array_tensor(s->parts[K].scales, set),
        .v_scale = array_tensor(s->parts[V].scales, set),
        .k_factor = names(p->fp8, false) ? (float)p->scale : 0,
        .v_factor = names(p->fp8, true) && s->parts[V].to ? 1.5f * (float)p->scale : 0,
        .q = array_tensor(s->parts[Q].from, set),
        .q_out = array_tensor(s->parts[Q].to, set),
        .q_norm = array_tensor(s->parts[Q].norm, set),
        .k_norm = array_tensor(s->parts[K].norm, set),
        .eps = normalises ? (float)p->eps : 0,
        .weight_offset = normalises ? (float)p->weight_offset : 0,
        .cos = array_tensor(s->cos, set),
        .sin = array_tensor(s->sin, set),
        .positions = array_tensor(s->positions, set),
        .interleaved = (int32_t)p->interleaved,
        .rotary_start = (int32_t)p->rotary_start};
}

/* `rows` holds each token's row of the output, or -1. */
static void expect_part(Job *job, int part, const int64_t *rows) {
    const AppendParams *p = job->params;
    const AppendState *s = job->state;
    tlf_kv_append_args args = arguments(job, HOST_SET);
    const tlf_tensor *from = part == Q ? &args.q : part == K ? &args.k : &args.v;
    int64_t heads = heads_of(p, part), dim = dim_of(p, part), sampled, count = 0;
    int64_t *tokens = job_sample_rows(job, p->tokens, 64 * (double)(heads * dim), &sampled);
    for (int64_t i = 0; i < sampled; i++)
        if (part == Q || rows[tokens[i]] >= 0)
            tokens[count++] = tokens[i];
    Expectation *e = job_expect(job, s->parts[part].to, count * heads, dim);
#pragma omp parallel for if (e->rows * dim > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < e->rows; i++) {
        int64_t token = tokens[i / heads], head = i % heads;
        e->first[i] = ((part == Q ? token : rows[token]) * heads + head) * dim;
        kv_append_reference(&args, from, token, head,
                            (Wanted){e->want + i * dim, e->tolerance + i * dim});
    }
}

static void expect(Job *job) {
    const AppendParams *p = job->params;
    const AppendState *s = job->state;
    int64_t *slots = job_allocate(job, p->tokens, sizeof *slots);
    bool *written = job_allocate(job, s->capacity, sizeof *written);
    for (int64_t token = 0; token < p->tokens; token++) {
        double slot = GET(&s->slots->host, token);
        slots[token] = slot >= 0 && slot < (double)s->capacity ? (int64_t)slot : -1;
        if (slots[token] >= 0)
            written[slots[token]] = true;
    }
    for (int part = Q; part < PARTS; part++) {
        if (!s->parts[part].to)
            continue;
        expect_part(job, part, slots);
        if (part != Q) {
            s->parts[part].to->written = written;
            s->parts[part].to->written_dim = BY_SLOT;
        }
    }
}

static tlf_status run(Job *job, int set) {
    tlf_kv_append_args args = arguments(job, set);
    return tlf_kv_append(&args);
}

static void draw(void *params, Size size, Rng *rng) {
    AppendParams *p = params;
    p->tokens = size == SIZE_WIDE ? rng_int(rng, 600, 900) : rng_size(rng, 20);
    p->heads = rng_maybe(rng, 0.7, 1, 7);
    p->kv_heads = rng_int(rng, 1, 3);
    p->dim = 8 * (size == SIZE_DEEP ? rng_int(rng, 65, 200) : rng_size(rng, 36));
    p->v_dim = rng_chance(rng, 0.6) ? -1 : 8 * rng_maybe(rng, 0.7, 1, 72);
    p->dtype = rng_int(rng, 0, 1);
    p->page_size = (int64_t)RNG_PICK(rng, 0, 1, 3, 16, 64);
    p->layout = rng_int(rng, 0, 2);
    p->fused = rng_chance(rng, 0.5);
    p->fp8 = rng_maybe(rng, 0.5, 1, 3);
    p->scale = p->fp8 ? RNG_PICK(rng, 0, 0.3, 0.004) : 0;
    p->scales = p->fp8 ? rng_int(rng, 0, 2) : 0;
    p->norm = rng_maybe(rng, 0.6, 1, p->heads ? 3 : 1);
    if (p->norm) {
        p->norm_dtype = rng_int(rng, 0, 3);
        p->eps = RNG_PICK(rng, 1e-6, 0.5);
        p->weight_offset = RNG_PICK(rng, 0, 1);
    }
    p->int64 = rng_int(rng, 0, 3);
    p->outside = RNG_PICK(rng, 0, 0.3);
    if (p->dim < 16 || rng_chance(rng, 0.25))
        return;
    p->rotary = 16 * (rng_chance(rng, 0.4) ? p->dim / 16 : rng_int(rng, 1, p->dim / 16));
    p->rotary_start = 16 * rng_maybe(rng, 0.5, 0, (p->dim - p->rotary) / 16);
    p->interleaved = rng_chance(rng, 0.5);
    p->table_dtype = rng_int(rng, 0, 3);
    p->positions = rng_maybe(rng, 0.7, 1, 50);
}

static const char *const fixed[] = {
    "--tokens 0 --rotary 128 --positions 0",
    "--tokens 9 --outside 1 --rotary 128 --positions 5 --int64 both",
    "--tokens 1 --fused --rotary 128 --table-dtype f32 --positions 9 --dtype bf16",
    "--tokens 3 --fused --norm both --rotary 128 --positions 9 --fp8 both --scales heads",
    "--tokens 3 --heads 2 --special --fp8 both --scale 0.001",
    "--tokens 3 --heads 2 --special --norm both --rotary 64 --positions 9",
    "--tokens 5 --heads 3 --kv-heads 1 --dim 576 --v-dim 0 --rotary 64 --rotary-start 512",
    "--tokens 5 --heads 0 --kv-heads 1 --dim 576 --v-dim 0 --page-size 1 --fp8 k --scales one",
    "--tokens 5 --dim 192 --v-dim 128 --rotary 64 --rotary-start 128 --interleaved --positions 0",
    "--tokens 5 --dim 8 --norm both",
    NULL,
};

static const ListedCase tiny[] = {
    {"--tokens 3 --heads 3 --kv-heads 2 --dim 72 --norm both --rotary 32 --outside 0.3", ""},
    {"--tokens 2 --heads 1 --kv-heads 1 --dim 576 --v-dim 8 --fp8 both --scales heads --norm k "
     "--rotary 64 --rotary-start 512 --interleaved --table-dtype f32 --int64 both",
     ""},
    {0},
};

static const Need needs[] = {
    {"--scale", "--fp8"},          {"--scales", "--fp8"},
    {"--norm-dtype", "--norm"},    {"--eps", "--norm"},
    {"--weight-offset", "--norm"}, {"--rotary-start", "--rotary"},
    {"--interleaved", "--rotary"}, {"--table-dtype", "--rotary"},
    {"--positions", "--rotary"},   {0},
};

const Operator append_operator = {
    .name = "append",
    .summary = "appending to a KV cache, after the heads' norm and rotation",
    .library_operator = NO_VARIANTS,
    .params = params,
    .shape_params = 4,
    .params_size = sizeof(AppendParams),
    .state_size = sizeof(AppendState),
    .fixed = fixed,
    .tiny = tiny,
    .draw = draw,
    .needs = needs,
    .describe = describe,
    .fill = fill,
    .expect = expect,
    .run = run,
};
