/* An NVFP4 operand of a case. The host always keeps plain codes and scales for the reference. The
 * device gets the layout asked for, and a prepack is made there by tlf_nvfp4_repack. */
#ifndef CLI_FP4_MATRIX_H
#define CLI_FP4_MATRIX_H

#include "cases/cases.h"

#define FP4_LAYOUTS "plain|blocked|prepacked" /* in the order of tlf_nvfp4_layout */

/* Where the global scale is: one on the host or the device, one per matrix, or host times each. */
#define FP4_GLOBALS "none|host|device|each|both"
enum { GLOBAL_NONE, GLOBAL_HOST, GLOBAL_DEVICE, GLOBAL_EACH, GLOBAL_BOTH };

typedef enum {
    FP4_MODEL,      /* every code, and scales of a few binades */
    FP4_GPUMODE,    /* magnitudes up to 1.5, and scales uniform in [0, 1) */
    FP4_WIDE,       /* every code and every finite scale */
    FP4_EVERY_PAIR, /* 254 rows hold all 16 codes under each finite scale */
    FP4_IDENTITY,
    FP4_ANY_BYTE, /* NaN scales too */
} Fp4Data;

typedef struct {
    int64_t count; /* matrices; 0 is one, without the leading dimension */
    int64_t rows, k, layout, pad, shift;
    int64_t global, global_count;
    double global_value;
    bool finds_globals; /* those on the device are an output */

    Array *codes, *scales; /* plain */
    Array *blocked, *packed, *globals;
} Fp4Matrix;

/* Adds the arrays for the fields above, which the caller has set. For ROLE_OUTPUT, the arrays that
 * the layout does not use are absent. Returns NULL, or why there is no such matrix. */
const char *fp4_describe(Job *job, Fp4Matrix *x, Role role);
void fp4_fill(Job *job, const Fp4Matrix *x, Fp4Data data);
void fp4_fill_globals(const Fp4Matrix *x);
/* Does nothing unless the matrix is prepacked. */
tlf_status fp4_prepack(const Job *job, const Fp4Matrix *x);
tlf_status fp4_repack(const Job *job, tlf_nvfp4 from, tlf_nvfp4 to);

/* For HOST_SET this is always plain. A matrix that was never described is absent. */
tlf_nvfp4 fp4_operand(const Fp4Matrix *x, int set);
double fp4_bytes_per_matrix(const Fp4Matrix *x);

/* Expects the plain or blocked output `out` to hold what the host matrix `want` does. With
 * `any_nan_codes`, a block with a NaN scale may hold any codes. */
void fp4_expect(Job *job, const Fp4Matrix *out, const Fp4Matrix *want, bool any_nan_codes);

#endif
