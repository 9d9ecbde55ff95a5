/* Cases for a layer of experts. */
#include <stdlib.h>

#include "cases/gemm.h"
#include "device.h"

#define MOE_PARAMS(X)                                                                              \
    X(INT, tokens, 64, 0, MAX_SIZE, "tokens")                                                      \
    X(INT, hidden, 2048, 0, MAX_SIZE, "H, the width of a token")                                   \
    X(INT, inner, 768, 0, MAX_SIZE, "I, the width within an expert")                               \
    X(INT, experts, 32, 1, 4096, "the experts that this shard holds")                              \
    X(INT, top_k, 4, 0, 4096, "the slots of a token")                                              \
    X(INT, total_experts, 0, 0, 1 << 20, "the experts of the whole layer; 0 ends with this shard") \
    X(INT, first_expert, 0, 0, 1 << 20, "the first that this shard holds")                         \
    X(ENUM, dtype, HALF_TYPES, "type of the tokens")                                               \
    X(ENUM, out_dtype, OUT_TYPES, "type of the output")                                            \
    PRODUCT_PARAMS(X)                                                                              \
    X(BOOL, no_gate, "the activation takes the up product alone")                                  \
    X(ENUM, bias, OPTIONAL_TYPES, "type of the biases of all the products")                        \
    X(ENUM, global, FP4_GLOBALS, "global scales: each is per expert, both is host times each")     \
    X(BOOL, weights_first, "routing weights multiply the tokens, not the results")                 \
    X(ENUM, weight_dtype, "f32|" HALF_TYPES, "type of the routing weights")                        \
    X(ENUM, id_dtype, "i32|i64", "type of the expert ids")                                         \
    X(BOOL, transposed_slots, "ids and routing weights are column-major")                          \
    X(ENUM, routing, "uniform|zipf|half-to-one",                                                   \
      "zipf: chances of 1 / rank; half-to-one: the shard's first expert gets half of all slots")   \
    X(BOOL, bad_ids, "some ids are out of range, and slots outside the shard have NaN weights")    \
    X(BOOL, repeated_ids, "some tokens name an expert more than once")                             \
    X(BOOL, nan_token, "the middle token holds a NaN")                                             \
    ALIGNMENT_PARAMS(X)

typedef struct {
    MOE_PARAMS(PARAM_FIELD)
} MoeParams;

#define PARAM_OWNER MoeParams
static const Param params[] = {MOE_PARAMS(PARAM_ENTRY){0}};

enum { ROUTING_UNIFORM, ROUTING_ZIPF, ROUTING_HALF };
enum { UP, DOWN, GATE, PRODUCTS };

typedef struct {
    Array *x, *ids, *weights, *out, *biases[PRODUCTS];
    Fp4Matrix matrices[PRODUCTS];
} MoeState;

static int products_of(const MoeParams *p) {
    return p->no_gate ? GATE : PRODUCTS;
}

static int64_t total_of(const MoeParams *p) {
    return max64(p->total_experts, p->first_expert + p->experts);
}

static const char *describe_product(Job *job, int which) {
    static const double globals[] = {[UP] = 0.8, [DOWN] = 0.3, [GATE] = 1.1};
    const MoeParams *p = job->params;
    MoeState *s = job->state;
    Fp4Matrix *x = &s->matrices[which];
    *x = (Fp4Matrix){.is = FORMAT_OF(p, listed_dtype(p->dtype)),
                     .count = p->experts,
                     .rows = which == DOWN ? p->hidden : p->inner,
                     .k = which == DOWN ? p->inner : p->hidden,
                     .layout = LAYOUT_OF(p),
                     .pad = p->pad,
                     .shift = p->shift,
                     .global = p->global,
                     .global_count = p->experts,
                     .global_value = globals[which]};
    s->biases[which] = vector_array(job, "bias", p->bias, p->experts, x->rows, p->pad, p->shift);
    return fp4_describe(job, x, ROLE_INPUT);
}

