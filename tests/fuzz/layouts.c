/* Takes matrices of any format and any bytes through the CPU's calls, in memory of the exact size,
 * so that ASan sees any access past the end. A prepack must lose nothing, and no layout may change
 * a result. */
#include "tensors.h"

static tlf_matrix draw_format(void) {
    tlf_matrix x = {sizeof x, .format = (int32_t)between(TLF_FORMAT_NVFP4, TLF_FORMAT_INT4)};
    if (x.format == TLF_FORMAT_INT4) {
        x.block = ONE_OF(0, 32, 64, 128);
        x.scale_dtype = (int32_t)between(TLF_F16, TLF_BF16);
        x.has_zeros = one_in(2);
    }
    return x;
}

static int64_t draw_k(const tlf_matrix *format) {
    return (format->format == TLF_FORMAT_MXFP4 ? 32 : 16) * up_to(10);
}

static tlf_matrix matrix(tlf_matrix x, int32_t layout, int64_t count, int64_t rows, int64_t k) {
    x = (tlf_matrix){sizeof x,
                     x.format,
                     layout,
                     .block = x.block,
                     .scale_dtype = x.scale_dtype,
                     .has_zeros = x.has_zeros,
                     .rows = rows,
                     .k = k};
    int64_t data = 0, scales = 0, zeros = 0;
    SUCCEEDS(tlf_matrix_bytes(&x, &data, &scales, &zeros));
    x.data =
        layout < TLF_PREPACKED_V1 ? DENSE(TLF_U8, count, rows, k / 2) : DENSE(TLF_U8, count, data);
    if (layout == TLF_BLOCKED)
        x.scales = DENSE(TLF_U8, count, scales);
    else if (layout == TLF_PLAIN && x.scale_dtype)
        x.scales = DENSE(x.scale_dtype, count, rows, scales / rows / 2);
    else if (layout == TLF_PLAIN)
        x.scales = DENSE(TLF_U8, count, rows, scales / rows);
    if (zeros)
        x.zeros = DENSE(TLF_U8, count, rows, zeros / rows);
    return x;
}

static tlf_matrix repacked(const tlf_matrix *x, int32_t layout) {
    tlf_matrix out = matrix(*x, layout, x->data.shape[0], x->rows, x->k);
    SUCCEEDS(tlf_repack(&(tlf_repack_args){sizeof(tlf_repack_args), ON_ONE_THREAD, x, &out}));
    return out;
}

/* A NaN may have any bits. */
static void check_same_floats(const tlf_tensor *a, const tlf_tensor *b) {
    const float *x = a->data, *y = b->data;
    for (int64_t i = 0; i < tlf_elements(a); i++)
        CHECK(x[i] == y[i] || (x[i] != x[i] && y[i] != y[i]));
}

static void check_same_values(const tlf_matrix *x, const tlf_matrix *y) {
    tlf_dequantize_args first = {sizeof first, ON_ONE_THREAD, x},
                        second = {sizeof second, ON_ONE_THREAD, y};
    first.out = DENSE(TLF_F32, x->data.shape[0], x->rows, x->k);
    second.out = DENSE(TLF_F32, x->data.shape[0], x->rows, x->k);
    SUCCEEDS(tlf_dequantize(&first));
    SUCCEEDS(tlf_dequantize(&second));
    check_same_floats(&first.out, &second.out);
}

/* The same weights: plain, and in the layout. They start as floats, or as any bytes in either. */
static void draw_weights(tlf_matrix format, int32_t layout, int64_t count, int64_t rows, int64_t k,
                         tlf_matrix both[2]) {
    both[0] = matrix(format, TLF_PLAIN, count, rows, k);
    if (one_in(2)) {
        tlf_tensor x = DENSE((int32_t)between(TLF_F16, TLF_F32), count, rows, k);
        SUCCEEDS(tlf_quantize(&(tlf_quantize_args){sizeof(tlf_quantize_args), ON_ONE_THREAD,
                                                   one_in(2) ? x : modest(x), both}));
    }
    /* A prepack repeats a whole row's scale, so there not all bytes mean a matrix. */
    if (one_in(4) && (format.format != TLF_FORMAT_INT4 || format.block)) {
        both[1] = matrix(format, layout, count, rows, k);
        both[0] = repacked(&both[1], TLF_PLAIN);
    } else {
        both[1] = repacked(&both[0], layout);
        tlf_matrix back = repacked(&both[1], TLF_PLAIN);
        CHECK(!memcmp(back.data.data, both[0].data.data, bytes_of(&back.data)));
        CHECK(!memcmp(back.scales.data, both[0].scales.data, bytes_of(&back.scales)));
    }
    check_same_values(&both[0], &both[1]);
}

static void multiply(tlf_matrix format, int32_t layout, int32_t dtype) {
    int64_t groups = up_to(4), m = up_to(20) - 1, n = up_to(40), k = draw_k(&format);
    bool gated = one_in(2), grouped = one_in(2);
    tlf_matrix b[2], b2[2];
    draw_weights(format, layout, groups, n, k, b);
    if (gated)
        draw_weights(format, layout, groups, n, k, b2);
    tlf_gemm_args args = {sizeof args, ON_ONE_THREAD, modest(DENSE(dtype, m, k))};
    if (grouped)
        args.ends = mostly_up_to(DENSE(TLF_I32, groups), m + 1);
    if (one_in(2))
        args.bias = modest(DENSE(dtype, groups, n));
    tlf_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        args.b = &b[i];
        args.b2 = gated ? &b2[i] : NULL;
        args.out = outs[i] = grouped ? DENSE(TLF_F32, m, n) : DENSE(TLF_F32, groups, m, n);
        SUCCEEDS(tlf_gemm(&args));
    }
    check_same_floats(&outs[0], &outs[1]);
}

static void run_experts(tlf_matrix format, int32_t layout, int32_t dtype) {
    int64_t experts = up_to(4), tokens = up_to(8) - 1, top_k = up_to(5) - 1;
    int64_t hidden = draw_k(&format), inner = tlf_min(draw_k(&format), 64);
    tlf_matrix up[2], down[2];
    draw_weights(format, layout, experts, inner, hidden, up);
    draw_weights(format, layout, experts, hidden, inner, down);
    tlf_moe_args args = {sizeof args, ON_ONE_THREAD, modest(DENSE(dtype, tokens, hidden))};
    args.first_expert = between(0, 2);
    args.expert_ids =
        mostly_up_to(DENSE(one_in(2) ? TLF_I64 : TLF_I32, tokens, top_k), experts + 2);
    args.expert_weights = modest(DENSE(dtype, tokens, top_k));
    args.weights_first = one_in(2);
    bool gated = one_in(2);
    tlf_tensor outs[2];
    for (int i = 0; i < 2; i++) {
        args.gate = gated ? &up[i] : NULL;
        args.up = &up[i];
        args.down = &down[i];
        args.out = outs[i] = DENSE(TLF_F32, tokens, hidden);
        SUCCEEDS(tlf_moe(&args));
    }
    check_same_floats(&outs[0], &outs[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    begin_tensors(data, bytes);
    tlf_matrix format = draw_format();
    int64_t first = format.format == TLF_FORMAT_NVFP4 ? TLF_BLOCKED : TLF_PREPACKED_V2;
    int32_t layout = (int32_t)between(first, TLF_PREPACKED_V2);
    int32_t dtype = (int32_t)between(TLF_F16, TLF_BF16);
    (one_in(2) ? run_experts : multiply)(format, layout, dtype);
    free_tensors();
    return 0;
}
