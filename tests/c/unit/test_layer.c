/* What tlf_add_rms_norm and tlf_kv_append refuse. `tilefish check` has their values. */
#include "support/problems.h"

#include <math.h>

#define N c.norm
#define A c.append

enum { TOKENS = 3, HEADS = 2, DIM = 32 }; /* those of the samples */

static const tlf_tensor absent;

TEST(norm_tensors) {
    call good = sample_call(NORM);
    ACCEPTED(N.residual = N.sum = absent);
    ACCEPTED(N.x.strides[0] = 0, N.weight = TENSOR(TLF_F32, DIM));
    INVALID("x is fp32", N.x = TENSOR(TLF_F32, TOKENS, DIM));
    INVALID("residual is bf16", N.residual.dtype = TLF_BF16);
    INVALID("residual has shape [2, 32]", N.residual.shape[0] = 2);
    INVALID("residual is absent", N.residual.dtype = TLF_NONE);
    INVALID("sum has shape [3, 16]", N.sum.shape[1] = 16);
    INVALID("out is absent", N.out = absent);
    INVALID("out is bf16", N.out.dtype = TLF_BF16);
    INVALID("weight is absent", N.weight = absent);
    INVALID("weight has shape [16]", N.weight.shape[0] = 16);
    UNSUPPORTED("x has a last dimension of 12", N.x.shape[1] = 12);
    UNSUPPORTED("x has a last dimension of 0", N.x.shape[1] = 0);
    UNSUPPORTED("the limit is 32768", N.x.shape[1] = 32776);
    UNSUPPORTED("rows in x", N.x.shape[0] = (1 << 30) + 1);
    UNSUPPORTED("x is at", N.x = padded(N.x, 4));
    UNSUPPORTED("out is at", N.out = shifted(N.out, 8));
    UNSUPPORTED("weight has strides [0]", N.weight.strides[0] = 0);
}

TEST(norm_numbers_and_scales) {
    call good = sample_call(NORM);
    ACCEPTED(N.eps = 0, N.weight_offset = -1);
    INVALID("eps is -1", N.eps = -1);
    INVALID("eps is nan", N.eps = NAN);
    INVALID("weight_offset is inf", N.weight_offset = INFINITY);
    INVALID("out_scale is absent, and out is e4m3", N.out.dtype = TLF_E4M3);
    good.norm.out_scale = TENSOR(TLF_F32, TOKENS);
    INVALID("out_scale is fp32, and out is fp16");
    good.norm.out.dtype = TLF_E4M3;
    ACCEPTED();
    INVALID("out_scale has shape [2]", N.out_scale.shape[0] = 2);
    INVALID("out_scale overlaps itself", N.out_scale.strides[0] = 0);
    INVALID("overlaps x", N.out.data = N.x.data);
}

TEST(only_the_very_same_view_is_in_place) {
    call good = sample_call(NORM);
    ACCEPTED(N.out = N.x, N.sum = N.residual);
    ACCEPTED(N.out = N.residual, N.sum = N.x);
    ACCEPTED(N.sum = N.residual = N.x);
    INVALID("overlaps sum", N.out = N.sum = N.x);
    INVALID("overlaps x", N.out = N.x, N.x.strides[0] = 0);
    INVALID("overlaps weight", N.weight.data = N.sum.data);
    INVALID("overlaps residual", N.out = N.x, N.residual = N.x, N.residual.strides[0] = 8);
    good = sample_call(APPEND);
    ACCEPTED(A.q_out = A.q);
    INVALID("overlaps q (", A.q_out = A.q, A.q.strides[1] = 0);
    INVALID("overlaps k (", A.k.data = A.q.data, A.q_out = A.q);
    INVALID("overlaps v_cache", A.v_cache = A.k_cache);
    INVALID("overlaps slots", A.slots.data = A.v_cache.data);
    INVALID("k_cache overlaps itself", A.k_cache.strides[0] = 0);
}

