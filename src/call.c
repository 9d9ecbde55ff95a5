#include "call.h"

#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 4096 };

static tlf_status resolve_cpu(tlf_call *call, const tlf_variants *on_gpu) {
    call->variants = &tlf_cpu_variants;
    TLF_TRY(tlf_parse_choice(call->exec.variant, call->variants, on_gpu, &call->choice));
    TLF_TRY(tlf_check_choices(call->choice, 0));
    call->isa = call->choice.variant ? tlf_cpu_isa_of(call->choice.variant) : tlf_cpu_best();
    call->choice.variant = tlf_variant_at(call->variants, (int)call->isa);
    if (!tlf_cpu_runs(call->isa))
        return TLF_REFUSE("exec.variant is \"%.99s\", which this CPU cannot run",
                          call->exec.variant);
    if (!call->exec.threads)
        call->exec.threads = omp_get_max_threads();
    return TLF_OK;
}

static tlf_status check_family(const tlf_gpu *gpu, const tlf_variant *v) {
    if (!v || tlf_family_runs(gpu->family, gpu->by_name, v->family))
        return TLF_OK;
    int needed = tlf_families[v->family].lowest;
    return TLF_REFUSE("variant %s needs a GPU of compute capability %d.%d, with no TILEFISH_ARCH "
                      "that rules it out; expected an %s variant",
                      v->name, needed / 10, needed % 10, tlf_families[gpu->family].name);
}

static tlf_status resolve_cuda(tlf_call *call, const tlf_variants *on_gpu) {
    static TLF_FITTED tlf_variant only = {.name = "cuda", .family = TLF_PORTABLE};
    static const tlf_variant_table table = {&only, 1};
    static const tlf_variants no_choice = {.families = {&table}};
    call->variants = on_gpu ? on_gpu : &no_choice;
    TLF_TRY(tlf_parse_choice(call->exec.variant, call->variants, &tlf_cpu_variants, &call->choice));
    if (!on_gpu) {
        call->choice.variant = &only;
        TLF_TRY(tlf_check_choices(call->choice, 0));
    }
    TLF_TRY(tlf_cuda_gpu(call->exec.device, &call->gpu));
    return check_family(call->gpu, call->choice.variant);
}

tlf_status tlf_call_resolve(const tlf_exec *exec, const tlf_variants *on_gpu, tlf_call *call) {
    *call = (tlf_call){.exec = *exec};
    if (exec->reserved)
        return TLF_INVALID("exec.reserved is %d; expected 0", exec->reserved);
    if (exec->threads < 0 || exec->threads > MAX_THREADS)
        return TLF_INVALID("exec.threads is %d; expected 0 to %d", exec->threads, MAX_THREADS);
    if (exec->backend == TLF_CPU)
        return resolve_cpu(call, on_gpu);
    if (exec->backend == TLF_CUDA)
        return resolve_cuda(call, on_gpu);
    return TLF_INVALID("exec.backend is %d; expected TLF_CPU or TLF_CUDA", exec->backend);
}

/* Describing a device is slow, so each one's name is kept. */
static tlf_status name_gpu(const tlf_gpu *gpu, const char **name) {
    static pthread_mutex_t naming = PTHREAD_MUTEX_INITIALIZER;
    static char names[TLF_MAX_DEVICES][TLF_GPU_NAME_BYTES];
    char *kept = names[gpu->ordinal];
    tlf_device_info info;
    tlf_status status = TLF_OK;
    pthread_mutex_lock(&naming);
    if (!*kept) {
        status = tlf_cuda_describe(gpu->ordinal, &info);
        if (status == TLF_OK)
            (void)snprintf(kept, sizeof *names, "%s", *info.name ? info.name : "unnamed");
    }
    pthread_mutex_unlock(&naming);
    *name = kept;
    return status;
}

/* The portable kernels have their own entries, since one GPU may run either family. */
static void write_key(const tlf_steps *steps, const tlf_call *call, tlf_key *key) {
    tlf_key_begin(key, steps->name);
    steps->write_key(call, key);
    tlf_key_add(key, "portable", call->gpu->family == TLF_PORTABLE);
}

static bool lacks_workspace(const tlf_call *call) {
    return call->workspace_bytes > (call->exec.workspace ? call->exec.workspace_bytes : 0);
}

