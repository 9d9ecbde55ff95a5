/* The operators as plain fp64 loops, written from the public header and sharing no code with the
 * library. Each takes the library's own argument struct, filled with host views, and gives the
 * right values of some rows with the error that the types' rounding can explain. */
#ifndef CLI_REFERENCE_H
#define CLI_REFERENCE_H

#include "base/view.h"

/* A sum of products, and the sum of their magnitudes. */
typedef struct {
    double value, magnitude;
} Sum;

Sum dot(const float *a, const float *b, int64_t count);
/* The error of adding `terms` products of mixed sign in fp32, in any order. */
double accumulation_error(double magnitude, int64_t terms);

/* A sequence's place in q and in k, after clamping. `begin` is 0 unless that side is packed. */
typedef struct {
    int64_t q_begin, queries, k_begin, keys;
} Sequence;

typedef struct {
    int64_t begin, end;
} Range;

Sequence attention_sequence(const tlf_attention_args *args, int64_t batch);
/* The keys that causal and window leave to a query. */
Range attention_visible(const tlf_attention_args *args, Sequence sequence, int64_t query);

typedef struct {
    double *out, *out_tolerance; /* [dim] */
    double *lse, *lse_tolerance; /* [1] */
} AttentionRow;

void attention_reference(const tlf_attention_args *args, int64_t batch, int64_t query, int64_t head,
                         AttentionRow row);
/* For the batched form of the views. */
void merge_reference(const tlf_attention_merge_args *args, int64_t batch, int64_t query,
                     int64_t head, AttentionRow row);

/* NVFP4 operands must be in the plain layout. */
int64_t blocked_scale_bytes(int64_t rows, int64_t k);
int64_t blocked_scale_offset(int64_t k, int64_t row, int64_t block);
/* The rows of a that meet each matrix of b: [groups] ranges. */
void nvfp4_group_rows(const tlf_tensor *ends, int64_t m, Range *groups);
/* `rows` rise, and number the rows of all batch entries together. Results are [count, N]. */
void nvfp4_gemm_reference(const tlf_nvfp4_gemm_args *args, const int64_t *rows, int64_t count,
                          double *want, double *tolerance);
/* These two are exact: they take the header's fp32 steps in its order. */
void dequantize_reference(const tlf_nvfp4 *x, int64_t matrix, int64_t row, int dtype, double *want);
void quantize_reference(const tlf_nvfp4_quantize_args *args);

/* `rows` index out. Results are [count, N]. */
void bsr_reference(const tlf_bsr_create_args *a, const tlf_tensor *b, int out_dtype,
                   const int64_t *rows, int64_t count, double *want, double *tolerance);

#endif
