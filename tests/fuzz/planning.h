/* What the fuzzers of planners share. The recorder checks each launch and tensor map. */
#ifndef FUZZ_PLANNING_H
#define FUZZ_PLANNING_H

#include "input.h"
#include "plan/recorder.h"
#include "support/calls.h"

/* Calls draw_from(), empties the arena, and makes up a GPU. */
void begin_planning(const uint8_t *data, size_t bytes);

/* Any variant, now and then with each of the choices in `keys`, which ends with NULL. */
const char *draw_variant(tlf_operator op, const char *const *keys);

/* Of either sign and any magnitude. */
int64_t any_number(void);

/* Submits the call, now and then with no workspace, and returns its query's status. The call does
 * as the query says, unless it lacks a workspace, and launches only if it succeeds and out is not
 * empty. */
tlf_status run_as_queried(call *c, const tlf_tensor *out);

#endif
