/* A 4-bit operand of a case. The host always keeps it plain for the reference. The device gets the
 * layout asked for, and a prepack is made there by tlf_repack. */
#ifndef CLI_FP4_MATRIX_H
#define CLI_FP4_MATRIX_H

#include "cases/cases.h"

#define FP4_LAYOUTS "plain|blocked|prepacked|prepacked2" /* in the order of tlf_layout */

/* Where the global scale is: one on the host or the device, one per matrix, or host times each. */
#define FP4_GLOBALS "none|host|device|each|both"
enum { GLOBAL_NONE, GLOBAL_HOST, GLOBAL_DEVICE, GLOBAL_EACH, GLOBAL_BOTH };

enum { USUAL_BLOCK = 128 };

#define FORMAT_PARAMS(X)                                                                           \
    X(ENUM, format, "nvfp4|mxfp4|int4", "the 4-bit format")                                        \
    X(INT, block, USUAL_BLOCK, 0, MAX_SIZE, "int4: the values under a scale; 0 is a whole row")    \
    X(BOOL, zeros, "int4: with zero points")                                                       \
    X(ENUM, scale_dtype, "same|" HALF_TYPES, "int4: type of the scales; same is --dtype, or bf16")

typedef struct {
    FORMAT_PARAMS(PARAM_FIELD)
} Fp4Format;

/* From any parameters that hold FORMAT_PARAMS. `dtype` is what a scale_dtype of `same` means. */
#define FORMAT_OF(p, dtype)                                                                        \
    fp4_format((Fp4Format){(p)->format, (p)->block, (p)->zeros, (p)->scale_dtype}, dtype)
Fp4Format fp4_format(Fp4Format given, int dtype);

#define SET_FORMAT(p, f)                                                                           \
    ((p)->format = (f).format, (p)->block = (f).block, (p)->zeros = (f).zeros,                     \
     (p)->scale_dtype = (f).scale_dtype)
Fp4Format fp4_draw_format(Rng *rng);
int64_t fp4_draw_layout(int64_t format, Rng *rng);
/* The least K that the format allows from `k` on. */
int64_t fp4_round_k(int64_t format, int64_t k);

typedef enum {
    FP4_MODEL,      /* every code, and scales of a few binades */
    FP4_GPUMODE,    /* magnitudes up to 1.5, and scales in [0, 1) */
    FP4_WIDE,       /* every code, and scales as far apart as sums can bear: all of NVFP4's */
    FP4_EVERY_PAIR, /* 255 rows hold all 16 codes under each finite scale byte */
    FP4_IDENTITY,   /* NVFP4 only */
    FP4_ANY_BYTE,   /* NaN scales too */
} Fp4Data;

typedef struct {
    Fp4Format is;
    int64_t count; /* matrices; 0 is one, without the leading dimension */
    int64_t rows, k, pad, shift;
    int64_t layout; /* version 1 stands for the only prepack of a format other than NVFP4 */
    int64_t global, global_count;
    double global_value;
    bool unsigned_scales; /* NVFP4: whether to fill in none that is negative */
    bool finds_globals;   /* those on the device are an output */

    Array *codes, *scales, *zeros; /* plain */
    Array *blocked, *packed, *globals;
} Fp4Matrix;

/* Adds the arrays for the fields above, which the caller has set. For ROLE_OUTPUT, the arrays that
 * the layout does not use are absent. Returns NULL, or why there is no such matrix. */
const char *fp4_describe(Job *job, Fp4Matrix *x, Role role);
/* Makes the prepacks of those matrices that have one. */
tlf_status fp4_prepack(const Job *job, const Fp4Matrix *matrices, int count);
tlf_status fp4_repack(const Job *job, tlf_matrix from, tlf_matrix to);

/* For HOST_SET this is always plain. */
tlf_matrix fp4_operand(const Fp4Matrix *x, int set);
int64_t fp4_blocks(const Fp4Matrix *x); /* of a row */
double fp4_bytes_per_matrix(const Fp4Matrix *x);

void fp4_fill(Job *job, const Fp4Matrix *x, Fp4Data data);
void fp4_fill_globals(const Fp4Matrix *x);
/* After a fill: makes NaN of the last scale of a row, in every matrix. */
void fp4_spoil_row(const Fp4Matrix *x, int64_t row);

/* Expects the plain or blocked output `out` to hold what the host matrix `want` does. With
 * `any_nan_codes`, a block with a NaN scale may hold any codes and zero. */
void fp4_expect(Job *job, const Fp4Matrix *out, const Fp4Matrix *want, bool any_nan_codes);

#endif
