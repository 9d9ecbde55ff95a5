/* The parameters of a GEMM case, shared by its tensors and its draws. */
#ifndef CLI_GEMM_H
#define CLI_GEMM_H

#include "cases/product.h"

#define GEMM_PARAMS(X)                                                                             \
    X(INT, m, 256, 0, MAX_SIZE, "rows of a; when grouped, of all groups together")                 \
    X(INT, n, 4096, 0, MAX_SIZE, "rows of the weights")                                            \
    X(INT, k, 4096, 0, MAX_SIZE, "depth, a multiple of 16, and for mxfp4 of 32")                   \
    X(ENUM, dtype, HALF_TYPES "|nvfp4|e4m3", "type of a")                                          \
    X(BOOL, a_scale, "a scale for each row of an e4m3 a")                                          \
    X(ENUM, out_dtype, OUT_TYPES, "type of the output; same is f16 for nvfp4 and bf16 for e4m3")   \
    X(BOOL, gated, "activation(a b^T + bias) * (a b2^T + bias2)")                                  \
    X(BOOL, activate, "activation(a b^T + bias)")                                                  \
    PRODUCT_PARAMS(X)                                                                              \
    X(BOOL, mixed_layouts, "b2 is blocked where b is plain, and the reverse")                      \
    X(ENUM, a_layout, FP4_LAYOUTS, "layout of an nvfp4 a")                                         \
    X(ENUM, bias, OPTIONAL_TYPES, "type of the bias")                                              \
    X(ENUM, bias2, OPTIONAL_TYPES, "type of b2's bias")                                            \
    X(BOOL, bias_each, "one bias per batch entry or group")                                        \
    X(INT, batch, 0, 0, MAX_SIZE, "the dimension L; 0 is none")                                    \
    X(ENUM, shared, "none|a|b", "the operand of a batch that lacks L")                             \
    X(INT, groups, 0, 0, 4096, "groups; 0 is not grouped")                                         \
    X(ENUM, ends, "equal|random|short|bad", "short leaves rows over; bad falls and overshoots")    \
    X(TEXT, group_rows, "each group's rows, as 80,176,128; replaces --m and --groups")             \
    X(ENUM, global, FP4_GLOBALS, "global scales: each is per matrix, both is host times each")     \
    X(REAL, global_a, 1.3, -1e30, 1e30, "global scale of an nvfp4 a")                              \
    X(REAL, global_b, 0.3, -1e30, 1e30, "global scale of b")                                       \
    X(REAL, global_b2, 0.7, -1e30, 1e30, "global scale of b2")                                     \
    X(ENUM, data, "model|gpumode|wide|exact",                                                      \
      "gpumode: also within 1e-3; wide: far-flung scales; exact: identity times all pairs")        \
    X(BOOL, nan, "a NaN in the middle row of a, and a NaN scale in that of b")                     \
    ALIGNMENT_PARAMS(X)

typedef struct {
    GEMM_PARAMS(PARAM_FIELD)
} GemmParams;

enum { A_NVFP4 = 2, A_E4M3 = 3 };
enum { SHARED_NONE, SHARED_A, SHARED_B };
enum { ENDS_EQUAL, ENDS_RANDOM, ENDS_SHORT, ENDS_BAD };

void gemm_draw(void *params, Size size, Rng *rng);
void gemm_draw_choice(Text *variant, Rng *rng);
extern const char *const gemm_fixed[];
extern const ListedCase gemm_swept[], gemm_tiny[];

#endif
