/* Sparse times sparse launches within the driver's rules, on every variant that offers it. */
#include "bsr/variants.h"
#include "driver/harness.h"
#include "support/heap.h"

#include <stdlib.h>

enum { TRIALS = 60 };

#define STREAM ((CUstream)0x5713)

static tlf_bsr *plan_of(call create) {
    SUCCEEDS(run(&create));
    return last_plan();
}

/* Multiplies under a capture. A product that stages an operand takes a second launch. */
static tlf_call_info multiply(tlf_bsr *a, tlf_bsr *b, const char *variant, tlf_tensor out) {
    tlf_bsr_product *product = NULL;
    SUCCEEDS(pair(a, b, variant, &product));
    tlf_call_info info;
    tlf_bsr_product_matmul_args args = matmul_of(product, out, &info);
    args.exec.stream = STREAM;
    int launches = fake.launches, before = memory_calls();
    fake.capturing = true;
    SUCCEEDS(tlf_bsr_product_matmul(&args));
    fake.capturing = false;
    bool has_work = out.shape[0] && out.shape[1];
    CHECK(fake.launches - launches == has_work + (info.workspace_bytes > 0));
    CHECK(!has_work || fake.last_stream == STREAM);
    CHECK(memory_calls() == before && fake_context_depth() == 0);
    CHECK(!variant || !strncmp(info.variant, variant, strlen(variant)));
    tlf_bsr_product_destroy(product);
    return info;
}

static tlf_bsr *random_plan(tlf_dtype dtype, int64_t rows, int64_t cols) {
    int height = ONE_OF(7, 16, 32, 48, 64, 128, 256), width = ONE_OF(5, 16, 32, 64, 96, 128, 512);
    call create = create_call(dtype, rows, cols, height, width, ONE_OF(0, 25, 100));
    create.create.no_merge = ONE_IN(2);
    return plan_of(create);
}

static tlf_call_info multiply_at_random(const char *variant) {
    destroy_plans();
    start_on(TLF_CUDA);
    tlf_dtype dtype = ONE_IN(2) ? TLF_F16 : TLF_BF16;
    int64_t m = ONE_OF(0, 1, 40, 256, 300), k = ONE_OF(0, 7, 64, 200), n = ONE_OF(0, 1, 72, 260);
    note("%s: %ld x %ld x %ld", variant ? variant : "default", m, n, k);
    tlf_bsr *a = random_plan(dtype, m, k), *b = random_plan(dtype, k, n);
    return multiply(a, b, variant, random_order(ONE_IN(4) ? TLF_F32 : dtype, m, n));
}

DRIVER_TEST(every_unstacked_variant_launches) {
    for (int i = 0; tlf_variant_at(&tlf_bsr_variants, i); i++)
        for (int trial = 0; trial < TRIALS && tlf_variant_at(&tlf_bsr_variants, i)->features;
             trial++)
            multiply_at_random(tlf_variant_at(&tlf_bsr_variants, i)->name);
    destroy_plans();
    CHECK(fake.allocations == fake.frees && heap_live() == 0);
}

DRIVER_TEST(blocks_of_the_tiles_size_are_read_in_place) {
    for (int i = 0; tlf_variant_at(&tlf_bsr_variants, i); i++) {
        destroy_plans();
        const char *name = tlf_variant_at(&tlf_bsr_variants, i)->name;
        tlf_tile v = tlf_variant_at(&tlf_bsr_variants, i)->tile;
        note("%s", name);
        call create = create_call(TLF_F16, 1024, 1024, v.part_rows, v.columns, 30);
        create.exec.variant = name;
        tlf_bsr *a = plan_of(create);
        tlf_bsr_product *product = NULL;
        if (v.rows > v.part_rows)
            FAILS(pair(a, a, name, &product), TLF_UNSUPPORTED, "stacks block rows");
        else
            CHECK(multiply(a, a, name, TENSOR(TLF_F16, 1024, 1024)).workspace_bytes == 0);
    }
}

static bool chooses_from(const void *family) {
    setenv("TILEFISH_ARCH", family, 1);
    for (int trial = 0; trial < TRIALS; trial++)
        CHECK(!strncmp(multiply_at_random(NULL).variant, family, strlen(family)));
    return true;
}

TEST(the_librarys_own_choice_is_of_the_gpus_family) {
    in_new_process(chooses_from, "sm80");
    in_new_process(chooses_from, "sm90");
}

DRIVER_TEST(a_short_workspace_or_a_captured_plan_launches_nothing) {
    call create = create_call(TLF_F16, 512, 512, 16, 16, 10);
    create.create.no_merge = 1;
    tlf_bsr *a = plan_of(create);
    tlf_bsr_product *product = NULL;
    SUCCEEDS(pair(a, a, NULL, &product));
    tlf_call_info info;
    tlf_bsr_product_matmul_args args = matmul_of(product, TENSOR(TLF_F16, 512, 512), &info);
    CHECK(info.workspace_bytes > 0);
    int launches = fake.launches;
    args.exec.workspace_bytes--;
    FAILS(tlf_bsr_product_matmul(&args), TLF_INVALID_ARGUMENT, "this call needs");
    tlf_bsr_product_destroy(product);
    fake.capturing = true;
    FAILS(pair(a, a, NULL, &product), TLF_UNSUPPORTED, "is being captured");
    destroy_plans();
    CHECK(fake.launches == launches && fake.allocations == fake.frees && heap_live() == 0);
}

RUN(CASE(every_unstacked_variant_launches), CASE(blocks_of_the_tiles_size_are_read_in_place),
    CASE(the_librarys_own_choice_is_of_the_gpus_family),
    CASE(a_short_workspace_or_a_captured_plan_launches_nothing))
