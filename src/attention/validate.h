/* From the public arguments of attention to a checked problem. */
#ifndef TLF_ATTENTION_VALIDATE_H
#define TLF_ATTENTION_VALIDATE_H

#include "attention/problem.h"

/* Checks every rule but those on `exec`, and reads no tensor. The list points into `args`. */
tlf_status tlf_attention_validate(const tlf_attention_args *args, tlf_attention_problem *problem,
                                  tlf_tensor_list *tensors);

/* These also serve the merge. The first checks a tensor whose last dimension is the head dim. */
tlf_status tlf_check_heads(const char *name, const tlf_tensor *t);
tlf_status tlf_check_lse(const tlf_tensor *lse, const tlf_tensor *out);

/* For an lse that has passed tlf_check_optional(). */
tlf_status tlf_check_lse_shape(const char *name, const tlf_tensor *lse, const tlf_tensor *out);

#endif
