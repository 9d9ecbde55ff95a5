/* What attention and its merge refuse. */
#include "support/problems.h"

#include <math.h>
#include <stddef.h>

#define A c.attention
#define M c.merge

enum { HUGE_SIZE = (1 << 30) + 1 };

/* Batch 2, 3 queries, 5 keys, 4 heads over 2, dim 16. */
static call dense(void) {
    return attention_call(TLF_F16, 2, 3, 5, 4, 2, 16);
}

static call with_dim(int64_t dim) {
    return attention_call(TLF_F16, 1, 1, 1, 1, 1, dim);
}

TEST(types_and_shapes) {
    call good = dense();
    INVALID("q is fp32", A.q.dtype = TLF_F32);
    INVALID("k is bf16", A.k.dtype = TLF_BF16);
    INVALID("v is bf16", A.v.dtype = TLF_BF16);
    INVALID("out is absent", A.out = (tlf_tensor){0});
    INVALID("lse is fp16", A.lse.dtype = TLF_F16);
    INVALID("q has 3 dimensions", A.q.ndim = 3);
    INVALID("k has 3 dimensions", A.k.ndim = 3);
    INVALID("v has shape [2, 4, 2, 16]", A.v.shape[1] = 4);
    INVALID("out has shape [2, 2, 4, 16]", A.out.shape[1] = 2);
    INVALID("lse has shape [2, 3, 4]", A.lse = TENSOR(TLF_F32, 2, 3, 4));
    INVALID("k has batch 1", A.k.shape[0] = A.v.shape[0] = 1);
    INVALID("k has head dim 8", A.k.shape[3] = 8);
    INVALID("with v's head dim = [2, 3, 4, 8]", A.v.shape[3] = 8);
    ACCEPTED(A.v.shape[3] = A.out.shape[3] = 8);
    INVALID("reserved is 1", A.reserved = 1);
    INVALID("k has 3 heads", c = attention_call(TLF_F16, 2, 3, 5, 4, 3, 16));
    INVALID("k has 0 heads", A.k.shape[2] = A.v.shape[2] = 0);
    ACCEPTED(A.lse = (tlf_tensor){0});
    ACCEPTED(A.k.shape[1] = A.v.shape[1] = 0, A.k.data = A.v.data = NULL);
}

TEST(layouts_that_no_kernel_reads) {
    call good = dense();
    UNSUPPORTED("q has head dim 0", c = with_dim(0));
    UNSUPPORTED("q has head dim 12", c = with_dim(12));
    UNSUPPORTED("q has head dim 584", c = with_dim(584));
    ACCEPTED(c = with_dim(512));
    UNSUPPORTED("q has strides", A.q.strides[3] = 2);
    UNSUPPORTED("q is at", A.q = shifted(A.q, 8));
    UNSUPPORTED("k is at", A.k = padded(A.k, 4));
    UNSUPPORTED("v is at", A.v = shifted(A.v, 2));
    UNSUPPORTED("out is at", A.out = padded(A.out, 1));
    UNSUPPORTED("k.shape[1] is 1073741825", A.k.shape[1] = HUGE_SIZE, A.k.strides[1] = 0,
                A.v = A.k);
}

static call with_e4m3_cache(int64_t dim) {
    call c = attention_call(TLF_F16, 2, 3, 5, 4, 2, dim);
    A.k = TENSOR(TLF_E4M3, 2, 5, 2, dim);
    A.v = TENSOR(TLF_E4M3, 2, 5, 2, dim);
    return c;
}

