/* Times the candidates that `python -m bench.costs list` names, until the list or the time is used
 * up. It computes no reference, which would take longer than the timing: `tilefish check` does. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"
#include "device.h"

static char *candidates; /* the rest of the line, with a ';' between them */

static void expect_nothing(Job *job) {
    (void)job;
}

typedef struct {
    tlf_call_info info; /* names what ran, even if the list left some choices open */
    double seconds;     /* 0 if the library refuses the variant */
} Timed;

static Timed time_one(Job *job, const Case *c, const char *variant, double expected) {
    Timed t = {0};
    tlf_status status = bench_query(job, c, variant, &t.info);
    if (status == TLF_UNSUPPORTED || status == TLF_INVALID_ARGUMENT) {
        complain("left out %s: %s", variant, tlf_last_error());
        return t;
    }
    if (status != TLF_OK || job_open(job, t.info.workspace_bytes, WORKSPACE_GUARD) != TLF_OK ||
        time_briefly(job, expected, INFINITY, &t.seconds) != TLF_OK)
        fatal(EXIT_DEVICE, "%s", tlf_last_error());
    job_close(job);
    return t;
}

/* The library's own choice runs first, to size the samples and to wake the GPU. A line is printed
 * only once it is whole. */
static int time_all(Job *job, const Case *c, const Variants *variants, const Options *options) {
    (void)variants;
    (void)options;
    Timed *timed = allocate_zeros(strlen(candidates) + 1, sizeof *timed);
    double expected = time_one(job, c, "", 1e-4).seconds;
    int count = 0;
    while (candidates) {
        timed[count] = time_one(job, c, strsep(&candidates, ";"), expected);
        count += timed[count].seconds > 0;
    }
    Text flags = {0};
    case_format(c, &flags);
    printf("{\"gpu\":");
    print_json_string(device.info.name);
    printf(",\"sms\":%d,\"bandwidth\":%.6g,\"case\":", (int)device.info.processors,
           (double)device.info.memory_bytes_per_second);
    print_json_string(flags.data);
    printf(",\"us\":{");
    for (int i = 0; i < count; i++) {
        print_json_string(timed[i].info.variant);
        printf(":%.4g%s", 1e6 * timed[i].seconds, i + 1 < count ? "," : "");
    }
    puts("}}");
    free(timed);
    return fflush(stdout) ? EXIT_USAGE : 0;
}

static int time_line(char *line, const Options *options) {
    line[strcspn(line, "\r\n")] = 0;
    const char *name = strsep(&line, " "), *flags = strsep(&line, ";");
    const Operator *found = line ? find_operator(name) : NULL;
    if (!found)
        fatal(EXIT_USAGE, "expected lines such as: OPERATOR FLAGS;VARIANT;VARIANT");
    Operator unchecked = *found;
    unchecked.expect = expect_nothing;
    candidates = line;
    Case c = case_from_flags(&unchecked, flags, (uint64_t)options->seed);
    int code = bench_with(&c, options, time_all);
    case_destroy(&c);
    return code;
}

int main(int argc, char **argv) {
    char *end = NULL, *line = NULL;
    double seconds = argc == 2 ? strtod(argv[1], &end) : 0, deadline = now_seconds() + seconds;
    if (!end || *end || !(seconds > 0))
        fatal(EXIT_USAGE, "usage: time_candidates SECONDS < LIST > TIMINGS");
    Options options = default_options();
    snprintf(options.device, sizeof options.device, "cuda");
    int code = options_open_device(&options);
    int late = 0;
    for (size_t size = 0; !code && getline(&line, &size, stdin) > 0;) {
        if (now_seconds() < deadline)
            code = time_line(line, &options);
        else
            late++;
    }
    if (late)
        complain("no time was left for the last %d cases", late);
    free(line);
    return code;
}
