/* The rules that all calls share: struct sizes, tlf_exec, views, messages and host memory. */
#include "support/heap.h"
#include "support/problems.h"

#include <pthread.h>

/* Each struct's size in its first release. Callers built then must keep working. */
static const size_t first_sizes[ALL_ENTRIES] = {1168, 272, 1408, 480, 472, 696, 368, 160,
                                                256,  640, 1424, 680, 168, 160, 72,  792};

TEST(every_sample_runs_and_writes) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call good = sample_call(e);
        ACCEPTED();
        CHECK(arena_untouched() == (e == BSR_CREATE || e == BSR_UPDATE));
    }
}

TEST(older_callers_work) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call good = sample_call(e);
        good.struct_size = first_sizes[e];
        memset(good.bytes + good.struct_size, 0xff, sizeof good.bytes - good.struct_size);
        ACCEPTED();
        INVALID("args.struct_size is", c.struct_size--);
        INVALID("args.struct_size is 0", c.struct_size = 0);
        INVALID("args.struct_size is", c.struct_size = SIZE_MAX);
        FAILS(submit_args(e, NULL), TLF_INVALID_ARGUMENT, "args is NULL");
    }
}

TEST(newer_callers_work_until_they_set_a_new_field) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call good = sample_call(e);
        size_t known = good.struct_size;
        good.struct_size += 64;
        ACCEPTED(c.bytes[known + 64] = 1);
        UNSUPPORTED("sets a field at byte", c.bytes[known] = 1);
        UNSUPPORTED("sets a field at byte", c.bytes[known + 63] = 1);
    }
}

TEST(info_structs_are_filled_up_to_their_size) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        if (!has_query(e))
            continue;
        call c = sample_call(e);
        struct {
            tlf_call_info info;
            uint64_t newer, beyond;
        } out = {{.struct_size = sizeof out.info + 8}, 1, 1};
        SUCCEEDS(query_args(e, c.bytes, &out.info));
        CHECK(out.info.struct_size == sizeof out.info + 8 && !out.newer && out.beyond == 1);
        CHECK(!out.info.workspace_bytes && !strncmp(out.info.variant, "cpu_", 4));
        out.info.struct_size = 16;
        FAILS(query_args(e, c.bytes, &out.info), TLF_INVALID_ARGUMENT, "info.struct_size is 16");
        FAILS(query_args(e, c.bytes, NULL), TLF_INVALID_ARGUMENT, "info is NULL");
    }
}

TEST(exec_is_checked) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call good = sample_call(e);
        INVALID("exec.backend is 2", c.exec.backend = 2);
        INVALID("exec.reserved is 1", c.exec.reserved = 1);
        INVALID("exec.threads is -1", c.exec.threads = -1);
        INVALID("exec.threads is 1000000", c.exec.threads = 1000000);
        INVALID("exec.variant is \"fast\"", c.exec.variant = "fast");
        UNSUPPORTED("exec.variant", c.exec.variant = "cpu_generic,splits=2");
        ACCEPTED(c.exec.variant = "cpu_generic", c.exec.threads = 3);
    }
}

TEST(a_cuda_call_never_runs_on_the_cpu) {
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        if (e == BSR_UPDATE || e == BSR_MATMUL) /* these run where their plan is */
            continue;
        call good = sample_call(e);
        OUTCOME(TLF_NO_DEVICE, "", c.exec.backend = TLF_CUDA, c.exec.device = 1000);
        CHECK(strcmp(tlf_last_error(), "unset") != 0);
    }
}

TEST(variants_are_listed_and_cpu_calls_take_only_their_own) {
    const entry entries[] = {ATTENTION, GEMM, BSR_CREATE};
    tlf_variant_info v = {.struct_size = sizeof v}, other = v;
    for (tlf_operator op = 0; op <= TLF_OP_BSR_MATMUL; op++) {
        call good = sample_call(entries[op]);
        CHECK(tlf_variant_count(op) > 1);
        for (int i = 0; i < tlf_variant_count(op); i++) {
            SUCCEEDS(tlf_variant_get(op, i, 0, &v));
            bool runs = v.backend == TLF_CPU && v.available;
            OUTCOME(runs ? TLF_OK : TLF_UNSUPPORTED, v.name, c.exec.variant = v.name);
            for (int j = 0; j < i; j++) {
                SUCCEEDS(tlf_variant_get(op, j, 0, &other));
                assert_string_not_equal(v.name, other.name);
            }
        }
        FAILS(tlf_variant_get(op, -1, 0, &v), TLF_INVALID_ARGUMENT, "index is -1");
        FAILS(tlf_variant_get(op, tlf_variant_count(op), 0, &v), TLF_INVALID_ARGUMENT, "index is");
    }
    CHECK(tlf_variant_count((tlf_operator)9) == 0);
    FAILS(tlf_variant_get((tlf_operator)9, 0, 0, &v), TLF_INVALID_ARGUMENT, "op is 9");
}

