/* Cases for tlf_attention_merge. Some rows of each part saw no key: their lse is -inf, and their
 * output is NaN, which must be ignored. */
#include "cases/cases.h"
#include "reference/reference.h"

#define MERGE_PARAMS(X)                                                                            \
    X(INT, parts, 2, 1, TLF_MAX_MERGE_PARTS, "partial results")                                    \
    X(INT, batch, 1, 0, MAX_SIZE, "sequences; 0 is the packed form")                               \
    X(INT, seq_q, 512, 0, MAX_SIZE, "queries")                                                     \
    X(INT, heads, 8, 1, MAX_SIZE, "heads")                                                         \
    X(INT, dim, 64, 1, 4096, "head dimension")                                                     \
    X(ENUM, dtype, HALF_TYPES, "element type")                                                     \
    X(BOOL, lse, "also ask for the joint log-sum-exp")                                             \
    X(BOOL, strided, "give every other tensor a padded, heads-first layout")                       \
    X(REAL, lse_mean, 0, -1e6, 1e6, "the centre of the parts' log-sum-exps")                       \
    X(REAL, empty, 0, 0, 1, "the share of rows that saw no key")

typedef struct {
    MERGE_PARAMS(PARAM_FIELD)
} MergeParams;

#define PARAM_OWNER MergeParams
static const Param params[] = {MERGE_PARAMS(PARAM_ENTRY){0}};

typedef struct {
    Array *out, *lse;
} Result;

typedef struct {
    Result parts[TLF_MAX_MERGE_PARTS], joint;
} MergeState;

static Result describe_result(Job *job, Role role, bool strided, bool with_lse) {
    const MergeParams *p = job->params;
    int64_t batch = max64(p->batch, 1);
    tlf_tensor out = view_layout(listed_dtype(p->dtype), strided ? "0213" : NULL, 8 * strided,
                                 SHAPE(batch, p->seq_q, p->heads, p->dim));
    tlf_tensor lse = view_layout(TLF_F32, NULL, strided, SHAPE(batch, p->heads, p->seq_q));
    Result result = {job_array(job, "out", role, out, 8 * strided),
                     with_lse ? job_array(job, "lse", role, lse, strided) : NULL};
    result.out->squeezed = !p->batch;
    if (result.lse)
        result.lse->squeezed = !p->batch;
    return result;
}

static const char *describe(Job *job) {
    const MergeParams *p = job->params;
    MergeState *s = job->state;
    for (int part = 0; part < p->parts; part++)
        s->parts[part] = describe_result(job, ROLE_INPUT, p->strided && part % 2, true);
    s->joint = describe_result(job, ROLE_OUTPUT, p->strided, p->lse);
    return NULL;
}

static void fill(Job *job) {
    const MergeParams *p = job->params;
    const MergeState *s = job->state;
    int64_t rows = max64(p->batch, 1) * p->heads * p->seq_q, index[TLF_MAX_DIMS];
    Palette values, lses;
    palette_normal(&values, listed_dtype(p->dtype), 0, 1);
    palette_normal(&lses, TLF_F32, p->lse_mean, 3);
    for (const Result *part = s->parts; part < s->parts + p->parts; part++) {
        view_fill(part->out->host, &values, &job->rng);
        view_fill(part->lse->host, &lses, &job->rng);
        for (int64_t row = 0; row < rows && p->empty > 0; row++) {
            if (!rng_chance(&job->rng, p->empty))
                continue;
            view_unravel(&part->lse->host, row, index);
            SET(&part->lse->host, -INFINITY, index[0], index[1], index[2]);
            for (int64_t d = 0; d < p->dim; d++)
                SET(&part->out->host, NAN, index[0], index[2], index[1], d);
        }
    }
    job->bytes_read = (double)p->parts * (double)rows * (double)(2 * p->dim + 4);
    job->bytes_written = (double)rows * (double)(2 * p->dim + 4 * p->lse);
}

