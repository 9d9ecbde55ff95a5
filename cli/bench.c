/* `tilefish bench`: times one case on some variants, and verifies the output that it timed. The
 * inputs and the reference are made once for all the variants. */
#include "bench.h"

#include <inttypes.h>
#include <stdio.h>

#include "device.h"
#include "roofline.h"
#include "script.h"
#include "watchdog.h"

static const double ROTATION_BYTES = 160e6; /* over three times an H100's L2 cache */
enum { MAX_SETS = 1024 };

typedef struct {
    double tflops, tbps, share;
    const char *limit;
} Rates;

static Rates rates_of(const Job *job, const Row *row) {
    double seconds = row->timing.median;
    const Roofline *roofline = device_roofline();
    double bytes = job->bytes_read + job->bytes_written;
    double peak = roofline->flops * (row->info.precision == TLF_FP8 ? 2 : 1);
    double compute = job->flops / peak, memory = bytes / roofline->bytes;
    Rates rates = {1e-12 * job->flops / seconds, 1e-12 * bytes / seconds, NAN, "unknown"};
    if (!isnan(compute + memory)) {
        rates.share = fmax(compute, memory) / seconds;
        rates.limit = compute > memory ? "compute" : "memory";
    }
    return rates;
}

static int count_sets(const Job *job, const Options *options) {
    if (options->warm || job->bytes_read == 0)
        return 1;
    int64_t affordable = device.info.memory_bytes / 8 / job_bytes_per_set(job);
    int64_t wanted = (int64_t)ceil(ROTATION_BYTES / job->bytes_read);
    return (int)clamp64(min64(wanted, affordable), 1, MAX_SETS);
}

static void print_heading(const Case *c, const Job *job, const Options *options) {
    static bool printed_device;
    const Roofline *roofline = device_roofline();
    if (!printed_device)
        printf("%s (%s): limits of %.4g TFLOP/s and %.3g TB/s, %s\n", device.label,
               device.info.name, 1e-12 * roofline->flops, 1e-12 * roofline->bytes,
               roofline->source);
    printed_device = true;
    Text flags = {0};
    case_format(c, &flags);
    printf("\n%s  [%d set%s, %.1f MB; %" PRId64 " samples]\n", flags.data, job->sets,
           job->sets > 1 ? "s" : "", 1e-6 * job->sets * job->bytes_read, options->samples);
    printf("  %-40s %9s %9s %9s %7s %8s %7s %14s  %s\n", "variant", "median us", "mean", "p99",
           "std", "TFLOP/s", "TB/s", "roofline", "output");
}

static void print_row(const Job *job, const Row *row) {
    const Timing *t = &row->timing;
    Text name = {0};
    bool automatic = !*row->requested && job->op->library_operator != NO_VARIANTS;
    text_add(&name, "%s%s", automatic ? "auto: " : "",
             row->info.variant[0] ? row->info.variant : "-");
    Rates rates = rates_of(job, row);
    printf("  %-40s ", name.data);
    if (t->median > 0)
        printf("%9.2f %9.2f %9.2f %7.2f %8.4g %7.3g %5.1f%% %-7s  ", 1e6 * t->median, 1e6 * t->mean,
               1e6 * t->p99, 1e6 * t->deviation, rates.tflops, rates.tbps, 100 * rates.share,
               rates.limit);
    puts(row->verdict.report.length ? "FAILED" : "ok");
    print_findings(&row->verdict, repeat_command());
}

void bench_begin_json(const Case *c) {
    Text flags = {0};
    case_format(c, &flags);
    printf("{\"operator\": \"%s\", \"case\": ", json_name(c->op));
    params_print_json(c->op->params, c->params);
    printf(", \"flags\": ");
    print_json_string(flags.data);
    printf(", \"version\": \"%s\", \"device\": \"%s\", \"device_name\": ", tlf_version(),
           device.label);
    print_json_string(device.info.name);
}

static void print_row_json(const Case *c, const Job *job, const Row *row, const Options *options) {
    const Timing *t = &row->timing;
    Rates rates = rates_of(job, row);
    bench_begin_json(c);
    printf(", \"requested\": ");
    print_json_string(*row->requested ? row->requested : "auto");
    printf(", \"variant\": ");
    print_json_string(row->info.variant);
    printf(", \"precision\": \"%s\"", row->info.precision == TLF_FP8 ? "fp8" : "exact");
    printf(", \"sets\": %d, \"warmups\": %" PRId64 ", \"samples\": %" PRId64
           ", \"calls_per_sample\": %" PRId64 ", \"flops\": %.0f, \"bytes\": %.0f",
           job->sets, options->warmups, options->samples, t->calls, job->flops,
           job->bytes_read + job->bytes_written);
    print_json_number("rotated_mb", 1e-6 * job->sets * job->bytes_read);
    print_json_number("median_us", 1e6 * t->median);
    print_json_number("mean_us", 1e6 * t->mean);
    print_json_number("p99_us", 1e6 * t->p99);
    print_json_number("std_us", 1e6 * t->deviation);
    print_json_number("min_us", 1e6 * t->least);
    print_json_number("tflops", rates.tflops);
    print_json_number("tb_per_s", rates.tbps);
    print_json_number("roofline_share", rates.share);
    print_json_number("worst_error", row->verdict.worst);
    printf(", \"limit\": \"%s\", \"verified\": %s, \"failure\": ", rates.limit,
           row->verdict.report.length ? "false" : "true");
    print_json_string(row->verdict.report.data);
    printf(", \"repeat\": ");
    print_json_string(repeat_command());
    puts("}");
}

