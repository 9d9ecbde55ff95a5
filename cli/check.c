/* `tilefish check`: runs each variant on random cases, edge cases and large cases.
 *
 * It knows nothing about any variant. It draws cases and keeps those that the library's query
 * accepts, before making any data. A variant stops at its first failure. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "script.h"
#include "verify.h"
#include "watchdog.h"

enum { DRAWS_PER_CASE = 3000 };
enum { MOST_CLASHES = 16 };  /* before a variant has taken any choice */
enum { BORROWED_SHARE = 8 }; /* a borrowed variant gets this fraction of the random cases */
enum { WORKSPACE_GUARD = 1024 + 16 }; /* leaves the workspace no better aligned than promised */

typedef struct {
    const Operator *op;
    char variant[128]; /* empty is the library's own choice */
    int64_t random, fixed, large;
    int choices_taken, choices_refused;
    double seconds;
    Verdict verdict;
    Text repeat;
    char last_refusal[256];
} Result;

static struct {
    const Options *options;
    Result *results;
    int count;
    bool skipped_huge;
    double started;
} check;

static bool failed(const Result *result) {
    return result->verdict.report.length > 0;
}

static void note_refusal(Result *result) {
    snprintf(result->last_refusal, sizeof result->last_refusal, "%s", tlf_last_error());
}

static void report_none_accepted(Result *result, const char *cases) {
    text_add(&result->verdict.report, "it accepted none of the %s; the last refusal: %s\n", cases,
             result->last_refusal);
}

typedef enum { CASE_RAN, CASE_UNSUPPORTED, CASE_IMPOSSIBLE } Outcome;

static void run_job(Job *job, const tlf_call_info *info, Verdict *verdict) {
    watchdog_disarm();
    if (check.options->verbose)
        fprintf(stderr, "%s\n", repeat_command());
    job_generate(job);
    watchdog_arm();
    if (job->refusal) {
        verify_refusal(job, verdict);
    } else if (verify_status(job_upload(job), verdict)) {
        int64_t guard = device.bare ? 0 : WORKSPACE_GUARD;
        const char *variant = job->exec.variant;
        if (verify_status(job_open(job, info->workspace_bytes, guard), verdict))
            (device.bare ? verify_one_run : verify_runs)(job, verdict);
        if (job->closes_early && device.is_gpu && !verdict->report.length)
            verify_early_close(job, verdict);
        job_close(job);
        job->exec.variant = variant;
        if (job->without_workspace && info->workspace_bytes && !device.bare &&
            !verdict->report.length)
            verify_without_workspace(job, verdict);
    }
}

/* `why` may be NULL; otherwise it gets the reason why the case did not run. */
static Outcome run_case(const Case *c, const char *variant, Result *result, Text *why) {
    Job job;
    Outcome outcome = CASE_IMPOSSIBLE;
    variant = *variant ? variant : NULL;
    const char *problem = job_begin(&job, c);
    if (!problem) {
        case_announce(c, "check", variant);
        watchdog_arm();
        job_place(&job, 1);
        tlf_call_info info;
        tlf_status status = job_query(&job, variant, &info);
        outcome = status == TLF_UNSUPPORTED ? CASE_UNSUPPORTED : CASE_RAN;
        if (outcome == CASE_UNSUPPORTED) {
            problem = tlf_last_error();
            note_refusal(result);
        } else if (job.refusal || verify_status(status, &result->verdict)) {
            run_job(&job, &info, &result->verdict);
        }
        watchdog_disarm();
    }
    if (problem && why)
        text_add(why, "%s", problem);
    if (failed(result))
        text_add(&result->repeat, "%s", repeat_command());
    job_end(&job);
    return outcome;
}

static bool takes_choices(const Result *result) {
    return device.is_gpu && result->variant[0] && !strchr(result->variant, ',');
}

/* The variant's name with those of the choices that it has for this case, as its query shows. False
 * if it does not serve the case. */
static bool spell_variant(const Case *c, const char *choices, Result *result, Text *variant) {
    text_add(variant, "%s", result->variant);
    if (!*choices || !takes_choices(result))
        return true;
    Job job;
    tlf_call_info info = {0};
    bool serves = !job_begin(&job, c);
    if (serves) {
        job_place(&job, 1);
        serves = job_query(&job, result->variant, &info) != TLF_UNSUPPORTED;
        if (!serves)
            note_refusal(result);
    }
    job_end(&job);
    for (const char *at = choices; at; at = strchr(at + 1, ',')) {
        Text key = {0};
        text_add(&key, "%.*s=", (int)strcspn(at, "="), at);
        if (strstr(info.variant, key.data))
            text_add(variant, "%.*s", (int)strcspn(at + 1, ",") + 1, at);
    }
    return serves;
}

