/* The public entry points that make, describe and update a block-sparse matrix. */
#include "bsr/cpu.h"
#include "bsr/launch.h"
#include "bsr/matrix.h"
#include "bsr/validate.h"

tlf_status tlf_bsr_create(const tlf_bsr_create_args *given, tlf_bsr **plan) {
    tlf_bsr_create_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_create_args, typical_n), &args, sizeof args));
    if (!plan)
        return TLF_INVALID("plan is NULL; expected where to put the new plan");
    TLF_TRY(tlf_bsr_check_create(&args));
    tlf_call call;
    TLF_TRY(tlf_call_resolve(&args.exec, &tlf_bsr_variants, &call));
    tlf_bsr *a = tlf_bsr_array(1, sizeof *a);
    if (!a)
        return TLF_OUT_OF_MEMORY;
    tlf_status status = tlf_bsr_build(&args, &call, a);
    if (status == TLF_OK)
        *plan = a;
    else
        tlf_bsr_destroy(a);
    return status;
}

tlf_status tlf_bsr_describe(const tlf_bsr *plan, tlf_bsr_info *info) {
    if (!plan)
        return TLF_INVALID("plan is NULL; expected one from tlf_bsr_create");
    tlf_bsr_info filled = {.rows = plan->rows,
                           .cols = plan->cols,
                           .block_height = plan->own.format.height,
                           .block_width = plan->own.format.width,
                           .blocks = plan->own.counts.blocks,
                           .bytes = plan->storage.bytes +
                                    (plan->narrow ? plan->narrow->storage.bytes : 0),
                           .dtype = plan->dtype,
                           .merged = plan->merged || (plan->narrow && plan->narrow->merged)};
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_bsr_info, merged), &filled, sizeof filled);
}

typedef struct update {
    tlf_call call;
    tlf_bsr_gather gather, narrow; /* the second has no steps unless the plan has a second copy */
} update;

static tlf_status validate(void *state, const void *given) {
    update *u = state;
    tlf_bsr_update_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_update_args, values), &args, sizeof args));
    TLF_TRY(tlf_bsr_check_update(&args));
    TLF_TRY(tlf_bsr_resolve(args.plan, &args.exec, &u->call));
    u->gather = tlf_bsr_gather_of(args.plan, &args.values);
    u->narrow = args.plan->narrow ? tlf_bsr_gather_of(args.plan->narrow, &args.values)
                                  : (tlf_bsr_gather){0};
    u->call.empty = !u->gather.step_count;
    return TLF_OK;
}

static tlf_status compute(const void *state) {
    const update *u = state;
    return tlf_bsr_cpu_gather(&u->gather, u->call.exec.threads);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const update *u = state;
    TLF_TRY(tlf_bsr_launch_gather(&u->gather, scope));
    return u->narrow.step_count ? tlf_bsr_launch_gather(&u->narrow, scope) : TLF_OK;
}

tlf_status tlf_bsr_update(const tlf_bsr_update_args *args) {
    static const tlf_steps steps = {"bsr_update", validate, NULL, NULL, compute, launch};
    update u;
    return tlf_call_run(&steps, args, &u.call);
}
