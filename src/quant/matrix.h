/* Checking one tlf_nvfp4, which every NVFP4 call takes. */
#ifndef TLF_QUANT_MATRIX_H
#define TLF_QUANT_MATRIX_H

#include "core/tensor.h"
#include "quant/nvfp4.h"

/* What messages call an argument and its tensors. */
typedef struct tlf_nvfp4_labels {
    const char *name;
    const char *data;
    const char *scales;
    const char *global_scales;
} tlf_nvfp4_labels;

#define TLF_NVFP4_LABELS(name)                                                                     \
    (&(const tlf_nvfp4_labels){name, name ".data", name ".scales", name ".global_scales"})

/* The rows, and the blocks of a row, that a layout stores, padding included. When blocked, only
 * the scales are padded. */
int64_t tlf_nvfp4_padded_rows(int32_t layout, int64_t rows);
int64_t tlf_nvfp4_padded_blocks(int32_t layout, int64_t k);

/* Checks all but the global scale, which it leaves at 1. */
tlf_status tlf_nvfp4_read_matrix(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                                 tlf_nvfp4_matrix *m);

/* Adds the global scale. x->global_scales may have 1 entry or `count`. */
tlf_status tlf_nvfp4_read_global(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x, int64_t count,
                                 tlf_nvfp4_matrix *m);

/* Whether a checked argument has the L dimension. */
static inline bool tlf_nvfp4_batched(const tlf_nvfp4 *x) {
    return x->data.ndim == (x->layout == TLF_NVFP4_PREPACKED_V1 ? 2 : 3);
}

/* A view with no memory, of the shape that a checked argument stands for: [rows, K] or
 * [L, rows, K]. */
tlf_tensor tlf_nvfp4_shape_of(const tlf_nvfp4 *x, const tlf_nvfp4_matrix *m);

#endif