TEST(e4m3_operands) {
    call good = with_e4m3_cache(32);
    ACCEPTED();
    INVALID("v is fp16", A.v = TENSOR(TLF_F16, 2, 5, 2, 32));
    INVALID("v is e4m3", A.k = TENSOR(TLF_F16, 2, 5, 2, 32));
    INVALID("out is bf16", A.out.dtype = TLF_BF16);
    UNSUPPORTED("k has head dim 24; expected a multiple of 16", c = with_e4m3_cache(24));
    UNSUPPORTED("v has head dim 8", A.v.shape[3] = A.out.shape[3] = 8);
    UNSUPPORTED("k is at", A.k = padded(A.k, 8));

    good.attention.q = TENSOR(TLF_E4M3, 2, 3, 4, 32);
    ACCEPTED(A.sinks = TENSOR(TLF_F16, 4), A.mask = TENSOR(TLF_F32, 1, 1, 3, 5));
    ACCEPTED(A.out.dtype = TLF_BF16);
    INVALID("out is e4m3", A.out.dtype = TLF_E4M3);
    INVALID("k is fp16", A.k = A.v = TENSOR(TLF_F16, 2, 5, 2, 32));
    INVALID("sinks is e4m3", A.sinks = TENSOR(TLF_E4M3, 4));
    INVALID("mask is e4m3", A.mask = TENSOR(TLF_E4M3, 1, 1, 3, 5));
    INVALID("mask is fp16", A.mask = TENSOR(TLF_F16, 1, 1, 3, 5));
}

TEST(scales) {
    call good = with_e4m3_cache(16);
    tlf_tensor one = TENSOR(TLF_F32, 1);
    ACCEPTED(A.k_scale = one, A.v_scale = TENSOR(TLF_F32, 2));
    ACCEPTED(A.q = TENSOR(TLF_E4M3, 2, 3, 4, 16), A.q_scale = TENSOR(TLF_F32, 2));
    INVALID("q_scale is given for an operand of type fp16", A.q_scale = one);
    INVALID("k_scale is given for an operand of type fp16", c = dense(), A.k_scale = one);
    INVALID("v_scale is given for an operand of type fp16", c = dense(), A.v_scale = one);
    INVALID("v_factor is given for an operand of type fp16", c = dense(), A.has_v_factor = 1);
    INVALID("k_scale is fp16", A.k_scale = TENSOR(TLF_F16, 1));
    INVALID("k_scale has 2 dimensions", A.k_scale = TENSOR(TLF_F32, 2, 2));
    INVALID("k_scale is absent", A.k_scale.data = one.data);
    INVALID("v_scale has 4 entries; expected 1 or kv_heads = 2", A.v_scale = TENSOR(TLF_F32, 4));
    INVALID("v_scale has 0 entries", A.v_scale = TENSOR(TLF_F32, 0));
    INVALID("overlaps v_scale", A.v_scale = one, A.v_scale.data = A.lse.data);
    INVALID("v_factor is inf", A.has_v_factor = 1, A.v_factor = INFINITY);
    INVALID("v_factor is nan", A.has_v_factor = 1, A.v_factor = NAN);
    ACCEPTED(A.v_factor = NAN);
    ACCEPTED(A.k_scale = TENSOR(TLF_F16, 7), A.has_v_factor = 1, A.v_factor = NAN,
             A.struct_size = offsetof(tlf_attention_args, q_scale));
}

/* v is the first 512 columns of k. */
static call latent(int64_t dim) {
    call c = attention_call(TLF_F16, 1, 1, 2, 2, 1, dim);
    A.v = A.k;
    A.v.shape[3] = A.out.shape[3] = 512;
    return c;
}

TEST(latent_keys) {
    call good = latent(576);
    ACCEPTED();
    ACCEPTED(A.v.shape[3] = A.out.shape[3] = 64);
    UNSUPPORTED("q has head dim 584", c = latent(584));
    UNSUPPORTED("v has head dim 520", A.v.shape[3] = A.out.shape[3] = 520);
    UNSUPPORTED("v must be the first columns of k", A.v = padded(A.v, 64));
    UNSUPPORTED("v must be the first columns of k", A.v.data = (char *)A.k.data + 128);
    UNSUPPORTED("v must be the first columns of k", A.v.strides[1] = 512);
}

