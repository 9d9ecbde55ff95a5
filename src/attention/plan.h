/* Choosing how an attention problem runs on a GPU, and launching it. */
#ifndef TLF_ATTENTION_PLAN_H
#define TLF_ATTENTION_PLAN_H

#include "attention/layout.h"

/* Whether scores need more than a positive scale of ordinary size before the softmax. */
bool tlf_attention_transforms(const tlf_attention_problem *problem);

/* Pure: it reads only shapes and the call's GPU. An empty problem gets a plan too. */
tlf_status tlf_attention_plan_for(const tlf_attention_problem *problem, const tlf_call *call,
                                  tlf_choice request, tlf_attention_plan *plan);

/* For a problem whose out is not empty. */
tlf_status tlf_attention_launch(const tlf_attention_problem *problem,
                                const tlf_attention_plan *plan, const tlf_cuda_scope *scope,
                                void *workspace);

#endif
