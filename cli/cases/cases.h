/* The operators that `check` and `bench` know, and cases as command lines. */
#ifndef CLI_CASES_H
#define CLI_CASES_H

#include "job.h"

extern const Operator attention_operator, merge_operator, gemm_operator, moe_operator,
    quantize_operator, dequantize_operator, repack_operator, bsr_operator, norm_operator,
    append_operator;

enum { OPERATOR_COUNT = 10 };
extern const Operator *const operators[OPERATOR_COUNT];

#define MAX_SIZE INT32_MAX

/* Lists of element types. In the first the index is the tlf_dtype less 1; in the others, where it
 * is not 0, the tlf_dtype itself. */
#define HALF_TYPES "f16|bf16"
#define FLOAT_TYPES HALF_TYPES "|f32"
#define OPTIONAL_TYPES "none|" FLOAT_TYPES
#define OUT_TYPES "same|" FLOAT_TYPES

static inline int listed_dtype(int64_t index) {
    return (int)index + TLF_F16;
}

/* How a matrix operator's tensors lie in memory. */
#define ALIGNMENT_PARAMS(X)                                                                        \
    X(INT, pad, 0, 0, 4096, "extra elements after each row of the inputs")                         \
    X(INT, shift, 0, 0, 4096, "elements by which the inputs miss a 256-byte boundary")             \
    X(INT, out_pad, 0, 0, 4096, "extra elements after each row of the output")                     \
    X(INT, out_shift, 0, 0, 4096, "elements by which the output misses a 256-byte boundary")

/* Mostly 0; otherwise a number of elements that keeps 16-byte alignment, or one that breaks it. */
int64_t draw_offset(Rng *rng);
#define DRAW_ALIGNMENT(p, rng)                                                                     \
    ((p)->pad = draw_offset(rng), (p)->shift = draw_offset(rng), (p)->out_pad = draw_offset(rng),  \
     (p)->out_shift = draw_offset(rng))

/* Complains if there is none of that name. */
const Operator *find_operator(const char *name);
const char *json_name(const Operator *op);

/* With default parameters. */
Case case_create(const Operator *op, uint64_t seed);
Case case_from_flags(const Operator *op, const char *flags, uint64_t seed);
void case_apply_flags(Case *c, const char *flags);
void case_settle(Case *c); /* after its flags are read */
void case_destroy(Case *c);
/* Appends the operator's name and its flags. */
void case_format(const Case *c, Text *text);
/* Makes the `tilefish <command>` line that runs this case again the one that failures print. */
void case_announce(const Case *c, const char *command, const char *variant);

#endif