TEST(key_blocks) {
    call good = attention_call(TLF_F16, 2, 130, 5, 4, 2, 16);
    good.attention.key_block_indices = TENSOR(TLF_I32, 2, 4, 2, 3);
    good.attention.key_block_counts = TENSOR(TLF_I32, 2, 4, 2);
    ACCEPTED();
    ACCEPTED(A.key_block_indices.shape[1] = A.key_block_counts.shape[1] = 2);
    ACCEPTED(A.key_block_indices.shape[3] = 0, A.key_block = 64);
    INVALID("key_block_counts is absent", A.key_block_counts = (tlf_tensor){0});
    INVALID("key_block_indices is absent", c = dense(), A.key_block = 64);
    INVALID("key_block_indices is int64", A.key_block_indices = TENSOR(TLF_I64, 2, 4, 2, 3));
    INVALID("key_block_counts has shape [1, 4, 2]", A.key_block_counts.shape[0] = 1);
    INVALID("shape[1] is 3", A.key_block_indices.shape[1] = A.key_block_counts.shape[1] = 3);
    INVALID("shape[2] is 2; expected 1 or query blocks = 3", A.query_block = 64);
    UNSUPPORTED("key_block is 32", A.key_block = 32);
    INVALID("query_block is -1", A.query_block = -1);
    INVALID("overlaps key_block_counts", A.key_block_counts.data = A.out.data);
}

TEST(options) {
    call good = dense();
    INVALID("scale is nan", A.has_scale = 1, A.scale = NAN);
    INVALID("scale is inf", A.has_scale = 1, A.scale = INFINITY);
    ACCEPTED(A.scale = NAN);
    ACCEPTED(A.has_scale = 1, A.scale = 0);
    INVALID("softcap is -1", A.softcap = -1);
    INVALID("softcap is inf", A.softcap = INFINITY);
    INVALID("window_left is -2", A.has_window = 1, A.window_left = -2);
    INVALID("window_right is -2", A.has_window = 1, A.window_right = -2);
    ACCEPTED(A.has_window = 1, A.window_left = A.window_right = INT64_MAX);
    INVALID("sinks is bf16", A.sinks = TENSOR(TLF_BF16, 4));
    INVALID("sinks has shape [2]", A.sinks = TENSOR(TLF_F32, 2));
    INVALID("mask is int32", A.mask = TENSOR(TLF_I32, 2, 4, 3, 5));
    INVALID("mask has 2 dimensions", A.mask = TENSOR(TLF_BOOL, 3, 5));
    INVALID("mask.shape[1] is 2", A.mask = TENSOR(TLF_BOOL, 2, 2, 3, 5));
    INVALID("mask.shape[3] is 4", A.mask = TENSOR(TLF_BOOL, 1, 1, 1, 4));
    ACCEPTED(A.mask = TENSOR(TLF_F16, 1, 4, 1, 5));
    INVALID("kv_lengths is int64", A.kv_lengths = TENSOR(TLF_I64, 2));
    INVALID("kv_lengths has shape [3]", A.kv_lengths = TENSOR(TLF_I32, 3));
    UNSUPPORTED("kv_lengths has strides [2]", A.kv_lengths = TENSOR(TLF_I32, 2),
                A.kv_lengths.strides[0] = 2);
}

TEST(pages) {
    call good = dense();
    good.attention.block_table = TENSOR(TLF_I32, 2, 3);
    ACCEPTED();
    INVALID("block_table has 1 dimensions", A.block_table.ndim = 1);
    INVALID("block_table has shape [1, 3]", A.block_table.shape[0] = 1);
    INVALID("k has page size 0", A.k.shape[1] = A.v.shape[1] = 0);
    INVALID("expected 1 or seq_k = 15", A.mask = TENSOR(TLF_BOOL, 1, 1, 1, 5));
    UNSUPPORTED("block_table.shape[1] is", A.block_table.shape[1] = HUGE_SIZE);
    UNSUPPORTED("the page size is", A.block_table.shape[1] = 1 << 29);
}

