/* Cases for the block-sparse product. Each input set has a plan of its own. */
#include "cases/cases.h"
#include "device.h"
#include "reference/reference.h"

#define BSR_PARAMS(X)                                                                              \
    X(INT, m, 2048, 0, MAX_SIZE, "rows of the sparse matrix")                                      \
    X(INT, n, 2048, 0, MAX_SIZE, "columns of the dense one")                                       \
    X(INT, k, 2048, 0, MAX_SIZE, "columns of the sparse matrix")                                   \
    X(INT, block, 128, 1, 1 << 16, "block height")                                                 \
    X(REAL, sparsity, 0.78, 0, 1, "the share of blocks that are absent")                           \
    X(INT, block_width, 0, 0, 1 << 16, "block width; 0 is the height")                             \
    X(ENUM, pattern, "equal|random|power|2-0-2",                                                   \
      "block rows' lengths; 2-0-2 gives every row those columns")                                  \
    X(BOOL, shuffle, "leave each row's columns unsorted")                                          \
    X(BOOL, duplicates, "store some blocks twice")                                                 \
    X(BOOL, empty_rows, "leave every third block row empty")                                       \
    X(ENUM, dtype, HALF_TYPES, "element type")                                                     \
    X(ENUM, out_dtype, OUT_TYPES, "type of the output")                                            \
    X(ENUM, index, "i32|i64", "type of the indices")                                               \
    X(ENUM, values_order, "row|col", "whether each block is row- or column-major")                 \
    X(ENUM, b_order, "row|col", "likewise for the dense matrix")                                   \
    X(ENUM, out_order, "row|col", "likewise for the output")                                       \
    X(BOOL, update, "plan with NaN values, then replace them")                                     \
    X(BOOL, no_merge, "forbid the plan to merge blocks")                                           \
    X(ENUM, fault, "none|column|offsets", "an index that planning must refuse")                    \
    ALIGNMENT_PARAMS(X)

typedef struct {
    BSR_PARAMS(PARAM_FIELD)
} BsrParams;

#define PARAM_OWNER BsrParams
static const Param params[] = {BSR_PARAMS(PARAM_ENTRY){0}};

enum { PATTERN_EQUAL, PATTERN_RANDOM, PATTERN_POWER, PATTERN_2_0_2 };
enum { FAULT_NONE, FAULT_COLUMN, FAULT_OFFSETS };

typedef struct {
    int64_t width, block_rows, block_cols, blocks;
    tlf_tensor row_offsets, col_indices;
    Array *values, *stale_values, *b, *out;
    tlf_bsr **plans; /* one per set */
} BsrState;

/* Lengths that fall as rank^-0.7, scaled so that they sum to `total` once capped at a full row. */
static void power_law_lengths(const BsrState *s, double total, int64_t *lengths) {
    double low = 0, high = (double)s->block_cols * (double)s->block_rows;
    for (int step = 0; step < 40; step++) {
        double first = (low + high) / 2, sum = 0;
        for (int64_t row = 0; row < s->block_rows; row++) {
            lengths[row] = min64(s->block_cols, llround(first * pow((double)row + 1, -0.7)));
            sum += (double)lengths[row];
        }
        *(sum < total ? &low : &high) = first;
    }
}

/* How many distinct columns each block row has. */
static int64_t *draw_lengths(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int64_t *lengths = job_allocate(job, s->block_rows, sizeof *lengths);
    double mean = (1 - p->sparsity) * (double)s->block_cols;
    if (p->pattern == PATTERN_POWER) {
        power_law_lengths(s, mean * (double)s->block_rows, lengths);
        rng_shuffle(&job->rng, lengths, s->block_rows);
    }
    for (int64_t row = 0; row < s->block_rows; row++) {
        if (p->pattern == PATTERN_EQUAL)
            lengths[row] = llround(mean);
        for (int64_t col = 0; p->pattern == PATTERN_RANDOM && col < s->block_cols; col++)
            lengths[row] += !rng_chance(&job->rng, p->sparsity);
        if (p->pattern == PATTERN_2_0_2)
            lengths[row] = 3;
        if (p->empty_rows && row % 3 == 1)
            lengths[row] = 0;
    }
    return lengths;
}

/* Writes a row's columns and returns their number, which duplicates can double. */
static int64_t draw_columns(Job *job, int64_t length, int64_t *columns) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int64_t count = 0;
    if (p->pattern == PATTERN_2_0_2) {
        for (; count < length; count++)
            columns[count] = count == 1 ? 0 : 2;
        return count;
    }
    for (int64_t col = 0; length > 0; col++) {
        if (rng_int(&job->rng, 1, s->block_cols - col) > length)
            continue;
        length--;
        columns[count++] = col;
        if (p->duplicates && rng_chance(&job->rng, 0.3))
            columns[count++] = col;
    }
    if (p->shuffle)
        rng_shuffle(&job->rng, columns, count);
    return count;
}

