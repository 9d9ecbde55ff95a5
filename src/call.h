/* The one path that every compute call takes: validate, plan, and then compute or launch. An
 * operator supplies the steps. */
#ifndef TLF_CALL_H
#define TLF_CALL_H

#include "core/choice.h"
#include "core/overlap.h"
#include "core/tuning.h"
#include "cpu/isa.h"
#include "cuda/device.h"

typedef struct tlf_call {
    tlf_exec exec;                /* as given, with `threads` resolved */
    const tlf_gpu *gpu;           /* NULL on the CPU */
    tlf_cpu_isa isa;              /* on the CPU, one that the machine runs */
    const tlf_variants *variants; /* of this back end */

    /* On a GPU this is the caller's request, which planning replaces with what it chose. */
    tlf_choice choice;
    tlf_tuning_use tuning;
    size_t workspace_bytes;
    int32_t precision; /* the tlf_precision that planning chose */
    bool frugal;       /* whether planning is to do without workspace, if it can */

    tlf_tensor_list tensors; /* those that the workspace must not overlap */
    bool empty;              /* whether there is nothing to write */
} tlf_call;

/* Begins a call: checks `exec` and finds its device. `on_gpu` is NULL if a call has no variants. */
tlf_status tlf_call_resolve(const tlf_exec *exec, const tlf_variants *on_gpu, tlf_call *call);

/* Each step gets the operator's own state, a struct whose first member is the tlf_call. */
typedef struct tlf_steps {
    const char *name; /* in the log and in tuning keys, which users store */

    /* Checks the caller's struct, resolves the call, and sets its `tensors` and `empty`. */
    tlf_status (*validate)(void *state, const void *args);

    /* Both are for a GPU, and optional. Planning sets the call's `choice` and `workspace_bytes`,
     * and may be run again after it fails. A call that has no key takes no tuning entry. */
    tlf_status (*plan)(void *state, tlf_choice request);
    void (*write_key)(const void *state, tlf_key *key);

    /* One of these runs, unless the call is empty. */
    tlf_status (*compute)(const void *state);
    tlf_status (*launch)(const void *state, const tlf_cuda_scope *scope);
} tlf_steps;

/* `call` is the first member of the operator's state, which may be uninitialised. */
tlf_status tlf_call_query(const tlf_steps *steps, const void *args, tlf_call *call,
                          tlf_call_info *info);
tlf_status tlf_call_run(const tlf_steps *steps, const void *args, tlf_call *call);

#endif