TEST(packed_sequences) {
    call good = dense();
    good.attention.q = TENSOR(TLF_F16, 6, 4, 16);
    good.attention.out = TENSOR(TLF_F16, 6, 4, 16);
    good.attention.lse = TENSOR(TLF_F32, 4, 6);
    good.attention.k = good.attention.v = TENSOR(TLF_F16, 9, 2, 16);
    good.attention.cu_seqlens_q = good.attention.cu_seqlens_k = TENSOR(TLF_I32, 3);
    ACCEPTED();
    INVALID("q has 4 dimensions", A.q = dense().attention.q);
    INVALID("k has 4 dimensions", A.k = dense().attention.k);
    INVALID("cu_seqlens_q has 0 entries", A.cu_seqlens_q.shape[0] = 0);
    INVALID("cu_seqlens_q is int64", A.cu_seqlens_q.dtype = TLF_I64);
    INVALID("cu_seqlens_k has shape [2]", A.cu_seqlens_k.shape[0] = 2);
    INVALID("lse has shape [6, 4]", A.lse = TENSOR(TLF_F32, 6, 4));
    INVALID("max_seqlen_q is -1", A.max_seqlen_q = -1);
    INVALID("max_seqlen_k is -1", A.max_seqlen_k = -1);
    UNSUPPORTED("the batch of cu_seqlens_q", A.cu_seqlens_q.shape[0] = HUGE_SIZE + 1);
}

TEST(overlaps) {
    call good = dense();
    INVALID("overlaps q", A.out = A.q);
    INVALID("overlaps k", A.k.data = A.out.data);
    INVALID("overlaps v", A.lse.data = A.v.data);
    INVALID("overlaps lse", A.lse.data = A.out.data);
    INVALID("overlaps sinks", A.sinks = TENSOR(TLF_F32, 4), A.sinks.data = A.lse.data);
    INVALID("overlaps mask", A.mask = TENSOR(TLF_BOOL, 1, 1, 1, 1), A.mask.data = A.out.data);
    INVALID("overlaps kv_lengths", A.kv_lengths = TENSOR(TLF_I32, 2),
            A.kv_lengths.data = A.out.data);
    INVALID("out overlaps itself", A.out.strides[0] = 0);
    INVALID("lse overlaps itself", A.lse.strides[1] = 1);
    ACCEPTED(A.v = A.k);
}

TEST(merge) {
    call good = sample_call(MERGE);
    tlf_tensor out = good.merge.outs[0], lse = good.merge.lses[0];
    INVALID("parts is 0", M.parts = 0);
    INVALID("parts is 33", M.parts = TLF_MAX_MERGE_PARTS + 1);
    INVALID("outs is NULL", M.outs = NULL);
    INVALID("lses is NULL", M.lses = NULL);
    UNSUPPORTED("out has head dim 520", M.out = TENSOR(TLF_F16, 2, 3, 4, 520));
    INVALID("out is fp32", M.out.dtype = TLF_F32);
    INVALID("lse has shape", M.lse.shape[2] = 2);
    INVALID("outs[0] is fp16", M.out.dtype = TLF_BF16);
    INVALID("outs[1] has shape", M.outs = (tlf_tensor[]){out, TENSOR(TLF_F16, 2, 3, 4, 8)});
    UNSUPPORTED("outs[1] is at", M.outs = (tlf_tensor[]){out, shifted(out, 2)});
    INVALID("lses[1] is absent", M.lses = (tlf_tensor[]){lse, {0}});
    INVALID("lses[1] has shape", M.lses = (tlf_tensor[]){lse, TENSOR(TLF_F32, 2, 3, 4)});
    INVALID("overlaps outs[1]", M.out = M.outs[1]);
    INVALID("overlaps lses[0]", M.lse = lse);
    ACCEPTED(M.lse = (tlf_tensor){0});
}

RUN(CASE(types_and_shapes), CASE(layouts_that_no_kernel_reads), CASE(e4m3_operands), CASE(scales),
    CASE(latent_keys), CASE(key_blocks), CASE(options), CASE(pages), CASE(packed_sequences),
    CASE(overlaps), CASE(merge))
