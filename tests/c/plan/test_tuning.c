/* The tuning file: its text, and what a loaded one does to calls. The made-up GPU has no name. */
#include "core/tuning.h"
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define HEAD "tilefish-tuning 1\n"
#define LOAD(text) tlf_tuning_load_text(text, sizeof(text) - 1)

static void use_gpu(void) {
    start_on(TLF_CUDA);
    while (make_up_gpu()->sms < 100)
        continue;
}

static call some_attention(void) {
    return attention_call(TLF_F16, 2, 100, 3000, 4, 2, 64);
}

static tlf_call_info ask(call c) {
    tlf_call_info info = {.struct_size = sizeof info};
    SUCCEEDS(query_args(c.entry, c.bytes, &info));
    return info;
}

static void load_entry(const char *gpu, const char *problem, const char *variant) {
    char text[1024];
    int bytes = snprintf(text, sizeof text, HEAD "%s | %s | %s", gpu, problem, variant);
    SUCCEEDS(tlf_tuning_load_text(text, (size_t)bytes));
}

static bool holds(const char *gpu, const char *problem, const char *expected) {
    tlf_key key;
    char variant[TLF_VARIANT_BYTES];
    tlf_key_begin(&key, problem);
    return tlf_tuning_find(gpu, &key, variant) == TLF_OK && !strcmp(variant, expected);
}

/* The environment is read once, so this test comes first. */
TEST(a_bad_file_in_the_environment_fails_calls_until_a_load) {
    use_gpu();
    setenv("TILEFISH_TUNING", __FILE__, 1);
    call good = some_attention();
    INVALID("TILEFISH_TUNING: ", (void)0);
    INVALID("test_tuning.c:1: this is not a tuning file", (void)0);
    SUCCEEDS(tlf_tuning_load(NULL));
    CHECK(tlf_tuning_absent() && ask(good).tuning == TLF_UNTUNED);
}

TEST(version_1_loads_and_its_keys_still_match) {
    use_gpu();
    char path[1024];
    (void)snprintf(path, sizeof path, "%.*s/version_1.tuning",
                   (int)(strrchr(__FILE__, '/') - __FILE__), __FILE__);
    SUCCEEDS(tlf_tuning_load(path));
    CHECK(holds("NVIDIA H100 80GB HBM3", "nvfp4_gemm m=16 n=4096 k=7168 gated=1 prepacked=1",
                "retired_variant,splits=2,tokens=16"));
    CHECK(ask(some_attention()).tuning == TLF_TUNING_STALE);
    CHECK(ask(gemm_call(TLF_F16, TLF_NVFP4_PREPACKED_V1, 100, 300, 4096)).tuning ==
          TLF_TUNING_STALE);
}

TEST(a_hopper_entry_is_stale_on_the_portable_path) {
    use_gpu();
    call c = some_attention();
    const tlf_call_info hopper = ask(c);
    make_up_portable_gpu();
    load_entry("unnamed", hopper.problem, hopper.variant);
    CHECK(ask(c).tuning == TLF_UNTUNED);
    load_entry("unnamed", ask(c).problem, hopper.variant);
    CHECK(ask(c).tuning == TLF_TUNING_STALE && !strncmp(ask(c).variant, "sm80", 4));
}

/* Every variant either takes over the call, exactly as if it were named, or is stale. */
static void check_entries(call c, tlf_operator op) {
    SUCCEEDS(tlf_tuning_load(NULL));
    const tlf_call_info untuned = ask(c);
    int changed = 0, stale = 0;
    for (int i = 0; i < tlf_variant_count(op); i++) {
        tlf_variant_info v = {.struct_size = sizeof v};
        SUCCEEDS(tlf_variant_get(op, i, 0, &v));
        note("%s | %s", untuned.problem, v.name);
        load_entry("Another GPU", untuned.problem, v.name);
        CHECK(ask(c).tuning == TLF_UNTUNED);

        load_entry("unnamed", untuned.problem, v.name);
        call named = c;
        named.exec.variant = v.name;
        tlf_call_info forced = {.struct_size = sizeof forced}, got;
        bool serves = query_args(c.entry, named.bytes, &forced) == TLF_OK;
        SUCCEEDS(provide_workspace(&c, &got));
        CHECK(got.tuning == (serves ? TLF_TUNED : TLF_TUNING_STALE));
        CHECK(!strcmp(got.variant, serves ? forced.variant : untuned.variant));
        recorded.count = 0;
        SUCCEEDS(submit(&c));
        changed += strcmp(got.variant, untuned.variant) != 0;
        stale += !serves;

        named.exec.variant = untuned.variant;
        got = ask(named);
        CHECK(got.tuning == TLF_UNTUNED && !strcmp(got.variant, untuned.variant));
    }
    CHECK(changed && stale);
    load_entry("unnamed", untuned.problem, "retired,future=3");
    CHECK(!strcmp(ask(c).variant, untuned.variant));
}

