/* Attention on the CPU over any bytes as an e4m3 cache, with any lengths and page table. It must
 * give what the same values give in 16 bits. */
#include "tensors.h"

#include "core/formats.h"

/* Bytes that are NaN would make most results NaN, so they seldom stay. */
static tlf_tensor any_e4m3(int64_t outer, int64_t rows, int64_t heads, int64_t dim) {
    tlf_tensor t = DENSE(TLF_E4M3, outer, rows, heads, dim);
    uint8_t *codes = t.data;
    bool keeps_nan = one_in(8);
    for (int64_t i = 0; i < tlf_elements(&t); i++)
        codes[i] -= !keeps_nan && (codes[i] & 0x7f) == TLF_E4M3_NAN;
    return t;
}

static tlf_tensor widened(tlf_tensor t, int32_t dtype) {
    tlf_tensor wide = dense(dtype, t.ndim, t.shape);
    for (int64_t i = 0; i < tlf_elements(&t); i++)
        tlf_store_element(wide.data, dtype, i, tlf_e4m3_to_f32(((uint8_t *)t.data)[i]));
    return wide;
}

static tlf_tensor first_columns(tlf_tensor t, int64_t count) {
    t.shape[3] = count;
    return t;
}

/* One entry, or one for each head. */
static tlf_tensor scales_of(float value, int64_t kv_heads) {
    tlf_tensor t = DENSE(TLF_F32, one_in(2) ? 1 : kv_heads);
    for (int64_t i = 0; i < t.shape[0]; i++)
        ((float *)t.data)[i] = value;
    return t;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    begin_tensors(data, bytes);
    bool latent = one_in(3), paged = one_in(2), fp8_q = one_in(2);
    int32_t dtype = (int32_t)between(TLF_F16, TLF_BF16);
    int64_t batch = up_to(3), queries = up_to(4), kv_heads = up_to(2), heads = kv_heads * up_to(20);
    int64_t dim = 16 * up_to(latent ? 36 : 32),
            v_dim = 16 * up_to(latent ? tlf_min(dim / 16, 32) : 32);
    int64_t outer = paged ? up_to(8) : batch, rows = paged ? up_to(20) : up_to(120) - 1;

    tlf_attention_args a = {sizeof a, ON_ONE_THREAD, .has_scale = 1, .scale = 0x1p-16f};
    a.q = any_e4m3(batch, queries, heads, dim);
    a.k = any_e4m3(outer, rows, kv_heads, dim);
    a.v = latent ? first_columns(a.k, v_dim) : any_e4m3(outer, rows, kv_heads, v_dim);
    a.out = DENSE(dtype, batch, queries, heads, v_dim);
    a.causal = one_in(2);
    if (paged)
        a.block_table = mostly_up_to(DENSE(TLF_I32, batch, up_to(8) - 1), outer);
    if (one_in(2))
        a.kv_lengths = mostly_up_to(DENSE(TLF_I32, batch), 160);

    tlf_attention_args wide = a;
    wide.q = widened(a.q, dtype);
    wide.k = widened(a.k, dtype);
    wide.v = latent ? first_columns(wide.k, v_dim) : widened(a.v, dtype);
    wide.out = DENSE(dtype, batch, queries, heads, v_dim);
    a.q = fp8_q ? a.q : wide.q;
    if (one_in(2)) { /* powers of two that cancel, and so change no bit */
        a.k_scale = scales_of(-4, kv_heads);
        a.scale /= -4;
        a.v_scale = scales_of(8, kv_heads);
        a.has_v_factor = 1;
        a.v_factor = 0.125f;
    }
    SUCCEEDS(tlf_attention(&a));
    SUCCEEDS(tlf_attention(&wide));
    for (int64_t i = 0; i < tlf_elements(&a.out); i++) {
        float x = tlf_load_element(a.out.data, dtype, i),
              y = tlf_load_element(wide.out.data, dtype, i);
        CHECK(x == y || (x != x && y != y)); /* a NaN may have any bits */
    }
    free_tensors();
    return 0;
}