static tlf_tensor index_vector(Job *job, int64_t count) {
    const BsrParams *p = job->params;
    tlf_tensor view = DENSE(p->index ? TLF_I64 : TLF_I32, count);
    view.data = job_allocate(job, count, (size_t)dtype_size(view.dtype));
    return view;
}

static void draw_pattern(Job *job) {
    BsrState *s = job->state;
    const int64_t *lengths = draw_lengths(job);
    int64_t *columns = job_allocate(job, 2 * s->block_cols, sizeof *columns), most = 0;
    for (int64_t row = 0; row < s->block_rows; row++)
        most += 2 * lengths[row];
    s->row_offsets = index_vector(job, s->block_rows + 1);
    s->col_indices = index_vector(job, most);
    for (int64_t row = 0; row < s->block_rows; row++) {
        int64_t count = draw_columns(job, lengths[row], columns);
        for (int64_t i = 0; i < count; i++)
            SET(&s->col_indices, (double)columns[i], s->blocks + i);
        s->blocks += count;
        SET(&s->row_offsets, (double)s->blocks, row + 1);
    }
    s->col_indices.shape[0] = s->blocks;
}

static const char *plant_fault(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    if (s->blocks < 4 || s->block_rows < 3)
        return "--fault needs at least 3 block rows and 4 blocks";
    if (p->fault == FAULT_COLUMN) {
        SET(&s->col_indices, (double)s->block_cols, 3);
        job->refusal = "col_indices[3]";
    } else {
        SET(&s->row_offsets, GET(&s->row_offsets, 1) - 1, 2);
        job->refusal = "row_offsets[2]";
    }
    return NULL;
}

static const char *describe(Job *job) {
    const BsrParams *p = job->params;
    BsrState *s = job->state;
    s->width = p->block_width ? p->block_width : p->block;
    s->block_rows = ceil_div(p->m, p->block);
    s->block_cols = ceil_div(p->k, s->width);
    if (p->pattern == PATTERN_2_0_2 && s->block_cols < 3)
        return "--pattern 2-0-2 needs at least 3 block columns";
    if (s->block_rows * s->block_cols > 1 << 30)
        return "the matrix has room for over 2^30 blocks; use a larger --block";
    draw_pattern(job);

    int dtype = listed_dtype(p->dtype), out_dtype = p->out_dtype ? (int)p->out_dtype : dtype;
    tlf_tensor values = view_layout(dtype, p->values_order ? "021" : NULL, p->pad,
                                    SHAPE(s->blocks, p->block, s->width));
    tlf_tensor b = view_layout(dtype, p->b_order ? "10" : NULL, p->pad, SHAPE(p->k, p->n));
    tlf_tensor out =
        view_layout(out_dtype, p->out_order ? "10" : NULL, p->out_pad, SHAPE(p->m, p->n));
    s->values = job_array(job, "values", ROLE_SOURCE, values, p->shift);
    if (p->update)
        s->stale_values = job_array(job, "values", ROLE_SOURCE, values, 0);
    s->b = job_array(job, "b", ROLE_INPUT, b, p->shift);
    s->out = job_array(job, "out", ROLE_OUTPUT, out, p->out_shift);
    return p->fault ? plant_fault(job) : NULL;
}

/* Plants NaN where blocks overhang the matrix, and counts the work in the rest. */
static void visit_blocks(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    bool *used = job_allocate(job, s->block_cols, sizeof *used);
    double stored = 0, b_rows = 0;
    for (int64_t row = 0, block = 0; row < s->block_rows; row++) {
        for (; block < (int64_t)GET(&s->row_offsets, row + 1); block++) {
            int64_t col = (int64_t)GET(&s->col_indices, block);
            int64_t height = min64(p->block, p->m - row * p->block);
            int64_t width = min64(s->width, p->k - col * s->width);
            tlf_tensor values = view_select(s->values->host, block);
            if (height < p->block)
                view_fill_bytes(view_slice(values, 0, height, p->block), NAN_BYTE);
            if (width < s->width)
                view_fill_bytes(view_slice(values, 1, width, s->width), NAN_BYTE);
            stored += (double)(height * width);
            b_rows += used[col] ? 0 : (double)width;
            used[col] = true;
        }
    }
    job->flops = 2 * stored * (double)p->n;
    job->bytes_read = 2 * (stored + b_rows * (double)p->n);
    job->bytes_written = (double)(p->m * p->n * dtype_size(s->out->host.dtype));
}

