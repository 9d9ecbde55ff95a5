/* What the block-sparse calls refuse. The sample is 40 x 64, with all 12 blocks of 16 x 16. */
#include "support/problems.h"

#define C c.create
#define U c.update
#define P c.matmul

#define OFFSETS(...) tlf_contiguous((int64_t[]){__VA_ARGS__}, TLF_I64, 1, (int64_t[]){4})
#define COLUMNS(...) tlf_contiguous((int64_t[12]){__VA_ARGS__}, TLF_I64, 1, (int64_t[]){12})

TEST(shapes_of_a_new_plan) {
    call good = sample_call(BSR_CREATE);
    INVALID("typical_n is -1", C.typical_n = -1);
    UNSUPPORTED("typical_n is 1073741825", C.typical_n = (1 << 30) + 1);
    INVALID("rows is -1", C.rows = -1);
    INVALID("cols is -1", C.cols = -1);
    UNSUPPORTED("cols is 1073741825", C.cols = (1 << 30) + 1);
    INVALID("row_offsets is fp32", C.row_offsets.dtype = TLF_F32);
    INVALID("row_offsets has shape [4]", C.rows = 49);
    INVALID("col_indices.data is NULL", C.col_indices.data = NULL);
    INVALID("col_indices has shape [11]", C.col_indices.shape[0] = 11);
    INVALID("values is fp32", C.values.dtype = TLF_F32);
    INVALID("values has 2 dimensions", C.values.ndim = 2);
    INVALID("values.shape[1], is 0", C.values.shape[1] = 0);
    INVALID("values.shape[2], is 0", C.values.shape[2] = 0);
    FAILS(tlf_bsr_create(&good.create, NULL), TLF_INVALID_ARGUMENT, "plan is NULL");
}

TEST(indices_of_a_new_plan) {
    call good = sample_call(BSR_CREATE);
    ACCEPTED(C.row_offsets = OFFSETS(0, 0, 12, 12));
    INVALID("row_offsets[0] is 1", C.row_offsets = OFFSETS(1, 4, 8, 12));
    INVALID("row_offsets[2] is 3", C.row_offsets = OFFSETS(0, 4, 3, 12));
    INVALID("row_offsets[2] is 8", C.row_offsets = OFFSETS(0, INT64_MAX, 8, 12));
    INVALID("row_offsets[3] is 11", C.row_offsets = OFFSETS(0, 4, 8, 11));
    INVALID("row_offsets[3] is 13", C.row_offsets = OFFSETS(0, 4, 8, 13));
    ACCEPTED(C.col_indices = COLUMNS(3, 1, 3));
    INVALID("col_indices[1] is -1", C.col_indices = COLUMNS(0, -1));
    INVALID("col_indices[11] is 4", C.col_indices = COLUMNS([11] = 4));
    INVALID("col_indices[0] is 4294967296", C.col_indices = COLUMNS((int64_t)1 << 32));
}

TEST(update) {
    call good = sample_call(BSR_UPDATE);
    INVALID("plan is NULL", U.plan = NULL);
    INVALID("values is bf16", U.values.dtype = TLF_BF16);
    INVALID("values has shape [11, 16, 16]", U.values.shape[0] = 11);
    INVALID("exec.backend is 1", c.exec.backend = TLF_CUDA);
}

TEST(product) {
    call good = sample_call(BSR_MATMUL);
    INVALID("a is NULL", P.a = NULL);
    INVALID("b is bf16", P.b.dtype = TLF_BF16);
    INVALID("b has 1 dimensions", P.b.ndim = 1);
    INVALID("b has shape [63, 8]", P.b.shape[0] = 63);
    INVALID("out is int32", P.out.dtype = TLF_I32);
    INVALID("out has shape [40, 7]", P.out.shape[1] = 7);
    UNSUPPORTED("b has strides [9, 2]", P.b.strides[1] = 2);
    UNSUPPORTED("out has strides [16, 2]", P.out = padded(P.out, 8), P.out.strides[1] = 2);
    UNSUPPORTED("N is 1073741825", P.b.shape[1] = P.out.shape[1] = (1 << 30) + 1);
    INVALID("overlaps b", P.out.data = P.b.data);
    INVALID("out overlaps itself", P.out.strides[0] = 7);
    INVALID("exec.backend is 1", c.exec.backend = TLF_CUDA);
    ACCEPTED(P.out.strides[0] = 1, P.out.strides[1] = 40);
}

TEST(out_may_be_other_columns_of_bs_buffer) {
    call c = sample_call(BSR_CREATE);
    tlf_tensor both = TENSOR(TLF_F16, 64, 16), apart = TENSOR(TLF_F16, 40, 8);
    uint16_t(*rows)[16] = both.data, before[64][16];
    arena_poison();
    memcpy(before, rows, sizeof before);
    SUCCEEDS(submit(&c));
    c = matmul_call(last_plan(), 8);
    P.b = (tlf_tensor){rows, TLF_F16, 2, {64, 8}, {16, 1}};
    P.out = apart;
    SUCCEEDS(submit(&c));
    P.out = (tlf_tensor){&rows[0][7], TLF_F16, 2, {40, 8}, {16, 1}};
    FAILS(submit(&c), TLF_INVALID_ARGUMENT, "overlaps b");
    P.out.data = &rows[0][8];
    SUCCEEDS(submit(&c));
    for (int row = 0; row < 64; row++) {
        const uint16_t *right = row < 40 ? (uint16_t *)apart.data + 8 * row : &before[row][8];
        assert_memory_equal(rows[row], before[row], 16);
        assert_memory_equal(&rows[row][8], right, 16);
    }
}

TEST(describe) {
    tlf_bsr_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_bsr_describe(sample_call(BSR_MATMUL).matmul.a, &info));
    CHECK(info.rows == 40 && info.cols == 64 && info.dtype == TLF_F16 && info.bytes >= 40 * 64 * 2);
    FAILS(tlf_bsr_describe(NULL, &info), TLF_INVALID_ARGUMENT, "plan is NULL");
    FAILS(tlf_bsr_describe(last_plan(), NULL), TLF_INVALID_ARGUMENT, "info is NULL");
    tlf_bsr_destroy(NULL);
}

RUN(CASE(shapes_of_a_new_plan), CASE(indices_of_a_new_plan), CASE(update), CASE(product),
    CASE(out_may_be_other_columns_of_bs_buffer), CASE(describe))
