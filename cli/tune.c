/* `tilefish tune`: searches a case's variants and choices, and keeps the winner in a tuning file.
 */
#include <stdio.h>
#include <stdlib.h>

#include "device.h"
#include "roofline.h"
#include "script.h"
#include "tune/search.h"
#include "tune/store.h"

static const char *output_path(const Options *options) {
    const char *inherited = getenv("TILEFISH_TUNING");
    return options->output[0]        ? options->output
           : inherited && *inherited ? inherited
                                     : "tilefish.tuning";
}

static const char *const standings[] = {"untried", "pruned", "timed", "verified", "wrong"};

static void print_placing(const Search *s, const char *label, Placing placing, Placing untuned) {
    printf("  %-9s %10.2f us  %s", label, 1e6 * placing.seconds,
           s->candidates[placing.index].variant);
    if (placing.index != untuned.index)
        printf("  (%.3fx, noise %.1f%%)", untuned.seconds / placing.seconds, 100 * placing.noise);
    putchar('\n');
}

static void print_text(const Search *s, const Outcome *o, const Options *options) {
    int count, *order = candidates_ranked(s, &count);
    for (int i = 0; i < count && options->candidates; i++) {
        const Candidate *candidate = &s->candidates[order[i]];
        printf("  %-9s %10.2f us  %s\n", standings[candidate->standing], 1e6 * candidate->seconds,
               candidate->variant);
    }
    free(order);
    printf("  %s search: %d tried in %.2f s\n", s->method, s->tried, now_seconds() - s->start);
    print_placing(s, "default", o->untuned, o->untuned);
    if (o->best.index == DEFAULT_CANDIDATE)
        puts("  nothing beats the default by more than the noise");
    else
        print_placing(s, "best", o->best, o->untuned);
    if (o->best.index != o->entry.index) {
        puts("  a tuning file cannot select the best: name it as the variant when making the plan");
        if (o->entry.index != DEFAULT_CANDIDATE)
            print_placing(s, "next best", o->entry, o->untuned);
    }
}

static void print_placing_json(const Search *s, const char *key, Placing placing) {
    printf(", \"%s\": {\"variant\": ", key);
    print_json_string(s->candidates[placing.index].variant);
    print_json_number("us", 1e6 * placing.seconds);
    print_json_number("noise", placing.noise);
    putchar('}');
}

static void print_candidates_json(const Search *s) {
    printf(", \"candidates\": [");
    for (int i = 0; i < s->count; i++) {
        const Candidate *candidate = &s->candidates[i];
        if (candidate->standing == UNTRIED)
            continue;
        printf("%s{\"variant\": ", i ? ", " : "");
        print_json_string(candidate->variant);
        print_json_number("us", 1e6 * candidate->seconds);
        printf(", \"standing\": \"%s\"}", standings[candidate->standing]);
    }
    putchar(']');
}

static void print_json(const Search *s, const Outcome *o, const char *problem,
                       const Options *options) {
    bench_begin_json(s->c);
    printf(", \"file\": ");
    print_json_string(script_path());
    printf(", \"problem\": ");
    print_json_string(problem);
    printf(", \"search\": \"%s\", \"tried\": %d, \"wrong\": %d", s->method, s->tried, s->wrong);
    print_json_number("budget_s", options->budget);
    print_json_number("elapsed_s", now_seconds() - s->start);
    print_placing_json(s, "default", o->untuned);
    print_placing_json(s, "best", o->best);
    print_placing_json(s, "entry", o->entry);
    if (options->candidates)
        print_candidates_json(s);
    puts("}");
}

static bool save(const Search *s, const Outcome *o, const char *problem, const Options *options) {
    bool wins = o->entry.index != DEFAULT_CANDIDATE;
    Text comment = {0};
    text_add(&comment, "%.2f us, from %.2f", 1e6 * o->entry.seconds, 1e6 * o->untuned.seconds);
    const char *variant = wins ? s->candidates[o->entry.index].variant : NULL;
    bool saved = store_update(output_path(options), problem, variant, comment.data);
    if (saved && wins && !options->json)
        printf("  saved in %s\n", output_path(options));
    return saved;
}

