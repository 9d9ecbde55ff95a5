/* The binary interface on 64-bit Linux. Compiled programs depend on every line: add one for each
 * new field or constant, and never change one.
 *
 * A struct that begins with its own size may grow at its end. The others lie inside structs and
 * arrays, so their size is fixed. */
#include "support/testing.h"

/* These speak of `s`, the struct under test. */
#define FIELD(offset, type, name)                                                                  \
    do {                                                                                           \
        assert_int_equal(offsetof(__typeof__(s), name), offset);                                   \
        assert_true(__builtin_types_compatible_p(__typeof__(s.name), type));                       \
    } while (0)
#define FIXED(bytes) assert_int_equal(sizeof s, bytes)
#define MAY_GROW(bytes) assert_true(sizeof s >= (bytes))

TEST(constants) {
    assert_int_equal(TLF_OK, 0);
    assert_int_equal(TLF_INVALID_ARGUMENT, 1);
    assert_int_equal(TLF_UNSUPPORTED, 2);
    assert_int_equal(TLF_NO_DEVICE, 3);
    assert_int_equal(TLF_OUT_OF_MEMORY, 4);
    assert_int_equal(TLF_DRIVER_ERROR, 5);
    assert_int_equal(TLF_NONE, 0);
    assert_int_equal(TLF_F16, 1);
    assert_int_equal(TLF_BF16, 2);
    assert_int_equal(TLF_F32, 3);
    assert_int_equal(TLF_I32, 4);
    assert_int_equal(TLF_I64, 5);
    assert_int_equal(TLF_BOOL, 6);
    assert_int_equal(TLF_U8, 7);
    assert_int_equal(TLF_E4M3, 8);
    assert_int_equal(TLF_CPU, 0);
    assert_int_equal(TLF_CUDA, 1);
    assert_int_equal(TLF_OP_ATTENTION, 0);
    assert_int_equal(TLF_OP_NVFP4_GEMM, 1);
    assert_int_equal(TLF_OP_GEMM, 1);
    assert_int_equal(TLF_OP_BSR_MATMUL, 2);
    assert_int_equal(TLF_NVFP4_PLAIN, 0);
    assert_int_equal(TLF_NVFP4_BLOCKED, 1);
    assert_int_equal(TLF_NVFP4_PREPACKED_V1, 2);
    assert_int_equal(TLF_NVFP4_PREPACKED_V2, 3);
    assert_int_equal(TLF_SILU, 0);
    assert_int_equal(TLF_GELU_TANH, 1);
    assert_int_equal(TLF_RELU_SQUARED, 2);
    assert_int_equal(TLF_CLAMPED_SILU, 3);
    assert_int_equal(TLF_EXACT, 0);
    assert_int_equal(TLF_FP8, 1);
    assert_int_equal(TLF_FORMAT_NVFP4, 0);
    assert_int_equal(TLF_FORMAT_MXFP4, 1);
    assert_int_equal(TLF_FORMAT_INT4, 2);
    assert_int_equal(TLF_PLAIN, 0);
    assert_int_equal(TLF_BLOCKED, 1);
    assert_int_equal(TLF_PREPACKED_V1, 2);
    assert_int_equal(TLF_PREPACKED_V2, 3);
    assert_int_equal(TLF_MAX_GROUPS, 1024);
    assert_int_equal(TLF_UNTUNED, 0);
    assert_int_equal(TLF_TUNED, 1);
    assert_int_equal(TLF_TUNING_STALE, 2);
    assert_int_equal(TLF_MAX_DIMS, 5);
    assert_int_equal(TLF_MAX_MERGE_PARTS, 32);
}

TEST(tensor_layout) {
    tlf_tensor s;
    FIXED(96);
    FIELD(0, void *, data);
    FIELD(8, int32_t, dtype);
    FIELD(12, int32_t, ndim);
    FIELD(16, int64_t[5], shape);
    FIELD(56, int64_t[5], strides);
}

TEST(exec_layout) {
    tlf_exec s;
    FIXED(48);
    FIELD(0, int32_t, backend);
    FIELD(4, int32_t, device);
    FIELD(8, void *, stream);
    FIELD(16, void *, workspace);
    FIELD(24, size_t, workspace_bytes);
    FIELD(32, const char *, variant);
    FIELD(40, int32_t, threads);
    FIELD(44, int32_t, reserved);
}

