/* The block-sparse entry points: validate, plan, launch. */
#include "bsr/cpu.h"
#include "bsr/launch.h"
#include "bsr/validate.h"
#include "bsr/variants.h"

tlf_status tlf_bsr_create(const tlf_bsr_create_args *given, tlf_bsr **plan) {
    tlf_bsr_create_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_create_args, reserved), &args, sizeof args));
    if (!plan)
        return TLF_INVALID("plan is NULL; expected where to put the new plan");
    TLF_TRY(tlf_bsr_check_create(&args));
    tlf_call call;
    TLF_TRY(tlf_call_resolve(&args.exec, tlf_bsr_names, &call));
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
                           .block_height = plan->format.height,
                           .block_width = plan->format.width,
                           .blocks = plan->counts.blocks,
                           .bytes = plan->storage.bytes,
                           .dtype = plan->dtype,
                           .merged = plan->merged};
    return tlf_write_info(info, TLF_SIZE_THROUGH(tlf_bsr_info, merged), &filled, sizeof filled);
}

tlf_status tlf_bsr_update(const tlf_bsr_update_args *given) {
    tlf_bsr_update_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_update_args, values), &args, sizeof args));
    TLF_TRY(tlf_bsr_check_update(&args));
    tlf_call call;
    TLF_TRY(tlf_bsr_resolve(args.plan, &args.exec, &call));
    TLF_TRY(tlf_call_commit(&call, "bsr_update", NULL, 0));
    return tlf_bsr_fill(args.plan, &args.values, &call.exec);
}

typedef struct dense_call {
    tlf_bsr_matmul_args args;
    tlf_bsr_problem problem;
    tlf_call call;
    tlf_bsr_plan plan;
} dense_call;

static void write_key(const void *state, tlf_key *key) {
    const tlf_bsr_problem *p = &((const dense_call *)state)->problem;
    tlf_key_begin(key, "bsr_matmul");
    tlf_key_add(key, "m", p->a->rows);
    tlf_key_add(key, "n", p->n);
    tlf_key_add(key, "k", p->a->cols);
    tlf_key_add(key, "height", p->a->format.height);
    tlf_key_add(key, "width", p->a->format.width);
    tlf_key_add(key, "stack", p->a->format.stack);
    tlf_key_add(key, "blocks", p->a->counts.blocks);
    tlf_key_add(key, "longest", p->a->counts.longest);
    tlf_key_add(key, "bf16", p->a->dtype == TLF_BF16);
    tlf_key_add(key, "column_b", p->b.column_major);
    tlf_key_add(key, "column_out", p->out.column_major);
    tlf_key_add(key, "f32_out", p->out.dtype == TLF_F32);
}

static tlf_status plan_for(void *state, tlf_choice request) {
    dense_call *p = state;
    return tlf_bsr_plan_for(&p->problem, p->call.gpu, request, &p->plan);
}

static const tlf_planner planner = {write_key, plan_for};

static tlf_status prepare(const tlf_bsr_matmul_args *given, dense_call *p) {
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_matmul_args, out), &p->args, sizeof p->args));
    TLF_TRY(tlf_bsr_check_matmul(&p->args, &p->problem));
    TLF_TRY(tlf_bsr_resolve(p->args.a, &p->args.exec, &p->call));
    if (p->call.gpu) {
        TLF_TRY(tlf_call_plan(&p->call, &planner, p));
        p->call.choice = p->plan.choice;
        p->call.workspace_bytes = p->plan.workspace_bytes;
    }
    return TLF_OK;
}

tlf_status tlf_bsr_matmul_query(const tlf_bsr_matmul_args *args, tlf_call_info *info) {
    dense_call p;
    TLF_TRY(prepare(args, &p));
    return tlf_call_describe(&p.call, info);
}

tlf_status tlf_bsr_matmul(const tlf_bsr_matmul_args *args) {
    dense_call p;
    TLF_TRY(prepare(args, &p));
    const tlf_named_tensor tensors[] = {{"out", &p.args.out}, {"b", &p.args.b}};
    TLF_TRY(tlf_call_commit(&p.call, "bsr_matmul", tensors, TLF_COUNT(tensors)));
    if (!tlf_elements(&p.args.out))
        return TLF_OK;
    if (!p.call.gpu)
        return tlf_bsr_cpu_matmul(&p.problem, (tlf_cpu_isa)p.call.choice.variant,
                                  p.call.exec.threads);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(p.call.gpu, p.call.exec.stream, &scope));
    return tlf_cuda_leave(&scope,
                          tlf_bsr_launch(&p.problem, &p.plan, &scope, p.call.exec.workspace));
}

tlf_status tlf_bsr_product_create(const tlf_bsr_product_create_args *given,
                                  tlf_bsr_product **product) {
    tlf_bsr_product_create_args args;
    TLF_TRY(
        tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_product_create_args, b), &args, sizeof args));
    if (!product)
        return TLF_INVALID("product is NULL; expected where to put the new plan");
    tlf_call call;
    TLF_TRY(tlf_bsr_check_product_create(&args, &call));
    tlf_bsr_product *p = tlf_bsr_array(1, sizeof *p);
    if (!p)
        return TLF_OUT_OF_MEMORY;
    tlf_status status = tlf_bsr_product_build(&args, &call, p);
    if (status == TLF_OK)
        *product = p;
    else
        tlf_bsr_product_destroy(p);
    return status;
}

typedef struct sparse_call {
    tlf_bsr_product_matmul_args args;
    tlf_bsr_dense out;
    tlf_call call;
} sparse_call;

static tlf_status prepare_sparse(const tlf_bsr_product_matmul_args *given, sparse_call *p) {
    TLF_TRY(tlf_read_args(given, TLF_SIZE_THROUGH(tlf_bsr_product_matmul_args, out), &p->args,
                          sizeof p->args));
    return tlf_bsr_check_product_matmul(&p->args, &p->out, &p->call);
}

tlf_status tlf_bsr_product_matmul_query(const tlf_bsr_product_matmul_args *args,
                                        tlf_call_info *info) {
    sparse_call p;
    TLF_TRY(prepare_sparse(args, &p));
    return tlf_call_describe(&p.call, info);
}

tlf_status tlf_bsr_product_matmul(const tlf_bsr_product_matmul_args *args) {
    sparse_call p;
    TLF_TRY(prepare_sparse(args, &p));
    TLF_TRY(tlf_call_commit(&p.call, "bsr_matmul", &(tlf_named_tensor){"out", &p.args.out}, 1));
    if (!tlf_elements(&p.args.out))
        return TLF_OK;
    if (!p.call.gpu)
        return tlf_bsr_cpu_product(p.args.product, &p.out, (tlf_cpu_isa)p.call.choice.variant,
                                   p.call.exec.threads);
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(p.call.gpu, p.call.exec.stream, &scope));
    return tlf_cuda_leave(
        &scope, tlf_bsr_launch_product(p.args.product, &p.out, &scope, p.call.exec.workspace));
}