/* The file's present entry competes, so that a shorter search does not lose it. */
static int find_incumbent(Search *s, const char *path) {
    tlf_call_info info;
    bool found = store_load(path) && bench_query(s->job, s->c, "", &info) == TLF_OK &&
                 info.tuning == TLF_TUNED;
    tlf_tuning_load(NULL);
    return found ? candidate_find(s, info.variant) : NO_CANDIDATE;
}

/* Enough to size the first graph: a launch, and the work at half the device's limits. */
static double guess_seconds(const Job *job) {
    const Roofline *limits = device_roofline();
    double bytes = job->bytes_read + job->bytes_written;
    return 4e-6 + 2 * fmax(fmax(job->flops / limits->flops, bytes / limits->bytes), 0);
}

static int search_and_save(Search *s, const Options *options) {
    tlf_call_info info;
    if (bench_query(s->job, s->c, "", &info) != TLF_OK || candidate_find(s, "") == NO_CANDIDATE)
        fatal(EXIT_DEVICE, "%s", tlf_last_error());
    if (!info.problem[0]) {
        complain("the library takes no tuning entry for this kind of call");
        return EXIT_USAGE;
    }
    candidate_try(s, DEFAULT_CANDIDATE);
    if (s->wrong) {
        complain("the library's own choice is wrong, so this case is not tuned");
        return EXIT_WRONG;
    }
    int incumbent = find_incumbent(s, output_path(options));
    candidate_try(s, incumbent);
    search_run(s, (uint64_t)options->seed);
    Outcome outcome = final_run(s, info.problem, incumbent);
    progress_clear();
    if (options->json)
        print_json(s, &outcome, info.problem, options);
    else
        print_text(s, &outcome, options);
    if (!options->dry_run && !save(s, &outcome, info.problem, options))
        return EXIT_USAGE;
    return s->wrong ? EXIT_WRONG : 0;
}

static int tune_job(Job *job, const Case *c, const Variants *variants, const Options *options) {
    (void)variants;
    Text flags = {0};
    case_format(c, &flags);
    fprintf(options->json ? stderr : stdout, "%s\n", flags.data);
    Search s = {.job = job, .c = c, .best_seconds = guess_seconds(job), .start = now_seconds()};
    s.shown = s.start;
    s.deadline = s.start + options->budget;
    int code = search_and_save(&s, options);
    free(s.candidates);
    return code;
}

static int tune_case(const Case *c, const Options *options) {
    if (c->op->library_operator == NO_VARIANTS) {
        complain("%s has no variants to tune", c->op->name);
        return EXIT_USAGE;
    }
    if (!device.is_gpu) {
        complain("tune needs a GPU; `tilefish info` lists the devices");
        return EXIT_DEVICE;
    }
    const char *path = output_path(options);
    if ((!options->dry_run && !store_writable(path)) || !store_load(path))
        return EXIT_USAGE;
    tlf_tuning_load(NULL);
    return bench_with(c, options, tune_job);
}

static int run(const Request *request) {
    return script_run(&tune_command, request, tune_case);
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(
    PARAM_ENTRY) SEED_OPTIONS(PARAM_ENTRY) TUNE_OPTIONS(PARAM_ENTRY) INPUT_OPTIONS(PARAM_ENTRY){0}};

const Command tune_command = {
    .name = "tune",
    .summary = "find the fastest variant for a shape, and keep it in a tuning file",
    .details = "Searches a case's variants and their choices. A verified winner that beats the\n"
               "default by more than the noise goes into the tuning file, which the library reads\n"
               "through TILEFISH_TUNING or tlf_tuning_load().",
    .options = options,
    .takes_operator = true,
    .run = run,
};