static Array *slot_array(Job *job, const char *name, int dtype) {
    const MoeParams *p = job->params;
    const char *order = p->transposed_slots ? "10" : NULL;
    tlf_tensor view = view_layout(dtype, order, p->pad, SHAPE(p->tokens, p->top_k));
    return job_array(job, name, ROLE_INPUT, view, p->shift);
}

static const char *describe(Job *job) {
    const MoeParams *p = job->params;
    MoeState *s = job->state;
    int dtype = listed_dtype(p->dtype), out_dtype = p->out_dtype ? (int)p->out_dtype : dtype;
    s->x = job_array(job, "x", ROLE_INPUT,
                     view_layout(dtype, NULL, p->pad, SHAPE(p->tokens, p->hidden)), p->shift);
    s->out = job_array(job, "out", ROLE_OUTPUT,
                       view_layout(out_dtype, NULL, p->out_pad, SHAPE(p->tokens, p->hidden)),
                       p->out_shift);
    s->ids = slot_array(job, "expert_ids", p->id_dtype ? TLF_I64 : TLF_I32);
    s->weights =
        slot_array(job, "expert_weights", p->weight_dtype ? (int)p->weight_dtype : TLF_F32);
    job->without_workspace = RUNS_OR_REFUSES;
    const char *problem = NULL;
    for (int which = 0; which < products_of(p) && !problem; which++)
        problem = describe_product(job, which);
    return problem;
}

/* The arguments point into `matrices`. */
static tlf_moe_args make_args(const Job *job, int set, tlf_matrix matrices[PRODUCTS]) {
    const MoeParams *p = job->params;
    const MoeState *s = job->state;
    for (int which = 0; which < products_of(p); which++)
        matrices[which] = fp4_operand(&s->matrices[which], set);
    return (tlf_moe_args){.struct_size = sizeof(tlf_moe_args),
                          .exec = job->exec,
                          .x = array_tensor(s->x, set),
                          .expert_ids = array_tensor(s->ids, set),
                          .expert_weights = array_tensor(s->weights, set),
                          .out = array_tensor(s->out, set),
                          .gate = p->no_gate ? NULL : &matrices[GATE],
                          .up = &matrices[UP],
                          .down = &matrices[DOWN],
                          .gate_bias = array_tensor(s->biases[GATE], set),
                          .up_bias = array_tensor(s->biases[UP], set),
                          .down_bias = array_tensor(s->biases[DOWN], set),
                          .activation = GATE_OF(p),
                          .precision = (int32_t)p->precision,
                          .weights_first = (int32_t)p->weights_first,
                          .first_expert = p->first_expert,
                          .total_experts = p->total_experts};
}

/* The experts from the most popular on, with the running total of their chances. */
typedef struct {
    int64_t count, *ranked;
    double *totals;
} Router;

static Router make_router(Job *job) {
    const MoeParams *p = job->params;
    Router r = {.count = total_of(p)};
    r.ranked = job_allocate(job, r.count, sizeof *r.ranked);
    r.totals = job_allocate(job, r.count, sizeof *r.totals);
    double total = 0;
    for (int64_t i = 0; i < r.count; i++) {
        r.ranked[i] = i;
        r.totals[i] = total += p->routing == ROUTING_ZIPF ? 1 / (double)(i + 1) : 1;
    }
    rng_shuffle(&job->rng, r.ranked, r.count);
    return r;
}

static int64_t draw_expert(const Router *r, Rng *rng) {
    double point = rng_unit(rng) * r->totals[r->count - 1];
    int64_t low = 0, high = r->count - 1;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (r->totals[middle] > point)
            high = middle;
        else
            low = middle + 1;
    }
    return r->ranked[low];
}

