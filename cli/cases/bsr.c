/* Cases for the block-sparse products. Each input set has plans of its own. */
#include "cases/bsr_pattern.h"
#include "cases/cases.h"
#include "device.h"
#include "reference/reference.h"

#define BSR_PARAMS(X)                                                                              \
    X(INT, m, 2048, 0, MAX_SIZE, "rows of the sparse matrix")                                      \
    X(INT, n, 2048, 0, MAX_SIZE, "columns of the other, b")                                        \
    X(INT, k, 2048, 0, MAX_SIZE, "columns of the sparse matrix")                                   \
    X(INT, block, 128, 1, 1 << 16, "block height")                                                 \
    X(REAL, sparsity, 0.78, 0, 1, "the share of blocks that are absent")                           \
    X(INT, block_width, 0, 0, 1 << 16, "block width; 0 is the height")                             \
    X(INT, b_block, 0, 0, 1 << 16, "makes b block-sparse too, with this block height")             \
    X(INT, b_block_width, 0, 0, 1 << 16, "b's block width; 0 is its height")                       \
    X(REAL, b_sparsity, 0.78, 0, 1, "the share of b's blocks that are absent")                     \
    X(ENUM, pattern, "equal|random|power|2-0-2",                                                   \
      "block rows' lengths; 2-0-2 gives every row those columns")                                  \
    X(BOOL, shuffle, "leave each row's columns unsorted")                                          \
    X(BOOL, duplicates, "store some blocks twice")                                                 \
    X(BOOL, empty_rows, "leave every third block row empty")                                       \
    X(ENUM, dtype, HALF_TYPES, "element type")                                                     \
    X(ENUM, out_dtype, OUT_TYPES, "type of the output")                                            \
    X(ENUM, index, "i32|i64", "type of the indices")                                               \
    X(ENUM, values_order, "row|col", "whether each block is row- or column-major")                 \
    X(ENUM, b_order, "row|col", "likewise for a dense b")                                          \
    X(ENUM, out_order, "row|col", "likewise for the output")                                       \
    X(BOOL, update, "plan with NaN values, then replace them")                                     \
    X(BOOL, destroy, "check on a GPU that destroying the plans waits for a launch")                \
    X(BOOL, no_merge, "forbid the plan to merge blocks")                                           \
    X(INT, typical_n, 0, 0, MAX_SIZE, "the n that the plan is told to expect; 0 is none")          \
    X(ENUM, fault, "none|column|offsets", "an index that planning must refuse")                    \
    ALIGNMENT_PARAMS(X)

typedef struct {
    BSR_PARAMS(PARAM_FIELD)
} BsrParams;

#define PARAM_OWNER BsrParams
static const Param params[] = {BSR_PARAMS(PARAM_ENTRY){0}};

enum { FAULT_NONE, FAULT_COLUMN, FAULT_OFFSETS };

typedef struct {
    BsrPattern pattern;
    Array *values, *stale_values;
} Sparse;

/* The last two are for a block-sparse b. */
typedef struct {
    tlf_bsr *a, *b;
    tlf_bsr_product *product;
} Plans;

typedef struct {
    Sparse a, sparse_b;
    Array *b; /* dense: for the reference alone, if the library gets sparse_b */
    Array *out;
    Plans *plans; /* one per set */
} BsrState;

static const char *plant_fault(Job *job, const BsrPattern *a) {
    const BsrParams *p = job->params;
    if (a->blocks < 4 || a->block_rows < 3)
        return "--fault needs at least 3 block rows and 4 blocks";
    if (p->fault == FAULT_COLUMN) {
        SET(&a->col_indices, (double)a->block_cols, 3);
        job->refusal = "col_indices[3]";
    } else {
        SET(&a->row_offsets, GET(&a->row_offsets, 1) - 1, 2);
        job->refusal = "row_offsets[2]";
    }
    return NULL;
}

static const char *describe_sparse(Job *job, BsrPattern shape, Sparse *m) {
    const BsrParams *p = job->params;
    shape.width = shape.width ? shape.width : shape.height;
    shape.kind = p->pattern;
    shape.shuffle = p->shuffle;
    shape.duplicates = p->duplicates;
    shape.empty_rows = p->empty_rows;
    shape.index_dtype = p->index ? TLF_I64 : TLF_I32;
    const char *problem = pattern_draw(job, &shape);
    m->pattern = shape;
    tlf_tensor values = view_layout(listed_dtype(p->dtype), p->values_order ? "021" : NULL, p->pad,
                                    SHAPE(shape.blocks, shape.height, shape.width));
    m->values = job_array(job, "values", ROLE_SOURCE, values, p->shift);
    if (p->update)
        m->stale_values = job_array(job, "values", ROLE_SOURCE, values, 0);
    return problem;
}