TEST(devices_are_described) {
    tlf_device_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_device_get(TLF_CPU, 0, &info));
    CHECK(info.supported && info.processors > 0 && info.name[0]);
    FAILS(tlf_device_get((tlf_backend)5, 0, &info), TLF_INVALID_ARGUMENT, "backend is 5");
    FAILS(tlf_device_get(TLF_CPU, 0, NULL), TLF_INVALID_ARGUMENT, "info is NULL");
    FAILS(tlf_cuda_device_count(NULL), TLF_INVALID_ARGUMENT, "count is NULL");
}

TEST(malformed_views_are_refused) {
    call good = sample_call(GEMM);
    INVALID("a is absent", c.gemm.a = (tlf_tensor){0});
    INVALID("dtype 99", c.gemm.a.dtype = 99);
    INVALID("dtype -1", c.gemm.a.dtype = -1);
    INVALID("a has 6 dimensions", c.gemm.a = tlf_contiguous(c.gemm.a.data, TLF_F16, 6, NULL));
    INVALID("a has -1 dimensions", c.gemm.a.ndim = -1);
    INVALID("a.shape[0] is -3", c.gemm.a.shape[0] = -3);
    INVALID("a.shape[0] is -1", c.gemm.a = tlf_contiguous(c.gemm.a.data, TLF_F16, 2, NULL));
    INVALID("a.strides[0] is -32", c.gemm.a.strides[0] = -32);
    INVALID("element count overflows", c.gemm.a.shape[0] = INT64_MAX);
    INVALID("overflow the address space", c.gemm.a.strides[0] = INT64_MAX);
    INVALID("a.data is NULL", c.gemm.a.data = NULL);
    INVALID("a.data is 0x", c.gemm.a = shifted(c.gemm.a, 1));
    INVALID("bias is absent", c.gemm.bias.data = take(16));
    ACCEPTED(c.gemm.a.strides[0] = 0);
}

TEST(overlap_is_judged_to_the_byte) {
    call good = sample_call(GEMM);
    char *memory = take(1024);
    good.gemm.a.data = memory + 512; /* 192 bytes; out has 30 */
    ACCEPTED(c.gemm.out.data = memory + 512 - 30);
    INVALID("overlaps a (", c.gemm.out.data = memory + 512 - 28);
    INVALID("overlaps a (", c.gemm.out.data = memory + 512 + 190);
    ACCEPTED(c.gemm.out.data = memory + 512 + 192);
    INVALID("out overlaps itself", c.gemm.out.strides[0] = 4);
    INVALID("out overlaps itself", c.gemm.out.strides[0] = 0);
}

static void *fail_elsewhere(void *started_empty) {
    *(bool *)started_empty = !*tlf_last_error();
    tlf_attention(NULL);
    return NULL;
}

TEST(each_thread_has_its_own_message) {
    FAILS(tlf_cuda_device_count(NULL), TLF_INVALID_ARGUMENT, "count is NULL");
    pthread_t thread;
    bool started_empty = false;
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, &started_empty));
    CHECK(!pthread_join(thread, NULL) && started_empty);
    assert_string_equal(tlf_last_error(), "count is NULL");
}

TEST(each_host_allocation_may_fail) {
    int failures = 0;
    for (entry e = 0; e < ALL_ENTRIES; e++) {
        call c = sample_call(e);
        for (long n = 1;; n++, failures++) {
            long live = heap_live();
            arena_poison();
            heap_fail_in(n);
            tlf_status status = submit(&c);
            if (!heap_fail_in(0)) {
                SUCCEEDS(status);
                break;
            }
            FAILS(status, TLF_OUT_OF_MEMORY, "allocate");
            CHECK(heap_live() == live && arena_untouched());
        }
    }
    CHECK(failures > 0);
}

RUN(CASE(every_sample_runs_and_writes), CASE(older_callers_work),
    CASE(newer_callers_work_until_they_set_a_new_field),
    CASE(info_structs_are_filled_up_to_their_size), CASE(exec_is_checked),
    CASE(a_cuda_call_never_runs_on_the_cpu),
    CASE(variants_are_listed_and_cpu_calls_take_only_their_own), CASE(devices_are_described),
    CASE(malformed_views_are_refused), CASE(overlap_is_judged_to_the_byte),
    CASE(each_thread_has_its_own_message), CASE(each_host_allocation_may_fail))