TEST(call_info_layout) {
    tlf_call_info s;
    MAY_GROW(440);
    FIELD(0, size_t, struct_size);
    FIELD(8, size_t, workspace_bytes);
    FIELD(16, char[96], variant);
    FIELD(112, char[320], problem);
    FIELD(432, int32_t, tuning);
    FIELD(436, int32_t, reserved);
    FIELD(440, int32_t, precision);
    FIELD(444, int32_t, reserved2);
}

TEST(device_info_layout) {
    tlf_device_info s;
    MAY_GROW(184);
    FIELD(0, size_t, struct_size);
    FIELD(8, char[128], name);
    FIELD(136, int32_t, supported);
    FIELD(140, int32_t, compute_capability);
    FIELD(144, int32_t, processors);
    FIELD(148, int32_t, driver_version);
    FIELD(152, int32_t, clock_khz);
    FIELD(156, int32_t, reserved);
    FIELD(160, int64_t, memory_bytes);
    FIELD(168, int64_t, cache_bytes);
    FIELD(176, int64_t, memory_bytes_per_second);
}

TEST(variant_info_layout) {
    tlf_variant_info s;
    MAY_GROW(24);
    FIELD(0, size_t, struct_size);
    FIELD(8, const char *, name);
    FIELD(16, int32_t, backend);
    FIELD(20, int32_t, available);
}

TEST(attention_args_layout) {
    tlf_attention_args s;
    MAY_GROW(1168);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, q);
    FIELD(152, tlf_tensor, k);
    FIELD(248, tlf_tensor, v);
    FIELD(344, tlf_tensor, out);
    FIELD(440, tlf_tensor, lse);
    FIELD(536, int32_t, has_scale);
    FIELD(540, float, scale);
    FIELD(544, float, softcap);
    FIELD(548, int32_t, causal);
    FIELD(552, int32_t, top_left);
    FIELD(556, int32_t, has_window);
    FIELD(560, int64_t, window_left);
    FIELD(568, int64_t, window_right);
    FIELD(576, tlf_tensor, sinks);
    FIELD(672, tlf_tensor, mask);
    FIELD(768, tlf_tensor, kv_lengths);
    FIELD(864, tlf_tensor, block_table);
    FIELD(960, tlf_tensor, cu_seqlens_q);
    FIELD(1056, tlf_tensor, cu_seqlens_k);
    FIELD(1152, int64_t, max_seqlen_q);
    FIELD(1160, int64_t, max_seqlen_k);
    FIELD(1168, int32_t, zero_unused_rows);
    FIELD(1172, int32_t, reserved);
    FIELD(1176, tlf_tensor, key_block_indices);
    FIELD(1272, tlf_tensor, key_block_counts);
    FIELD(1368, int32_t, query_block);
    FIELD(1372, int32_t, key_block);
    FIELD(1376, tlf_tensor, q_scale);
    FIELD(1472, tlf_tensor, k_scale);
    FIELD(1568, tlf_tensor, v_scale);
    FIELD(1664, int32_t, has_v_factor);
    FIELD(1668, float, v_factor);
}

TEST(attention_merge_args_layout) {
    tlf_attention_merge_args s;
    MAY_GROW(272);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, int64_t, parts);
    FIELD(64, const tlf_tensor *, outs);
    FIELD(72, const tlf_tensor *, lses);
    FIELD(80, tlf_tensor, out);
    FIELD(176, tlf_tensor, lse);
}

TEST(matrix_layout) {
    tlf_matrix s;
    MAY_GROW(440);
    FIELD(0, size_t, struct_size);
    FIELD(8, int32_t, format);
    FIELD(12, int32_t, layout);
    FIELD(16, tlf_tensor, data);
    FIELD(112, tlf_tensor, scales);
    FIELD(208, tlf_tensor, zeros);
    FIELD(304, int32_t, block);
    FIELD(308, int32_t, scale_dtype);
    FIELD(312, int32_t, has_zeros);
    FIELD(316, int32_t, has_global_scale);
    FIELD(320, float, global_scale);
    FIELD(324, int32_t, reserved);
    FIELD(328, tlf_tensor, global_scales);
    FIELD(424, int64_t, rows);
    FIELD(432, int64_t, k);
}

