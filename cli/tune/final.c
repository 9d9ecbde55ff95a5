/* The fastest of many noisy times is too low, and a GPU's clock drifts as it warms. So the
 * finalists and the default are timed afresh, by turns, and compared round by round. */
#include <stdlib.h>

#include "tune/search.h"
#include "tune/store.h"

enum { FASTEST = 3, MAX_FINALISTS = FASTEST + 3, ROUNDS = 6 };

static const double LEAST_GAIN = 0.01;
static const double STANDARD_ERRORS = 3.4; /* Student's t at 99%, one-sided, for six rounds */

typedef struct {
    int index;
    bool selectable; /* by a tuning file */
    double seconds[ROUNDS];
} Finalist;

typedef struct {
    Finalist items[MAX_FINALISTS];
    int count;
} Field;

static void admit(Search *s, Field *field, int index, bool selectable) {
    for (int i = 0; i < field->count; i++) {
        if (field->items[i].index == index)
            return;
    }
    if (candidate_verify(s, index))
        field->items[field->count++] = (Finalist){.index = index, .selectable = selectable};
}

/* An operator's plan can rule a variant out unless the caller names it. */
static bool is_selectable(Search *s, const char *problem, int index) {
    tlf_call_info info;
    store_load_entry(problem, s->candidates[index].variant);
    bool used = bench_query(s->job, s->c, "", &info) == TLF_OK && info.tuning == TLF_TUNED;
    tlf_tuning_load(NULL);
    return used;
}

/* The default, the fastest few, the fastest that a file can select, and the file's present one. */
static Field choose_field(Search *s, const char *problem, int incumbent) {
    Field field = {0};
    admit(s, &field, DEFAULT_CANDIDATE, true);
    double to_beat = s->candidates[DEFAULT_CANDIDATE].seconds;
    int count, *order = candidates_ranked(s, &count);
    bool has_selectable = false;
    for (int i = 0; i < count && s->candidates[order[i]].seconds < to_beat; i++) {
        bool full = field.count > FASTEST;
        if (full && has_selectable)
            break;
        bool selectable = is_selectable(s, problem, order[i]);
        if (!full || selectable)
            admit(s, &field, order[i], selectable);
        has_selectable |= selectable && s->candidates[order[i]].standing == VERIFIED;
    }
    free(order);
    if (incumbent != NO_CANDIDATE)
        admit(s, &field, incumbent, true);
    return field;
}

static Placing place(const Finalist *finalist, const Finalist *untuned) {
    double logs = 0, gain = 0, squares = 0;
    for (int round = 0; round < ROUNDS; round++) {
        logs += log(finalist->seconds[round]) / ROUNDS;
        gain += log(untuned->seconds[round] / finalist->seconds[round]) / ROUNDS;
    }
    for (int round = 0; round < ROUNDS; round++)
        squares += pow(log(untuned->seconds[round] / finalist->seconds[round]) - gain, 2);
    double noise = expm1(STANDARD_ERRORS * sqrt(squares / (ROUNDS - 1) / ROUNDS));
    return (Placing){finalist->index, exp(logs), fmax(noise, LEAST_GAIN)};
}

Outcome final_run(Search *s, const char *problem, int incumbent) {
    Field field = choose_field(s, problem, incumbent);
    Placing untuned = {DEFAULT_CANDIDATE, s->candidates[DEFAULT_CANDIDATE].seconds, NAN};
    if (field.count == 1)
        return (Outcome){untuned, untuned, untuned};
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < field.count; i++) {
            Finalist *finalist = &field.items[round % 2 ? field.count - 1 - i : i];
            finalist->seconds[round] = candidate_time(s, finalist->index, INFINITY);
        }
    }
    untuned.seconds = place(field.items, field.items).seconds;
    Outcome outcome = {untuned, untuned, untuned};
    for (int i = 1; i < field.count; i++) {
        Placing placing = place(&field.items[i], field.items);
        bool wins = placing.seconds * (1 + placing.noise) < untuned.seconds;
        if (wins && placing.seconds < outcome.best.seconds)
            outcome.best = placing;
        if (wins && placing.seconds < outcome.entry.seconds && field.items[i].selectable)
            outcome.entry = placing;
    }
    return outcome;
}
