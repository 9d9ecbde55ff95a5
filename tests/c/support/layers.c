#include "support/layers.h"

static const tlf_matrix *matrix_of(weights kind, int64_t count, int64_t rows, int64_t k) {
    tlf_matrix like = kind == PREPACKED_INT4    ? INT4_FORMAT(k % 64 ? 32 : 128, k % 3 == 0)
                      : kind == PREPACKED_MXFP4 ? MXFP4_FORMAT
                                                : NVFP4_FORMAT;
    tlf_layout layout = kind == PLAIN_NVFP4     ? TLF_PLAIN
                        : kind == FIRST_PREPACK ? TLF_PREPACKED_V1
                                                : TLF_PREPACKED_V2;
    return matrix_like(like, layout, count, rows, k);
}

call layer_call(tlf_dtype dtype, weights kind, tlf_precision precision, int64_t tokens, layer l) {
    call c = blank_call(MATRIX_GEMM);
    tlf_gemm_args *g = &c.matrix_gemm;
    g->a = TENSOR(dtype, tokens, l.k);
    g->b = matrix_of(kind, l.experts, l.n, l.k);
    g->b2 = l.gated ? matrix_of(kind, l.experts, l.n, l.k) : NULL;
    g->out = TENSOR(dtype, tokens, l.n);
    if (l.experts)
        g->ends = TENSOR(TLF_I32, l.experts);
    g->precision = (int32_t)precision;
    return c;
}

call experts_call(tlf_dtype dtype, weights kind, tlf_precision precision, int64_t tokens,
                  int64_t top_k, layer l) {
    call c = blank_call(MATRIX_MOE);
    tlf_moe_args *m = &c.matrix_moe;
    m->x = TENSOR(dtype, tokens, l.k);
    m->expert_ids = TENSOR(TLF_I32, tokens, top_k);
    m->expert_weights = TENSOR(TLF_F32, tokens, top_k);
    m->out = TENSOR(dtype, tokens, l.k);
    m->gate = l.gated ? matrix_of(kind, l.experts, l.n, l.k) : NULL;
    m->up = matrix_of(kind, l.experts, l.n, l.k);
    m->down = matrix_of(kind, l.experts, l.k, l.n);
    m->precision = (int32_t)precision;
    return c;
}

static tlf_tensor now_and_then_unaligned(tlf_tensor t) {
    return ONE_IN(10) ? shifted(t, 4) : ONE_IN(10) ? padded(t, ONE_OF(1, 16)) : t;
}

call random_layer(tlf_dtype dtype) {
    weights kind = (weights)between(0, WEIGHT_KINDS - 1);
    tlf_precision precision = ONE_IN(2) ? TLF_FP8 : TLF_EXACT;
    int64_t m = ONE_IN(40) ? 0 : up_to(1 << 15);
    layer l = {up_to(1 << 13) * ONE_OF(1, 8), 32 * up_to(1 << 10), ONE_IN(2),
               ONE_IN(3) ? up_to(TLF_MAX_GROUPS) : 0};
    note("gemm: %ld x %ld x %ld, gated %d, %ld groups, weights %d, precision %d", m, l.n, l.k,
         l.gated, l.experts, kind, precision);
    call c = layer_call(dtype, kind, precision, m, l);
    tlf_gemm_args *g = &c.matrix_gemm;
    if (ONE_IN(5)) {
        g->a = TENSOR(TLF_E4M3, m, l.k);
        g->a_scale = ONE_IN(2) ? TENSOR(TLF_F32, m) : (tlf_tensor){0};
    }
    g->a = now_and_then_unaligned(g->a);
    g->out = now_and_then_unaligned(ONE_IN(6) ? TENSOR(TLF_F32, m, l.n) : g->out);
    if (ONE_IN(3))
        g->bias = TENSOR(dtype, l.n);
    if (l.gated && ONE_IN(3))
        g->bias2 = TENSOR(TLF_F32, l.n);
    return c;
}

call random_experts(tlf_dtype dtype) {
    weights kind = (weights)between(0, WEIGHT_KINDS - 1);
    tlf_precision precision = ONE_IN(2) ? TLF_FP8 : TLF_EXACT;
    int64_t tokens = ONE_IN(40) ? 0 : up_to(1 << 14), top_k = ONE_IN(40) ? 0 : up_to(12);
    layer l = {32 * up_to(256), 32 * up_to(256), !ONE_IN(4), up_to(TLF_MAX_GROUPS)};
    note("moe: %ld tokens x %ld, H %ld, I %ld, %ld experts, weights %d, precision %d", tokens,
         top_k, l.k, l.n, l.experts, kind, precision);
    call c = experts_call(dtype, kind, precision, tokens, top_k, l);
    tlf_moe_args *m = &c.matrix_moe;
    m->x = now_and_then_unaligned(m->x);
    m->out = now_and_then_unaligned(m->out);
    m->weights_first = ONE_IN(4);
    if (ONE_IN(2))
        m->expert_ids = TENSOR(TLF_I64, tokens, top_k);
    if (ONE_IN(3)) {
        m->up_bias = TENSOR(dtype, l.experts, l.n);
        m->down_bias = TENSOR(TLF_F32, l.experts, l.k);
    }
    if (ONE_IN(3)) {
        m->first_expert = l.experts * between(0, 3);
        m->total_experts = m->first_expert + l.experts * up_to(8);
    }
    return c;
}
