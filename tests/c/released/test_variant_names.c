/* Every GEMM variant of release 0.1 still runs, with every choice that it took then. */
#include "plan/recorder.h"
#include "support/problems.h"

#include <stdio.h>

typedef struct released {
    int family, tokens, rows;
    bool prepacked;
} released;

static const released variants[] = {
    {90, 16, 128, 1},  {90, 32, 128, 1},  {90, 48, 128, 1},  {90, 64, 128, 1},  {90, 96, 128, 1},
    {90, 128, 128, 1}, {90, 160, 128, 1}, {90, 16, 192, 1},  {90, 48, 192, 1},  {90, 96, 192, 1},
    {90, 128, 192, 1}, {90, 144, 192, 1}, {90, 96, 256, 1},  {90, 128, 256, 1}, {90, 144, 256, 1},
    {90, 16, 256, 1},  {90, 32, 256, 1},  {90, 64, 256, 1},  {90, 16, 128, 0},  {90, 64, 128, 0},
    {90, 128, 128, 0}, {90, 128, 192, 0}, {90, 128, 256, 0}, {90, 16, 256, 0},  {90, 64, 256, 0},
    {80, 16, 64, 1},   {80, 32, 128, 1},  {80, 64, 192, 1},  {80, 64, 256, 1},  {80, 16, 64, 0},
    {80, 64, 256, 0}};

static const char *spell(released v, int splits, int stages) {
    static char name[96];
    int used = snprintf(name, sizeof name, "sm%d_t%d_r%d_%s", v.family, v.tokens, v.rows,
                        v.prepacked ? "prepacked" : "raw");
    if (splits)
        used += snprintf(name + used, sizeof name - (size_t)used, ",splits=%d,band=5", splits);
    if (stages)
        (void)snprintf(name + used, sizeof name - (size_t)used, ",stages=%d", stages);
    note("%s", name);
    return name;
}

/* As that release divided its shared memory. */
static int most_stages(released v) {
    int64_t ring = (227 << 10) - 4608 - 32 * v.rows;
    return (int)tlf_min(ring / tlf_round_up(256 * v.tokens + 72 * v.rows, 1024), 16);
}

static call product(bool prepacked, int64_t m, bool gated) {
    start_on(TLF_CUDA);
    describe_h100();
    tlf_nvfp4_layout layout = prepacked ? TLF_NVFP4_PREPACKED_V1 : TLF_NVFP4_PLAIN;
    call c = gemm_call(TLF_F16, layout, m, 4096, 7168);
    if (gated)
        c.gemm.b2 = nvfp4_matrix(layout, 0, 4096, 7168);
    return c;
}

/* That release needed no workspace for a prepack. */
static tlf_call_info run(released v, call c) {
    tlf_call_info info;
    SUCCEEDS(provide_workspace(&c, &info));
    if (v.prepacked)
        c.exec.workspace = NULL;
    recorded.count = 0;
    SUCCEEDS(submit(&c));
    CHECK(recorded.count > 0 && info.variant[2] == '0' + v.family / 10);
    return info;
}

static void run_named_and_tuned(released v, int splits, int stages) {
    call c = product(v.prepacked, ONE_OF(1, 16, 100, 512, 4000), ONE_IN(2)), named = c;
    named.exec.variant = spell(v, splits, stages);
    tlf_call_info info = run(v, named);
    char text[1024];
    (void)snprintf(text, sizeof text, ",splits=%d,", splits);
    CHECK(splits < 2 || strstr(info.variant, text));
    CHECK(!splits || strstr(info.variant, ",band=5"));

    int bytes = snprintf(text, sizeof text,
                         "tilefish-tuning 1\nunnamed | nvfp4_gemm m=%d n=4096 k=7168%s%s | %s",
                         (int)c.gemm.a.shape[0], c.gemm.b2.data.data ? " gated=1" : "",
                         v.prepacked ? " prepacked=1" : "", named.exec.variant);
    SUCCEEDS(tlf_tuning_load_text(text, (size_t)bytes));
    tlf_call_info tuned = run(v, c);
    CHECK(tuned.tuning == TLF_TUNED && !strcmp(tuned.variant, info.variant));
    SUCCEEDS(tlf_tuning_load(NULL));
}

TEST(every_name_runs_as_an_option_and_from_a_tuning_file) {
    for (const released *v = variants; v < variants + TLF_COUNT(variants); v++) {
        bool hopper = v->family == 90;
        for (int splits = 0; splits <= (hopper ? 8 : 1); splits++)
            for (int stages = 0; stages <= (hopper ? most_stages(*v) : 0); stages += 1 + !stages)
                run_named_and_tuned(*v, splits, stages);
    }
}

TEST(stages_that_fit_are_kept) {
    call c = product(true, 512, true);
    c.exec.variant = "sm90_t128_r128_prepacked,stages=3";
    CHECK(strstr(run(variants[0], c).variant, ",stages=3,"));
}

TEST(what_was_refused_still_is) {
    call good = product(true, 512, false);
    tlf_call_info info = {.struct_size = sizeof info};
    const struct {
        const char *variant, *cause;
        tlf_status status;
    } refused[] = {{"sm90_t128_r256_raw", "does not serve", TLF_UNSUPPORTED},
                   {"sm90_t128_r256_prepacked,stages=16", "shared memory", TLF_UNSUPPORTED},
                   {"sm90_t128_r256_prepacked,stages=1", "stages=1", TLF_UNSUPPORTED},
                   {"sm90_t112_r256_prepacked", "expected a name", TLF_INVALID_ARGUMENT}};
    for (int i = 0; i < TLF_COUNT(refused); i++) {
        good.exec.variant = refused[i].variant;
        FAILS(query_args(GEMM, good.bytes, &info), refused[i].status, refused[i].cause);
    }
    good.exec.variant = "sm90_t128_r256_prepacked";
    make_up_portable_gpu();
    FAILS(query_args(GEMM, good.bytes, &info), TLF_UNSUPPORTED, "compute capability 9.0");
    good.exec.backend = TLF_CPU;
    FAILS(query_args(GEMM, good.bytes, &info), TLF_UNSUPPORTED, "another back end");
}

/* That release gave 2 * M * K bytes as all that raw weights need. */
TEST(raw_weights_run_in_the_workspace_that_they_needed) {
    int queued = 0;
    for (int64_t m = 1; m <= 8192; m *= 2) {
        call c = product(false, m, true);
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        c.exec.workspace_bytes = (size_t)(2 * m * 7168);
        queued += info.workspace_bytes > c.exec.workspace_bytes;
        recorded.count = 0;
        SUCCEEDS(submit(&c));
    }
    CHECK(queued > 0);
}

RUN(CASE(raw_weights_run_in_the_workspace_that_they_needed),
    CASE(every_name_runs_as_an_option_and_from_a_tuning_file), CASE(stages_that_fit_are_kept),
    CASE(what_was_refused_still_is))