TEST(quantize_args_layout) {
    tlf_quantize_args s;
    MAY_GROW(168);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, x);
    FIELD(152, const tlf_matrix *, out);
    FIELD(160, int32_t, find_global_scale);
    FIELD(164, int32_t, reserved);
}

TEST(dequantize_args_layout) {
    tlf_dequantize_args s;
    MAY_GROW(160);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, const tlf_matrix *, x);
    FIELD(64, tlf_tensor, out);
}

TEST(repack_args_layout) {
    tlf_repack_args s;
    MAY_GROW(72);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, const tlf_matrix *, x);
    FIELD(64, const tlf_matrix *, out);
}

TEST(gate_layout) {
    tlf_gate s;
    FIXED(16);
    FIELD(0, int32_t, activation);
    FIELD(4, float, slope);
    FIELD(8, float, limit);
    FIELD(12, float, offset);
}

TEST(gemm_args_layout) {
    tlf_gemm_args s;
    MAY_GROW(680);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, a);
    FIELD(152, tlf_tensor, a_scale);
    FIELD(248, const tlf_matrix *, a_matrix);
    FIELD(256, const tlf_matrix *, b);
    FIELD(264, const tlf_matrix *, b2);
    FIELD(272, tlf_tensor, out);
    FIELD(368, tlf_tensor, bias);
    FIELD(464, tlf_tensor, bias2);
    FIELD(560, tlf_tensor, ends);
    FIELD(656, tlf_gate, gate);
    FIELD(672, int32_t, activate);
    FIELD(676, int32_t, precision);
}

TEST(moe_args_layout) {
    tlf_moe_args s;
    MAY_GROW(792);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, x);
    FIELD(152, tlf_tensor, expert_ids);
    FIELD(248, tlf_tensor, expert_weights);
    FIELD(344, tlf_tensor, out);
    FIELD(440, const tlf_matrix *, gate);
    FIELD(448, const tlf_matrix *, up);
    FIELD(456, const tlf_matrix *, down);
    FIELD(464, tlf_tensor, gate_bias);
    FIELD(560, tlf_tensor, up_bias);
    FIELD(656, tlf_tensor, down_bias);
    FIELD(752, tlf_gate, activation);
    FIELD(768, int32_t, precision);
    FIELD(772, int32_t, weights_first);
    FIELD(776, int64_t, first_expert);
    FIELD(784, int64_t, total_experts);
}

TEST(add_rms_norm_args_layout) {
    tlf_add_rms_norm_args s;
    MAY_GROW(640);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, x);
    FIELD(152, tlf_tensor, residual);
    FIELD(248, tlf_tensor, weight);
    FIELD(344, tlf_tensor, sum);
    FIELD(440, tlf_tensor, out);
    FIELD(536, tlf_tensor, out_scale);
    FIELD(632, float, eps);
    FIELD(636, float, weight_offset);
}

TEST(kv_append_args_layout) {
    tlf_kv_append_args s;
    MAY_GROW(1424);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, k);
    FIELD(152, tlf_tensor, v);
    FIELD(248, tlf_tensor, k_cache);
    FIELD(344, tlf_tensor, v_cache);
    FIELD(440, tlf_tensor, slots);
    FIELD(536, tlf_tensor, k_scale);
    FIELD(632, tlf_tensor, v_scale);
    FIELD(728, float, k_factor);
    FIELD(732, float, v_factor);
    FIELD(736, tlf_tensor, q);
    FIELD(832, tlf_tensor, q_out);
    FIELD(928, tlf_tensor, q_norm);
    FIELD(1024, tlf_tensor, k_norm);
    FIELD(1120, float, eps);
    FIELD(1124, float, weight_offset);
    FIELD(1128, tlf_tensor, cos);
    FIELD(1224, tlf_tensor, sin);
    FIELD(1320, tlf_tensor, positions);
    FIELD(1416, int32_t, interleaved);
    FIELD(1420, int32_t, rotary_start);
}

TEST(nvfp4_layout) {
    tlf_nvfp4 s;
    FIXED(320);
    FIELD(0, tlf_tensor, data);
    FIELD(96, tlf_tensor, scales);
    FIELD(192, int32_t, layout);
    FIELD(196, int32_t, has_global_scale);
    FIELD(200, float, global_scale);
    FIELD(204, int32_t, reserved);
    FIELD(208, tlf_tensor, global_scales);
    FIELD(304, int64_t, rows);
    FIELD(312, int64_t, k);
}

