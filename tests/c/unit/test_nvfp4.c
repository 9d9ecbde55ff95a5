/* What the NVFP4 GEMM and the conversions refuse. */
#include "support/problems.h"

#include <math.h>

#define G c.gemm
#define Q c.quantize
#define D c.dequantize
#define R c.repack

enum { M = 3, N = 5, K = 32 };

static tlf_nvfp4 plain(int64_t batch, int64_t rows, int64_t k) {
    return nvfp4_matrix(TLF_NVFP4_PLAIN, batch, rows, k);
}

static tlf_nvfp4 prepacked(int64_t rows, int64_t k) {
    return nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 0, rows, k);
}

TEST(plain_and_blocked_matrices) {
    call good = gemm_call(TLF_F16, TLF_NVFP4_PLAIN, M, N, K);
    INVALID("b.reserved is 1", G.b.reserved = 1);
    INVALID("b has layout 4", G.b.layout = 4);
    INVALID("b has layout -1", G.b.layout = -1);
    INVALID("b.data is fp16", G.b.data.dtype = TLF_F16);
    INVALID("b.scales is absent", G.b.scales = (tlf_tensor){0});
    INVALID("b has K = 24", G.b.data.shape[1] = 12);
    INVALID("b.scales has shape [5, 1]", G.b.scales.shape[1] = 1);
    INVALID("b.scales has 2 dimensions", G.b.layout = TLF_NVFP4_BLOCKED);
    INVALID("b.scales has shape [10]", G.b.layout = TLF_NVFP4_BLOCKED,
            G.b.scales = TENSOR(TLF_U8, 10));
    UNSUPPORTED("b.data has strides", G.b.data.strides[1] = 2);
    UNSUPPORTED("b.scales has strides", G.b.scales.strides[1] = 2);
    UNSUPPORTED("b has 1073741825 rows", G.b.data.shape[0] = (1 << 30) + 1);
    INVALID("b.global_scale is nan", G.b.has_global_scale = 1, G.b.global_scale = NAN);
    INVALID("b.global_scales is fp16", G.b.global_scales = TENSOR(TLF_F16, 1));
    INVALID("b.global_scales has shape [2]", G.b.global_scales = TENSOR(TLF_F32, 2));
    ACCEPTED(G.b.data = shifted(G.b.data, 1), G.b.scales = padded(G.b.scales, 1));
}

TEST(prepacked_matrices) {
    call good = gemm_call(TLF_F16, TLF_NVFP4_PREPACKED_V1, M, N, K);
    ACCEPTED();
    INVALID("b has -1 rows", G.b.rows = -1);
    INVALID("b has K = 8", G.b.k = 8);
    INVALID("b.data has shape [575]", G.b.data.shape[0]--);
    INVALID("b.scales is given", G.b.scales = TENSOR(TLF_U8, 4));
    UNSUPPORTED("b.data is at", G.b.data = shifted(G.b.data, 8));
}

TEST(operands) {
    call good = gemm_call(TLF_F16, TLF_NVFP4_PLAIN, M, N, K);
    INVALID("reserved is 2", G.reserved = 2);
    INVALID("a is fp32", G.a.dtype = TLF_F32);
    INVALID("a has shape [3, 16]", G.a.shape[1] = 16);
    UNSUPPORTED("a has strides", G.a.strides[1] = 2);
    INVALID("a and a_nvfp4 are both given", G.a_nvfp4 = plain(0, M, K));
    INVALID("a_nvfp4 has shape [3, 48]", G.a = (tlf_tensor){0}, G.a_nvfp4 = plain(0, M, 48));
    INVALID("a has shape [3, 3, 32]", G.b = plain(2, N, K), G.a = TENSOR(TLF_F16, 3, M, K));
    INVALID("out is int32", G.out.dtype = TLF_I32);
    INVALID("out has shape [3, 4]", G.out.shape[1] = 4);
    INVALID("expected [L, M, N] = [2, 3, 5]", G.b = plain(2, N, K));
    UNSUPPORTED("out has strides", G.out.strides[0] = 1, G.out.strides[1] = M);
    UNSUPPORTED("out's M", G.a.shape[0] = G.out.shape[0] = (1 << 30) + 1);
    INVALID("bias has shape [3]", G.bias = TENSOR(TLF_F32, M));
    INVALID("bias is int32", G.bias = TENSOR(TLF_I32, N));
    INVALID("overlaps b.data", G.out.data = G.b.data.data);
    INVALID("overlaps b.scales", G.out.data = G.b.scales.data);
    INVALID("overlaps bias", G.bias = TENSOR(TLF_F16, N), G.bias.data = G.out.data);
}