/* Plans for the caller's request or, if that is open, for the call's entry in the loaded tuning. */
static tlf_status plan(const tlf_steps *steps, tlf_call *call) {
    tlf_choice request = call->choice;
    if (!steps->write_key || request.variant || tlf_tuning_absent())
        return steps->plan(call, request);

    const char *gpu = NULL;
    char variant[TLF_VARIANT_BYTES];
    tlf_key key;
    write_key(steps, call, &key);
    TLF_TRY(name_gpu(call->gpu, &gpu));
    TLF_TRY(tlf_tuning_find(gpu, &key, variant));
    if (*variant) {
        tlf_choice tuned;
        bool serves =
            tlf_parse_choice(variant, call->variants, NULL, &tuned) == TLF_OK &&
            tlf_family_runs(call->gpu->family, call->gpu->by_name, tuned.variant->family) &&
            steps->plan(call, tuned) == TLF_OK && !(call->frugal && lacks_workspace(call));
        call->tuning = serves ? TLF_TUNED : TLF_TUNING_STALE;
    }
    return call->tuning == TLF_TUNED ? TLF_OK : steps->plan(call, request);
}

static tlf_status prepare(const tlf_steps *steps, const void *args, tlf_call *call, bool runs) {
    TLF_TRY(steps->validate(call, args));
    if (!call->gpu || !steps->plan)
        return TLF_OK;
    tlf_choice request = call->choice;
    TLF_TRY(plan(steps, call));
    if (runs && lacks_workspace(call)) {
        size_t wanted = call->workspace_bytes;
        call->choice = request;
        call->frugal = true;
        if (plan(steps, call) != TLF_OK || lacks_workspace(call))
            call->workspace_bytes = wanted; /* for the refusal */
    }
    return TLF_OK;
}

static tlf_call_info info_of(const tlf_call *call) {
    tlf_call_info info = {.workspace_bytes = call->workspace_bytes,
                          .variant = "cuda",
                          .tuning = call->tuning,
                          .precision = call->precision};
    if (call->choice.variant)
        tlf_format_choice(call->choice, info.variant, sizeof info.variant);
    return info;
}

tlf_status tlf_call_query(const tlf_steps *steps, const void *args, tlf_call *call,
                          tlf_call_info *info) {
    TLF_TRY(prepare(steps, args, call, false));
    tlf_call_info filled = info_of(call);
    if (call->gpu && steps->write_key && info &&
        info->struct_size > offsetof(tlf_call_info, problem)) {
        tlf_key key;
        write_key(steps, call, &key);
        memcpy(filled.problem, key.text, key.length);
    }
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_call_info, variant), &filled, sizeof filled);
}

static bool logging(void) {
    static _Atomic int enabled = -1;
    if (enabled < 0) {
        const char *value = getenv("TILEFISH_LOG");
        enabled = value && !strcmp(value, "1");
    }
    return enabled;
}

static tlf_status check_workspace(const tlf_call *call) {
    const void *workspace = call->exec.workspace;
    if (lacks_workspace(call))
        return TLF_INVALID("exec.workspace has %zu bytes; this call needs %zu, as its query says",
                           workspace ? call->exec.workspace_bytes : 0, call->workspace_bytes);
    if ((uintptr_t)workspace % 16)
        return TLF_INVALID("exec.workspace is %p; expected a multiple of 16", workspace);
    for (const tlf_named_tensor *t = call->tensors.named;
         t < call->tensors.named + call->tensors.count; t++)
        if (tlf_meets(t->tensor, workspace, call->workspace_bytes))
            return TLF_INVALID("exec.workspace (at %p) overlaps %s; expected separate memory",
                               workspace, t->name);
    return TLF_OK;
}

tlf_status tlf_call_run(const tlf_steps *steps, const void *args, tlf_call *call) {
    static const char *const notes[] = {"", " (tuned)", " (its tuning entry is stale)"};
    TLF_TRY(prepare(steps, args, call, true));
    if (call->workspace_bytes)
        TLF_TRY(check_workspace(call));
    if (logging())
        (void)fprintf(stderr, "tilefish: %s runs %s%s\n", steps->name, info_of(call).variant,
                      notes[call->tuning]);
    if (call->empty)
        return TLF_OK;
    if (!call->gpu)
        return steps->compute(call);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(call->gpu, call->exec.stream, &scope));
    return tlf_cuda_leave(&scope, steps->launch(call, &scope));
}