TEST(nvfp4_gemm_args_layout) {
    tlf_nvfp4_gemm_args s;
    MAY_GROW(1408);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, a);
    FIELD(152, tlf_nvfp4, a_nvfp4);
    FIELD(472, tlf_nvfp4, b);
    FIELD(792, tlf_nvfp4, b2);
    FIELD(1112, tlf_tensor, out);
    FIELD(1208, tlf_tensor, bias);
    FIELD(1304, tlf_tensor, ends);
    FIELD(1400, int32_t, activation);
    FIELD(1404, int32_t, reserved);
}

TEST(nvfp4_quantize_args_layout) {
    tlf_nvfp4_quantize_args s;
    MAY_GROW(480);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_tensor, x);
    FIELD(152, tlf_nvfp4, out);
    FIELD(472, int32_t, find_global_scale);
    FIELD(476, int32_t, reserved);
}

TEST(nvfp4_dequantize_args_layout) {
    tlf_nvfp4_dequantize_args s;
    MAY_GROW(472);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_nvfp4, x);
    FIELD(376, tlf_tensor, out);
}

TEST(nvfp4_repack_args_layout) {
    tlf_nvfp4_repack_args s;
    MAY_GROW(696);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_nvfp4, x);
    FIELD(376, tlf_nvfp4, out);
}

TEST(bsr_create_args_layout) {
    tlf_bsr_create_args s;
    MAY_GROW(368);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, int64_t, rows);
    FIELD(64, int64_t, cols);
    FIELD(72, tlf_tensor, row_offsets);
    FIELD(168, tlf_tensor, col_indices);
    FIELD(264, tlf_tensor, values);
    FIELD(360, int32_t, no_merge);
    FIELD(364, int32_t, typical_n);
}

TEST(bsr_info_layout) {
    tlf_bsr_info s;
    MAY_GROW(64);
    FIELD(0, size_t, struct_size);
    FIELD(8, int64_t, rows);
    FIELD(16, int64_t, cols);
    FIELD(24, int64_t, block_height);
    FIELD(32, int64_t, block_width);
    FIELD(40, int64_t, blocks);
    FIELD(48, int64_t, bytes);
    FIELD(56, int32_t, dtype);
    FIELD(60, int32_t, merged);
}

TEST(bsr_update_args_layout) {
    tlf_bsr_update_args s;
    MAY_GROW(160);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_bsr *, plan);
    FIELD(64, tlf_tensor, values);
}

TEST(bsr_matmul_args_layout) {
    tlf_bsr_matmul_args s;
    MAY_GROW(256);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, const tlf_bsr *, a);
    FIELD(64, tlf_tensor, b);
    FIELD(160, tlf_tensor, out);
}

TEST(bsr_product_create_args_layout) {
    tlf_bsr_product_create_args s;
    MAY_GROW(72);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, tlf_bsr *, a);
    FIELD(64, tlf_bsr *, b);
}

TEST(bsr_product_matmul_args_layout) {
    tlf_bsr_product_matmul_args s;
    MAY_GROW(160);
    FIELD(0, size_t, struct_size);
    FIELD(8, tlf_exec, exec);
    FIELD(56, const tlf_bsr_product *, product);
    FIELD(64, tlf_tensor, out);
}

RUN(CASE(constants), CASE(tensor_layout), CASE(exec_layout), CASE(call_info_layout),
    CASE(device_info_layout), CASE(variant_info_layout), CASE(attention_args_layout),
    CASE(attention_merge_args_layout), CASE(matrix_layout), CASE(quantize_args_layout),
    CASE(dequantize_args_layout), CASE(repack_args_layout), CASE(gate_layout),
    CASE(gemm_args_layout), CASE(moe_args_layout), CASE(nvfp4_layout), CASE(nvfp4_gemm_args_layout),
    CASE(nvfp4_quantize_args_layout), CASE(nvfp4_dequantize_args_layout),
    CASE(nvfp4_repack_args_layout), CASE(bsr_create_args_layout), CASE(bsr_info_layout),
    CASE(bsr_update_args_layout), CASE(bsr_matmul_args_layout),
    CASE(bsr_product_create_args_layout), CASE(bsr_product_matmul_args_layout),
    CASE(add_rms_norm_args_layout), CASE(kv_append_args_layout))
