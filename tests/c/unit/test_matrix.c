/* What a tlf_matrix may be in each format, and what its conversions refuse. */
#include "support/matrices.h"

#define X edited(&c.matrix_dequantize.x)
#define Q c.matrix_quantize
#define R c.matrix_repack

enum { N = 5, K = 64 };

TEST(every_call_takes_every_format) {
    const tlf_matrix formats[] = {NVFP4_FORMAT,       MXFP4_FORMAT,        INT4_FORMAT(32, 1),
                                  INT4_FORMAT(64, 0), INT4_FORMAT(128, 1), INT4_FORMAT(0, 0)};
    for (int i = 0; i < TLF_COUNT(formats); i++)
        for (entry e = MATRIX_GEMM; e < ALL_ENTRIES; e++) {
            note("%s in format %d", name_of(e), i);
            start_on(TLF_CPU);
            call good = sample_in_format(e, formats[i]);
            ACCEPTED();
            CHECK(!arena_untouched());
        }
}

TEST(a_matrix_has_its_own_size) {
    call good = sample_in_format(MATRIX_DEQUANTIZE, NVFP4_FORMAT);
    INVALID("x is NULL", c.matrix_dequantize.x = NULL);
    INVALID("x.struct_size is 439", X->struct_size = 439);
    struct {
        tlf_matrix known;
        int64_t newer;
    } x = {*good.matrix_dequantize.x, 0};
    x.known.struct_size = sizeof x;
    good.matrix_dequantize.x = &x.known;
    ACCEPTED();
    UNSUPPORTED("sets a field at byte", x.newer = 1);
}

TEST(formats_and_layouts) {
    call good = sample_in_format(MATRIX_DEQUANTIZE, MXFP4_FORMAT);
    INVALID("x.reserved is 1", X->reserved = 1);
    INVALID("x has format 3", X->format = 3);
    INVALID("x has format -1", X->format = -1);
    INVALID("x has layout 4", X->layout = 4);
    INVALID("TLF_PREPACKED_V2 for MXFP4", X->layout = TLF_BLOCKED);
    INVALID("TLF_PREPACKED_V2 for MXFP4", X->layout = TLF_PREPACKED_V1);
    INVALID("expected all 0 for MXFP4", X->block = 32);
    INVALID("expected all 0 for MXFP4", X->scale_dtype = TLF_U8);
    INVALID("expected all 0 for MXFP4", X->has_zeros = 1);
    INVALID("x has K = 48", X->data.shape[1] = 24);
    INVALID("x.scales has shape [5, 2]", X->format = TLF_FORMAT_NVFP4);
    INVALID("x has rows = 4", X->rows = 4);
    INVALID("and k = 32", X->k = 32);
    ACCEPTED(X->rows = 0, X->k = 0);
}

TEST(int4) {
    call good = sample_in_format(MATRIX_DEQUANTIZE, INT4_FORMAT(32, 1));
    INVALID("x has block 48", X->block = 48);
    INVALID("x has scale_dtype 0", X->scale_dtype = 0);
    INVALID("x.scales is fp16", X->scale_dtype = TLF_BF16);
    INVALID("x.scales has shape [5, 2]", X->block = 0);
    INVALID("x.zeros is absent", X->zeros = (tlf_tensor){0});
    INVALID("x.zeros is given", X->has_zeros = 0);
    INVALID("x.zeros has shape [5, 1]", X->zeros.shape[1] = 1);
    UNSUPPORTED("x.zeros has strides", X->zeros.strides[1] = 2);
    INVALID("overlaps x.zeros", X->zeros.data = c.matrix_dequantize.out.data);
    good.matrix_dequantize.x = matrix_like(INT4_FORMAT(32, 1), TLF_PREPACKED_V2, 0, N, K);
    ACCEPTED();
    INVALID("x.zeros is given", X->zeros = TENSOR(TLF_U8, N, 2));
    INVALID("x.data has shape [608]", X->has_zeros = 0);
    INVALID("x.data has shape [608]", X->block = 64);
}

TEST(quantize) {
    call good = sample_in_format(MATRIX_QUANTIZE, INT4_FORMAT(32, 1));
    INVALID("out is NULL", Q.out = NULL);
    INVALID("out.layout is prepacked", Q.out = matrix_like(*Q.out, TLF_PREPACKED_V2, 0, N, K));
    INVALID("since out is not NVFP4", Q.find_global_scale = 1);
    INVALID("overlaps x", edited(&Q.out)->zeros.data = Q.x.data);
    INVALID("out.zeros overlaps itself", edited(&Q.out)->zeros.strides[0] = 0);
}

TEST(repack) {
    call good = sample_in_format(MATRIX_REPACK, INT4_FORMAT(32, 1));
    INVALID("out is MXFP4; expected INT4", R.out = matrix_like(MXFP4_FORMAT, TLF_PLAIN, 0, N, K));
    INVALID("out has block 64", R.out = matrix_like(INT4_FORMAT(64, 1), TLF_PLAIN, 0, N, K));
    INVALID("has_zeros 0", R.out = matrix_like(INT4_FORMAT(32, 0), TLF_PLAIN, 0, N, K));
    INVALID("bf16 scales", edited(&R.out)->scale_dtype = TLF_BF16);
    INVALID("out has shape [6, 64]", edited(&R.out)->rows = 6);
    INVALID("overlaps x.zeros", edited(&R.x)->zeros.data = R.out->data.data);
}

TEST(storage_sizes) {
    const struct {
        tlf_matrix x;
        int64_t scales, zeros, prepacked;
    } sizes[] = {{NVFP4_FORMAT, 129 * 10, 0, 34 * 576},
                 {MXFP4_FORMAT, 129 * 5, 0, 34 * 544 + 144},
                 {INT4_FORMAT(32, 1), 129 * 10, 129 * 5, 34 * 608},
                 {INT4_FORMAT(64, 0), 129 * 6, 0, 34 * 544},
                 {INT4_FORMAT(128, 1), 129 * 4, 129 * 2, 34 * 544},
                 {INT4_FORMAT(0, 0), 129 * 2, 0, 34 * 528}};
    int64_t data = 0, scales = 0, zeros = 0;
    for (int i = 0; i < TLF_COUNT(sizes); i++) {
        note("format %d", i);
        tlf_matrix *x = matrix_like(sizes[i].x, TLF_PLAIN, 0, 129, 160);
        SUCCEEDS(tlf_matrix_bytes(x, &data, &scales, &zeros));
        CHECK(data == 129 * 80 && scales == sizes[i].scales && zeros == sizes[i].zeros);
        x->layout = TLF_PREPACKED_V2;
        SUCCEEDS(tlf_matrix_bytes(x, &data, &scales, &zeros));
        CHECK(data == sizes[i].prepacked && !scales && !zeros);
        FAILS(tlf_matrix_bytes(x, &data, &scales, NULL), TLF_INVALID_ARGUMENT,
              "zero_bytes is NULL");
    }
    FAILS(tlf_matrix_bytes(NULL, &data, &scales, &zeros), TLF_INVALID_ARGUMENT, "matrix is NULL");
}

RUN(CASE(every_call_takes_every_format), CASE(a_matrix_has_its_own_size), CASE(formats_and_layouts),
    CASE(int4), CASE(quantize), CASE(repack), CASE(storage_sizes))
