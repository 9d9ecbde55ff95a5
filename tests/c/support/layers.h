/* GEMMs and layers of experts for a GPU, on every kind of weights that it reads. */
#ifndef TESTS_LAYERS_H
#define TESTS_LAYERS_H

#include "support/matrices.h"

typedef enum weights {
    PLAIN_NVFP4,
    FIRST_PREPACK,
    PREPACKED_NVFP4,
    PREPACKED_MXFP4,
    PREPACKED_INT4,
    WEIGHT_KINDS
} weights;

/* With `experts` 0, a GEMM is not grouped. */
typedef struct layer {
    int64_t n, k;
    bool gated;
    int64_t experts;
} layer;

call layer_call(tlf_dtype dtype, weights kind, tlf_precision precision, int64_t tokens, layer l);

/* `l` is the first product. */
call experts_call(tlf_dtype dtype, weights kind, tlf_precision precision, int64_t tokens,
                  int64_t top_k, layer l);

/* Any size and any options. Each names its shape with note(). */
call random_layer(tlf_dtype dtype);
call random_experts(tlf_dtype dtype);

#endif
