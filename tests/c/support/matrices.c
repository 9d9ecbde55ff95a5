#include "support/matrices.h"

static tlf_matrix *kept(tlf_matrix x) {
    static tlf_matrix matrices[256];
    static unsigned char next;
    matrices[next] = x;
    return &matrices[next++];
}

static tlf_tensor rows_of(int32_t dtype, int64_t batch, int64_t rows, int64_t bytes) {
    int64_t columns = bytes / tlf_max(rows, 1) / (dtype == TLF_U8 ? 1 : 2);
    return tensor_of((tlf_dtype)dtype, batch ? 3 : 2, (int64_t[]){batch, rows, columns} + !batch);
}

tlf_matrix *matrix_like(tlf_matrix like, tlf_layout layout, int64_t batch, int64_t rows,
                        int64_t k) {
    tlf_matrix x = {sizeof x,
                    like.format,
                    (int32_t)layout,
                    .block = like.block,
                    .scale_dtype = like.scale_dtype,
                    .has_zeros = like.has_zeros,
                    .rows = rows,
                    .k = k};
    int64_t data = 0, scales = 0, zeros = 0;
    SUCCEEDS(tlf_matrix_bytes(&x, &data, &scales, &zeros));
    if (layout != TLF_PLAIN) {
        x.data = batch ? TENSOR(TLF_U8, batch, data) : TENSOR(TLF_U8, data);
        return kept(x);
    }
    x.data = rows_of(TLF_U8, batch, rows, data);
    x.scales = rows_of(x.scale_dtype ? x.scale_dtype : TLF_U8, batch, rows, scales);
    if (x.has_zeros)
        x.zeros = rows_of(TLF_U8, batch, rows, zeros);
    return kept(x);
}

tlf_matrix *edited(const tlf_matrix **matrix) {
    tlf_matrix *copy = kept(**matrix);
    *matrix = copy;
    return copy;
}

call sample_in_format(entry entry, tlf_matrix like) {
    enum { M = 3, N = 5, K = 64, EXPERTS = 4, INNER = 32, TOP_K = 2 };
    call c = blank_call(entry);
    if (entry == MATRIX_GEMM) {
        c.matrix_gemm.a = TENSOR(TLF_F16, M, K);
        c.matrix_gemm.b = matrix_like(like, TLF_PREPACKED_V2, 0, N, K);
        c.matrix_gemm.out = TENSOR(TLF_F16, M, N);
    } else if (entry == MATRIX_QUANTIZE) {
        c.matrix_quantize.x = TENSOR(TLF_F32, N, K);
        c.matrix_quantize.out = matrix_like(like, TLF_PLAIN, 0, N, K);
    } else if (entry == MATRIX_DEQUANTIZE) {
        c.matrix_dequantize.x = matrix_like(like, TLF_PLAIN, 0, N, K);
        c.matrix_dequantize.out = TENSOR(TLF_F32, N, K);
    } else if (entry == MATRIX_REPACK) {
        c.matrix_repack.x = matrix_like(like, TLF_PLAIN, 0, N, K);
        c.matrix_repack.out = matrix_like(like, TLF_PREPACKED_V2, 0, N, K);
    } else {
        CHECK(entry == MATRIX_MOE);
        c.matrix_moe.x = TENSOR(TLF_F16, M, K);
        c.matrix_moe.expert_ids = TENSOR(TLF_I32, M, TOP_K);
        c.matrix_moe.expert_weights = TENSOR(TLF_F32, M, TOP_K);
        c.matrix_moe.out = TENSOR(TLF_F16, M, K);
        c.matrix_moe.gate = matrix_like(like, TLF_PREPACKED_V2, EXPERTS, INNER, K);
        c.matrix_moe.up = matrix_like(like, TLF_PREPACKED_V2, EXPERTS, INNER, K);
        c.matrix_moe.down = matrix_like(like, TLF_PREPACKED_V2, EXPERTS, K, INNER);
    }
    return c;
}