/* A token's experts differ, as a router's do, unless there are too few or the flags say not. */
static double draw_id(Job *job, const Router *r, int64_t token, int64_t choice) {
    enum { ATTEMPTS = 50 };
    const MoeParams *p = job->params;
    const tlf_tensor *ids = &((const MoeState *)job->state)->ids->host;
    Rng *rng = &job->rng;
    double first = (double)p->first_expert, id = 0;
    if (p->bad_ids && rng_chance(rng, 0.25))
        return RNG_PICK(rng, -1, (double)r->count, INT32_MIN, INT32_MAX,
                        p->id_dtype ? first + 0x1p32 : -2, p->id_dtype ? -0x1p63 : first - 1);
    if (p->repeated_ids && choice && rng_chance(rng, 0.4))
        return GET(ids, token, rng_int(rng, 0, choice - 1));
    if (p->routing == ROUTING_HALF && rng_chance(rng, 0.5))
        return first;
    bool taken = true;
    for (int attempt = 0; attempt < ATTEMPTS && taken; attempt++) {
        id = (double)draw_expert(r, rng);
        taken = p->routing == ROUTING_HALF && id == first;
        for (int64_t other = 0; other < choice && !taken; other++)
            taken = GET(ids, token, other) == id;
    }
    return id;
}

/* Other shards' slots, and the weights of experts that get no token, are no work. */
static void fill_slots(Job *job) {
    const MoeParams *p = job->params;
    const MoeState *s = job->state;
    tlf_matrix matrices[PRODUCTS];
    tlf_moe_args args = make_args(job, HOST_SET, matrices);
    Router router = make_router(job);
    bool *used = job_allocate(job, p->experts, sizeof *used);
    for (int64_t slot = 0; slot < p->tokens * p->top_k; slot++) {
        int64_t token = slot / p->top_k, choice = slot % p->top_k;
        SET(&s->ids->host, draw_id(job, &router, token, choice), token, choice);
        int64_t expert = moe_expert_of(&args, token, choice);
        double weight = expert < 0 && p->bad_ids ? NAN : 0.1 + 0.9 * rng_unit(&job->rng);
        SET(&s->weights->host, weight, token, choice);
        if (expert < 0)
            continue;
        job->flops += 2.0 * products_of(p) * (double)p->hidden * (double)p->inner;
        for (int which = 0; which < products_of(p) && !used[expert]; which++)
            job->bytes_read += fp4_bytes_per_matrix(&s->matrices[which]);
        used[expert] = true;
    }
}

/* The first products come out near the clamped gate's limit, whatever H is. */
static void fill(Job *job) {
    const MoeParams *p = job->params;
    const MoeState *s = job->state;
    view_fill_normal(s->x->host, 12 / sqrt((double)max64(p->hidden, 1)), &job->rng);
    if (p->nan_token && p->tokens && p->hidden)
        SET(&s->x->host, NAN, p->tokens / 2, p->hidden - 1);
    for (int which = 0; which < products_of(p); which++) {
        fp4_fill(job, &s->matrices[which], FP4_MODEL);
        if (s->biases[which])
            view_fill_normal(s->biases[which]->host, which == DOWN ? 20 : 2, &job->rng);
    }
    job->bytes_read = 2 * (double)view_elements(&s->x->host);
    job->bytes_written = (double)(view_elements(&s->out->host) * dtype_size(s->out->host.dtype));
    fill_slots(job);
}

/* Widens each estimate to span the other too. */
static void span_both(Estimate *results, const Estimate *others, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        double low = fmin(results[i].value - results[i].error, others[i].value - others[i].error);
        double high = fmax(results[i].value + results[i].error, others[i].value + others[i].error);
        results[i] = (Estimate){(low + high) / 2, (high - low) / 2};
    }
}