static void fill(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int dtype = listed_dtype(p->dtype);
    Palette palette;
    palette_normal(&palette, dtype, 0, 1);
    view_fill(s->b->host, &palette, &job->rng);
    /* A plan may add duplicates in the 16-bit type. Coarse values keep those sums exact. */
    for (int i = 0; (p->duplicates || p->pattern == PATTERN_2_0_2) && i < PALETTE_SIZE; i++)
        palette.bits[i] = encode(dtype, round(16 * normal_sample(i)) / 16);
    view_fill(s->values->host, &palette, &job->rng);
    if (s->stale_values)
        view_fill_bytes(s->stale_values->host, NAN_BYTE);
    visit_blocks(job);
}

static tlf_bsr_create_args create_args(const Job *job, const Array *values, int set) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    return (tlf_bsr_create_args){.struct_size = sizeof(tlf_bsr_create_args),
                                 .exec = job->exec,
                                 .rows = p->m,
                                 .cols = p->k,
                                 .row_offsets = s->row_offsets,
                                 .col_indices = s->col_indices,
                                 .values = array_tensor(values, set),
                                 .no_merge = (int32_t)p->no_merge};
}

static void expect(Job *job) {
    const BsrParams *p = job->params;
    const BsrState *s = job->state;
    int64_t count;
    double row_cost = job->flops / 2 / (double)max64(p->m, 1) + 100 * (double)p->n;
    const int64_t *rows = job_sample_rows(job, p->m, row_cost, &count);
    Expectation *e = job_expect(job, s->out, count, p->n);
    for (int64_t i = 0; i < count; i++)
        e->first[i] = rows[i] * p->n;
    tlf_bsr_create_args a = create_args(job, s->values, HOST_SET);
    bsr_reference(&a, &s->b->host, s->out->host.dtype, rows, count, e->want, e->tolerance);
}

static tlf_bsr_matmul_args matmul_args(const Job *job, const tlf_bsr *plan, int set) {
    const BsrState *s = job->state;
    return (tlf_bsr_matmul_args){.struct_size = sizeof(tlf_bsr_matmul_args),
                                 .exec = job->exec,
                                 .a = plan,
                                 .b = array_tensor(s->b, set),
                                 .out = array_tensor(s->out, set)};
}

/* Only a plan can be asked, so this makes one from values that are not there yet. */
static tlf_status query(Job *job, tlf_call_info *info) {
    const BsrState *s = job->state;
    tlf_bsr *plan = NULL;
    tlf_bsr_create_args create = create_args(job, s->values, 0);
    tlf_status status = tlf_bsr_create(&create, &plan);
    if (status != TLF_OK)
        return status;
    tlf_bsr_matmul_args args = matmul_args(job, plan, 0);
    status = tlf_bsr_matmul_query(&args, info);
    tlf_bsr_destroy(plan);
    return status;
}

static tlf_status make_plan(const Job *job, tlf_bsr **plan) {
    const BsrState *s = job->state;
    tlf_bsr_create_args create = create_args(job, s->stale_values ? s->stale_values : s->values, 0);
    tlf_status status = tlf_bsr_create(&create, plan);
    if (status != TLF_OK || !s->stale_values)
        return status;
    tlf_bsr_update_args update = {.struct_size = sizeof update,
                                  .exec = device.exec,
                                  .plan = *plan,
                                  .values = array_tensor(s->values, 0)};
    return tlf_bsr_update(&update);
}

static tlf_status open_plans(Job *job) {
    BsrState *s = job->state;
    if (!s->plans)
        s->plans = job_allocate(job, job->sets, sizeof *s->plans);
    tlf_status status = TLF_OK;
    for (int set = 0; set < job->sets && status == TLF_OK; set++)
        status = make_plan(job, &s->plans[set]);
    return status;
}

static void close_plans(Job *job) {
    BsrState *s = job->state;
    for (int set = 0; set < job->sets; set++) {
        tlf_bsr_destroy(s->plans[set]);
        s->plans[set] = NULL;
    }
}

static tlf_status run(Job *job, int set) {
    const BsrState *s = job->state;
    tlf_bsr_matmul_args args = matmul_args(job, s->plans[set], set);
    return tlf_bsr_matmul(&args);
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
    DRAW_ALIGNMENT(p, rng);
}

static void draw_choice(Text *variant, Rng *rng) {
    if (rng_chance(rng, 2.0 / 3))
        text_add(variant, ",cluster=%g", RNG_PICK(rng, 1, 2));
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
    NULL,
};

const Operator bsr_operator = {
    .name = "bsr",
    .summary = "block-sparse times dense",
    .library_operator = TLF_OP_BSR_MATMUL,
    .params = params,
    .shape_params = 5,
    .params_size = sizeof(BsrParams),
    .state_size = sizeof(BsrState),
    .fixed = fixed,
    .huge = "--m 66560 --k 65536 --n 8 --block 128 --sparsity 0.5 --no-merge", /* > 2^31 values */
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