TEST(gates) {
    call good = gemm_call(TLF_F16, TLF_NVFP4_PLAIN, M, N, K);
    good.gemm.b2 = nvfp4_matrix(TLF_NVFP4_BLOCKED, 0, N, K);
    ACCEPTED();
    INVALID("activation is 7", G.activation = 7);
    INVALID("b2.data is absent", G.b2.data = (tlf_tensor){0});
    INVALID("b2 has shape [4, 32]", G.b2 = plain(0, 4, K));
    INVALID("b2 has layout 2", G.b2 = prepacked(N, K));
    INVALID("bias is given with b2", G.bias = TENSOR(TLF_F32, N));
    INVALID("overlaps b2.data", G.out.data = G.b2.data.data);
}

TEST(groups) {
    call good = gemm_call(TLF_F16, TLF_NVFP4_PLAIN, M, N, K);
    good.gemm.b = plain(2, N, K);
    good.gemm.ends = TENSOR(TLF_I32, 2);
    ACCEPTED();
    INVALID("ends is int64", G.ends.dtype = TLF_I64);
    INVALID("ends has 0 groups", G.ends.shape[0] = 0);
    UNSUPPORTED("ends has 513 groups", G.ends = TENSOR(TLF_I32, 513), G.b = plain(513, N, K));
    INVALID("ends has shape [3]", G.ends = TENSOR(TLF_I32, 3));
    UNSUPPORTED("ends has strides [2]", G.ends.strides[0] = 2);
    INVALID("b is a single matrix", G.b = plain(0, N, K));
    INVALID("a has shape [2, 3, 32]", G.a = TENSOR(TLF_F16, 2, M, K));
    INVALID("out has shape [2, 3, 5]", G.out = TENSOR(TLF_F16, 2, M, N));
    INVALID("overlaps ends", G.ends.data = G.out.data);
}

TEST(quantize) {
    call good = sample_call(QUANTIZE);
    INVALID("reserved is 1", Q.reserved = 1);
    INVALID("x is int32", Q.x.dtype = TLF_I32);
    UNSUPPORTED("x has strides", Q.x.strides[1] = 2);
    INVALID("out has shape [5, 32]", Q.x.shape[0] = 4);
    INVALID("out.layout is prepacked", Q.out = prepacked(N, K));
    INVALID("out.has_global_scale is 1", Q.out.has_global_scale = 1);
    INVALID("out.global_scales is absent", Q.out.global_scales = (tlf_tensor){0});
    INVALID("overlaps x", Q.out.data.data = Q.x.data);
    INVALID("overlaps x", Q.out.global_scales.data = Q.x.data);
    INVALID("overlaps out.scales", Q.out.scales.data = Q.out.data.data);
    good.quantize.find_global_scale = 0;
    good.quantize.out.has_global_scale = 1;
    ACCEPTED(Q.out.global_scale = 2);
    INVALID("out.global_scale is 0", Q.out.global_scale = 0);
    INVALID("out.global_scale is inf", Q.out.global_scale = INFINITY);
}

TEST(dequantize) {
    call good = sample_call(DEQUANTIZE);
    INVALID("x.scales has shape", D.x.scales.shape[0] = 4);
    INVALID("out is uint8", D.out.dtype = TLF_U8);
    INVALID("out has shape [5, 16]", D.out.shape[1] = 16);
    UNSUPPORTED("out has strides", D.out.strides[1] = 2);
    INVALID("overlaps x.data", D.x.data.data = D.out.data);
}

TEST(repack) {
    call good = sample_call(REPACK);
    INVALID("x has layout 9", R.x.layout = 9);
    INVALID("out has shape [6, 32]", R.out = prepacked(6, K));
    INVALID("overlaps x.data", R.out = R.x);
    INVALID("out.data overlaps itself", R.out = plain(0, N, K), R.out.data.strides[0] = 0);
}

TEST(storage_sizes) {
    int64_t data = 0, scales = 0;
    SUCCEEDS(tlf_nvfp4_bytes(TLF_NVFP4_PLAIN, 129, 144, &data, &scales));
    CHECK(data == 129 * 72 && scales == 129 * 9);
    SUCCEEDS(tlf_nvfp4_bytes(TLF_NVFP4_BLOCKED, 129, 144, &data, &scales));
    CHECK(data == 129 * 72 && scales == 256 * 12);
    SUCCEEDS(tlf_nvfp4_bytes(TLF_NVFP4_PREPACKED_V1, 129, 144, &data, &scales));
    CHECK(data == 17 * 2 * 576 && scales == 0);
    FAILS(tlf_nvfp4_bytes(TLF_NVFP4_PLAIN, 1, 8, &data, &scales), TLF_INVALID_ARGUMENT, "K = 8");
    FAILS(tlf_nvfp4_bytes(TLF_NVFP4_PLAIN, 1, 16, NULL, &scales), TLF_INVALID_ARGUMENT,
          "data_bytes is NULL");
    FAILS(tlf_nvfp4_bytes(TLF_NVFP4_PLAIN, INT64_MAX, 16, &data, &scales), TLF_UNSUPPORTED, "rows");
}

RUN(CASE(plain_and_blocked_matrices), CASE(prepacked_matrices), CASE(operands), CASE(gates),
    CASE(groups), CASE(quantize), CASE(dequantize), CASE(repack), CASE(storage_sizes))