TEST(entries_steer_each_operator) {
    use_gpu();
    check_entries(some_attention(), TLF_OP_ATTENTION);
    check_entries(gemm_call(TLF_F16, TLF_NVFP4_PREPACKED_V1, 100, 300, 4096), TLF_OP_GEMM);
    layer l = {320, 4096, true, 4};
    check_entries(layer_call(TLF_BF16, PREPACKED_MXFP4, TLF_FP8, 100, l), TLF_OP_GEMM);
    check_entries(experts_call(TLF_BF16, PREPACKED_NVFP4, TLF_EXACT, 100, 2, l), TLF_OP_GEMM);
    call create = create_call(TLF_F16, 1024, 1024, 128, 128, 30);
    SUCCEEDS(submit(&create));
    check_entries(matmul_call(last_plan(), 512), TLF_OP_BSR_MATMUL);
}

static void runs_without_workspace(call c, const char *entry) {
    load_entry("unnamed", ask(c).problem, entry);
    CHECK(ask(c).tuning == TLF_TUNED && ask(c).workspace_bytes);
    SUCCEEDS(submit(&c));
}

TEST(an_entry_that_needs_a_workspace_gives_way_where_there_is_none) {
    use_gpu();
    call create = create_call(TLF_F16, 1024, 1024, 128, 128, 30);
    SUCCEEDS(submit(&create));
    runs_without_workspace(matmul_call(last_plan(), 512), "sm90_h128_n128,queue=2");
    runs_without_workspace(layer_call(TLF_BF16, PREPACKED_NVFP4, TLF_FP8, 9, (layer){.n = 64, 128}),
                           "sm90_t256_r128_nvfp4_fp8");
}

TEST(every_key_can_be_stored) {
    call (*const draws[])(tlf_dtype) = {random_attention, random_gemm, random_layer,
                                        random_experts};
    for (int trial = 0; trial < 400; trial++) {
        use_gpu();
        call c = draws[trial % TLF_COUNT(draws)](TLF_BF16);
        load_entry("unnamed", ask(c).problem, "retired");
        CHECK(ask(c).tuning == TLF_TUNING_STALE);
    }
}

TEST(each_kind_of_weights_and_precision_has_its_own_key) {
    tlf_call_info infos[4 * WEIGHT_KINDS];
    layer l = {320, 4096, true, 4};
    use_gpu();
    for (int i = 0; i < TLF_COUNT(infos); i++) {
        weights kind = (weights)(i / 4);
        tlf_precision precision = i % 2 ? TLF_FP8 : TLF_EXACT;
        infos[i] = ask(i & 2 ? experts_call(TLF_BF16, kind, precision, 100, 2, l)
                             : layer_call(TLF_BF16, kind, precision, 100, l));
        for (int j = 0; j < i; j++)
            assert_string_not_equal(infos[i].problem, infos[j].problem);
    }
}

TEST(a_first_release_info_is_not_overrun) {
    use_gpu();
    call c = some_attention();
    tlf_call_info info = {.struct_size = offsetof(tlf_call_info, problem), .problem = "mine"};
    SUCCEEDS(query_args(c.entry, c.bytes, &info));
    CHECK(*info.variant && !strcmp(info.problem, "mine"));
}

TEST(any_editor_may_save_it) {
    SUCCEEDS(LOAD("\xEF\xBB\xBF# caf\xC3\xA9\r\n tilefish-tuning\t1 # note\r\n \t\r\n"
                  "A  GPU|op\tm=1  n=2|early\r\nB | op | b,splits=2#note\r"
                  "\xEF\xBB\xBF" HEAD "\tA GPU | op m=1 n=2 | late "));
    CHECK(holds("A GPU", "op m=1 n=2", "late") && holds("B", "op", "b,splits=2"));
    CHECK(holds("A GPU", "op m=1", "") && holds("B", "op m=1 n=2", ""));
    SUCCEEDS(tlf_tuning_load_text(NULL, 0));
    CHECK(tlf_tuning_absent());
}

