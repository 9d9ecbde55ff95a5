#include "bsr/validate.h"

#include "bsr/variants.h"

#include <inttypes.h>

static tlf_status check_size(const char *name, int64_t size, int least) {
    if (size < least)
        return TLF_INVALID("%s is %" PRId64 "; expected %d or more", name, size, least);
    return tlf_check_extent(name, size);
}

tlf_status tlf_bsr_check_create(const tlf_bsr_create_args *args) {
    TLF_TRY(check_size("typical_n", args->typical_n, 0));
    TLF_TRY(check_size("rows", args->rows, 0));
    TLF_TRY(check_size("cols", args->cols, 0));
    TLF_TRY(tlf_check_tensor("row_offsets", &args->row_offsets, TLF_TYPES_INDEX, 1, 1));
    TLF_TRY(tlf_check_tensor("col_indices", &args->col_indices, TLF_TYPES_INDEX, 1, 1));
    TLF_TRY(tlf_check_tensor("values", &args->values, TLF_TYPES_16, 3, 3));
    const int64_t *shape = args->values.shape;
    TLF_TRY(check_size("the block height, values.shape[1],", shape[1], 1));
    TLF_TRY(check_size("the block width, values.shape[2],", shape[2], 1));
    int64_t offsets = tlf_ceil_div(args->rows, shape[1]) + 1;
    TLF_TRY(tlf_check_shape("row_offsets", &args->row_offsets, 1, &offsets, "[block rows + 1]"));
    return tlf_check_shape("col_indices", &args->col_indices, 1, shape, "[blocks in values]");
}

tlf_status tlf_bsr_check_update(const tlf_bsr_update_args *args) {
    if (!args->plan)
        return TLF_INVALID("plan is NULL; expected one from tlf_bsr_create");
    TLF_TRY(tlf_check_tensor("values", &args->values, TLF_TYPE(args->plan->dtype), 3, 3));
    return tlf_check_shape("values", &args->values, 3, args->plan->values_shape,
                           "[blocks, block height, block width]");
}

/* A single column counts as column-major where it can, since one line needs no aligned stride. */
static tlf_status read_dense(const char *name, const tlf_tensor *t, tlf_bsr_dense *dense) {
    bool empty = !tlf_elements(t);
    bool by_rows = empty || t->shape[1] == 1 || t->strides[1] == 1;
    bool by_columns = t->shape[0] == 1 || t->strides[0] == 1;
    if (!by_rows && !by_columns)
        return TLF_REFUSE("%s has strides [%" PRId64 ", %" PRId64 "]; expected one of them to be 1",
                          name, t->strides[0], t->strides[1]);
    int outer = !by_rows || (by_columns && t->shape[1] == 1);
    *dense = (tlf_bsr_dense){.data = t->data,
                             .dtype = t->dtype,
                             .column_major = outer,
                             .lines = t->shape[outer],
                             .length = t->shape[!outer],
                             .stride = t->shape[outer] > 1 ? t->strides[outer] : 0};
    return TLF_OK;
}

tlf_status tlf_bsr_check_matmul(const tlf_bsr_matmul_args *args, tlf_bsr_problem *problem) {
    const tlf_bsr *a = args->a;
    if (!a)
        return TLF_INVALID("a is NULL; expected a plan from tlf_bsr_create");
    TLF_TRY(tlf_check_tensor("b", &args->b, TLF_TYPE(a->dtype), 2, 2));
    TLF_TRY(tlf_check_tensor("out", &args->out, TLF_TYPES_FLOAT, 2, 2));
    int64_t n = args->b.shape[1];
    TLF_TRY(tlf_check_shape("b", &args->b, 2, (int64_t[]){a->cols, n}, "[cols, N]"));
    TLF_TRY(tlf_check_shape("out", &args->out, 2, (int64_t[]){a->rows, n}, "[rows, N]"));
    TLF_TRY(tlf_check_extent("N", n));
    TLF_TRY(tlf_check_overlap(&TLF_TENSORS(1, {"out", &args->out}, {"b", &args->b})));
    *problem = (tlf_bsr_problem){.a = a, .n = n};
    TLF_TRY(read_dense("b", &args->b, &problem->b));
    return read_dense("out", &args->out, &problem->out);
}

