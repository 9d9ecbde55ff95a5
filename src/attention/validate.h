/* From the public arguments of attention and of its merge to checked problems. */
#ifndef TLF_ATTENTION_VALIDATE_H
#define TLF_ATTENTION_VALIDATE_H

#include "attention/merge.h"
#include "attention/problem.h"

/* The list points into `args`. */
tlf_tensor_list tlf_attention_tensors(const tlf_attention_args *args);

/* Each checks every rule but those on `exec`, and reads no tensor. */
tlf_status tlf_attention_validate(const tlf_attention_args *args, tlf_attention_problem *problem);
tlf_status tlf_merge_validate(const tlf_attention_merge_args *args, tlf_merge_problem *problem);

#endif