/* A layer that reports TLF_FP8 may round in either product, or in both. */
static void expect(Job *job) {
    const MoeParams *p = job->params;
    const MoeState *s = job->state;
    bool rounds = job->precision == TLF_FP8 && p->precision == TLF_FP8;
    int64_t count;
    double cost = job->flops / (double)max64(p->tokens, 1) * (rounds ? 4 : 1);
    const int64_t *tokens = job_sample_rows(job, p->tokens, cost, &count);
    int64_t size = count * p->hidden;
    Estimate *results = allocate_zeros(2 * (size_t)size, sizeof *results);
    tlf_matrix matrices[PRODUCTS];
    tlf_moe_args args = make_args(job, HOST_SET, matrices);
    Arithmetic exact = exact_arithmetic(args.x.dtype), fp8 = {.kind = IN_FP8};
    moe_reference(&args, rounds ? fp8 : exact, rounds ? fp8 : exact, tokens, count, results);
    for (int first = 0; rounds && first < 2; first++) {
        moe_reference(&args, first ? fp8 : exact, first ? exact : fp8, tokens, count,
                      results + size);
        span_both(results, results + size, size);
    }
    expect_estimates(job, s->out, tokens, count, results);
    free(results);
}

static tlf_status derive(Job *job) {
    const MoeState *s = job->state;
    return fp4_prepack(job, s->matrices, PRODUCTS);
}

static tlf_status query(Job *job, tlf_call_info *info) {
    tlf_matrix matrices[PRODUCTS];
    tlf_moe_args args = make_args(job, 0, matrices);
    return tlf_moe_query(&args, info);
}

static tlf_status run(Job *job, int set) {
    tlf_matrix matrices[PRODUCTS];
    tlf_moe_args args = make_args(job, set, matrices);
    return tlf_moe(&args);
}

static void draw_shape(MoeParams *p, Size size, Rng *rng) {
    bool many = size == SIZE_SMALL && rng_chance(rng, 0.2);
    p->tokens = rng_size(rng, (int64_t)RNG_PICK(rng, 4, 20, 100, 400));
    p->hidden = 16 * rng_int(rng, 1, many ? 6 : 24);
    p->inner = 16 * rng_int(rng, 1, many ? 4 : 18);
    p->experts = many ? (int64_t)RNG_PICK(rng, 33, 257, 600, TLF_MAX_GROUPS) : rng_int(rng, 1, 12);
    p->top_k = (int64_t)RNG_PICK(rng, 1, 2, 3, 4, 6, 8, p->tokens > 40 ? 2 : 37);
    if (size == SIZE_WIDE) {
        p->tokens = device.is_gpu ? rng_int(rng, 3000, 5000) : rng_int(rng, 500, 700);
        p->hidden = 16 * rng_int(rng, 40, 70);
        p->top_k = rng_int(rng, 2, 8);
        p->experts = rng_int(rng, 16, 40);
    } else if (size == SIZE_DEEP) {
        p->tokens = rng_size(rng, 24);
        p->top_k = rng_int(rng, 1, 4);
        *(rng_chance(rng, 0.5) ? &p->hidden : &p->inner) = 16 * rng_int(rng, 250, 450);
    }
    p->hidden = fp4_round_k(p->format, p->hidden);
    p->inner = fp4_round_k(p->format, p->inner);
    if (rng_chance(rng, 0.35)) {
        p->first_expert = rng_int(rng, 0, 2 * p->experts);
        p->total_experts = p->first_expert + p->experts + rng_int(rng, 0, p->experts);
    }
}