static tlf_status check_device(const tlf_bsr *a, const tlf_exec *exec) {
    if (exec->backend != (a->gpu ? TLF_CUDA : TLF_CPU))
        return TLF_INVALID("exec.backend is %d; expected %s, where the plan was made",
                           exec->backend, a->gpu ? "TLF_CUDA" : "TLF_CPU");
    if (a->gpu && exec->device != a->gpu->ordinal)
        return TLF_INVALID("exec.device is %d; expected %d, where the plan was made", exec->device,
                           a->gpu->ordinal);
    return TLF_OK;
}

static tlf_status resolve_bound(const tlf_bsr *a, tlf_choice bound, const tlf_exec *exec,
                                tlf_call *call) {
    TLF_TRY(check_device(a, exec));
    TLF_TRY(tlf_call_resolve(exec, &tlf_bsr_variants, call));
    if (!bound.variant)
        return TLF_OK;
    if (exec->variant && call->choice.variant != bound.variant)
        return TLF_REFUSE("exec.variant is \"%.99s\", but the plan is bound to %s", exec->variant,
                          bound.variant->name);
    call->choice.variant = bound.variant;
    if (!call->gpu)
        call->isa = tlf_cpu_isa_of(bound.variant);
    if (!call->choice.cluster)
        call->choice.cluster = bound.cluster;
    if (!call->choice.band)
        call->choice.band = bound.band;
    if (!call->choice.queue)
        call->choice.queue = bound.queue;
    return TLF_OK;
}

tlf_status tlf_bsr_resolve(const tlf_bsr *a, const tlf_exec *exec, tlf_call *call) {
    return resolve_bound(a, a->bound, exec, call);
}

tlf_status tlf_bsr_check_product_create(const tlf_bsr_product_create_args *args, tlf_call *call) {
    const tlf_bsr *a = args->a, *b = args->b;
    if (!a || !b)
        return TLF_INVALID("%s is NULL; expected a plan from tlf_bsr_create", a ? "b" : "a");
    if (b->dtype != a->dtype)
        return TLF_INVALID("b is %s; expected a's type, %s", tlf_dtype_name(b->dtype),
                           tlf_dtype_name(a->dtype));
    if (b->rows != a->cols)
        return TLF_INVALID("b has %" PRId64 " rows; expected a's columns, %" PRId64, b->rows,
                           a->cols);
    if (b->gpu != a->gpu)
        return TLF_INVALID("b was planned on another device than a; expected the same");
    return resolve_bound(a, (tlf_choice){0}, &args->exec, call);
}

tlf_status tlf_bsr_check_product_matmul(const tlf_bsr_product_matmul_args *args, tlf_bsr_dense *out,
                                        tlf_call *call) {
    const tlf_bsr_product *p = args->product;
    if (!p)
        return TLF_INVALID("product is NULL; expected one from tlf_bsr_product_create");
    TLF_TRY(tlf_check_tensor("out", &args->out, TLF_TYPES_FLOAT, 2, 2));
    TLF_TRY(tlf_check_shape("out", &args->out, 2, (int64_t[]){p->a->rows, p->b->cols},
                            "[a's rows, b's columns]"));
    TLF_TRY(tlf_check_overlap(&TLF_TENSORS(1, {"out", &args->out})));
    TLF_TRY(read_dense("out", &args->out, out));
    TLF_TRY(resolve_bound(p->a, p->bound, &args->exec, call));
    TLF_TRY(tlf_check_choices(call->choice, TLF_CHOICE_BAND));
    if (call->choice.band != p->bound.band)
        return TLF_REFUSE("exec.variant has band=%d, but the plan is bound to band=%d",
                          call->choice.band, p->bound.band);
    call->workspace_bytes = tlf_bsr_product_workspace(p);
    return TLF_OK;
}