/* Unless its choices may clash, a variant may refuse one only for want of shared memory. */
static bool run_with_choices(const Case *c, const char *choices, Result *result) {
    Text variant = {0}, why = {0};
    if (!spell_variant(c, choices, result, &variant))
        return false;
    Outcome outcome = run_case(c, variant.data, result, &why);
    bool chose = strcmp(variant.data, result->variant) != 0;
    result->choices_taken += chose && outcome == CASE_RAN;
    if (outcome != CASE_UNSUPPORTED || !chose || strstr(why.data, "shared memory"))
        return outcome == CASE_RAN;
    if (c->op->choices_may_clash &&
        (result->choices_taken || ++result->choices_refused < MOST_CLASHES))
        return false;
    text_add(&result->verdict.report, "it refused a choice of its own: %s\n", why.data);
    text_add(&result->repeat, "%s", repeat_command());
    return true;
}

static bool run_random_case(Size size, Rng *rng, Result *result) {
    bool ran = false;
    for (int draw = 0; draw < DRAWS_PER_CASE && !ran; draw++) {
        Case c = case_create(result->op, rng_next(rng) % 1000000);
        result->op->draw(c.params, size, rng);
        Text choices = {0};
        if (takes_choices(result) && c.op->draw_choice)
            c.op->draw_choice(&choices, rng);
        ran = run_with_choices(&c, choices.data, result);
        case_destroy(&c);
    }
    return ran;
}

/* CASE_IMPOSSIBLE if the variant lacks one of the choices. */
static Outcome run_swept_case(const ListedCase *swept, Rng *rng, Result *result, Text *why) {
    Outcome outcome = CASE_IMPOSSIBLE;
    bool serves = false;
    for (int draw = 0; draw < DRAWS_PER_CASE && !serves; draw++) {
        Case c = case_create(result->op, rng_next(rng) % 1000000);
        Text variant = {0};
        c.op->draw(c.params, SIZE_SWEPT, rng);
        case_apply_flags(&c, swept->flags);
        serves = spell_variant(&c, swept->choices, result, &variant);
        if (serves && !strcmp(variant.data + strlen(result->variant), swept->choices))
            outcome = run_case(&c, variant.data, result, why);
        case_destroy(&c);
    }
    return outcome;
}

static void run_sweep(Rng *rng, Result *result) {
    for (const ListedCase *next = result->op->swept; next->flags && !failed(result);) {
        const char *choice = next->choices;
        size_t length = strcspn(choice, "=") + 1;
        int64_t before = result->fixed;
        Text why = {0};
        for (; next->flags && !strncmp(next->choices, choice, length) && !failed(result); next++) {
            Text reason = {0};
            Outcome outcome = run_swept_case(next, rng, result, &reason);
            result->fixed += outcome == CASE_RAN;
            why = outcome == CASE_UNSUPPORTED ? reason : why;
        }
        if (why.length && result->fixed == before) {
            text_add(&result->verdict.report, "it refused a choice of its own: %s\n", why.data);
            text_add(&result->repeat, "%s", repeat_command());
        }
    }
}

/* As a Hopper GPU does too, under TILEFISH_ARCH=sm80. */
static bool lacks_hopper(const Operator *op) {
    Variants all;
    variants_expand(op, "all", &all);
    for (int i = 0; i < all.count; i++)
        if (!strncmp(all.items[i].name, "sm90", 4))
            return false;
    return device.is_gpu;
}

/* A variant may decline an edge case; the library as a whole may not. */
static void run_fixed_case(const char *flags, Result *result) {
    Case c = case_from_flags(result->op, flags, (uint64_t)check.options->seed);
    Text why = {0};
    Outcome outcome = run_case(&c, result->variant, result, &why);
    result->fixed += outcome == CASE_RAN;
    bool may_decline = result->variant[0] ||
                       (c.op->needs_hopper && c.op->needs_hopper(c.params) && lacks_hopper(c.op));
    if (outcome == CASE_IMPOSSIBLE || (outcome == CASE_UNSUPPORTED && !may_decline)) {
        text_add(&result->verdict.report, "an edge case was refused: %s\n", why.data);
        case_announce(&c, "check", NULL);
        text_add(&result->repeat, "%s", repeat_command());
    }
    case_destroy(&c);
}

/* Each variant has a stream of its own, so it gets the same cases when it is checked alone. */
static Rng variant_stream(const Result *result, Size size) {
    uint64_t hash = size;
    for (const char *c = result->op->name; *c; c++)
        hash = hash * 131 + (unsigned char)*c;
    for (const char *c = result->variant; *c; c++)
        hash = hash * 131 + (unsigned char)*c;
    return rng_stream((uint64_t)check.options->seed, hash);
}