static const char *describe(Job *job) {
    const BsrParams *p = job->params;
    BsrState *s = job->state;
    BsrPattern a = {p->m, p->k, p->block, p->block_width, .sparsity = p->sparsity};
    BsrPattern b = {p->k, p->n, p->b_block, p->b_block_width, .sparsity = p->b_sparsity};
    const char *problem = describe_sparse(job, a, &s->a);
    if (!problem && p->b_block)
        problem = describe_sparse(job, b, &s->sparse_b);
    if (problem)
        return problem;

    int dtype = listed_dtype(p->dtype), out_dtype = p->out_dtype ? (int)p->out_dtype : dtype;
    tlf_tensor dense = view_layout(dtype, p->b_order ? "10" : NULL, p->pad, SHAPE(p->k, p->n));
    tlf_tensor out =
        view_layout(out_dtype, p->out_order ? "10" : NULL, p->out_pad, SHAPE(p->m, p->n));
    s->b = job_array(job, "b", p->b_block ? ROLE_HOST : ROLE_INPUT, dense, p->shift);
    s->out = job_array(job, "out", ROLE_OUTPUT, out, p->out_shift);

    /* The first release read such a b in place, with no workspace. */
    bool in_place = !p->b_block && ((p->b_order ? p->k : p->n) | p->pad | p->shift) % 8 == 0;
    job->without_workspace = in_place ? MUST_RUN : RUNS_OR_REFUSES;
    job->closes_early = p->destroy;
    return p->fault ? plant_fault(job, &s->a.pattern) : NULL;
}

/* Where blocks overhang the matrix, they hold NaN. */
static const BsrBlock *fill_sparse(Job *job, const Sparse *m) {
    const BsrPattern *p = &m->pattern;
    int dtype = m->values->host.dtype;
    Palette palette;
    palette_normal(&palette, dtype, 0, 1);
    /* A plan may add duplicates in the 16-bit type. Coarse values keep those sums exact. */
    for (int i = 0; (p->duplicates || p->kind == PATTERN_2_0_2) && i < PALETTE_SIZE; i++)
        palette.bits[i] = encode(dtype, round(16 * normal_sample(i)) / 16);
    view_fill(m->values->host, &palette, &job->rng);
    if (m->stale_values)
        view_fill_bytes(m->stale_values->host, NAN_BYTE);
    const BsrBlock *blocks = pattern_blocks(job, p);
    for (int64_t i = 0; i < p->blocks; i++) {
        tlf_tensor values = view_select(m->values->host, i);
        if (blocks[i].height < p->height)
            view_fill_bytes(view_slice(values, 0, blocks[i].height, p->height), NAN_BYTE);
        if (blocks[i].width < p->width)
            view_fill_bytes(view_slice(values, 1, blocks[i].width, p->width), NAN_BYTE);
    }
    return blocks;
}

/* Fills b in its dense form, and counts the elements that it stores in each row. */
static void fill_b(Job *job, int64_t *stored) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    const tlf_tensor *b = &s->b->host;
    if (!p->b_block) {
        view_fill_normal(*b, 1, &job->rng);
        for (int64_t k = 0; k < p->k; k++)
            stored[k] = p->n;
        return;
    }
    const BsrBlock *blocks = fill_sparse(job, &s->sparse_b);
    view_fill_bytes(*b, 0);
    for (int64_t i = 0; i < s->sparse_b.pattern.blocks; i++) {
        for (int64_t y = 0, k = blocks[i].row; y < blocks[i].height; y++, k++) {
            stored[k] += blocks[i].width;
            for (int64_t x = 0, n = blocks[i].col; x < blocks[i].width; x++, n++)
                SET(b, GET(b, k, n) + GET(&s->sparse_b.values->host, i, y, x), k, n);
        }
    }
}

