/* The part of `bench` that `demo` uses. */
#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include "options.h"

/* Times and verifies a case on the open device, one row per variant. Returns an exit code. */
int bench_case(const Case *c, const Options *options);

#endif