#define DAMAGED(line, text)                                                                        \
    FAILS(LOAD(HEAD "g | op | new\r\n\n" line), TLF_INVALID_ARGUMENT, "text:4: " text)

TEST(damage_is_named_and_changes_nothing) {
    load_entry("g", "op", "old");
    DAMAGED("g", "the problem is missing");
    DAMAGED("g | op m=1 |", "the variant is missing");
    DAMAGED("| op | v", "the GPU's name is missing");
    DAMAGED("g | op m=1.5 | v", "the problem is \"op m=1.5\"");
    DAMAGED("g | op m= | v", "the problem is");
    DAMAGED("g | op | v,splits", "the variant is \"v,splits\"");
    DAMAGED("g | op | v | w", "the variant is");
    DAMAGED("g\xC2\xA0h | op | v", "the GPU's name has the byte 0xC2");
    DAMAGED("g\0 \0", "the line has a zero byte");
    DAMAGED("tilefish-tuning", "the version line");
    FAILS(LOAD("g | op | v"), TLF_INVALID_ARGUMENT, "text:1: this is not a tuning file");
    FAILS(LOAD("tilefish-tuning 2"), TLF_UNSUPPORTED, "tilefish-tuning 2");
    FAILS(tlf_tuning_load_text(NULL, 3), TLF_INVALID_ARGUMENT, "text is NULL");
    FAILS(tlf_tuning_load("no/such"), TLF_INVALID_ARGUMENT, "cannot read the tuning file no/such");
    FAILS(tlf_tuning_load("."), TLF_INVALID_ARGUMENT, "cannot read");
    char text[2000] = HEAD;
    memset(text + strlen(HEAD), 'g', sizeof text - strlen(HEAD));
    FAILS(tlf_tuning_load_text(text, sizeof text), TLF_INVALID_ARGUMENT, "too long");
    CHECK(holds("g", "op", "old"));
}

/* Each text has an allocation of its exact size, so that a sanitizer sees any overrun. */
TEST(mutated_text_loads_or_names_a_line) {
    static const char sample[] = HEAD "a b | op m=1 n=22 | v,splits=2 # c\r\nc | op | w\n";
    for (int trial = 0; trial < 20000; trial++) {
        size_t bytes = (size_t)between(1, sizeof sample - 1);
        char *text = memcpy(malloc(bytes), sample, bytes);
        for (int64_t edits = between(0, 3); edits > 0; edits--)
            text[between(0, (int64_t)bytes - 1)] =
                (char)(ONE_IN(2) ? between(0, 255) : sample[between(0, sizeof sample - 1)]);
        tlf_tuning_table table = {0};
        if (tlf_tuning_parse("f", text, bytes, &table) != TLF_OK)
            CHECK(!table.entries && strtol(tlf_last_error() + 2, NULL, 10) >= 1);
        for (size_t i = 0; i < table.count; i++)
            CHECK(tlf_tuning_search(&table, table.entries[i].gpu, table.entries[i].problem));
        free(table.entries);
        free(text);
    }
}

static void *reload(void *failed) {
    for (int i = 0; i < 5000; i++)
        *(bool *)failed |= LOAD(HEAD "g | op | kept\nh | op | other") != TLF_OK;
    return NULL;
}

TEST(a_load_is_safe_beside_searches) {
    load_entry("g", "op", "kept");
    pthread_t thread;
    bool failed = false, found = true;
    CHECK(!pthread_create(&thread, NULL, reload, &failed));
    for (int i = 0; i < 50000; i++)
        found &= holds("g", "op", "kept");
    CHECK(!pthread_join(thread, NULL) && found && !failed);
}

RUN(CASE(a_bad_file_in_the_environment_fails_calls_until_a_load),
    CASE(version_1_loads_and_its_keys_still_match),
    CASE(a_hopper_entry_is_stale_on_the_portable_path), CASE(entries_steer_each_operator),
    CASE(an_entry_that_needs_a_workspace_gives_way_where_there_is_none),
    CASE(every_key_can_be_stored), CASE(each_kind_of_weights_and_precision_has_its_own_key),
    CASE(a_first_release_info_is_not_overrun), CASE(any_editor_may_save_it),
    CASE(damage_is_named_and_changes_nothing), CASE(mutated_text_loads_or_names_a_line),
    CASE(a_load_is_safe_beside_searches))
