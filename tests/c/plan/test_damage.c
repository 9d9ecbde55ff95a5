/* Properties of validation, on every tensor of every call, and of failed planning. Tensors have no
 * memory behind them here, so a call that launches nothing writes nothing. */
#include "core/tensor.h"
#include "plan/recorder.h"
#include "support/heap.h"
#include "support/layers.h"
#include "support/problems.h"

enum { TRIALS = 20000 };

static void begin_trial(void) {
    destroy_plans();
    start_on(TLF_CUDA);
    (ONE_IN(3) ? make_up_portable_gpu : make_up_gpu)();
}

static call any_call(void) {
    tlf_dtype dtype = ONE_IN(2) ? TLF_F16 : TLF_BF16;
    switch (between(0, 5)) {
    case 0:
        return random_attention(dtype);
    case 1:
        return random_gemm(dtype);
    case 2:
        return random_conversion();
    case 3:
        return random_layer(dtype);
    case 4:
        return random_experts(dtype);
    default:
        return sample_call((entry)between(BSR_CREATE, BSR_MATMUL));
    }
}

#define ANY(...)                                                                                   \
    ((tlf_tensor *[]){__VA_ARGS__}[between(1, TLF_COUNT(((tlf_tensor *[]){__VA_ARGS__}))) - 1])
#define PARTS(x) &(x).data, &(x).scales, &(x).global_scales

/* One of the call's tensors on the device. It may be absent. */
static tlf_tensor *any_tensor(call *c) {
    tlf_attention_args *a = &c->attention;
    tlf_nvfp4_gemm_args *g = &c->gemm;
    tlf_gemm_args *l = &c->matrix_gemm;
    tlf_moe_args *m = &c->matrix_moe;
    switch (c->entry) {
    case MATRIX_GEMM:
        return ANY(&l->a, &l->a_scale, &edited(&l->b)->data, &l->out, &l->bias, &l->bias2,
                   &l->ends);
    case MATRIX_MOE:
        return ANY(&m->x, &m->expert_ids, &m->expert_weights, &m->out, &edited(&m->up)->data,
                   &edited(&m->down)->data, &m->up_bias, &m->down_bias);
    case ATTENTION:
        return ANY(&a->q, &a->k, &a->v, &a->out, &a->lse, &a->sinks, &a->mask, &a->kv_lengths,
                   &a->block_table, &a->cu_seqlens_q, &a->cu_seqlens_k, &a->k_scale, &a->v_scale);
    case MERGE:
        return ANY(&c->merge.out, &c->merge.lse, (tlf_tensor *)c->merge.outs,
                   (tlf_tensor *)c->merge.lses);
    case GEMM:
        return ANY(&g->a, PARTS(g->a_nvfp4), PARTS(g->b), PARTS(g->b2), &g->out, &g->bias,
                   &g->ends);
    case QUANTIZE:
        return ANY(&c->quantize.x, PARTS(c->quantize.out));
    case DEQUANTIZE:
        return ANY(PARTS(c->dequantize.x), &c->dequantize.out);
    case REPACK:
        return ANY(&c->repack.x.data, &c->repack.x.scales, &c->repack.out.data,
                   &c->repack.out.scales);
    case NORM:
        return ANY(&c->norm.x, &c->norm.residual, &c->norm.weight, &c->norm.sum, &c->norm.out);
    case APPEND:
        return ANY(&c->append.k, &c->append.v, &c->append.k_cache, &c->append.v_cache,
                   &c->append.slots, &c->append.q, &c->append.q_out, &c->append.k_norm);
    case BSR_CREATE:
        return &c->create.values;
    case BSR_UPDATE:
        return &c->update.values;
    default:
        return ANY(&c->matmul.b, &c->matmul.out);
    }
}

/* Returns part of the message that it must cause, or NULL if it did not apply. */
static const char *damage(tlf_tensor *t) {
    int dim = (int)between(0, t->ndim - 1);
    switch (between(0, 5)) {
    case 0:
        t->data = NULL;
        return ".data is NULL";
    case 1:
        t->data = (char *)t->data + 1;
        return tlf_dtype_bytes(t->dtype) > 1 ? ".data is 0x" : NULL;
    case 2:
        t->shape[dim] = -up_to(INT64_MAX / 4);
        return ".shape[";
    case 3:
        t->strides[dim] = -up_to(INT64_MAX / 4);
        return ".strides[";
    case 4:
        t->strides[dim] = INT64_MAX - between(0, 1);
        return t->shape[dim] > 2 ? "overflow" : NULL;
    default:
        t->ndim = ONE_IN(2) ? -1 : TLF_MAX_DIMS + 1;
        return "dimensions";
    }
}

