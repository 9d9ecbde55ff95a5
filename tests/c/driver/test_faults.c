/* Fails each driver call that an entry point makes, in turn, from its very first use. */
#include "driver/harness.h"
#include "support/heap.h"

#include <stdio.h>

typedef struct fault {
    entry entry;
    long call; /* from 1 */
    CUresult error;
    call (*make)(void); /* in place of the entry's sample */
} fault;

static const CUresult errors[] = {CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_OUT_OF_MEMORY};

static void arm(const fault *f) {
    fake.fail_at = fake.calls + f->call;
    fake.failure = f->error;
}

static void check_reported(const fault *f, tlf_status status) {
    char text[64];
    (void)snprintf(text, sizeof text, "CUDA error %d: the fake's explanation", (int)f->error);
    FAILS(status, f->error == CUDA_ERROR_OUT_OF_MEMORY ? TLF_OUT_OF_MEMORY : TLF_DRIVER_ERROR,
          text);
}

/* Returns false once the entry point makes too few calls to reach the fault. */
static bool survive(const void *argument) {
    const fault *f = argument;
    int32_t devices = 0;
    SUCCEEDS(tlf_cuda_device_count(&devices));
    /* The fault of half the runs comes with another device's context current. */
    if (f->error == CUDA_ERROR_OUT_OF_MEMORY)
        enter_device(1);
    call c = f->make ? f->make() : sample_call(f->entry);
    int depth = fake_context_depth(), held = fake.allocations - fake.frees;
    long live = heap_live();

    arm(f);
    tlf_status status = run(&c);
    if (!fake.failed) {
        SUCCEEDS(status);
        return false;
    }
    note("%s, with call %ld, %s, failing", name_of(f->entry), f->call, fake.failed);
    check_reported(f, status);
    CHECK(fake_context_depth() == depth);
    CHECK(fake.allocations - fake.frees == held && heap_live() == live);

    int launches = fake.launches;
    SUCCEEDS(run(&c));
    CHECK(fake.launches > launches && fake.retains == 1 + depth);
    destroy_plans();
    CHECK(fake.allocations == fake.frees && heap_live() == 0);
    return true;
}

TEST(each_driver_call_may_fail) {
    for (entry e = 0; e < ALL_ENTRIES; e++)
        for (int i = 0; i < TLF_COUNT(errors); i++) {
            fault f = {e, 1, errors[i], NULL};
            while (in_new_process(survive, &f))
                f.call++;
            CHECK(f.call > 4); /* at the least: read, push, launch, pop */
        }
}

static call longest_chain(void) {
    return experts_call(TLF_BF16, PREPACKED_NVFP4, TLF_FP8, 8192, 2, (layer){4096, 4096, true, 8});
}

static call two_copies(void) {
    return create_call(TLF_F16, 4096, 4096, 32, 32, 25);
}

TEST(each_driver_call_of_a_long_chain_or_a_second_copy_may_fail) {
    fault faults[] = {{MATRIX_MOE, 1, errors[0], longest_chain},
                      {BSR_CREATE, 1, errors[1], two_copies}};
    for (fault *f = faults; f < faults + TLF_COUNT(faults); f++) {
        while (in_new_process(survive, f))
            f->call++;
        CHECK(f->call > 16);
    }
}

/* Plans a x a, runs it and destroys the plan. Blocks this small are staged, in a second launch. */
static tlf_status square(tlf_bsr *a) {
    tlf_bsr_product *product = NULL;
    tlf_status status = pair(a, a, NULL, &product);
    if (status != TLF_OK) {
        CHECK(!product);
        return status;
    }
    tlf_call_info info;
    tlf_bsr_product_matmul_args args = matmul_of(product, TENSOR(TLF_F16, 512, 512), &info);
    CHECK(info.workspace_bytes > 0);
    status = tlf_bsr_product_matmul(&args);
    fake.fail_at = 0; /* destroying has no status to report a fault with */
    tlf_bsr_product_destroy(product);
    return status;
}