tlf_status bench_query(Job *job, const Case *c, const char *variant, tlf_call_info *info) {
    variant = *variant ? variant : NULL;
    case_announce(c, "bench", variant);
    watchdog_arm();
    tlf_status status = job_query(job, variant, info);
    watchdog_disarm();
    return status;
}

void bench_measure(Job *job, const Case *c, const Options *options, Row *row) {
    Verdict *verdict = &row->verdict;
    if (!verify_status(bench_query(job, c, row->requested, &row->info), verdict))
        return;
    watchdog_arm();
    if (verify_status(job_open(job, row->info.workspace_bytes, WORKSPACE_GUARD), verdict)) {
        job_poison(job, NAN_BYTE);
        if (verify_status(time_job(job, options, &row->timing), verdict))
            verify_values(job, row->timing.last_set, verdict);
    }
    job_close(job);
    watchdog_disarm();
}

/* Drops the variants that refuse the case. That is an error for one that was named outright, and
 * when none is left. */
static int keep_accepting(Job *job, const Case *c, Variants *variants) {
    int kept = 0, code = 0;
    for (int i = 0; i < variants->count; i++) {
        const char *name = variants->items[i].name;
        tlf_call_info info;
        tlf_status status = bench_query(job, c, name, &info);
        if (status == TLF_DRIVER_ERROR)
            fatal(EXIT_DEVICE, "%s", tlf_last_error());
        if (status == TLF_OK) {
            variants->items[kept++] = variants->items[i];
        } else if (variants->items[i].listed || (i == variants->count - 1 && !kept)) {
            complain("%s, variant %s: %s: %s", c->op->name, *name ? name : "auto",
                     tlf_status_name(status), tlf_last_error());
            code = EXIT_USAGE;
        }
    }
    variants->count = kept;
    return code;
}

static void prepare(Job *job, const Options *options) {
    job_generate(job);
    job_place(job, count_sets(job, options));
    watchdog_arm();
    if (job_upload(job) != TLF_OK)
        fatal(EXIT_DEVICE, "cannot prepare the inputs: %s", tlf_last_error());
    watchdog_disarm();
}

static int bench_job(Job *job, const Case *c, const Variants *variants, const Options *options) {
    int code = 0;
    if (!options->json)
        print_heading(c, job, options);
    for (int i = 0; i < variants->count; i++) {
        Row row = {.requested = variants->items[i].name};
        bench_measure(job, c, options, &row);
        if (options->json)
            print_row_json(c, job, &row, options);
        else
            print_row(job, &row);
        code = row.verdict.report.length ? EXIT_WRONG : code;
    }
    return code;
}

static int prepare_and_work(Job *job, const Case *c, Variants *variants, const Options *options,
                            BenchWork *work) {
    job_place(job, 1);
    int code = keep_accepting(job, c, variants);
    if (!variants->count)
        return EXIT_USAGE;
    prepare(job, options);
    int result = work(job, c, variants, options);
    return result ? result : code;
}

int bench_with(const Case *c, const Options *options, BenchWork *work) {
    Variants variants;
    variants_expand(c->op, options->variant[0] ? options->variant : "auto", &variants);
    Job job;
    const char *problem = job_begin(&job, c);
    if (!problem && !variants.count)
        problem = "--variant names no variant";
    for (int i = 0; i < variants.count && c->op->library_operator == NO_VARIANTS; i++)
        problem = variants.items[i].name[0] ? "it has no variants to choose from" : problem;
    Text refusal = {0};
    if (!problem && job.refusal && !c->op->query) {
        text_add(&refusal, "K must be a %s", job.refusal);
        problem = refusal.data;
    }
    if (problem)
        complain("%s: %s", c->op->name, problem);
    int code = problem ? EXIT_USAGE : prepare_and_work(&job, c, &variants, options, work);
    job_end(&job);
    return code;
}

int bench_case(const Case *c, const Options *options) {
    return bench_with(c, options, bench_job);
}

static int run(const Request *request) {
    return script_run(&bench_command, request, bench_case);
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(PARAM_ENTRY)
                                    CASE_OPTIONS(PARAM_ENTRY) BENCH_OPTIONS(PARAM_ENTRY)
                                        INPUT_OPTIONS(PARAM_ENTRY){0}};

const Command bench_command = {
    .name = "bench",
    .summary = "time any shape, and verify the output",
    .details = "Times a case and verifies the output that it timed. Inputs rotate through 160 MB\n"
               "to stay out of cache. Times are per call; --json prints one object per line.",
    .options = options,
    .takes_operator = true,
    .run = run,
};
