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

typedef struct {
    double value, error;
} Estimate;

/* With the error of FP8 tensor cores. `count` is a multiple of 16. */
Estimate dot_in_fp8(const float *a, const float *b, int64_t count);
/* What errors of unrelated signs, each within its doubt, do to a sum of products: at most `spread`
 * times their root of squares. Both spreads stand for six standard deviations. */
double scattered_error(const float *doubts, const float *factors, int64_t count, double spread);
#define ANY_ERRORS 6.0
#define EVEN_ERRORS 3.5 /* each lies anywhere within its doubt, with no liking for the ends */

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

/* 4-bit operands must be in the plain layout, and give their rows and k. */
int64_t blocked_scale_bytes(int64_t rows, int64_t k);
int64_t blocked_scale_offset(int64_t k, int64_t row, int64_t block);
/* The values that share a scale, where `block` is a tlf_matrix's. */
int64_t block_length(int64_t format, int64_t block, int64_t k);

/* These two are exact: they take the header's fp32 steps in its order. */
void dequantize_reference(const tlf_matrix *x, int64_t matrix, int64_t row, int dtype,
                          double *want);
void quantize_reference(const tlf_quantize_args *args);

/* What a product does to its operands. */
typedef struct {
    enum {
        ON_CPU,    /* nothing */
        ON_GPU,    /* it rounds INT4 to `dtype`, and may drop faint blocks of MXFP4 */
        IN_FP8,    /* it rounds both to e4m3, and so does the reference */
        BEFORE_FP8 /* the reference does not, and counts that rounding as error */
    } kind;
    int dtype;
    bool one_term; /* each sum is one exact product, and so has no error unless in FP8 */
} Arithmetic;

/* The rows of a that meet each matrix of b: [groups] ranges. */
void gemm_group_rows(const tlf_tensor *ends, int64_t m, Range *groups);
/* `rows` rise, and number the rows of all batch entries together. Results are [count, N], and here
 * and for a layer of experts they leave out the output's rounding. */
void gemm_reference(const tlf_gemm_args *args, Arithmetic how, const int64_t *rows, int64_t count,
                    Estimate *results);

/* The shard's own number for a slot's expert, or -1. */
int64_t moe_expert_of(const tlf_moe_args *args, int64_t token, int64_t choice);
void moe_reference(const tlf_moe_args *args, Arithmetic up, Arithmetic down, const int64_t *tokens,
                   int64_t count, Estimate *results);

/* Room for a row's right values and their tolerances. NULL if there is no such output. */
typedef struct {
    double *want, *tolerance;
} Wanted;

void add_rms_norm_reference(const tlf_add_rms_norm_args *args, int64_t row, Wanted sum, Wanted out,
                            Wanted scale);
/* What one head becomes. `from` is the args' own q, k or v. */
void kv_append_reference(const tlf_kv_append_args *args, const tlf_tensor *from, int64_t token,
                         int64_t head, Wanted result);

/* `rows` index out. Results are [count, N]. */
void bsr_reference(const tlf_bsr_create_args *a, const tlf_tensor *b, int out_dtype,
                   const int64_t *rows, int64_t count, double *want, double *tolerance);

#endif