static bool survive_in_product(const void *argument) {
    const fault *f = argument;
    call create = create_call(TLF_F16, 512, 512, 16, 16, 10);
    create.create.no_merge = 1;
    SUCCEEDS(run(&create));
    if (f->error == CUDA_ERROR_OUT_OF_MEMORY)
        enter_device(1);
    int depth = fake_context_depth(), held = fake.allocations - fake.frees;
    long live = heap_live();

    arm(f);
    tlf_status status = square(last_plan());
    if (!fake.failed) {
        SUCCEEDS(status);
        return false;
    }
    note("sparse times sparse, with call %ld, %s, failing", f->call, fake.failed);
    check_reported(f, status);
    CHECK(fake_context_depth() == depth);
    CHECK(fake.allocations - fake.frees == held && heap_live() == live);

    int launches = fake.launches;
    SUCCEEDS(square(last_plan()));
    CHECK(fake.launches == launches + 2);
    destroy_plans();
    CHECK(fake.allocations == fake.frees && heap_live() == 0);
    return true;
}

TEST(each_driver_call_of_a_sparse_product_may_fail) {
    for (int i = 0; i < TLF_COUNT(errors); i++) {
        fault f = {.call = 1, .error = errors[i]};
        while (in_new_process(survive_in_product, &f))
            f.call++;
        CHECK(f.call > 8); /* at the least: push, allocate, copy, pop; push, two launches, pop */
    }
}

static bool survive_in_destroy(const void *argument) {
    sample_call(BSR_MATMUL);
    arm(argument);
    destroy_plans();
    fake.fail_at = 0;
    CHECK(fake_context_depth() == 0 && heap_live() == 0);
    call c = sample_call(BSR_MATMUL);
    SUCCEEDS(run(&c));
    return fake.failed != NULL;
}

TEST(destroying_a_plan_outlasts_the_driver) {
    fault f = {.call = 1, .error = CUDA_ERROR_DEINITIALIZED};
    while (in_new_process(survive_in_destroy, &f))
        f.call++;
    CHECK(f.call > 4);
}

/* A driver that did not start stays so, and every later call gives the same reason. */
static bool survive_in_start(const void *argument) {
    arm(argument);
    int32_t devices = -1;
    tlf_status status = tlf_cuda_device_count(&devices);
    if (!fake.failed)
        return false;
    note("%s failing", fake.failed);
    FAILS(status, TLF_NO_DEVICE, "driver");
    CHECK(devices == 0);
    char reason[512];
    (void)snprintf(reason, sizeof reason, "%s", tlf_last_error());
    call good = sample_call(ATTENTION);
    OUTCOME(TLF_NO_DEVICE, reason, );
    return true;
}

TEST(each_step_of_starting_may_fail) {
    fault f = {.call = 1, .error = CUDA_ERROR_UNKNOWN};
    while (in_new_process(survive_in_start, &f))
        f.call++;
    CHECK(f.call > 4);
}

static void fail_each_allocation(call c) {
    long n = 1;
    for (;; n++) {
        heap_fail_in(n);
        tlf_status status = run(&c);
        if (!heap_fail_in(0))
            break;
        FAILS(status, TLF_OUT_OF_MEMORY, "allocate");
        CHECK(fake.allocations == fake.frees && heap_live() == 0);
    }
    CHECK(n > 1 && last_plan());
}

DRIVER_TEST(each_host_allocation_of_a_plan_may_fail) {
    fail_each_allocation(create_call(TLF_F16, 100, 100, 5, 5, 30));
    destroy_plans();
    fail_each_allocation(two_copies());
    CHECK(fake.allocations - fake.frees == 2);
}

RUN(CASE(each_driver_call_may_fail),
    CASE(each_driver_call_of_a_long_chain_or_a_second_copy_may_fail),
    CASE(each_driver_call_of_a_sparse_product_may_fail),
    CASE(destroying_a_plan_outlasts_the_driver), CASE(each_step_of_starting_may_fail),
    CASE(each_host_allocation_of_a_plan_may_fail))
