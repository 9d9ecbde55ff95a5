/* Machines that cannot run the kernels, and many threads meeting a good one at once. */
#include "driver/harness.h"

#include <pthread.h>
#include <stdlib.h>

enum { THREADS = 8, WORKSPACE_BYTES = 1 << 28 };

/* GPU calls are refused with `text`, and the CPU still works. */
static void check_unusable(tlf_status status, const char *text) {
    for (entry e = 0; e <= BSR_CREATE; e++) {
        call good = sample_call(e);
        OUTCOME(status, text, );
    }
    tlf_variant_info v = {.struct_size = sizeof v};
    SUCCEEDS(tlf_variant_get(TLF_OP_ATTENTION, tlf_variant_count(TLF_OP_ATTENTION) - 1, 0, &v));
    CHECK(v.backend == TLF_CUDA && !v.available && !fake.retains && !fake.launches);
    start_on(TLF_CPU);
    call good = sample_call(ATTENTION);
    ACCEPTED();
}

DRIVER_TEST(no_gpu) {
    fake.devices = 0;
    int32_t count = -1;
    FAILS(tlf_cuda_device_count(&count), TLF_NO_DEVICE, "no CUDA-capable device");
    CHECK(count == 0);
    check_unusable(TLF_NO_DEVICE, "no CUDA-capable device");
}

DRIVER_TEST(an_old_driver) {
    fake.version = 11080;
    check_unusable(TLF_NO_DEVICE, "supports CUDA 11.8");
}

DRIVER_TEST(the_oldest_driver_of_the_toolkits_major_version) {
    fake.version = CUDA_VERSION / 1000 * 1000;
    call c = sample_call(ATTENTION);
    SUCCEEDS(run(&c));
}

DRIVER_TEST(a_driver_that_lacks_a_function) {
    fake.missing_function = "cuTensorMapEncodeTiled";
    check_unusable(TLF_NO_DEVICE, "lacks cuTensorMapEncodeTiled");
}

DRIVER_TEST(a_gpu_without_kernels_beside_one_with) {
    fake.compute_capability[0] = 75;
    tlf_device_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_device_get(TLF_CUDA, 0, &info));
    CHECK(!info.supported && info.compute_capability == 75);
    check_unusable(TLF_UNSUPPORTED, "compute capability 7.5; the kernels need 8.0 or later");
    start_on(TLF_CUDA);
    call c = sample_call(ATTENTION);
    c.exec.device = 1;
    SUCCEEDS(run(&c));
}

/* No build has machine code for this GPU. */
DRIVER_TEST(a_driver_too_old_for_the_ptx) {
    fake.compute_capability[0] = 990;
    fake.compute_capability[1] = 86;
    fake.refuses_ptx = true;
    call c = sample_call(ATTENTION);
    FAILS(run(&c), TLF_NO_DEVICE, "PTX for the GPU: update the driver");
    CHECK(!fake.launches);
    c.exec.device = 1;
    SUCCEEDS(run(&c));
}

DRIVER_TEST(a_bad_arch_in_the_environment) {
    call good = sample_call(ATTENTION);
    tlf_variant_info v = {.struct_size = sizeof v};
    setenv("TILEFISH_ARCH", "80", 1);
    INVALID("TILEFISH_ARCH is \"80\"; expected sm90, sm100, sm120, sm80", (void)0);
    FAILS(tlf_variant_get(TLF_OP_ATTENTION, tlf_variant_count(TLF_OP_ATTENTION) - 1, 0, &v),
          TLF_INVALID_ARGUMENT, "TILEFISH_ARCH");
    setenv("TILEFISH_ARCH", "sm90", 1);
    fake.compute_capability[0] = 89;
    OUTCOME(TLF_UNSUPPORTED, "this GPU has 8.9", );
    good.exec.device = 1;
    SUCCEEDS(run(&good));
}

DRIVER_TEST(a_device_that_is_not_there) {
    call good = sample_call(GEMM);
    OUTCOME(TLF_NO_DEVICE, "device is 2", c.exec.device = 2);
    OUTCOME(TLF_NO_DEVICE, "device is -1", c.exec.device = -1);
    OUTCOME(TLF_NO_DEVICE, "device is 64", c.exec.device = 64);
}

DRIVER_TEST(describing_a_gpu_makes_no_context) {
    tlf_device_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_device_get(TLF_CUDA, 1, &info));
    assert_string_equal(info.name, "Fake GPU 1");
    CHECK(info.supported && info.processors == 132 && info.driver_version == CUDA_VERSION);
    CHECK(info.memory_bytes_per_second == 3352320000000 && !fake.retains);
}

static pthread_barrier_t together;
static call calls[BSR_CREATE + 1];

static void *make_calls(void *number) {
    intptr_t thread = (intptr_t)number;
    pthread_barrier_wait(&together);
    for (int i = 0; i < TLF_COUNT(calls); i++) {
        call c = calls[(i + thread / 4) % TLF_COUNT(calls)];
        c.exec.device = (int32_t)(thread % 2);
        SUCCEEDS(submit(&c));
        CHECK(fake_context_depth() == 0);
    }
    return NULL;
}

static bool race(const void *argument __attribute__((unused))) {
    for (entry e = 0; e <= BSR_CREATE; e++) {
        calls[e] = sample_call(e);
        calls[e].exec.workspace = take(WORKSPACE_BYTES);
        calls[e].exec.workspace_bytes = WORKSPACE_BYTES;
    }
    CHECK(fake.calls == 0 && !pthread_barrier_init(&together, NULL, THREADS));
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, make_calls, (void *)i));
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(fake.retains == 2 && fake.launches >= THREADS * TLF_COUNT(calls));
    return true;
}

/* The fake refuses an image that is loaded twice. */
TEST(eight_threads_make_their_first_calls_at_once) {
    for (int round = 0; round < 20; round++)
        in_new_process(race, NULL);
}

RUN(CASE(no_gpu), CASE(an_old_driver), CASE(the_oldest_driver_of_the_toolkits_major_version),
    CASE(a_driver_that_lacks_a_function), CASE(a_gpu_without_kernels_beside_one_with),
    CASE(a_driver_too_old_for_the_ptx), CASE(a_bad_arch_in_the_environment),
    CASE(a_device_that_is_not_there), CASE(describing_a_gpu_makes_no_context),
    CASE(eight_threads_make_their_first_calls_at_once))
