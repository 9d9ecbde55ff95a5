/* Every operator and variant launches within the driver's rules. */
#include "driver/harness.h"
#include "support/heap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TRIALS = 300 };

#define STREAM ((CUstream)0x5713)

/* Runs a compute call under a capture, where it must also work. False if its variant refuses it. */
static bool compute(call *c) {
    int launches = fake.launches, before = memory_calls(), depth = fake_context_depth();
    c->exec.stream = STREAM;
    fake.last_stream = NULL;
    fake.capturing = true;
    tlf_status status = run(c);
    fake.capturing = false;
    CHECK(memory_calls() == before && fake_context_depth() == depth);
    if (status == TLF_UNSUPPORTED && c->exec.variant) {
        CHECK(fake.launches == launches);
        return false;
    }
    SUCCEEDS(status);
    CHECK(fake.launches == launches || fake.last_stream == STREAM);
    return fake.launches > launches;
}

/* Whether a random problem ran on the variant, which is NULL for the library's choice. */
static bool try_problem(tlf_operator op, const char *name, tlf_dtype dtype) {
    destroy_plans();
    start_on(TLF_CUDA);
    call c;
    if (op == TLF_OP_BSR_MATMUL) {
        c = random_create(dtype);
        c.exec.variant = name;
        tlf_status status = run(&c);
        if (status == TLF_UNSUPPORTED && name)
            return false;
        SUCCEEDS(status);
        c = random_matmul(last_plan());
    } else if (op == TLF_OP_ATTENTION) {
        c = random_attention(dtype);
    } else {
        c = (ONE_IN(5) ? random_gemm : ONE_IN(4) ? random_experts : random_layer)(dtype);
    }
    char variant[96];
    if (name) {
        const char *const choices[] = {"splits", "queue", "cluster"};
        const char *choice =
            choices[between(op == TLF_OP_BSR_MATMUL, 1 + (op != TLF_OP_ATTENTION))];
        (void)snprintf(variant, sizeof variant, ONE_IN(3) ? "%s" : "%s,%s=%d", name, choice,
                       choice == choices[1] ? ONE_OF(1, 2) : ONE_OF(1, 2, 2, 3, 4, 8, 37));
        c.exec.variant = variant;
    }
    return compute(&c);
}

static void try_variant(tlf_operator op, const char *name, int trials) {
    for (tlf_dtype dtype = TLF_F16; dtype <= TLF_BF16; dtype++) {
        int ran = 0;
        for (int i = 0; i < (ran ? trials : 20 * trials); i++)
            ran += try_problem(op, name, dtype);
        if (!ran)
            fail_at(HERE, "no random problem suits %s", name ? name : "the default");
    }
}

/* test_blackwell.c launches these. */
static bool is_for_blackwell(const char *name) {
    return strstr(name, "_fp4") != NULL;
}

static void multiply_staged_plans(void) {
    call create = create_call(TLF_F16, 32, 32, 16, 16, 0);
    SUCCEEDS(run(&create));
    tlf_bsr_product *product = NULL;
    SUCCEEDS(pair(last_plan(), last_plan(), NULL, &product));
    tlf_call_info info;
    tlf_bsr_product_matmul_args args = matmul_of(product, TENSOR(TLF_F16, 32, 32), &info);
    SUCCEEDS(tlf_bsr_product_matmul(&args));
    tlf_bsr_product_destroy(product);
}

DRIVER_TEST(every_variant_launches_and_no_kernel_is_left_over) {
    multiply_staged_plans();
    const tlf_matrix formats[] = {NVFP4_FORMAT, MXFP4_FORMAT, INT4_FORMAT(32, 1)};
    for (entry e = MATRIX_GEMM; e < ALL_ENTRIES; e++) {
        for (int i = 0; i < TLF_COUNT(formats); i++) {
            call c = sample_in_format(e, formats[i]);
            CHECK(compute(&c));
        }
    }
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call c = sample_call(e);
        SUCCEEDS(run(&c));
    }
    for (tlf_operator op = 0; op <= TLF_OP_BSR_MATMUL; op++)
        for (int i = 0; i < tlf_variant_count(op); i++) {
            tlf_variant_info v = {.struct_size = sizeof v};
            SUCCEEDS(tlf_variant_get(op, i, 0, &v));
            if (v.backend != TLF_CUDA || is_for_blackwell(v.name))
                continue;
            CHECK(v.available);
            try_variant(op, v.name, TRIALS);
        }
    CHECK(fake.early_launches > 0);
    if (fake_unused_kernel())
        fail_at(HERE, "%s is compiled, but nothing launched it", fake_unused_kernel());
}

