/* The flags of the subcommands, apart from those that describe a case. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cases/cases.h"

#define OUTPUT_OPTIONS(X) X(BOOL, json, "print JSON")
#define DEVICE_OPTIONS(X)                                                                          \
    X(TEXT, device, "cpu, cuda or cuda:N; the default is a GPU if there is one")                   \
    X(REAL, timeout, NAN, 0, 1e6, "seconds without progress before giving up [10 on a GPU]")
#define SEED_OPTIONS(X) X(INT, seed, 1, 0, 0x1p53 - 1, "seed of the cases and their data")
#define CASE_OPTIONS(X)                                                                            \
    X(TEXT, variant, "a name from `info` with any choices, auto or all; ';' joins several")        \
    SEED_OPTIONS(X)
#define CHECK_OPTIONS(X)                                                                           \
    X(INT, cases, 32, 1, 1e9, "small random cases per variant")                                    \
    X(INT, large, 2, 0, 1e9, "large random cases per variant")                                     \
    X(BOOL, no_edges, "leave out the edge cases")                                                  \
    X(BOOL, tiny, "run only a few tiny cases, once each and with no guards, for a sanitizer")      \
    X(BOOL, huge, "also run the edge case that needs about 14 GB")                                 \
    X(BOOL, verbose, "print each case to stderr before it runs")
#define BENCH_OPTIONS(X)                                                                           \
    X(INT, samples, 100, 1, 1e5, "timed samples")                                                  \
    X(INT, warmups, 10, 0, 1e5, "samples that are run first and not timed")                        \
    X(REAL, idle_ms, 0, 0, 1e4, "sleep before each sample")
#define FILE_OPTIONS(X)                                                                            \
    X(TEXT, file, "run each line of this file as the command's arguments; - is stdin")
#define INPUT_OPTIONS(X)                                                                           \
    X(BOOL, warm, "reuse one set of inputs, so that it stays in cache")                            \
    FILE_OPTIONS(X)
#define TUNE_OPTIONS(X)                                                                            \
    X(TEXT, output, "the tuning file to update [$TILEFISH_TUNING, or else tilefish.tuning]")       \
    X(REAL, budget, 2, 0, 1e6, "seconds of search for each case")                                  \
    X(BOOL, candidates, "also print every candidate's time")                                       \
    X(BOOL, dry_run, "leave the tuning file as it is")
#define PROFILE_OPTIONS(X)                                                                         \
    X(TEXT, ncu, "Nsight Compute's program [ncu on PATH, in $CUDA_HOME or /usr/local/cuda]")       \
    X(BOOL, target, "only make one call with the profiler on; this is what ncu is given to run")

typedef struct {
    OUTPUT_OPTIONS(PARAM_FIELD)
    DEVICE_OPTIONS(PARAM_FIELD)
    CASE_OPTIONS(PARAM_FIELD)
    CHECK_OPTIONS(PARAM_FIELD)
    BENCH_OPTIONS(PARAM_FIELD)
    INPUT_OPTIONS(PARAM_FIELD)
    TUNE_OPTIONS(PARAM_FIELD)
    PROFILE_OPTIONS(PARAM_FIELD)
} Options;

typedef struct {
    Options options;
    Case chosen; /* its op is NULL if no operator was named */
    bool has_case_flags;
} Request;

typedef struct {
    const char *name, *summary, *details;
    const Param *options;
    bool takes_operator;
    int (*run)(const Request *request); /* returns the exit code */
} Command;

extern const Command info_command, check_command, bench_command, tune_command, profile_command,
    demo_command;

Options default_options(void);

/* Parses the words over `inherited` and runs the command, or prints its help. */
int command_run(const Command *command, Words words, const Options *inherited);

/* Opens the device that the options name and sets its watchdog. Returns an exit code. */
int options_open_device(const Options *options);

/* The variants that --variant stands for. */
typedef struct {
    struct {
        char name[128]; /* empty is the library's own choice */
        bool listed;    /* named outright, not through "all" */
    } items[256];
    int count;
} Variants;

/* "all" is the library's choice and each variant that the device can run; "all,splits=2" is each
 * variant with that choice. An operator without variants gets the library's choice alone. */
void variants_expand(const Operator *op, const char *list, Variants *variants);
/* Whether the operator has a variant of this name, which may be followed by choices. */
bool variant_exists(const Operator *op, const char *variant);

#endif
