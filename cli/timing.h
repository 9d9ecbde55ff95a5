/* Times an open job. A sample is about a millisecond of back-to-back calls, or one longer call,
 * and successive calls take successive input sets. */
#ifndef CLI_TIMING_H
#define CLI_TIMING_H

#include "options.h"

typedef struct {
    double median, mean, p99, deviation, least; /* seconds per call */
    int64_t calls;                              /* in each sample */
    int last_set;                               /* whose output the last call wrote */
} Timing;

tlf_status time_job(Job *job, const Options *options, Timing *timing);

/* A few short samples on a GPU, for a search. `expected` is a guess at the seconds per call, which
 * sizes the graph. A call that takes over `cutoff` seconds gets one sample only. */
tlf_status time_briefly(Job *job, double expected, double cutoff, double *seconds_per_call);

#endif
