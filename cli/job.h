/* A case is an operator, its parameters and a seed. A job is a case with memory.
 *
 *     job_begin     the operator describes its arrays
 *     job_place     they get device addresses, which is all that a query needs
 *     job_generate  the host fills the inputs and works out what the outputs must be
 *     job_upload    the inputs go to the device
 *     job_open      one variant gets its plans and workspace; then the operator can run
 */
#ifndef CLI_JOB_H
#define CLI_JOB_H

#include "base/params.h"
#include "base/view.h"

typedef struct Job Job;

/* Small cases are ragged. Wide ones give each processor several tiles, and deep ones take a
 * pipeline round many times. Swept ones leave room for the flags of their choice. */
typedef enum { SIZE_SMALL, SIZE_WIDE, SIZE_DEEP, SIZE_SWEPT } Size;

enum { NO_VARIANTS = -1 };

/* A case, with the choices that a CUDA variant gets if it takes them. */
typedef struct {
    const char *flags, *choices;
} ListedCase;

/* A flag that does nothing without another, which may be given with its value. */
typedef struct {
    const char *flag, *companion;
} Need;

typedef struct {
    const char *name, *summary;
    const char *first_name; /* optional: as released. It is accepted too, and JSON keeps it */
    int library_operator;   /* a tlf_operator, or NO_VARIANTS */
    bool borrows_variants;  /* from an operator that lists them, and checks them in full */
    bool may_round; /* a call may compute in FP8, so what to expect depends on the variant */
    const Param *params;
    int shape_params; /* how many of the first are printed even at their defaults */
    size_t params_size, state_size;
    const Need *needs; /* optional, ending in a NULL flag */

    const char *const *fixed;                 /* edge cases as flags, ending in NULL */
    bool (*needs_hopper)(const void *params); /* optional: other GPUs may refuse such a one */
    const char *huge;                         /* optional: one that needs many GB */
    const ListedCase *tiny; /* ending in NULL flags; they take each pipeline round once */
    void (*draw)(void *params, Size size, Rng *rng);
    void (*draw_choice)(Text *variant, Rng *rng); /* optional: appends one for a CUDA variant */
    bool choices_may_clash; /* a variant may refuse some values and pairs of them */

    /* Optional, ending in NULL flags, which are laid over a drawn case. Neighbours that begin with
     * the same choice are its values, of which a variant that has it must accept one. */
    const ListedCase *swept;

    void (*settle)(void *params);      /* optional: sets the parameters that other flags imply */
    const char *(*describe)(Job *job); /* NULL, or why the flags make no case */
    tlf_status (*query)(Job *job, tlf_call_info *info); /* optional */
    void (*fill)(Job *job);                             /* also counts the work */
    void (*expect)(Job *job);
    tlf_status (*derive)(Job *job); /* optional: makes ROLE_DERIVED arrays on the device */
    tlf_status (*open)(Job *job);   /* optional, with close */
    tlf_status (*run)(Job *job, int set);
    tlf_status (*finish)(Job *job, int set); /* optional, untimed: makes an output readable */
    void (*close)(Job *job);
} Operator;

typedef struct {
    const Operator *op;
    void *params;
    uint64_t seed;
    const char *name; /* the operator's, as it was given */
} Case;

typedef enum {
    ROLE_INPUT,
    ROLE_OUTPUT,
    ROLE_HOST,    /* never on the device */
    ROLE_SOURCE,  /* an input to set-up alone, so all sets share it */
    ROLE_DERIVED, /* an input that is made on the device */
} Role;

/* A tensor in a buffer, with guard bytes around it. The device holds one copy per set. */
typedef struct Array {
    const char *name;
    Role role;
    tlf_tensor host;
    bool squeezed; /* the library is not shown the first dimension, whose size is 1 */

    const struct Array *parent; /* if set, this is a part of that input, `lead` bytes in */
    int64_t far_stride;         /* see array_spread() */
    const bool *written;        /* if set, the indices along written_dim that an output gets */
    int written_dim;            /* or BY_SLOT, for the first two numbered together */

    char *buffer, *device;
    int64_t lead, bytes, set_bytes; /* before the first element; on the host; between sets */
} Array;

/* The right values of some runs of `cols` elements along an output's last dimension. */
typedef struct {
    const Array *array;
    int64_t rows, cols;
    int64_t *first;    /* each run's first element, numbered in row-major order */
    double *want;      /* NaN asks for NaN */
    double *tolerance; /* negative accepts anything */
    int precision;     /* it holds for the calls that compute in this */
} Expectation;

enum { MAX_ARRAYS = 2 * TLF_MAX_MERGE_PARTS + 8, HOST_SET = -1, BY_SLOT = -1 };

struct Job {
    const Operator *op;
    const void *params;
    void *state; /* the operator's own, zeroed */
    Rng rng;
    tlf_exec exec;
    int sets;
    const char *refusal; /* set if the library must refuse the case, with this in its message */
    enum { NOT_TRIED, RUNS_OR_REFUSES, MUST_RUN } without_workspace;
    bool closes_early; /* `check` also closes it straight after a launch, which must then wait */
    double flops, bytes_read, bytes_written;

    Array arrays[MAX_ARRAYS];
    int array_count;
    Expectation expectations[4];
    int expectation_count;
    int precision; /* the tlf_precision of the call that is being judged */

    int64_t workspace_guard;
    int mark, open_mark;
    void *allocations[2 * MAX_ARRAYS];
    int allocation_count;
};

/* For operators. `shift` moves the tensor off its 256-byte alignment by that many elements. */
Array *job_array(Job *job, const char *name, Role role, tlf_tensor layout, int64_t shift);
Array *job_subarray(Job *job, const Array *parent, int dim, int64_t begin, int64_t end);
/* Puts the first dimension's entries `stride` elements apart on the device, not on the host. */
void array_spread(Array *array, int64_t stride);
/* What the library is given for a set, or the reference for HOST_SET. NULL is an absent tensor. */
tlf_tensor array_tensor(const Array *array, int set);
/* Zeroed memory that lasts as long as the job. */
void *job_allocate(Job *job, int64_t count, size_t size);
Expectation *job_expect(Job *job, const Array *array, int64_t rows, int64_t cols);
/* Which of `total` rows to verify, in rising order: all, if that is affordable at `row_cost`
 * multiplications each, or else one from each of equal strata, with the first and the last. */
int64_t *job_sample_rows(Job *job, int64_t total, double row_cost, int64_t *count);

/* For commands. job_begin returns why the case is impossible, or NULL; end the job either way. */
const char *job_begin(Job *job, const Case *c);
void job_place(Job *job, int sets);
int64_t job_bytes_per_set(const Job *job);
tlf_status job_query(Job *job, const char *variant, tlf_call_info *info);
void job_generate(Job *job);
tlf_status job_upload(Job *job);
/* For the variant last queried. Close the job whether or not this succeeds. */
tlf_status job_open(Job *job, size_t workspace_bytes, int64_t workspace_guard);
/* What the query says of an open job. */
int job_planned_precision(Job *job);
/* Works out the outputs in that precision, unless that is done already. */
void job_set_precision(Job *job, int precision);
void job_poison(Job *job, int byte);
void job_download(Job *job, int set);
void job_close(Job *job);
void job_end(Job *job);

#endif