TEST(a_malformed_tensor_is_refused_wherever_it_stands) {
    int refused = 0;
    for (int i = 0; i < TRIALS; i++) {
        begin_trial();
        recorded.count = 0;
        call c = any_call();
        tlf_call_info info;
        SUCCEEDS(provide_workspace(&c, &info));
        tlf_tensor *t = any_tensor(&c);
        const char *text = tlf_present(t) && tlf_elements(t) ? damage(t) : NULL;
        if (!text)
            continue;
        recorded.count = 0;
        check_outcome(HERE, &c, TLF_INVALID_ARGUMENT, text);
        CHECK(recorded.count == 0);
        refused++;
    }
    CHECK(refused > TRIALS / 4);
}

/* Under UBSan, this finds arithmetic that overflows before a limit is checked. */
TEST(any_size_or_stride_is_planned_or_refused) {
    int planned = 0, refused = 0;
    for (int i = 0; i < TRIALS; i++) {
        begin_trial();
        recorded.count = 0;
        call c = any_call();
        if (!has_query(c.entry))
            continue;
        int64_t size = up_to(INT64_MAX / 4), dim = between(0, 3);
        for (int64_t edits = up_to(16); edits > 0; edits--) {
            tlf_tensor *t = any_tensor(&c);
            (ONE_IN(2) ? t->shape : t->strides)[dim] = tlf_present(t) ? size : 0;
        }
        tlf_call_info info = {.struct_size = sizeof info};
        tlf_status status = query_args(c.entry, c.bytes, &info);
        planned += status == TLF_OK;
        if (status == TLF_OK)
            continue;
        CHECK(status == TLF_INVALID_ARGUMENT || status == TLF_UNSUPPORTED);
        recorded.count = 0;
        CHECK(submit(&c) == status && recorded.count == 0);
        refused++;
    }
    CHECK(planned > TRIALS / 20 && refused > TRIALS / 20);
}

static tlf_bsr *plan_on(tlf_backend backend) {
    start_on(backend);
    recorded.count = 0;
    call c = create_call(TLF_F16, 100, 100, 16, 16, 40);
    c.create.no_merge = 1;
    SUCCEEDS(submit(&c));
    return last_plan();
}

TEST(a_product_of_plans_on_two_devices_is_refused) {
    make_up_gpu();
    tlf_bsr *host = plan_on(TLF_CPU), *gpu = plan_on(TLF_CUDA);
    tlf_bsr_product *product = NULL;
    tlf_bsr_product_create_args args = {sizeof args, current_exec(), gpu, host};
    FAILS(tlf_bsr_product_create(&args, &product), TLF_INVALID_ARGUMENT, "another device");
    args.b = gpu;
    args.exec.device = 1;
    FAILS(tlf_bsr_product_create(&args, &product), TLF_INVALID_ARGUMENT, "exec.device is 1");
    CHECK(!product);
}

TEST(each_host_allocation_of_a_product_may_fail) {
    make_up_gpu();
    for (tlf_backend backend = TLF_CPU; backend <= TLF_CUDA; backend++) {
        tlf_bsr *a = plan_on(backend);
        tlf_bsr_product *product = NULL;
        tlf_bsr_product_create_args args = {sizeof args, current_exec(), a, a};
        long live = heap_live(), n = 1;
        for (;; n++) {
            heap_fail_in(n);
            tlf_status status = tlf_bsr_product_create(&args, &product);
            if (!heap_fail_in(0))
                break;
            FAILS(status, TLF_OUT_OF_MEMORY, "allocate");
            CHECK(!product && heap_live() == live);
        }
        CHECK(n > 1 && product);
        tlf_bsr_product_destroy(product);
        destroy_plans();
        CHECK(heap_live() == 0);
    }
}

RUN(CASE(a_malformed_tensor_is_refused_wherever_it_stands),
    CASE(any_size_or_stride_is_planned_or_refused),
    CASE(a_product_of_plans_on_two_devices_is_refused),
    CASE(each_host_allocation_of_a_product_may_fail))
