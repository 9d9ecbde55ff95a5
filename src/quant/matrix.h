/* Checking one tlf_matrix, which every 4-bit call takes. */
#ifndef TLF_QUANT_MATRIX_H
#define TLF_QUANT_MATRIX_H

#include "core/tensor.h"
#include "quant/layout.h"

/* What messages call an argument and its tensors. */
typedef struct tlf_matrix_labels {
    const char *name;
    const char *shape;
    const char *data;
    const char *scales;
    const char *zeros;
    const char *global_scales;
} tlf_matrix_labels;

#define TLF_MATRIX_LABELS(name)                                                                    \
    ((tlf_matrix_labels){name, name "'s shape", name ".data", name ".scales", name ".zeros",       \
                         name ".global_scales"})

/* A call's own copy of an argument. A zeroed one is absent. */
typedef struct tlf_matrix_arg {
    tlf_matrix_labels labels;
    tlf_matrix matrix;
    tlf_tensor shape; /* once read, a view with no memory: [rows, K] or [L, rows, K] */
} tlf_matrix_arg;

/* Entries for TLF_TENSORS: an argument's three stored tensors, and those with its global scales. */
#define TLF_TENSOR_OF(arg, field)                                                                  \
    { (arg).labels.field, &(arg).matrix.field }
#define TLF_STORED_TENSORS(arg)                                                                    \
    TLF_TENSOR_OF(arg, data), TLF_TENSOR_OF(arg, scales), TLF_TENSOR_OF(arg, zeros)
#define TLF_MATRIX_TENSORS(arg) TLF_STORED_TENSORS(arg), TLF_TENSOR_OF(arg, global_scales)

const char *tlf_format_name(int32_t format);

/* 0 unless it is prepacked. */
static inline int tlf_prepack_version(const tlf_packed *m) {
    return m->layout == TLF_PREPACKED_V2 ? 2 : tlf_prepacked(m);
}

tlf_status tlf_copy_matrix(tlf_matrix_labels labels, const tlf_matrix *given, tlf_matrix_arg *arg);

/* Checks all but the global scale, which it leaves at 1. */
tlf_status tlf_read_matrix(tlf_matrix_arg *arg, tlf_packed *m);

/* Adds the global scale. `global_scales` may have 1 entry or `count`. */
tlf_status tlf_read_global(const tlf_matrix_arg *arg, int64_t count, tlf_packed *m);

/* All three in turn, with a global scale for each matrix. */
tlf_status tlf_read_weights(tlf_matrix_labels labels, const tlf_matrix *given, tlf_matrix_arg *arg,
                            tlf_packed *m);

/* Requires the same format, blocks, type of scales and use of zeros. */
tlf_status tlf_check_same_format(const tlf_matrix_arg *arg, const tlf_matrix_arg *model);

#endif