static bool is_borrowed(const Result *result) {
    return result->op->borrows_variants && result->variant[0];
}

/* A borrowed variant may be of no use to this operator, unless it was `listed` for it. */
static void run_suite(Result *result, bool listed) {
    const Options *options = check.options;
    const Operator *op = result->op;
    bool borrowed = is_borrowed(result), edges = !options->no_edges && !borrowed;
    int64_t cases = ceil_div(options->cases, borrowed ? BORROWED_SHARE : 1);
    Rng rng = variant_stream(result, SIZE_SMALL);
    while (result->random < cases && !failed(result) && run_random_case(SIZE_SMALL, &rng, result))
        result->random++;
    for (const char *const *flags = op->fixed; *flags && edges && !failed(result); flags++)
        run_fixed_case(*flags, result);
    rng = variant_stream(result, SIZE_SWEPT);
    if (edges && op->swept && takes_choices(result))
        run_sweep(&rng, result);
    rng = variant_stream(result, SIZE_WIDE);
    for (int64_t i = 0; i < options->large && !borrowed && !failed(result); i++)
        result->large += run_random_case(i % 2 ? SIZE_DEEP : SIZE_WIDE, &rng, result);
    if (op->huge && !options->no_edges && !result->variant[0] && !failed(result)) {
        if (options->huge)
            run_fixed_case(op->huge, result);
        check.skipped_huge = !options->huge;
    }
    if (!failed(result) && result->random + result->large == 0 && (listed || !borrowed))
        report_none_accepted(result, "cases drawn");
}

static void run_tiny_suite(Result *result) {
    for (const ListedCase *tiny = result->op->tiny; tiny->flags && !failed(result); tiny++) {
        Case c = case_from_flags(result->op, tiny->flags, (uint64_t)check.options->seed);
        result->fixed += run_with_choices(&c, tiny->choices, result);
        case_destroy(&c);
    }
    if (!result->fixed)
        report_none_accepted(result, "tiny cases");
}

static const char *variant_label(const Result *result) {
    return result->variant[0]                            ? result->variant
           : result->op->library_operator == NO_VARIANTS ? "-"
                                                         : "auto";
}

static void print_row(const Result *result) {
    if (result == check.results)
        printf("Checking on %s (%s), seed %" PRId64 "\n\n%-10s %-32s %6s %5s %5s %9s %7s  %s\n",
               device.label, device.info.name, check.options->seed, "operator", "variant", "random",
               "edge", "large", "error/tol", "seconds", "result");
    printf("%-10s %-32s %6" PRId64 " %5" PRId64 " %5" PRId64 " %9.2g %7.2f  %s\n", result->op->name,
           variant_label(result), result->random, result->fixed, result->large,
           result->verdict.worst, result->seconds, failed(result) ? "FAILED" : "ok");
    print_findings(&result->verdict, result->repeat.data);
}

static void print_result_json(const Result *result) {
    printf("{\"operator\": \"%s\", \"variant\": ", json_name(result->op));
    print_json_string(variant_label(result));
    printf(", \"passed\": %s, \"random_cases\": %" PRId64 ", \"edge_cases\": %" PRId64
           ", \"large_cases\": %" PRId64,
           failed(result) ? "false" : "true", result->random, result->fixed, result->large);
    print_json_number("worst_error", result->verdict.worst);
    print_json_number("seconds", result->seconds);
    printf(", \"failure\": ");
    print_json_string(result->verdict.report.data);
    printf(", \"repeat\": ");
    print_json_string(result->repeat.data);
    printf("}");
}

static int print_summary(void) {
    int failures = 0;
    int64_t cases = 0;
    for (const Result *result = check.results; result < check.results + check.count; result++) {
        failures += failed(result);
        cases += result->random + result->fixed + result->large;
    }
    double seconds = now_seconds() - check.started;
    if (!check.options->json) {
        printf("\n%s: %d of %d rows failed, %" PRId64 " cases, %.1f s\n",
               failures ? "FAILED" : "Passed", failures, check.count, cases, seconds);
        if (check.skipped_huge)
            puts("Skipped: the bsr case of over 2^31 values, which needs 14 GB; add --huge");
        return failures;
    }
    printf("{\"passed\": %s, \"device\": \"%s\", \"device_name\": ", failures ? "false" : "true",
           device.label);
    print_json_string(device.info.name);
    printf(", \"seed\": %" PRId64 ", \"cases\": %" PRId64 ", \"skipped_huge\": %s",
           check.options->seed, cases, check.skipped_huge ? "true" : "false");
    print_json_number("seconds", seconds);
    printf(", \"results\": [");
    for (int i = 0; i < check.count; i++) {
        printf(i ? ",\n  " : "\n  ");
        print_result_json(&check.results[i]);
    }
    puts("]}");
    return failures;
}