TEST(append_tensors) {
    call good = sample_call(APPEND);
    ACCEPTED(A.v = A.v_cache = A.q = A.q_out = absent);
    ACCEPTED(A.v.shape[2] = A.v_cache.shape[3] = 8);
    ACCEPTED(A.k_cache.shape[0] = A.v_cache.shape[0] = 0);
    INVALID("k is e4m3", A.k.dtype = TLF_E4M3);
    INVALID("v is bf16", A.v.dtype = TLF_BF16);
    INVALID("v has shape [3, 1, 32]", A.v.shape[1] = 1);
    INVALID("q has shape [3, 4, 16]", A.q.shape[2] = 16);
    INVALID("q_out is absent, but q is given", A.q_out = absent);
    INVALID("q is absent, but q_out is given", A.q = absent);
    INVALID("q_out has shape [3, 1, 32]", A.q_out.shape[1] = 1);
    INVALID("v_cache is absent, but v is given", A.v_cache = absent);
    INVALID("k_cache is bf16", A.k_cache.dtype = TLF_BF16);
    INVALID("k_cache has shape [2, 4, 1, 32]", A.k_cache.shape[2] = 1);
    INVALID("v_cache has shape [2, 3, 2, 32]", A.v_cache.shape[1] = 3);
    INVALID("v_cache has 3 dimensions", A.v_cache = TENSOR(TLF_F16, 8, HEADS, DIM));
    INVALID("slots is absent", A.slots = absent);
    INVALID("slots has shape [2]", A.slots.shape[0] = 2);
    UNSUPPORTED("k_cache is at", A.k_cache = shifted(A.k_cache, 8));
    UNSUPPORTED("v has a last dimension of 4", A.v.shape[2] = 4);
    UNSUPPORTED("slots in k_cache", A.k_cache.shape[0] = A.v_cache.shape[0] = (1 << 28) + 1);
    UNSUPPORTED("over all tokens", A.q.shape[1] = A.q_out.shape[1] = 1 << 29);
}

TEST(append_scales_and_norms) {
    call good = sample_call(APPEND);
    INVALID("k has a scale, but k_cache is fp16", A.k_factor = 1);
    INVALID("v has a scale, but v_cache is fp16", A.v_scale = TENSOR(TLF_F32, 1));
    good.append.k_cache.dtype = TLF_E4M3;
    ACCEPTED(A.k_factor = 2, A.k_scale = TENSOR(TLF_F32, HEADS));
    ACCEPTED(A.k_scale = tlf_contiguous(take(4), TLF_F32, 0, NULL));
    INVALID("k_factor is -1", A.k_factor = -1);
    INVALID("k_factor is inf", A.k_factor = INFINITY);
    INVALID("k_scale has 3 entries", A.k_scale = TENSOR(TLF_F32, 3));
    INVALID("k_scale is fp16", A.k_scale = TENSOR(TLF_F16, 1));
    INVALID("k_norm has shape [16]", A.k_norm.shape[0] = 16);
    INVALID("q_norm is given, but q is absent", A.q_norm = A.k_norm, A.q = A.q_out = absent);
    INVALID("expected 0 without q_norm or k_norm", A.k_norm = absent);
}

TEST(append_rotation) {
    call good = sample_call(APPEND);
    INVALID("positions is set, but cos is absent", A.positions = A.slots);
    INVALID("interleaved is set", A.interleaved = 1);
    INVALID("rotary_start is set", A.rotary_start = 16);
    INVALID("sin is set", A.sin.data = take(16));
    good.append.cos = TENSOR(TLF_F32, TOKENS, 8);
    INVALID("sin is absent, but cos is given");
    good.append.sin = padded(good.append.cos, 4);
    ACCEPTED(A.rotary_start = 16);
    INVALID("sin is fp16", A.sin.dtype = TLF_F16);
    INVALID("sin has shape [2, 8]", A.sin.shape[0] = 2);
    INVALID("without positions", A.cos.shape[0] = A.sin.shape[0] = 2);
    INVALID("within the head dim", A.rotary_start = 32);
    INVALID("rotary_start is -16", A.rotary_start = -16);
    UNSUPPORTED("rotary_start is 8", A.rotary_start = 8);
    UNSUPPORTED("cos has a last dimension of 4", A.cos.shape[1] = 4);
    good.append.positions = TENSOR(TLF_I64, TOKENS);
    ACCEPTED(A.cos.shape[0] = A.sin.shape[0] = 1);
    INVALID("cos has no rows", A.cos.shape[0] = A.sin.shape[0] = 0);
    INVALID("positions has shape [2]", A.positions.shape[0] = 2);
}

RUN(CASE(norm_tensors), CASE(norm_numbers_and_scales), CASE(only_the_very_same_view_is_in_place),
    CASE(append_tensors), CASE(append_scales_and_norms), CASE(append_rotation))
