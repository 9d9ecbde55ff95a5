/* Checks on tensor views. Every message names the argument, its value and what was expected. */
#ifndef TLF_CORE_TENSOR_H
#define TLF_CORE_TENSOR_H

#include "core/status.h"
#include "core/types.h"

#include <stdbool.h>

/* Kernels hold coordinates in 32 bits, with room to add two of them. Offsets are 64-bit. */
#define TLF_MAX_EXTENT ((int64_t)1 << 30)

#define TLF_TYPES_INDEX (TLF_TYPE(TLF_I32) | TLF_TYPE(TLF_I64))

static inline bool tlf_present(const tlf_tensor *t) {
    return t->dtype != TLF_NONE;
}

/* For a view that is not checked yet: a pointer with no type is a mistake, not an absence. */
static inline bool tlf_given(const tlf_tensor *t) {
    return tlf_present(t) || t->data;
}

const char *tlf_dtype_name(int32_t dtype);

/* Requires a well-formed view of one of `types`, with min_ndim to max_ndim dimensions. The
 * functions below take only views that have passed this, or absent ones. */
tlf_status tlf_check_tensor(const char *name, const tlf_tensor *t, unsigned types, int min_ndim,
                            int max_ndim);

/* The same for a view that need not be given. */
tlf_status tlf_check_optional(const char *name, const tlf_tensor *t, unsigned types, int min_ndim,
                              int max_ndim);

/* `meaning` spells the expected shape for the message, such as "[batch, heads, seq_q]". */
tlf_status tlf_check_shape(const char *name, const tlf_tensor *t, int ndim, const int64_t *shape,
                           const char *meaning);

/* Requires optional fp32 scales, [], [1] or [kv_heads]. `row` gets them with one dimension, whose
 * stride is 0 if one scale serves all heads. */
tlf_status tlf_read_head_scales(const char *name, const tlf_tensor *t, int64_t kv_heads,
                                tlf_tensor *row);

/* Refuses, as unsupported, a size past TLF_MAX_EXTENT. */
tlf_status tlf_check_extent(const char *what, int64_t size);

/* Refuses, as unsupported, a last dimension whose stride is not 1. */
tlf_status tlf_check_unit_stride(const char *name, const tlf_tensor *t);

/* Whether the last stride is 1 and every row starts on 16 bytes, as TMA needs. */
bool tlf_rows_aligned(const tlf_tensor *t);
tlf_status tlf_check_rows_aligned(const char *name, const tlf_tensor *t);

int64_t tlf_elements(const tlf_tensor *t);

/* From the first element to the end of the last. */
int64_t tlf_span_bytes(const tlf_tensor *t);

/* Sizes or strides as "[2, 3]", for a message. */
typedef struct tlf_text {
    char chars[128];
} tlf_text;

tlf_text tlf_list_text(const int64_t *values, int count);

/* The view with dimensions of size 1 put in front, up to `ndim`. Every dimension of size 1 gets
 * stride 0, so it broadcasts. An absent view stays absent. */
tlf_tensor tlf_with_ndim(const tlf_tensor *t, int ndim);

#endif