/* A driver error or a hang ends the run, but what was learnt is still reported. */
static void report_abort(const char *message) {
    Result *result = &check.results[check.count - 1];
    text_add(&result->verdict.report, "%s\n", message);
    result->repeat = (Text){0};
    text_add(&result->repeat, "%s", repeat_command());
    if (!check.options->json)
        print_row(result);
    print_summary();
}

/* Runs the one case that flags describe. Returns false, with the reason, if it did not run. */
static bool run_chosen_case(const Case *c, Result *result, Text *why) {
    *why = (Text){0};
    result->fixed = run_case(c, result->variant, result, why) == CASE_RAN;
    return result->fixed;
}

static void check_variant(const Request *request, const Operator *op, const char *variant,
                          bool listed, Text *why) {
    Result *result = &check.results[check.count++];
    *result = (Result){.op = op};
    snprintf(result->variant, sizeof result->variant, "%s", variant);
    double started = now_seconds();
    if (!request->has_case_flags && request->options.tiny && is_borrowed(result)) {
        check.count--;
        return;
    }
    if (!request->has_case_flags && request->options.tiny) {
        run_tiny_suite(result);
    } else if (!request->has_case_flags) {
        run_suite(result, listed && request->chosen.op);
        if (!failed(result) && result->random + result->large == 0) {
            check.count--;
            return;
        }
    } else if (!run_chosen_case(&request->chosen, result, why)) {
        if (!listed) {
            check.count--;
            return;
        }
        text_add(&result->verdict.report, "the case was refused: %s\n", why->data);
    }
    result->seconds = now_seconds() - started;
    if (!check.options->json)
        print_row(result);
}

static bool is_selected(const Request *request, const Operator *op) {
    return !request->chosen.op || request->chosen.op == op;
}

static bool variants_are_known(const Request *request, const char *list) {
    Variants named;
    variants_expand(&merge_operator, list, &named); /* it has none, so only names remain */
    for (int i = 0; i < named.count; i++) {
        bool known = !named.items[i].name[0];
        for (int j = 0; j < OPERATOR_COUNT; j++)
            known |= is_selected(request, operators[j]) &&
                     variant_exists(operators[j], named.items[i].name);
        if (!known) {
            complain("--variant is '%s'; expected a name that `tilefish info` lists%s",
                     named.items[i].name, request->chosen.op ? " for this operator" : "");
            return false;
        }
    }
    return true;
}

static int run(const Request *request) {
    if (request->options.file[0])
        return script_run(&check_command, request, NULL);
    const char *list = request->options.variant[0] ? request->options.variant : "all";
    int code = options_open_device(&request->options);
    if (code || !variants_are_known(request, list))
        return code ? code : EXIT_USAGE;

    Variants variants;
    Text why = {0};
    device.bare = request->options.tiny;
    check.options = &request->options;
    check.count = 0;
    check.skipped_huge = false;
    check.results = allocate_zeros(OPERATOR_COUNT * COUNT(variants.items), sizeof(Result));
    check.started = now_seconds();
    set_fatal_hook(report_abort);
    for (const Operator *const *op = operators; op < operators + OPERATOR_COUNT; op++) {
        variants_expand(*op, is_selected(request, *op) ? list : "", &variants);
        for (int i = 0; i < variants.count; i++) {
            const char *name = variants.items[i].name;
            if (!*name || variant_exists(*op, name))
                check_variant(request, *op, name, variants.items[i].listed, &why);
        }
    }
    set_fatal_hook(NULL);
    if (!check.count)
        complain("nothing ran: %s", why.length ? why.data : "--variant names no variant");
    code = !check.count ? EXIT_USAGE : print_summary() ? EXIT_WRONG : 0;
    free(check.results);
    return code;
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(
    PARAM_ENTRY) CASE_OPTIONS(PARAM_ENTRY) CHECK_OPTIONS(PARAM_ENTRY) FILE_OPTIONS(PARAM_ENTRY){0}};

const Command check_command = {
    .name = "check",
    .summary = "compare every variant with the fp64 references",
    .details =
        "Compares every variant that the device can run, and the library's own choice, with\n"
        "fp64 references on seeded random cases and on edge cases. With any of a case's\n"
        "flags it runs that case alone. A failure prints the command that repeats it.",
    .options = options,
    .takes_operator = true,
    .run = run,
};