/* The work is what the given blocks require. */
static void fill(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int64_t *in_a = job_allocate(job, p->k, sizeof *in_a); /* elements stored at each k */
    int64_t *in_b = job_allocate(job, p->k, sizeof *in_b);
    fill_b(job, in_b);
    const BsrBlock *blocks = fill_sparse(job, &s->a);
    for (int64_t i = 0; i < s->a.pattern.blocks; i++)
        for (int64_t x = 0; x < blocks[i].width; x++)
            in_a[blocks[i].col + x] += blocks[i].height;
    job->flops = job->bytes_read = 0;
    for (int64_t k = 0; k < p->k; k++) {
        job->flops += 2 * (double)in_a[k] * (double)in_b[k];
        job->bytes_read += in_a[k] && in_b[k] ? 2 * (double)(in_a[k] + in_b[k]) : 0;
    }
    job->bytes_written = (double)(p->m * p->n * dtype_size(s->out->host.dtype));
}

/* With two sparse matrices, the variant is their product's. */
static tlf_bsr_create_args create_args(const Job *job, const BsrPattern *pattern,
                                       const Array *values, int set) {
    const BsrParams *p = job->params;
    return (tlf_bsr_create_args){.struct_size = sizeof(tlf_bsr_create_args),
                                 .exec = p->b_block ? device.exec : job->exec,
                                 .rows = pattern->rows,
                                 .cols = pattern->cols,
                                 .row_offsets = pattern->row_offsets,
                                 .col_indices = pattern->col_indices,
                                 .values = array_tensor(values, set),
                                 .no_merge = (int32_t)p->no_merge,
                                 .typical_n = (int32_t)p->typical_n};
}

static void expect(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int64_t count;
    double row_length = (double)view_elements(&s->a.values->host) / (double)max64(p->m, 1);
    const int64_t *rows = job_sample_rows(job, p->m, (row_length + 100) * (double)p->n, &count);
    Expectation *e = job_expect(job, s->out, count, p->n);
    for (int64_t i = 0; i < count; i++)
        e->first[i] = rows[i] * p->n;
    tlf_bsr_create_args a = create_args(job, &s->a.pattern, s->a.values, HOST_SET);
    bsr_reference(&a, &s->b->host, s->out->host.dtype, rows, count, e->want, e->tolerance);
}

static tlf_status plan_matrix(const Job *job, const Sparse *m, tlf_bsr **plan) {
    tlf_bsr_create_args args =
        create_args(job, &m->pattern, m->stale_values ? m->stale_values : m->values, 0);
    return tlf_bsr_create(&args, plan);
}

static tlf_status make_plans(const Job *job, Plans *plans) {
    const BsrState *s = job->state;
    tlf_status status = plan_matrix(job, &s->a, &plans->a);
    if (status != TLF_OK || !s->sparse_b.values)
        return status;
    status = plan_matrix(job, &s->sparse_b, &plans->b);
    tlf_bsr_product_create_args args = {sizeof args, job->exec, plans->a, plans->b};
    return status == TLF_OK ? tlf_bsr_product_create(&args, &plans->product) : status;
}

static tlf_status replace_stale_values(const Sparse *m, tlf_bsr *plan) {
    if (!m->stale_values)
        return TLF_OK;
    return tlf_bsr_update(&(tlf_bsr_update_args){sizeof(tlf_bsr_update_args), device.exec, plan,
                                                 array_tensor(m->values, 0)});
}

static void destroy_plans(Plans *plans) {
    tlf_bsr_destroy(plans->a);
    tlf_bsr_destroy(plans->b);
    tlf_bsr_product_destroy(plans->product);
    *plans = (Plans){0};
}

/* With `info`, this is the query. */
static tlf_status multiply(const Job *job, const Plans *plans, int set, tlf_call_info *info) {
    const BsrState *s = job->state;
    tlf_tensor out = array_tensor(s->out, set);
    if (plans->product) {
        tlf_bsr_product_matmul_args args = {sizeof args, job->exec, plans->product, out};
        return info ? tlf_bsr_product_matmul_query(&args, info) : tlf_bsr_product_matmul(&args);
    }
    tlf_bsr_matmul_args args = {sizeof args, job->exec, plans->a, array_tensor(s->b, set), out};
    return info ? tlf_bsr_matmul_query(&args, info) : tlf_bsr_matmul(&args);
}

/* Only a plan can be asked, so this makes one from values that are not there yet. */
static tlf_status query(Job *job, tlf_call_info *info) {
    Plans plans = {0};
    tlf_status status = make_plans(job, &plans);
    if (status == TLF_OK)
        status = multiply(job, &plans, 0, info);
    destroy_plans(&plans);
    return status;
}

