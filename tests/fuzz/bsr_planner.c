/* Plans block-sparse matrices and both kinds of product for a made-up GPU, with any sizes, indices
 * and variant. Sound indices must be planned and damaged ones refused. The recorder checks each
 * launch, tensor map and upload. */
#include "input.h"
#include "plan/recorder.h"
#include "support/arena.h"

#include <stdio.h>
#include <stdlib.h>

/* Planning takes time by the block row and column, so these keep an input to milliseconds. */
enum { MAX_SIDE = 600, MAX_BLOCK_ROWS = 48, MAX_BLOCK_COLS = 256, MAX_BLOCKS = 160 };

static int64_t draw_side(void) {
    return one_in(3) ? up_to(MAX_SIDE) : 16 << between(0, 4);
}

static int64_t draw_extent(int64_t side, int64_t most_blocks) {
    return one_in(32) ? 0 : up_to(most_blocks) * side - between(0, side - 1);
}

static tlf_exec draw_exec(void) {
    static char name[128];
    tlf_exec exec = current_exec();
    tlf_variant_info info = {.struct_size = sizeof info};
    int index = (int)between(0, tlf_variant_count(TLF_OP_BSR_MATMUL) - 1);
    CHECK(tlf_variant_get(TLF_OP_BSR_MATMUL, index, 0, &info) == TLF_OK);
    if (!one_in(3) || info.backend != TLF_CUDA)
        return exec;
    int used = snprintf(name, sizeof name, "%s", info.name);
    if (one_in(3))
        used += snprintf(name + used, sizeof name - used, ",cluster=%d", (int)between(1, 2));
    if (one_in(3))
        (void)snprintf(name + used, sizeof name - used, ",band=%d", (int)up_to(64));
    exec.variant = name;
    return exec;
}

/* Only a forced variant may decline a sound call. */
static bool accepted(tlf_status status, bool forced) {
    CHECK(status == TLF_OK || (status == TLF_UNSUPPORTED && forced));
    return status == TLF_OK;
}

/* In memory of the exact size, so that ASan sees any read past the end. */
static tlf_tensor index_tensor(const int64_t *indices, int64_t count) {
    bool wide = one_in(2);
    void *data = malloc((size_t)count * (wide ? 8 : 4) + !count);
    for (int64_t i = 0; i < count; i++) {
        if (wide)
            ((int64_t *)data)[i] = indices[i];
        else
            ((int32_t *)data)[i] = (int32_t)tlf_max(tlf_min(indices[i], INT32_MAX), INT32_MIN);
    }
    return (tlf_tensor){data, wide ? TLF_I64 : TLF_I32, 1, {count}, {1}};
}

typedef struct pattern {
    int64_t block_rows, block_cols, blocks;
    int64_t offsets[MAX_BLOCK_ROWS + 1], columns[MAX_BLOCKS];
} pattern;

static void draw_indices(pattern *p) {
    for (int64_t row = 0; row < p->block_rows; row++) {
        int64_t count = p->block_cols ? tlf_min(up_to(64) - 1, MAX_BLOCKS - p->blocks) : 0;
        for (; count > 0; count--)
            p->columns[p->blocks++] = between(0, p->block_cols - 1);
        p->offsets[row + 1] = p->blocks;
    }
}

static int64_t draw_outside(int64_t end) {
    int64_t distance = up_to(INT64_MAX / 4);
    return one_in(2) ? -distance : end - 1 + distance;
}

/* Returns the name of what it damaged. */
static const char *damage(pattern *p) {
    if (p->blocks && one_in(2)) {
        int64_t at = between(0, p->blocks - 1);
        p->columns[at] = draw_outside(p->block_cols);
        return "col_indices";
    }
    int64_t at = between(0, p->block_rows);
    p->offsets[at] = at && one_in(2) ? p->offsets[at - 1] - 1 : draw_outside(p->blocks + 1);
    return "row_offsets";
}

