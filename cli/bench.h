/* The parts of `bench` that `demo`, `tune` and `profile` use. */
#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include "timing.h"
#include "verify.h"

enum { WORKSPACE_GUARD = 256 };

/* Times and verifies a case on the open device, one row per variant. Returns an exit code. */
int bench_case(const Case *c, const Options *options);

/* Gives `work` the case with its inputs on the device and its reference made, and those of the
 * options' variants that accept it. Both return an exit code. */
typedef int BenchWork(Job *job, const Case *c, const Variants *variants, const Options *options);
int bench_with(const Case *c, const Options *options, BenchWork *work);

/* An empty variant is the library's choice. */
tlf_status bench_query(Job *job, const Case *c, const char *variant, tlf_call_info *info);

typedef struct {
    const char *requested;
    tlf_call_info info;
    Timing timing;
    Verdict verdict;
} Row;

/* Fills in a row that is zero but for `requested`. */
void bench_measure(Job *job, const Case *c, const Options *options, Row *row);

/* Opens a JSON object with the case, the library's version and the device. */
void bench_begin_json(const Case *c);

#endif