/* `argument` is a compute capability. On 9.0, the environment asks for the portable kernels. */
static bool run_portable_kernels(const void *argument) {
    fake.compute_capability[0] = *(const int *)argument;
    if (fake.compute_capability[0] == 90)
        setenv("TILEFISH_ARCH", "sm80", 1);
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call c = sample_call(e);
        SUCCEEDS(run(&c));
    }
    for (tlf_operator op = 0; op <= TLF_OP_BSR_MATMUL; op++) {
        try_variant(op, NULL, TRIALS);
        for (int i = 0; i < tlf_variant_count(op); i++) {
            tlf_variant_info v = {.struct_size = sizeof v};
            SUCCEEDS(tlf_variant_get(op, i, 0, &v));
            if (v.backend != TLF_CUDA || is_for_blackwell(v.name))
                continue;
            CHECK(v.available == !strncmp(v.name, "sm80_", 5));
            if (v.available) {
                try_variant(op, v.name, TRIALS);
                continue;
            }
            CHECK(!try_problem(op, v.name, TLF_F16));
            CHECK(strstr(tlf_last_error(), "needs a GPU of compute capability 9.0"));
        }
    }
    return fake.early_launches == 0;
}

TEST(other_gpus_launch_the_portable_variants_and_not_hoppers) {
    const int capabilities[] = {80, 89, 90, 100, 120};
    for (int i = 0; i < TLF_COUNT(capabilities); i++)
        CHECK(in_new_process(run_portable_kernels, &capabilities[i]));
}

DRIVER_TEST(the_librarys_own_choice_launches) {
    for (tlf_operator op = 0; op <= TLF_OP_BSR_MATMUL; op++)
        try_variant(op, NULL, 10 * TRIALS);
    destroy_plans();
    for (int i = 0; i < 10 * TRIALS; i++) {
        start_on(TLF_CUDA);
        call c = random_conversion();
        compute(&c);
    }
    CHECK(fake.allocations == fake.frees && heap_live() == 0);
}

static bool first_call_in_a_capture(const void *argument) {
    call c = sample_call(*(const entry *)argument);
    return compute(&c);
}

TEST(a_first_call_can_be_captured) {
    for (entry e = 0; e < ALL_ENTRIES; e++)
        CHECK(e == BSR_CREATE || in_new_process(first_call_in_a_capture, &e));
}

DRIVER_TEST(a_capture_refuses_a_new_plan_and_survives_a_destroyed_one) {
    call c = sample_call(BSR_CREATE);
    c.exec.stream = STREAM;
    SUCCEEDS(run(&c));
    CHECK(fake.waits > 0 && fake.last_stream == STREAM);
    fake.capturing = true;
    FAILS(run(&c), TLF_UNSUPPORTED, "exec.stream is being captured");
    destroy_plans();
    CHECK(fake.allocations == fake.frees && heap_live() == 0);
    CHECK(fake_capture_mode() == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

/* Shared memory is opted into by device, so the second device must not rely on the first. */
DRIVER_TEST(calls_run_on_their_device_and_leave_the_callers_current) {
    CUcontext callers = enter_device(1), current = NULL;
    for (int device = 0; device < 2; device++) {
        for (entry e = 0; e <= BSR_CREATE; e++) {
            call c = sample_call(e);
            c.exec.device = device;
            fake.last_device = -1;
            SUCCEEDS(run(&c));
            CHECK(fake.last_device == device);
        }
        call c = matmul_call(last_plan(), 64);
        c.exec.device = !device;
        FAILS(run(&c), TLF_INVALID_ARGUMENT, "exec.device");
        c.exec.device = device;
        CHECK(compute(&c) && fake.last_device == device);
        CHECK(!cuCtxGetCurrent(&current) && current == callers && fake_context_depth() == 1);
    }
}

/* In the primary context, a call on the default stream would overtake the caller's work. */
DRIVER_TEST(calls_stay_in_the_callers_green_context) {
    CHECK(!cuInit(0) && !cuCtxPushCurrent(fake_green_context(0)));
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call c = sample_call(e);
        fake.last_context = NULL;
        SUCCEEDS(run(&c));
        CHECK(fake.last_context == fake_green_context(0) && fake_context_depth() == 1);
    }
}

static bool splits_k_after_a_first_call_in(const void *context) {
    CHECK(!cuInit(0) && !cuCtxPushCurrent((CUcontext)context));
    call c = layer_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, 16, (layer){4096, 14336, false, 0});
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    CHECK(fake_context_depth() == 1);
    return !strstr(info.variant, "splits=1");
}

/* Other splits give other bits, and the device's facts last for the process. */
TEST(a_first_call_in_a_green_context_plans_for_the_whole_gpu) {
    CHECK(in_new_process(splits_k_after_a_first_call_in, fake_green_context(0)));
}

RUN(CASE(calls_stay_in_the_callers_green_context),
    CASE(a_first_call_in_a_green_context_plans_for_the_whole_gpu),
    CASE(every_variant_launches_and_no_kernel_is_left_over), CASE(the_librarys_own_choice_launches),
    CASE(other_gpus_launch_the_portable_variants_and_not_hoppers),
    CASE(a_first_call_can_be_captured),
    CASE(a_capture_refuses_a_new_plan_and_survives_a_destroyed_one),
    CASE(calls_run_on_their_device_and_leave_the_callers_current))