/* A matrix of `rows` rows, or with -1 of any number. NULL if it was rightly refused. */
static tlf_bsr *draw_plan(tlf_dtype dtype, int64_t rows, tlf_bsr_info *info, bool *bound) {
    int64_t height = tlf_max(draw_side(), tlf_ceil_div(tlf_max(rows, 1), MAX_BLOCK_ROWS));
    int64_t width = draw_side(), cols = draw_extent(width, rows < 0 ? 64 : MAX_BLOCK_COLS);
    rows = rows < 0 ? draw_extent(height, MAX_BLOCK_ROWS) : rows;
    pattern p = {.block_rows = tlf_ceil_div(rows, height), .block_cols = tlf_ceil_div(cols, width)};
    tlf_bsr_create_args args = {
        .struct_size = sizeof args, .exec = draw_exec(), .rows = rows, .cols = cols};
    args.no_merge = one_in(2);
    args.typical_n = one_in(2) ? 0 : (int32_t)draw_extent(64, 1 << 24);
    draw_indices(&p);
    const char *damaged = one_in(16) ? damage(&p) : NULL;
    args.row_offsets = index_tensor(p.offsets, p.block_rows + 1);
    args.col_indices = index_tensor(p.columns, p.blocks);
    args.values = TENSOR(dtype, p.blocks, height, width);

    tlf_bsr *plan = NULL;
    recorded.count = 0;
    tlf_status status = tlf_bsr_create(&args, &plan);
    free(args.row_offsets.data);
    free(args.col_indices.data);
    *bound = args.exec.variant;
    if (damaged && !(*bound && status == TLF_UNSUPPORTED)) {
        CHECK(status == TLF_INVALID_ARGUMENT && strstr(tlf_last_error(), damaged));
    } else if (accepted(status, *bound)) {
        *info = (tlf_bsr_info){.struct_size = sizeof *info};
        CHECK(tlf_bsr_describe(plan, info) == TLF_OK && info->rows == rows && info->cols == cols);
        CHECK(!(info->merged && args.no_merge) && (info->blocks > 0) == (p.blocks > 0));
    }
    CHECK(plan ? status == TLF_OK : recorded.count == 0);
    return plan;
}

static tlf_tensor draw_dense(tlf_dtype dtype, int64_t rows, int64_t cols) {
    bool by_columns = one_in(2);
    tlf_tensor t = by_columns ? TENSOR(dtype, cols, rows) : TENSOR(dtype, rows, cols);
    t = one_in(4) ? shifted(t, 4) : padded(t, (int)between(0, 8));
    if (!by_columns)
        return t;
    return (tlf_tensor){t.data, dtype, 2, {rows, cols}, {1, t.strides[0]}};
}

static void provide(tlf_exec *exec, const tlf_call_info *info) {
    exec->workspace = take(info->workspace_bytes);
    exec->workspace_bytes = info->workspace_bytes;
    recorded.count = 0;
}

static void multiply_dense(const tlf_bsr *a, const tlf_bsr_info *shape, bool bound) {
    int64_t n = up_to(1 << 20) - 1;
    tlf_bsr_matmul_args args = {.struct_size = sizeof args, .exec = draw_exec(), .a = a};
    args.b = draw_dense(shape->dtype, shape->cols, n);
    args.out = draw_dense(between(TLF_F16, TLF_F32), shape->rows, n);
    tlf_call_info info = {.struct_size = sizeof info};
    if (!accepted(tlf_bsr_matmul_query(&args, &info), bound || args.exec.variant))
        return;
    provide(&args.exec, &info);
    CHECK(tlf_bsr_matmul(&args) == TLF_OK && (recorded.count > 0) == (shape->rows && n));
}

static void multiply_sparse(const tlf_bsr_product *product, int64_t rows, int64_t cols) {
    tlf_bsr_product_matmul_args args = {sizeof args, current_exec(), product,
                                        draw_dense(between(TLF_F16, TLF_F32), rows, cols)};
    tlf_call_info info = {.struct_size = sizeof info};
    CHECK(tlf_bsr_product_matmul_query(&args, &info) == TLF_OK);
    provide(&args.exec, &info);
    CHECK(tlf_bsr_product_matmul(&args) == TLF_OK && (recorded.count > 0) == (rows && cols));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    draw_from(data, bytes);
    start_on(TLF_CUDA);
    (one_in(3) ? make_up_portable_gpu : make_up_gpu)();
    tlf_dtype dtype = between(TLF_F16, TLF_BF16);
    bool sparse = one_in(2), bound;
    tlf_bsr_info left, right;
    tlf_bsr *a = draw_plan(dtype, -1, &left, &bound), *b = NULL;
    if (a)
        multiply_dense(a, &left, bound);
    if (a && sparse)
        b = draw_plan(dtype, left.cols, &right, &bound);
    tlf_bsr_product *product = NULL;
    if (b) {
        tlf_bsr_product_create_args args = {sizeof args, draw_exec(), a, b};
        accepted(tlf_bsr_product_create(&args, &product), args.exec.variant);
    }
    tlf_bsr_destroy(a); /* the product keeps both alive */
    tlf_bsr_destroy(b);
    if (product)
        multiply_sparse(product, left.rows, right.cols);
    tlf_bsr_product_destroy(product);
    return 0;
}