static tlf_status open_plans(Job *job) {
    BsrState *s = job->state;
    if (!s->plans)
        s->plans = job_allocate(job, job->sets, sizeof *s->plans);
    tlf_status status = TLF_OK;
    for (Plans *plans = s->plans; plans < s->plans + job->sets && status == TLF_OK; plans++) {
        status = make_plans(job, plans);
        if (status == TLF_OK)
            status = replace_stale_values(&s->a, plans->a);
        if (status == TLF_OK)
            status = replace_stale_values(&s->sparse_b, plans->b);
    }
    return status;
}

static void close_plans(Job *job) {
    BsrState *s = job->state;
    for (int set = 0; set < job->sets; set++)
        destroy_plans(&s->plans[set]);
}

static tlf_status run(Job *job, int set) {
    const BsrState *s = job->state;
    return multiply(job, &s->plans[set], set, NULL);
}

static int64_t draw_side(Size size, Rng *rng) {
    return size == SIZE_SMALL && rng_chance(rng, 0.2) ? rng_size(rng, 150)
                                                      : 16 << rng_int(rng, 0, 4);
}

static void draw_shape(BsrParams *p, Size size, int64_t width, Rng *rng) {
    if (size == SIZE_SMALL) {
        p->m = rng_size(rng, clamp64(8 * p->block, 100, 700));
        p->k = rng_size(rng, clamp64(12 * width, 100, 1000));
        p->n = rng_size(rng, (int64_t)RNG_PICK(rng, 40, 300, 600));
        p->sparsity = RNG_PICK(rng, 0, 0.3, 0.5, 0.5, 0.78);
    } else if (size == SIZE_DEEP) {
        p->m = rng_int(rng, 300, 600);
        p->k = rng_int(rng, 6000, 9000);
        p->n = rng_size(rng, device.is_gpu ? 600 : 100);
        p->sparsity = RNG_PICK(rng, 0.3, 0.6);
    } else if (!device.is_gpu) {
        p->m = rng_int(rng, 700, 1100);
        p->k = rng_int(rng, 700, 1100);
        p->n = rng_int(rng, 500, 900);
        p->sparsity = 0.7;
    } else { /* 400 tiles of 128 x 256, or as many of a few columns */
        bool thin = rng_chance(rng, 0.2);
        p->m = thin ? rng_int(rng, 52000, 54000) : rng_int(rng, 4100, 4400);
        p->k = rng_int(rng, 1200, 1800);
        p->n = thin ? rng_size(rng, 32) : rng_int(rng, 3100, 3300);
        p->sparsity = thin ? 0.78 : 0.6;
    }
    if (rng_chance(rng, 0.6)) {
        p->m = round_up(p->m, p->block);
        p->k = round_up(p->k, width);
    }
    if (rng_chance(rng, 0.5))
        p->n = round_up(p->n, 8);
}

static void draw(void *params, Size size, Rng *rng) {
    BsrParams *p = params;
    p->block = draw_side(size, rng);
    p->block_width = rng_chance(rng, 0.4) ? draw_side(size, rng) : 0;
    draw_shape(p, size, p->block_width ? p->block_width : p->block, rng);
    if (size == SIZE_SMALL && rng_chance(rng, 0.3)) {
        p->b_block = draw_side(size, rng);
        p->b_block_width = rng_chance(rng, 0.4) ? draw_side(size, rng) : 0;
        p->b_sparsity = RNG_PICK(rng, 0, 0.3, 0.5, 0.78);
    }
    p->pattern = rng_int(rng, PATTERN_EQUAL, PATTERN_POWER);
    p->shuffle = rng_chance(rng, 0.4);
    p->duplicates = rng_chance(rng, 0.25);
    p->empty_rows = rng_chance(rng, 0.25);
    p->dtype = rng_int(rng, 0, 1);
    p->out_dtype = rng_maybe(rng, 0.4, TLF_F16, TLF_F32);
    p->index = rng_int(rng, 0, 1);
    p->values_order = size == SIZE_SMALL && rng_chance(rng, 0.1);
    p->b_order = rng_chance(rng, 0.4);
    p->out_order = rng_chance(rng, 0.4);
    p->update = rng_chance(rng, 0.2);
    p->no_merge = rng_chance(rng, 0.5);
    p->typical_n = rng_chance(rng, 0.3) ? p->n : 0;
    DRAW_ALIGNMENT(p, rng);
}

