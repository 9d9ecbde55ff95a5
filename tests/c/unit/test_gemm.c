/* What tlf_gemm and tlf_moe refuse, beyond what test_nvfp4.c shows through the older calls. */
#include "support/matrices.h"

#include <math.h>

#define G c.matrix_gemm
#define E c.matrix_moe

enum { M = 3, N = 5, K = 64, EXPERTS = 4, INNER = 32 };

static const tlf_gate clamped = {TLF_CLAMPED_SILU, 1.702f, 7, 1};

static tlf_matrix *mxfp4(int64_t batch, int64_t rows, int64_t k) {
    return matrix_like(MXFP4_FORMAT, TLF_PREPACKED_V2, batch, rows, k);
}

static tlf_matrix *nvfp4(tlf_layout layout, int64_t rows) {
    return matrix_like(NVFP4_FORMAT, layout, 0, rows, K);
}

TEST(operands) {
    call good = sample_in_format(MATRIX_GEMM, MXFP4_FORMAT);
    INVALID("b is NULL", G.b = NULL);
    INVALID("precision is 2", G.precision = 2);
    INVALID("a and a_matrix are both given", G.a_matrix = nvfp4(TLF_PLAIN, M));
    UNSUPPORTED("expected both NVFP4", G.a = (tlf_tensor){0}, G.a_matrix = nvfp4(TLF_PLAIN, M));
    UNSUPPORTED("b is plain MXFP4; a GPU needs it prepacked", c.exec.backend = TLF_CUDA,
                G.b = matrix_like(*G.b, TLF_PLAIN, 0, N, K));
    good.matrix_gemm.a_scale = TENSOR(TLF_F32, M);
    INVALID("a_scale is given, and a is fp16");
    good.matrix_gemm.a.dtype = TLF_E4M3;
    ACCEPTED();
    INVALID("a_scale is fp16", G.a_scale.dtype = TLF_F16);
    INVALID("a_scale has shape [1]", G.a_scale.shape[0] = 1);
    INVALID("overlaps a_scale", G.a_scale.data = G.out.data);
    INVALID("out is e4m3", G.out.dtype = TLF_E4M3);
}

TEST(gates) {
    call good = sample_in_format(MATRIX_GEMM, NVFP4_FORMAT);
    ACCEPTED(G.activate = 1, G.gate.activation = TLF_RELU_SQUARED);
    INVALID("neither b2 nor activate", G.gate.activation = TLF_RELU_SQUARED);
    INVALID("needs a gated product", G.activate = 1, G.gate = clamped);
    INVALID("bias2 is given", G.bias2 = TENSOR(TLF_F32, N));
    good.matrix_gemm.b2 = nvfp4(TLF_PREPACKED_V2, N);
    good.matrix_gemm.bias = TENSOR(TLF_F32, N);
    good.matrix_gemm.bias2 = TENSOR(TLF_BF16, N);
    good.matrix_gemm.gate = clamped;
    ACCEPTED(G.gate.limit = INFINITY);
    INVALID("gate.activation is 4", G.gate.activation = 4);
    INVALID("expected all 0", G.gate.activation = TLF_SILU);
    INVALID("limit 0", G.gate.limit = 0);
    INVALID("limit nan", G.gate.limit = NAN);
    INVALID("slope inf", G.gate.slope = INFINITY);
    INVALID("offset nan", G.gate.offset = NAN);
    INVALID("b2 is MXFP4; expected NVFP4", G.b2 = mxfp4(0, N, K));
    INVALID("the same version of prepack", G.b2 = nvfp4(TLF_PREPACKED_V1, N));
    INVALID("both prepacked or neither", G.b2 = nvfp4(TLF_PLAIN, N));
    INVALID("bias2 has shape [3]", G.bias2.shape[0] = M);
    INVALID("overlaps bias2", G.bias2.data = G.out.data);
}

TEST(groups) {
    call good = sample_in_format(MATRIX_GEMM, MXFP4_FORMAT);
    ACCEPTED(G.b = mxfp4(1024, N, K), G.ends = TENSOR(TLF_I32, 1024));
    UNSUPPORTED("ends has 1025 groups", G.b = mxfp4(1025, N, K), G.ends = TENSOR(TLF_I32, 1025));
}

TEST(the_cpu_reports_that_it_is_exact) {
    call calls[] = {sample_in_format(MATRIX_GEMM, MXFP4_FORMAT),
                    sample_in_format(MATRIX_MOE, MXFP4_FORMAT)};
    calls[0].matrix_gemm.precision = calls[1].matrix_moe.precision = TLF_FP8;
    for (int i = 0; i < TLF_COUNT(calls); i++) {
        tlf_call_info info = {.struct_size = sizeof info, .precision = TLF_FP8};
        SUCCEEDS(query_args(calls[i].entry, calls[i].bytes, &info));
        CHECK(info.precision == TLF_EXACT);
    }
}

