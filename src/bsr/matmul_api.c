/* The public entry points of block-sparse times dense. */
#include "bsr/cpu.h"
#include "bsr/launch.h"
#include "bsr/validate.h"

typedef struct prepared {
    tlf_call call;
    tlf_bsr_matmul_args args;
    tlf_bsr_problem problem;
    tlf_bsr_plan plan; /* on a GPU only */
} prepared;

static tlf_status validate(void *state, const void *args) {
    prepared *p = state;
    TLF_TRY(
        tlf_read_args(args, TLF_SIZE_THROUGH(tlf_bsr_matmul_args, out), &p->args, sizeof p->args));
    TLF_TRY(tlf_bsr_check_matmul(&p->args, &p->problem));
    TLF_TRY(tlf_bsr_resolve(p->args.a, &p->args.exec, &p->call));
    p->call.tensors = TLF_TENSORS(1, {"out", &p->args.out}, {"b", &p->args.b});
    p->call.empty = !tlf_elements(&p->args.out);
    return TLF_OK;
}

static tlf_status plan(void *state, tlf_choice request) {
    prepared *p = state;
    TLF_TRY(tlf_bsr_plan_for(&p->problem, &p->call, request, &p->plan));
    p->call.choice = p->plan.choice;
    p->call.workspace_bytes = p->plan.workspace_bytes;
    return TLF_OK;
}

static void write_key(const void *state, tlf_key *key) {
    const tlf_bsr_problem *p = &((const prepared *)state)->problem;
    tlf_key_add(key, "m", p->a->rows);
    tlf_key_add(key, "n", p->n);
    tlf_key_add(key, "k", p->a->cols);
    tlf_key_add(key, "height", p->a->own.format.height);
    tlf_key_add(key, "width", p->a->own.format.width);
    tlf_key_add(key, "stack", p->a->own.format.stack);
    tlf_key_add(key, "blocks", p->a->own.counts.blocks);
    tlf_key_add(key, "longest", p->a->own.counts.longest);
    tlf_key_add(key, "bf16", p->a->dtype == TLF_BF16);
    tlf_key_add(key, "column_b", p->b.column_major);
    tlf_key_add(key, "column_out", p->out.column_major);
    tlf_key_add(key, "f32_out", p->out.dtype == TLF_F32);
}

static tlf_status compute(const void *state) {
    const prepared *p = state;
    return tlf_bsr_cpu_matmul(&p->problem, p->call.isa, p->call.exec.threads);
}

static tlf_status launch(const void *state, const tlf_cuda_scope *scope) {
    const prepared *p = state;
    return tlf_bsr_launch(&p->problem, &p->plan, scope, p->call.exec.workspace);
}

static const tlf_steps steps = {"bsr_matmul", validate, plan, write_key, compute, launch};

tlf_status tlf_bsr_matmul_query(const tlf_bsr_matmul_args *args, tlf_call_info *info) {
    prepared p;
    return tlf_call_query(&steps, args, &p.call, info);
}

tlf_status tlf_bsr_matmul(const tlf_bsr_matmul_args *args) {
    prepared p;
    return tlf_call_run(&steps, args, &p.call);
}