static void expect(Job *job) {
    const MergeParams *p = job->params;
    const MergeState *s = job->state;
    tlf_tensor outs[TLF_MAX_MERGE_PARTS], lses[TLF_MAX_MERGE_PARTS];
    for (int part = 0; part < p->parts; part++) {
        outs[part] = s->parts[part].out->host;
        lses[part] = s->parts[part].lse->host;
    }
    tlf_attention_merge_args args = {
        .parts = p->parts, .outs = outs, .lses = lses, .out = s->joint.out->host};

    int64_t count, total = view_elements(&lses[0]);
    const int64_t *rows = job_sample_rows(job, total, 32.0 * (double)(p->parts * p->dim), &count);
    Expectation *out = job_expect(job, s->joint.out, count, p->dim);
    Expectation *lse = p->lse ? job_expect(job, s->joint.lse, count, 1) : NULL;
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++) {
        int64_t index[TLF_MAX_DIMS];
        view_unravel(&lses[0], rows[i], index);
        double unused[2];
        AttentionRow row = {out->want + i * p->dim, out->tolerance + i * p->dim,
                            lse ? lse->want + i : unused, lse ? lse->tolerance + i : unused + 1};
        merge_reference(&args, index[0], index[2], index[1], row);
        out->first[i] = ((index[0] * p->seq_q + index[2]) * p->heads + index[1]) * p->dim;
        if (lse)
            lse->first[i] = rows[i];
    }
}

static tlf_status run(Job *job, int set) {
    const MergeParams *p = job->params;
    const MergeState *s = job->state;
    tlf_tensor outs[TLF_MAX_MERGE_PARTS], lses[TLF_MAX_MERGE_PARTS];
    for (int part = 0; part < p->parts; part++) {
        outs[part] = array_tensor(s->parts[part].out, set);
        lses[part] = array_tensor(s->parts[part].lse, set);
    }
    tlf_attention_merge_args args = {.struct_size = sizeof args,
                                     .exec = job->exec,
                                     .parts = p->parts,
                                     .outs = outs,
                                     .lses = lses,
                                     .out = array_tensor(s->joint.out, set),
                                     .lse = array_tensor(s->joint.lse, set)};
    return tlf_attention_merge(&args);
}

static void draw(void *params, Size size, Rng *rng) {
    MergeParams *p = params;
    p->parts = size == SIZE_DEEP ? TLF_MAX_MERGE_PARTS : rng_int(rng, 1, 5);
    p->batch = rng_int(rng, 0, 3);
    p->seq_q = size == SIZE_WIDE ? rng_int(rng, 1000, 1500) : rng_size(rng, 70);
    p->heads = rng_int(rng, 1, 6);
    p->dim = 8 * rng_int(rng, 1, 64);
    p->dtype = rng_int(rng, 0, 1);
    p->lse = rng_chance(rng, 0.6);
    p->strided = rng_chance(rng, 0.4);
    p->lse_mean = RNG_PICK(rng, 0, 0, 500, -500);
    p->empty = RNG_PICK(rng, 0, 0.1, 0.5);
}

static const char *const fixed[] = {
    "--parts 3 --seq-q 5 --empty 1 --lse",
    "--parts 2 --seq-q 0 --lse",
    NULL,
};

static const ListedCase tiny[] = {
    {"--parts 3 --seq-q 5 --heads 2 --dim 72 --lse --empty 0.3", ""},
    {"--parts 32 --batch 0 --seq-q 3 --heads 1 --dim 512 --dtype bf16 --strided", ""},
    {0},
};

const Operator merge_operator = {
    .name = "merge",
    .summary = "joining attention results over disjoint keys",
    .library_operator = NO_VARIANTS,
    .params = params,
    .shape_params = 5,
    .params_size = sizeof(MergeParams),
    .state_size = sizeof(MergeState),
    .fixed = fixed,
    .tiny = tiny,
    .draw = draw,
    .describe = describe,
    .fill = fill,
    .expect = expect,
    .run = run,
};