TEST(experts) {
    call good = sample_in_format(MATRIX_MOE, MXFP4_FORMAT);
    INVALID("precision is -1", E.precision = -1);
    INVALID("up is NULL", E.up = NULL);
    INVALID("down is NULL", E.down = NULL);
    INVALID("up is a single matrix", E.up = mxfp4(0, INNER, K));
    INVALID("up has 0 experts", edited(&E.up)->data.shape[0] = 0);
    UNSUPPORTED("up has 1025 experts", E.up = mxfp4(1025, 8, K));
    INVALID("gate has shape [3, 32, 64]", E.gate = mxfp4(3, INNER, K));
    INVALID("gate is NVFP4",
            E.gate = matrix_like(NVFP4_FORMAT, TLF_PREPACKED_V2, EXPERTS, INNER, K));
    INVALID("down has shape [4, 32, 64]", E.down = E.up);
    UNSUPPORTED("down is plain MXFP4", c.exec.backend = TLF_CUDA,
                E.down = matrix_like(*E.down, TLF_PLAIN, EXPERTS, K, INNER));
    ACCEPTED(E.gate = NULL, E.activation.activation = TLF_RELU_SQUARED);
    INVALID("needs a gated product", E.gate = NULL, E.activation = clamped);
    INVALID("gate_bias is given", E.gate = NULL, E.gate_bias = TENSOR(TLF_F32, EXPERTS, INNER));
    INVALID("gate_bias has shape [4, 64]", E.gate_bias = TENSOR(TLF_F32, EXPERTS, K));
    INVALID("up_bias has 1 dimension", E.up_bias = TENSOR(TLF_F32, INNER));
    INVALID("down_bias has shape [4, 32]", E.down_bias = TENSOR(TLF_F32, EXPERTS, INNER));
    INVALID("overlaps down.data", E.out.data = E.down->data.data);
}

TEST(tokens_and_shards) {
    call good = sample_in_format(MATRIX_MOE, MXFP4_FORMAT);
    INVALID("x is fp32", E.x.dtype = TLF_F32);
    INVALID("x has shape [3, 32]", E.x.shape[1] = INNER);
    UNSUPPORTED("x has strides", E.x.strides[1] = 2);
    INVALID("expert_ids is fp32", E.expert_ids.dtype = TLF_F32);
    INVALID("expert_ids has shape [2, 2]", E.expert_ids.shape[0] = 2);
    INVALID("expert_weights is absent", E.expert_weights = (tlf_tensor){0});
    INVALID("expert_weights has shape [3, 1]", E.expert_weights.shape[1] = 1);
    UNSUPPORTED("tokens * top_k", E.expert_ids.shape[1] = E.expert_weights.shape[1] = 1 << 29);
    INVALID("out has shape [2, 64]", E.out.shape[0] = 2);
    UNSUPPORTED("out has strides", E.out.strides[0] = 1, E.out.strides[1] = M);
    INVALID("overlaps x", E.out = E.x);
    INVALID("overlaps expert_ids", E.expert_ids.data = E.out.data);
    INVALID("first_expert is -1", E.first_expert = -1);
    UNSUPPORTED("first_expert", E.first_expert = INT64_MAX);
    INVALID("total_experts is -1", E.total_experts = -1);
    INVALID("first_expert + E = 12", E.first_expert = 8, E.total_experts = 11);
    ACCEPTED(E.first_expert = 8, E.total_experts = 12);
}

/* Makes `in` and `out` the halves of each row of one buffer. */
static void side_by_side(tlf_tensor *in, tlf_tensor *out) {
    *in = padded(*in, (int)out->shape[1]);
    out->data = (uint16_t *)in->data + in->shape[1];
    out->strides[0] = in->strides[0];
}

TEST(out_may_be_other_columns_of_the_tokens_buffer) {
    call good = sample_in_format(MATRIX_GEMM, MXFP4_FORMAT);
    ACCEPTED(side_by_side(&G.a, &G.out));
    INVALID("overlaps a", side_by_side(&G.a, &G.out), G.out.data = (uint16_t *)G.out.data - 1);
    good = sample_in_format(MATRIX_MOE, MXFP4_FORMAT);
    ACCEPTED(side_by_side(&E.x, &E.out));
    INVALID("overlaps x", side_by_side(&E.x, &E.out), E.out.data = (uint16_t *)E.out.data + 1);
}

RUN(CASE(operands), CASE(gates), CASE(groups), CASE(the_cpu_reports_that_it_is_exact),
    CASE(experts), CASE(tokens_and_shards), CASE(out_may_be_other_columns_of_the_tokens_buffer))