static void draw_choice(Text *variant, Rng *rng) {
    if (rng_chance(rng, 2.0 / 3))
        text_add(variant, ",cluster=%g", RNG_PICK(rng, 1, 2));
    if (rng_chance(rng, 0.3))
        text_add(variant, ",band=%g", RNG_PICK(rng, 1, 3));
    if (rng_chance(rng, 0.4))
        text_add(variant, ",queue=2");
}

static const char *const fixed[] = {
    "--m 384 --k 256 --n 72 --block 128 --sparsity 0.5 --empty-rows",
    "--m 96 --k 96 --n 72 --block 32 --sparsity 0.3 --empty-rows --no-merge",
    "--m 128 --k 256 --n 40 --block 64 --pattern 2-0-2",
    "--m 32 --k 48 --n 40 --block 16 --pattern 2-0-2 --no-merge",
    "--m 256 --k 256 --n 64 --block 64 --sparsity 1",
    "--m 64 --k 64 --n 8 --block 16 --sparsity 0.5 --fault column",
    "--m 64 --k 64 --n 8 --block 16 --sparsity 0.5 --fault offsets",
    "--m 64 --k 48 --n 1 --block 16 --sparsity 0.3",
    "--m 64 --k 48 --n 7 --block 16 --sparsity 0.3",
    "--m 64 --k 48 --n 1000 --block 16 --sparsity 0.3",
    "--m 512 --k 256 --n 24 --block 256 --block-width 32 --sparsity 0.5",
    "--m 37 --k 29 --n 5 --block 1 --sparsity 0.8",
    "--m 64 --k 0 --n 8 --block 16",
    "--m 64 --k 64 --n 0 --block 16",
    "--m 384 --k 512 --n 384 --block 128 --sparsity 0.5 --b-block 128 --b-sparsity 0.5 --update",
    "--m 512 --k 960 --n 640 --block 256 --block-width 32 --b-block 32 --b-block-width 128",
    "--m 300 --k 200 --n 130 --block 16 --b-block 32 --no-merge --out-order col --update",
    "--m 37 --k 29 --n 5 --block 1 --b-block 3 --b-sparsity 0.5 --out-dtype f32",
    "--m 128 --k 256 --n 128 --block 64 --b-block 64 --b-sparsity 1",
    "--m 64 --k 0 --n 8 --block 16 --b-block 16",
    "--m 64 --k 64 --n 0 --block 16 --b-block 16",
    "--m 128 --k 128 --n 64 --block 64 --sparsity 0.3 --destroy",
    "--m 128 --k 128 --n 128 --block 64 --sparsity 0.3 --b-block 64 --b-sparsity 0.3 --destroy",
    /* The plan keeps a second copy for few columns. */
    "--m 2048 --k 4096 --n 16 --block 32 --sparsity 0.75 --update",
    /* Each multiprocessor gets several tiles, some of them empty; and then one long tile. */
    "--m 3072 --k 1024 --n 3072 --block 128 --sparsity 0.6 --b-block 128 --b-sparsity 0.6",
    "--m 128 --k 6400 --n 128 --block 64 --sparsity 0.1 --b-block 64 --b-sparsity 0.1",
    NULL,
};

/* The drawn case is a wide one, in which every block gets several tiles. */
static const ListedCase swept[] = {
    {"", ",queue=1"},
    {"", ",queue=2"},
    {"", ",queue=2,cluster=2"},
    {0},
};

static const ListedCase tiny[] = {
    {"--m 128 --k 1024 --n 72 --block 64 --sparsity 0.3", ",cluster=1"},
    {"--m 90 --k 100 --n 21 --block 16 --sparsity 0.5 --empty-rows --update --dtype bf16 "
     "--b-order col --out-order col --shift 1",
     ",cluster=2"},
    {"--m 100 --k 128 --n 72 --block 32 --sparsity 0.3 --b-block 16 --b-sparsity 0.5", ""},
    {0},
};

const Operator bsr_operator = {
    .name = "bsr",
    .summary = "block-sparse times dense or block-sparse",
    .library_operator = TLF_OP_BSR_MATMUL,
    .params = params,
    .shape_params = 5,
    .params_size = sizeof(BsrParams),
    .state_size = sizeof(BsrState),
    .fixed = fixed,
    .huge = "--m 66560 --k 65536 --n 8 --block 128 --sparsity 0.5 --no-merge", /* > 2^31 values */
    .tiny = tiny,
    .swept = swept,
    .draw = draw,
    .draw_choice = draw_choice,
    .describe = describe,
    .query = query,
    .fill = fill,
    .expect = expect,
    .open = open_plans,
    .run = run,
    .close = close_plans,
};
