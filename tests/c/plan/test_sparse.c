/* What a block-sparse plan does unasked: a second copy for few columns, and a queue of tiles. */
#include "bsr/matrix.h"
#include "bsr/params.h"
#include "plan/recorder.h"
#include "support/problems.h"

enum { MAX_GROWTH = 5, MOST_BLOCKS = 1 << 14 };

/* Each block row has a quarter of its blocks: one from each run of four. */
static call quarter_call(int64_t rows, int64_t cols, int64_t block) {
    static int32_t offsets[MOST_BLOCKS], columns[MOST_BLOCKS];
    int64_t per_row = cols / block / 4, blocks = rows / block * per_row;
    CHECK(blocks < MOST_BLOCKS);
    for (int64_t row = 0; row <= rows / block; row++)
        offsets[row] = (int32_t)(row * per_row);
    for (int64_t i = 0; i < blocks; i++)
        columns[i] = (int32_t)(i % per_row * 4 + between(0, 3));
    call c = blank_call(BSR_CREATE);
    c.create.rows = rows;
    c.create.cols = cols;
    c.create.row_offsets = tlf_contiguous(offsets, TLF_I32, 1, (int64_t[]){rows / block + 1});
    c.create.col_indices = tlf_contiguous(columns, TLF_I32, 1, &blocks);
    c.create.values = TENSOR(TLF_BF16, blocks, block, block);
    return c;
}

/* The parameters of the latest launch of each kind. */
static tlf_bsr_params product;
static tlf_bsr_gather gather;

static void keep_params(const tlf_kernel *kernel, const void *params) {
    if (strstr(kernel->name, "_sm"))
        product = *(const tlf_bsr_params *)params;
    else if (strstr(kernel->name, "gather"))
        gather = *(const tlf_bsr_gather *)params;
}

static int launches_of(const call *c) {
    watcher = keep_params;
    recorded.count = 0;
    SUCCEEDS(submit(c));
    return recorded.count;
}

static tlf_bsr *plan_of(call create) {
    launches_of(&create);
    return last_plan();
}

static int64_t values_in(const tlf_bsr *copy) {
    return copy->own.counts.pieces * copy->own.format.height * TLF_BSR_SLICE;
}

static int64_t values_given(const call *create) {
    const int64_t *shape = create->create.values.shape;
    return shape[0] * shape[1] * shape[2];
}

static bool product_reads(const tlf_bsr *plan, int64_t n, const tlf_bsr *copy) {
    call c = matmul_call(plan, n);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(launches_of(&c) > 0);
    return product.pieces == copy->pieces;
}

static void use_h100(void) {
    destroy_plans();
    start_on(TLF_CUDA);
    describe_h100();
}

TEST(a_default_plan_reads_its_narrow_copy_for_few_columns) {
    const int sides[][2] = {{4096, 14336}, {4096, 4096}};
    for (int i = 0; i < TLF_COUNT(sides); i++) {
        use_h100();
        call create = quarter_call(sides[i][0], sides[i][1], 32);
        const tlf_bsr *plan = plan_of(create);
        note("%d x %d", sides[i][0], sides[i][1]);
        CHECK(plan->narrow && plan->narrow->own.counts.bands > plan->own.counts.bands);
        CHECK(values_in(plan) + values_in(plan->narrow) <= MAX_GROWTH * values_given(&create));
        CHECK(product_reads(plan, 8192, plan));
        for (int n = 8; n <= 64; n++) {
            note("%d x %d, %d columns", sides[i][0], sides[i][1], n);
            CHECK(product_reads(plan, n, plan->narrow));
        }
    }
}

TEST(both_copies_are_counted_and_updated) {
    use_h100();
    call create = quarter_call(4096, 4096, 32), update = blank_call(BSR_UPDATE);
    tlf_bsr *plan = plan_of(create);
    tlf_bsr_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_bsr_describe(plan, &info));
    CHECK(plan->narrow && info.bytes >= 2 * (values_in(plan) + values_in(plan->narrow)));
    update.update.plan = plan;
    update.update.values = create.create.values;
    CHECK(launches_of(&update) == 2);
    CHECK(gather.pieces == plan->narrow->pieces);
}

TEST(a_plan_that_is_told_what_to_do_has_one_copy) {
    use_h100();
    call create = quarter_call(4096, 4096, 32), told[] = {create, create, create};
    call wide = matmul_call(plan_of(create), 8192);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&wide, &info));
    told[0].create.typical_n = 8192;
    told[1].create.no_merge = 1;
    told[2].exec.variant = info.variant;
    for (int i = 0; i < TLF_COUNT(told); i++)
        CHECK(!plan_of(told[i])->narrow);
}

TEST(two_copies_keep_within_the_limit_on_storage) {
    int doubled = 0;
    for (int i = 0; i < 300; i++) {
        use_h100();
        if (i % 3)
            (i % 3 == 1 ? make_up_gpu : make_up_portable_gpu)();
        int64_t block = ONE_OF(16, 32, 64), rows = block * up_to(128), cols = block * up_to(128);
        note("%ld x %ld in blocks of %ld", rows, cols, block);
        call create = create_call(TLF_F16, rows, cols, block, block, (int)between(3, 60));
        const tlf_bsr *plan = plan_of(create);
        if (!plan->narrow)
            continue;
        CHECK(values_in(plan) + values_in(plan->narrow) <= MAX_GROWTH * values_given(&create));
        doubled++;
    }
    CHECK(doubled > 10);
}

/* The first launch zeroes the counter. Programs from before the queue pass no workspace. */
TEST(a_long_product_takes_a_queue_if_it_has_a_workspace) {
    use_h100();
    const tlf_bsr *plan = plan_of(quarter_call(8192, 8192, 128));
    call c = matmul_call(plan, 8192);
    CHECK(launches_of(&c) == 1);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(strstr(info.variant, "queue=2") && info.workspace_bytes > 0 && launches_of(&c) == 2);
    CHECK(product.counter == c.exec.workspace);

    call bare = matmul_call(plan, 8192);
    bare.exec.variant = info.variant;
    FAILS(submit(&bare), TLF_INVALID_ARGUMENT, "this call needs");

    c = matmul_call(plan, 16);
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(!info.workspace_bytes && launches_of(&c) == 1);
}

TEST(the_counter_lies_past_a_copy_of_b) {
    use_h100();
    call c = matmul_call(plan_of(quarter_call(8192, 8192, 128)), 8191);
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(launches_of(&c) == 2);
    CHECK((char *)product.counter >= (char *)c.exec.workspace + (size_t)2 * 8192 * 8192);
    CHECK(arena_holds(product.counter, sizeof *product.counter));
}

RUN(CASE(a_default_plan_reads_its_narrow_copy_for_few_columns),
    CASE(both_copies_are_counted_and_updated), CASE(a_plan_that_is_told_what_to_do_has_one_copy),
    CASE(two_copies_keep_within_the_limit_on_storage),
    CASE(a_long_product_takes_a_queue_if_it_has_a_workspace),
    CASE(the_counter_lies_past_a_copy_of_b))
