/* `tilefish profile`: times and verifies a case as `bench` does, and then has Nsight Compute run a
 * second copy of this program, which turns the profiler on for one call. */
#include <stdio.h>

#include "bench.h"
#include "device.h"
#include "gpu.h"
#include "profile/ncu.h"
#include "script.h"
#include "watchdog.h"

/* A profiled kernel starts alone on an idle GPU, which costs it a few microseconds. */
static const double AGREEMENT = 0.1, LONE_LAUNCH_US = 3;

enum { MAX_COMPARED = 2, LABEL_WIDTH = 32, COLUMN_WIDTH = 12 };

typedef struct {
    Row bench;
    Kernels kernels;
} Profile;

static double profiled_us(const Profile *p) {
    double sum = 0;
    for (int i = 0; i < p->kernels.count; i++)
        sum += p->kernels.items[i].values[METRIC_duration_us];
    return sum;
}

static bool agrees(const Profile *p) {
    double timed = 1e6 * p->bench.timing.median, excess = profiled_us(p) - timed;
    return excess >= -AGREEMENT * timed &&
           excess <= AGREEMENT * timed + LONE_LAUNCH_US * p->kernels.count;
}

/* Variants are A and B, and their kernels A1, A2 and so on. */
static void print_summary(const Profile *p, char letter) {
    printf("  %c: %s\n     bench %.2f us, profiler %.2f us: %s\n", letter, p->bench.info.variant,
           1e6 * p->bench.timing.median, profiled_us(p),
           agrees(p)
               ? "they agree"
               : "THEY DISAGREE; the profiler runs each kernel alone, at an idle GPU's clock");
    for (int i = 0; i < p->kernels.count; i++) {
        Text limit = {0};
        kernel_explain(&p->kernels.items[i], &limit);
        printf("     %c%d %s\n        limit: %s\n", letter, i + 1, p->kernels.items[i].name,
               limit.data);
    }
}

static void print_values(const Profile *p, int metric) {
    for (int i = 0; i < p->kernels.count; i++) {
        double value = p->kernels.items[i].values[metric];
        if (isnan(value))
            printf(" %*s", COLUMN_WIDTH, "n/a");
        else
            printf(" %*.*f", COLUMN_WIDTH, metrics[metric].decimals, value);
    }
}

static void print_text(const Case *c, const Profile *profiles, int count) {
    Text flags = {0};
    case_format(c, &flags);
    printf("%s  [%s]\n  %*s", flags.data, device.info.name, LABEL_WIDTH, "");
    for (int i = 0; i < count; i++) {
        for (int kernel = 0; kernel < profiles[i].kernels.count; kernel++)
            printf(" %*c%d", COLUMN_WIDTH - 1, 'A' + i, kernel + 1);
    }
    for (int metric = 0; metric < METRIC_COUNT; metric++) {
        printf("\n  %-*s", LABEL_WIDTH, metrics[metric].label);
        for (int i = 0; i < count; i++)
            print_values(&profiles[i], metric);
    }
    printf("\n\n");
    for (int i = 0; i < count; i++)
        print_summary(&profiles[i], (char)('A' + i));
    if (count == MAX_COMPARED)
        printf("  B takes %.3f of A's time in bench, and %.3f in the profiler\n",
               profiles[1].bench.timing.median / profiles[0].bench.timing.median,
               profiled_us(&profiles[1]) / profiled_us(&profiles[0]));
}

static void print_json(const Case *c, const Profile *p) {
    bench_begin_json(c);
    printf(", \"variant\": ");
    print_json_string(p->bench.info.variant);
    print_json_number("bench_us", 1e6 * p->bench.timing.median);
    print_json_number("profiler_us", profiled_us(p));
    printf(", \"agree\": %s, \"kernels\": [", agrees(p) ? "true" : "false");
    for (int i = 0; i < p->kernels.count; i++) {
        const Kernel *kernel = &p->kernels.items[i];
        printf("%s{\"name\": ", i ? ", " : "");
        print_json_string(kernel->name);
        for (int metric = 0; metric < METRIC_COUNT; metric++)
            print_json_number(metrics[metric].key, kernel->values[metric]);
        printf(", \"limit\": \"%s\"}", kernel_limit(kernel));
    }
    puts("]}");
}

static int fail(const Verdict *verdict) {
    complain("FAILED\n%srepeat with: %s", verdict->report.data, repeat_command());
    return EXIT_WRONG;
}

/* Set-up and the first call, which loads the kernels, come before the profiler starts. */
static int be_target(Job *job, const Case *c, const Variants *variants, const Options *options) {
    (void)options;
    tlf_call_info info;
    Verdict verdict = {0};
    if (!verify_status(bench_query(job, c, variants->items[0].name, &info), &verdict))
        return fail(&verdict);
    watchdog_arm();
    if (verify_status(job_open(job, info.workspace_bytes, WORKSPACE_GUARD), &verdict) &&
        verify_status(job->op->run(job, 0), &verdict)) {
        gpu_profiler_start();
        verify_status(job->op->run(job, 0), &verdict);
        gpu_profiler_stop();
    }
    job_close(job);
    watchdog_disarm();
    return verdict.report.length ? fail(&verdict) : 0;
}

static int profile_job(Job *job, const Case *c, const Variants *variants, const Options *options) {
    if (variants->count > MAX_COMPARED) {
        complain("--variant stands for %d variants; expected one, or two to compare",
                 variants->count);
        return EXIT_USAGE;
    }
    Text ncu = {0};
    if (!ncu_find(options->ncu, &ncu))
        return EXIT_DEVICE;
    Profile profiles[MAX_COMPARED] = {0};
    for (int i = 0; i < variants->count; i++) {
        Profile *p = &profiles[i];
        p->bench.requested = variants->items[i].name;
        bench_measure(job, c, options, &p->bench);
        if (p->bench.verdict.report.length)
            return fail(&p->bench.verdict);
        if (!ncu_profile(ncu.data, c, p->bench.requested, options, &p->kernels))
            return EXIT_DEVICE;
        if (options->json)
            print_json(c, p);
    }
    if (!options->json)
        print_text(c, profiles, variants->count);
    return 0;
}

static int profile_case(const Case *c, const Options *options) {
    if (device.is_gpu)
        return bench_with(c, options, options->target ? be_target : profile_job);
    complain("profile needs a GPU; `tilefish info` lists the devices");
    return EXIT_DEVICE;
}

static int run(const Request *request) {
    return script_run(&profile_command, request, profile_case);
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(PARAM_ENTRY)
                                    CASE_OPTIONS(PARAM_ENTRY) PROFILE_OPTIONS(PARAM_ENTRY)
                                        BENCH_OPTIONS(PARAM_ENTRY) INPUT_OPTIONS(PARAM_ENTRY){0}};

const Command profile_command = {
    .name = "profile",
    .summary = "run a case under Nsight Compute, and say which limit binds",
    .details = "Prints the hardware counters of each kernel in one call, beside the time that\n"
               "`bench` measures. --variant 'A;B' compares two variants.",
    .options = options,
    .takes_operator = true,
    .run = run,
};
