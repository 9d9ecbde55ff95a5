/* All candidates share the case's inputs and reference. Fetching and comparing an output costs more
 * than timing it, so only those that could win are verified. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "device.h"
#include "tune/search.h"
#include "watchdog.h"

static const double SLOW = 1.25; /* times the best: one sample is enough to tell */

int candidate_find(Search *s, const char *request) {
    for (int i = 0; i < s->count; i++) {
        if (!strcmp(s->candidates[i].variant, request))
            return i;
    }
    tlf_call_info info;
    tlf_status status = bench_query(s->job, s->c, request, &info);
    s->job->exec.variant = NULL;
    if (status == TLF_DRIVER_ERROR)
        fatal(EXIT_DEVICE, "%s", tlf_last_error());
    if (status != TLF_OK)
        return NO_CANDIDATE;
    for (int i = 0; i < s->count; i++) {
        if (!strcmp(s->candidates[i].variant, info.variant))
            return i;
    }
    if (s->count == s->capacity) {
        s->capacity = 2 * s->capacity + 64;
        s->candidates = realloc(s->candidates, (size_t)s->capacity * sizeof *s->candidates);
        if (!s->candidates)
            fatal(EXIT_DEVICE, "out of host memory for %d candidates", s->capacity);
    }
    Candidate *added = &s->candidates[s->count];
    *added = (Candidate){.workspace_bytes = info.workspace_bytes, .seconds = INFINITY};
    memcpy(added->variant, info.variant, sizeof added->variant);
    return s->count++;
}

void progress_clear(void) {
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

/* A terminal gets one line that changes, and a log a line each second. */
static void progress_show(Search *s) {
    bool terminal = isatty(STDERR_FILENO);
    double now = now_seconds();
    if (now - s->shown < (terminal ? 0.1 : 1))
        return;
    s->shown = now;
    progress_clear();
    fprintf(stderr, "  %.1f of %.3g s: %d tried, best %.2f us%s", now - s->start,
            s->deadline - s->start, s->tried, 1e6 * s->best_seconds, terminal ? "" : "\n");
}

/* The default is run as a caller runs it, unnamed. */
static bool open_candidate(Search *s, int index, Verdict *verdict) {
    const Candidate *candidate = &s->candidates[index];
    s->job->exec.variant = index == DEFAULT_CANDIDATE ? NULL : candidate->variant;
    case_announce(s->c, "bench", s->job->exec.variant);
    watchdog_arm();
    return verify_status(job_open(s->job, candidate->workspace_bytes, WORKSPACE_GUARD), verdict);
}

static bool close_candidate(Search *s, int index, const Verdict *verdict) {
    watchdog_arm();
    job_close(s->job);
    watchdog_disarm();
    if (!verdict->report.length)
        return true;
    Candidate *candidate = &s->candidates[index];
    candidate->standing = WRONG;
    candidate->seconds = INFINITY;
    s->wrong++;
    progress_clear();
    complain("%s FAILED, and is left out\n%srepeat with: %s", candidate->variant,
             verdict->report.data, repeat_command());
    return false;
}

double candidate_time(Search *s, int index, double cutoff) {
    Verdict verdict = {0};
    double seconds = INFINITY;
    if (open_candidate(s, index, &verdict))
        verify_status(time_briefly(s->job, s->best_seconds, cutoff, &seconds), &verdict);
    return close_candidate(s, index, &verdict) ? seconds : INFINITY;
}

bool candidate_verify(Search *s, int index) {
    Candidate *candidate = &s->candidates[index];
    if (candidate->standing != TIMED)
        return candidate->standing == VERIFIED;
    Verdict verdict = {0};
    if (open_candidate(s, index, &verdict)) {
        job_poison(s->job, NAN_BYTE);
        if (verify_status(s->job->op->run(s->job, 0), &verdict))
            verify_values(s->job, 0, &verdict);
    }
    candidate->standing = VERIFIED;
    return close_candidate(s, index, &verdict);
}

/* Many splits of a large case would fill the memory, only to lose by writing it. */
static bool workspace_rules_out(const Search *s, const Candidate *candidate) {
    double extra = (double)candidate->workspace_bytes -
                   (double)s->candidates[DEFAULT_CANDIDATE].workspace_bytes;
    double bandwidth = (double)device.info.memory_bytes_per_second;
    return extra > (double)device.info.memory_bytes / 16 ||
           (bandwidth > 0 && extra > 2 * s->best_seconds * bandwidth);
}

void candidate_try(Search *s, int index) {
    if (index == NO_CANDIDATE || s->candidates[index].standing != UNTRIED)
        return;
    Candidate *candidate = &s->candidates[index];
    if (workspace_rules_out(s, candidate)) {
        candidate->standing = PRUNED;
        return;
    }
    bool first = index == DEFAULT_CANDIDATE;
    candidate->standing = TIMED;
    candidate->seconds = candidate_time(s, index, first ? INFINITY : SLOW * s->best_seconds);
    s->tried++;
    /* A wrong kernel is often a fast one, and must not set the pace that prunes the others. */
    if ((first || candidate->seconds < 0.95 * s->best_seconds) && candidate_verify(s, index))
        s->best_seconds = candidate->seconds;
    progress_show(s);
}

int *candidates_ranked(const Search *s, int *count) {
    int *order = allocate_zeros((size_t)s->count, sizeof *order);
    *count = 0;
    for (int i = 0; i < s->count; i++) {
        double seconds = s->candidates[i].seconds;
        if (seconds == INFINITY)
            continue;
        int place = (*count)++;
        for (; place > 0 && s->candidates[order[place - 1]].seconds > seconds; place--)
            order[place] = order[place - 1];
        order[place] = i;
    }
    return order;
}
