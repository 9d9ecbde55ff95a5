/* The steps that every operator's entry point shares: from a tlf_exec to a device and a variant. */
#ifndef TLF_CALL_H
#define TLF_CALL_H

#include "core/choice.h"
#include "core/tensor.h"
#include "core/tuning.h"
#include "cuda/device.h"

/* How an operator plans. Both functions take its own state, which holds the problem. */
typedef struct tlf_planner {
    void (*write_key)(const void *state, tlf_key *key);
    tlf_status (*plan)(void *state, tlf_choice request); /* may be run again after it fails */
} tlf_planner;

typedef struct tlf_call {
    tlf_exec exec;           /* as given, with `threads` resolved */
    const tlf_gpu *gpu;      /* NULL on the CPU */
    tlf_variant_names names; /* the variants of this back end */

    /* On the CPU, `variant` is already a tlf_cpu_isa that the machine runs. On a GPU this is the
     * caller's request, which the operator replaces with what its planner chose. */
    tlf_choice choice;
    size_t workspace_bytes; /* set by the operator */

    const tlf_planner *planner; /* these three are set by tlf_call_plan() */
    const void *state;
    tlf_tuning_use tuning;
} tlf_call;

/* For calls that have no GPU variants to choose from. */
#define TLF_NO_VARIANTS ((tlf_variant_names){NULL, 0})

/* Checks `exec` and finds its device. `gpu_names` are the operator's GPU variants. */
tlf_status tlf_call_resolve(const tlf_exec *exec, tlf_variant_names gpu_names, tlf_call *call);

/* Plans a GPU call for its request or, if that is open, for its entry in the loaded tuning. */
tlf_status tlf_call_plan(tlf_call *call, const tlf_planner *planner, void *state);

/* Answers a query. */
tlf_status tlf_call_describe(const tlf_call *call, tlf_call_info *info);

/* The last step that can refuse a call: checks the workspace, also against the call's tensors, and
 * logs the variant. */
tlf_status tlf_call_commit(const tlf_call *call, const char *operation,
                           const tlf_named_tensor *tensors, int count);

#endif