static void draw(void *values, Size size, Rng *rng) {
    MoeParams *p = values;
    Fp4Format format = fp4_draw_format(rng);
    SET_FORMAT(p, format);
    draw_shape(p, size, rng);
    p->layout = fp4_draw_layout(p->format, rng);
    p->precision = rng_chance(rng, 0.35);
    p->dtype = rng_int(rng, 0, 1);
    p->out_dtype = rng_maybe(rng, 0.4, TLF_F16, TLF_F32);
    p->no_gate = rng_chance(rng, 0.25);
    p->activation = rng_int(rng, TLF_SILU, p->no_gate ? TLF_RELU_SQUARED : TLF_CLAMPED_SILU);
    /* A gated square is a cube, which would overflow fp16. */
    p->dtype |= p->activation == TLF_RELU_SQUARED && !p->no_gate;
    p->bias = rng_maybe(rng, 0.4, TLF_F16, TLF_F32);
    p->global = rng_int(rng, GLOBAL_NONE, GLOBAL_BOTH);
    p->weights_first = rng_chance(rng, 0.25);
    p->weight_dtype = rng_maybe(rng, 0.4, TLF_F16, TLF_BF16);
    p->id_dtype = rng_chance(rng, 0.5);
    p->transposed_slots = rng_chance(rng, 0.15);
    p->routing = rng_int(rng, ROUTING_UNIFORM, ROUTING_HALF);
    p->bad_ids = rng_chance(rng, 0.3);
    p->repeated_ids = rng_chance(rng, 0.3);
    p->nan_token = p->tokens > 2 && rng_chance(rng, 0.2);
    DRAW_ALIGNMENT(p, rng);
}

#define SMALL "--hidden 160 --inner 96 --prepacked 2 "

static const char *const fixed[] = {
    SMALL "--tokens 1 --experts 8 --top-k 8",
    SMALL "--tokens 33 --experts 8 --format mxfp4 --dtype bf16 --activation clamped --bias bf16",
    SMALL "--tokens 300 --experts 4 --format mxfp4 --precision fp8 --nan-token --bad-ids",
    SMALL "--tokens 300 --experts 4 --precision fp8 --top-k 1 --weights-first",
    SMALL "--tokens 40 --experts 8 --no-gate --activation relu2 --format int4 --nan-token",
    SMALL "--tokens 70 --experts 4 --first-expert 8 --total-experts 16 --id-dtype i64 --bad-ids",
    SMALL "--tokens 3 --experts 1 --first-expert 999999 --top-k 1",
    SMALL "--tokens 50 --experts 1 --top-k 5",
    SMALL "--tokens 5 --experts 3 --top-k 0",
    SMALL "--tokens 0 --experts 3",
    "--tokens 700 --hidden 32 --inner 16 --experts 1024 --top-k 8 --prepacked 2 --routing zipf",
    "--tokens 90 --hidden 32 --inner 16 --experts 896 --top-k 16 --prepacked 2",
    /* The most slots that are sorted in passing, and then one more. */
    SMALL "--tokens 512 --experts 6 --first-expert 3 --total-experts 12 --bad-ids --repeated-ids",
    SMALL "--tokens 683 --top-k 3 --experts 6 --first-expert 3 --id-dtype i64 --bad-ids",
    "--tokens 5 --hidden 64 --inner 0 --experts 3 --top-k 2 --bias f32 --prepacked 2",
    "--tokens 5 --hidden 64 --inner 40 --experts 3 --top-k 2",
    NULL,
};

static const ListedCase tiny[] = {
    {SMALL "--tokens 3 --experts 4 --top-k 2 --bad-ids --bias f32", ""},
    {SMALL "--tokens 5 --experts 4 --top-k 3 --format mxfp4 --precision fp8 --weights-first", ""},
    {"--tokens 260 --top-k 8 --hidden 32 --inner 32 --experts 5 --total-experts 40 --no-gate "
     "--format int4 --prepacked 2",
     ""},
    {0},
};

const Operator moe_operator = {
    .name = "moe",
    .summary = "a layer of experts",
    .library_operator = TLF_OP_GEMM,
    .borrows_variants = true,
    .may_round = true,
    .choices_may_clash = true,
    .params = params,
    .shape_params = 5,
    .params_size = sizeof(MoeParams),
    .state_size = sizeof(MoeState),
    .fixed = fixed,
    .tiny = tiny,
    .draw = draw,
    .draw_choice = gemm_draw_choice,
    .needs = product_needs,
    .describe = describe,
    .query = query,
    .fill = fill,
    .expect = expect,
    .derive = derive,
    .run = run,
};
