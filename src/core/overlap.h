/* Whether the tensors of a call share memory. */
#ifndef TLF_CORE_OVERLAP_H
#define TLF_CORE_OVERLAP_H

#include "core/tensor.h"

typedef struct tlf_named_tensor {
    const char *name;
    const tlf_tensor *tensor;
} tlf_named_tensor;

enum { TLF_MAX_TENSORS = 24 };

typedef struct tlf_tensor_list {
    int outputs; /* how many of the first are written */
    int count;
    tlf_named_tensor named[TLF_MAX_TENSORS];
} tlf_tensor_list;

/* TLF_TENSORS(1, {"out", &out}, {"a", &a}). A list that is too long does not compile. */
#define TLF_TENSORS(outputs, ...)                                                                  \
    ((tlf_tensor_list){                                                                            \
        (outputs), TLF_AT_MOST(TLF_COUNT(((tlf_named_tensor[]){__VA_ARGS__}))), {__VA_ARGS__}})
#define TLF_AT_MOST(count) ((int)sizeof(char[(count) <= TLF_MAX_TENSORS ? (count) : -1]))

/* Refuses an output that overlaps itself, or shares a byte with another tensor. Views may
 * interleave, as the columns of one buffer do. Absent and empty tensors are passed over. */
tlf_status tlf_check_overlap(const tlf_tensor_list *list);

/* Whether the view has a byte in [start, start + bytes). */
bool tlf_meets(const tlf_tensor *t, const void *start, size_t bytes);

#endif
