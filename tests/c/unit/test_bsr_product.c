/* Sparse times sparse: what it refuses, and how long its plans live. */
#include "support/testing.h"

enum { SIDE = 16, FP16_ONE = 0x3c00, FP16_TWO = 0x4000 };

static tlf_tensor block_of(uint16_t *values, tlf_dtype dtype, uint16_t bits) {
    for (int i = 0; i < SIDE * SIDE; i++)
        values[i] = bits;
    return tlf_contiguous(values, dtype, 3, (int64_t[]){1, SIDE, SIDE});
}

/* SIDE x cols, with one block of ones at the left. */
static tlf_bsr *ones(tlf_dtype dtype, int64_t cols) {
    uint16_t values[SIDE * SIDE];
    tlf_bsr_create_args args = {
        .struct_size = sizeof args,
        .rows = SIDE,
        .cols = cols,
        .row_offsets = tlf_contiguous((int32_t[]){0, 1}, TLF_I32, 1, (int64_t[]){2}),
        .col_indices = tlf_contiguous((int32_t[]){0}, TLF_I32, 1, (int64_t[]){1}),
        .values = block_of(values, dtype, FP16_ONE)};
    tlf_bsr *plan = NULL;
    SUCCEEDS(tlf_bsr_create(&args, &plan));
    return plan;
}

static tlf_status pair(tlf_bsr *a, tlf_bsr *b, tlf_bsr_product **product) {
    tlf_bsr_product_create_args args = {.struct_size = sizeof args, .a = a, .b = b};
    return tlf_bsr_product_create(&args, product);
}

static tlf_status multiply(const tlf_bsr_product *product, tlf_tensor out) {
    tlf_bsr_product_matmul_args args = {.struct_size = sizeof args, .product = product, .out = out};
    return tlf_bsr_product_matmul(&args);
}

TEST(refusals) {
    tlf_bsr *a = ones(TLF_F16, SIDE), *wide = ones(TLF_F16, 40), *other = ones(TLF_BF16, SIDE);
    tlf_bsr_product *product = NULL;
    FAILS(pair(NULL, a, &product), TLF_INVALID_ARGUMENT, "a is NULL");
    FAILS(pair(a, NULL, &product), TLF_INVALID_ARGUMENT, "b is NULL");
    FAILS(pair(a, a, NULL), TLF_INVALID_ARGUMENT, "product is NULL");
    FAILS(pair(a, other, &product), TLF_INVALID_ARGUMENT, "b is bf16");
    FAILS(pair(wide, a, &product), TLF_INVALID_ARGUMENT, "b has 16 rows");
    CHECK(!product);

    SUCCEEDS(pair(a, a, &product));
    float values[2 * SIDE * SIDE] = {0};
    tlf_tensor good = tlf_contiguous(values, TLF_F32, 2, (int64_t[]){SIDE, SIDE}), bad = good;
    FAILS(multiply(NULL, good), TLF_INVALID_ARGUMENT, "product is NULL");
    bad.shape[1] = 15;
    FAILS(multiply(product, bad), TLF_INVALID_ARGUMENT, "out has shape [16, 15]");
    bad = good;
    bad.strides[0] = 15;
    FAILS(multiply(product, bad), TLF_INVALID_ARGUMENT, "out overlaps itself");
    bad.strides[0] = 32;
    bad.strides[1] = 2;
    FAILS(multiply(product, bad), TLF_UNSUPPORTED, "out has strides [32, 2]");
    CHECK(values[0] == 0);

    tlf_bsr_product_destroy(product);
    tlf_bsr_product_destroy(NULL);
    tlf_bsr_destroy(a);
    tlf_bsr_destroy(wide);
    tlf_bsr_destroy(other);
}

TEST(a_product_follows_updates_and_outlives_its_plans) {
    enum { N = 40 };
    tlf_bsr *a = ones(TLF_F16, SIDE), *b = ones(TLF_F16, N);
    tlf_bsr_product *product = NULL;
    SUCCEEDS(pair(a, b, &product));
    tlf_bsr_destroy(a);
    uint16_t twos[SIDE * SIDE];
    SUCCEEDS(tlf_bsr_update(&(tlf_bsr_update_args){.struct_size = sizeof(tlf_bsr_update_args),
                                                   .plan = b,
                                                   .values = block_of(twos, TLF_F16, FP16_TWO)}));
    tlf_bsr_destroy(b);

    float out[SIDE * N];
    memset(out, 0xff, sizeof out);
    SUCCEEDS(multiply(product, tlf_contiguous(out, TLF_F32, 2, (int64_t[]){SIDE, N})));
    for (int i = 0; i < SIDE * N; i++)
        CHECK(out[i] == (i % N < SIDE ? 2 * SIDE : 0));
    tlf_bsr_product_destroy(product);
}

RUN(CASE(refusals), CASE(a_product_follows_updates_and_outlives_its_plans))
