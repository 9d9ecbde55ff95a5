#include "support/problems.h"

#include "support/matrices.h"

enum { MAX_BLOCKS = 1 << 14, PATTERNS = 32 };

call attention_call(tlf_dtype dtype, int64_t batch, int64_t queries, int64_t keys, int64_t heads,
                    int64_t kv_heads, int64_t dim) {
    call c = blank_call(ATTENTION);
    c.attention.q = TENSOR(dtype, batch, queries, heads, dim);
    c.attention.k = TENSOR(dtype, batch, keys, kv_heads, dim);
    c.attention.v = TENSOR(dtype, batch, keys, kv_heads, dim);
    c.attention.out = TENSOR(dtype, batch, queries, heads, dim);
    c.attention.lse = TENSOR(TLF_F32, batch, heads, queries);
    return c;
}

call merge_call(int parts, int64_t batch, int64_t queries, int64_t heads, int64_t dim) {
    static tlf_tensor outs[TLF_MAX_MERGE_PARTS], lses[TLF_MAX_MERGE_PARTS];
    for (int i = 0; i < parts; i++) {
        outs[i] = TENSOR(TLF_F16, batch, queries, heads, dim);
        lses[i] = TENSOR(TLF_F32, batch, heads, queries);
    }
    call c = blank_call(MERGE);
    c.merge.parts = parts;
    c.merge.outs = outs;
    c.merge.lses = lses;
    c.merge.out = padded(outs[0], 0);
    c.merge.lse = padded(lses[0], 0);
    return c;
}

call norm_call(int64_t rows, int64_t width) {
    call c = blank_call(NORM);
    c.norm.x = TENSOR(TLF_F16, rows, width);
    c.norm.residual = padded(c.norm.x, 0);
    c.norm.sum = padded(c.norm.x, 0);
    c.norm.out = padded(c.norm.x, 0);
    c.norm.weight = TENSOR(TLF_F16, width);
    c.norm.eps = 1e-5f;
    return c;
}

call append_call(int64_t tokens, int64_t heads, int64_t dim) {
    call c = blank_call(APPEND);
    c.append.k = TENSOR(TLF_F16, tokens, heads, dim);
    c.append.v = padded(c.append.k, 0);
    c.append.k_cache = TENSOR(TLF_F16, 2, 4, heads, dim);
    c.append.v_cache = padded(c.append.k_cache, 0);
    c.append.slots = TENSOR(TLF_I32, tokens);
    c.append.q = TENSOR(TLF_F16, tokens, 2 * heads, dim);
    c.append.q_out = padded(c.append.q, 0);
    c.append.k_norm = TENSOR(TLF_F32, dim);
    c.append.eps = 1e-5f;
    return c;
}

static tlf_tensor batch_of(tlf_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
    return batch ? TENSOR(dtype, batch, rows, columns) : TENSOR(dtype, rows, columns);
}

static tlf_tensor bytes_of(int64_t batch, int64_t bytes) {
    return batch ? TENSOR(TLF_U8, batch, bytes) : TENSOR(TLF_U8, bytes);
}

tlf_nvfp4 nvfp4_matrix(tlf_nvfp4_layout layout, int64_t batch, int64_t rows, int64_t k) {
    int64_t data = 0, scales = 0;
    SUCCEEDS(tlf_nvfp4_bytes(layout, rows, k, &data, &scales));
    if (layout == TLF_NVFP4_PREPACKED_V1)
        return (tlf_nvfp4){.data = bytes_of(batch, data), .layout = layout, .rows = rows, .k = k};
    return (tlf_nvfp4){.data = batch_of(TLF_U8, batch, rows, k / 2),
                       .scales = layout == TLF_NVFP4_PLAIN ? batch_of(TLF_U8, batch, rows, k / 16)
                                                           : bytes_of(batch, scales),
                       .layout = (int32_t)layout};
}

call gemm_call(tlf_dtype dtype, tlf_nvfp4_layout layout, int64_t m, int64_t n, int64_t k) {
    call c = blank_call(GEMM);
    c.gemm.a = TENSOR(dtype, m, k);
    c.gemm.b = nvfp4_matrix(layout, 0, n, k);
    c.gemm.out = TENSOR(dtype, m, n);
    return c;
}

static call conversion_call(entry entry, int64_t batch, int64_t rows, int64_t k) {
    call c = blank_call(entry);
    tlf_tensor dense = batch_of(TLF_F32, batch, rows, k);
    tlf_nvfp4 plain = nvfp4_matrix(TLF_NVFP4_PLAIN, batch, rows, k);
    if (entry == QUANTIZE) {
        c.quantize.x = dense;
        c.quantize.out = plain;
        c.quantize.out.global_scales = TENSOR(TLF_F32, tlf_max(batch, 1));
        c.quantize.find_global_scale = 1;
    } else if (entry == DEQUANTIZE) {
        c.dequantize.x = plain;
        c.dequantize.out = dense;
    } else {
        c.repack.x = plain;
        c.repack.out = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, batch, rows, k);
    }
    return c;
}

call create_call(tlf_dtype dtype, int64_t rows, int64_t cols, int64_t height, int64_t width,
                 int percent) {
    static int32_t indices[PATTERNS][2][MAX_BLOCKS + 1];
    static int next;
    int32_t *offsets = indices[next][0], *columns = indices[next][1];
    next = (next + 1) % PATTERNS;
    int64_t block_rows = tlf_ceil_div(rows, height), block_cols = tlf_ceil_div(cols, width);
    CHECK(block_rows * block_cols <= MAX_BLOCKS);
    int32_t blocks = offsets[0] = 0;
    for (int row = 0; row < block_rows; row++) {
        for (int column = 0; column < block_cols; column++)
            if (!blocks || between(1, 100) <= percent)
                columns[blocks++] = column;
        offsets[row + 1] = blocks;
    }
    call c = blank_call(BSR_CREATE);
    c.create.rows = rows;
    c.create.cols = cols;
    c.create.row_offsets = tlf_contiguous(offsets, TLF_I32, 1, (int64_t[]){block_rows + 1});
    c.create.col_indices = tlf_contiguous(columns, TLF_I32, 1, (int64_t[]){blocks});
    c.create.values = TENSOR(dtype, blocks, height, width);
    return c;
}

call matmul_call(const tlf_bsr *plan, int64_t n) {
    tlf_bsr_info info = {.struct_size = sizeof info};
    SUCCEEDS(tlf_bsr_describe(plan, &info));
    call c = blank_call(BSR_MATMUL);
    c.matmul.a = plan;
    c.matmul.b = TENSOR((tlf_dtype)info.dtype, info.cols, n);
    c.matmul.out = TENSOR((tlf_dtype)info.dtype, info.rows, n);
    return c;
}

static call sample_bsr(entry entry) {
    call create = create_call(TLF_F16, 40, 64, 16, 16, 100);
    if (entry == BSR_CREATE)
        return create;
    SUCCEEDS(submit(&create));
    if (entry == BSR_MATMUL) {
        call c = matmul_call(last_plan(), 8);
        c.matmul.b = padded(c.matmul.b, 1);
        return c;
    }
    call c = blank_call(BSR_UPDATE);
    c.update.plan = last_plan();
    c.update.values = create.create.values;
    return c;
}

call sample_call(entry entry) {
    note("%s", name_of(entry));
    switch (entry) {
    case ATTENTION: /* One query over very many keys is split among the whole GPU. */
        return current_exec().backend == TLF_CPU ? attention_call(TLF_F16, 2, 3, 5, 4, 2, 16)
                                                 : attention_call(TLF_F16, 1, 1, 1 << 20, 2, 1, 64);
    case MERGE:
        return merge_call(2, 2, 3, 4, 16);
    case NORM:
        return norm_call(3, 32);
    case APPEND:
        return append_call(3, 2, 32);
    case GEMM:
        return gemm_call(TLF_F16, TLF_NVFP4_PLAIN, 3, 5, 32);
    case QUANTIZE:
    case DEQUANTIZE:
    case REPACK:
        return conversion_call(entry, 0, 5, 32);
    default:
        return entry < ENTRIES ? sample_bsr(entry) : sample_in_format(entry, MXFP4_FORMAT);
    }
}

/* Now and then 0. */
static int64_t random_size(int64_t high) {
    return ONE_IN(40) ? 0 : up_to(high);
}

static tlf_tensor random_rows(tlf_tensor t, int element_bytes) {
    if (ONE_IN(8))
        return shifted(t, element_bytes);
    return ONE_IN(4) ? padded(t, ONE_OF(1, 16)) : t;
}

static void add_options(tlf_attention_args *a) {
    int64_t batch = a->q.shape[0], queries = a->q.shape[1], heads = a->q.shape[2];
    int64_t keys = a->k.shape[1], kv_heads = a->k.shape[2], dim = a->q.shape[3];
    tlf_dtype dtype = (tlf_dtype)a->q.dtype;
    a->has_window = ONE_IN(4);
    a->window_left = between(-1, 500);
    a->window_right = between(-1, 500);
    a->softcap = ONE_IN(4) ? 30 : 0;
    if (ONE_IN(4))
        a->sinks = TENSOR(TLF_F32, heads);
    if (ONE_IN(4))
        a->mask = TENSOR(TLF_BOOL, batch, 1, 1, 1);
    if (ONE_IN(6)) {
        a->key_block_indices = TENSOR(TLF_I32, 1, 1, 1, up_to(8));
        a->key_block_counts = TENSOR(TLF_I32, 1, 1, 1);
        a->query_block = ONE_OF(64, 128);
        a->key_block = ONE_OF(64, 128);
    }
    if (ONE_IN(3))
        a->kv_lengths = TENSOR(TLF_I32, batch);
    if (ONE_IN(3)) {
        a->cu_seqlens_q = TENSOR(TLF_I32, batch + 1);
        a->q = TENSOR(dtype, batch * queries, heads, dim);
        a->out = padded(a->q, 0);
        a->lse = TENSOR(TLF_F32, heads, batch * queries);
        a->max_seqlen_q = ONE_IN(2) ? queries : 0;
    }
    if (ONE_IN(3)) {
        int64_t page = ONE_OF(1, 7, 16, 48, 64, 256, 1024), pages = tlf_ceil_div(keys, page);
        a->block_table = TENSOR(TLF_I32, batch, pages);
        a->k = TENSOR(dtype, batch * pages, page, kv_heads, dim);
    } else if (ONE_IN(3)) {
        a->cu_seqlens_k = TENSOR(TLF_I32, batch + 1);
        a->k = TENSOR(dtype, batch * keys, kv_heads, dim);
        a->max_seqlen_k = keys;
    }
    a->v = padded(a->k, ONE_OF(0, 8));
}

static tlf_tensor with_head(tlf_tensor t, tlf_dtype dtype, int64_t dim) {
    t.shape[t.ndim - 1] = dim;
    return tensor_of(dtype, t.ndim, t.shape);
}

static int64_t random_dim(int64_t unit) {
    return ONE_IN(2) ? ONE_OF(64, 64, 128, 128, 192, 256, 512)
                     : unit * between(1, ONE_OF(256, 256, 512) / unit);
}

/* Changes the types and the head dims. An e4m3 q stays only where it is not refused by name. */
static void vary_heads(tlf_attention_args *a) {
    bool e4m3 = ONE_IN(2), latent = ONE_IN(5);
    tlf_dtype dtype = (tlf_dtype)a->q.dtype, cache = e4m3 ? TLF_E4M3 : dtype;
    int64_t unit = e4m3 ? 16 : 8, dim = latent && ONE_IN(2) ? 576 : random_dim(unit);
    int64_t v_dim = ONE_IN(2) ? tlf_min(dim, 512) : ONE_IN(2) ? 128 : random_dim(unit);
    v_dim = latent ? tlf_min(v_dim, dim) : v_dim;
    a->k = with_head(a->k, cache, dim);
    a->v = latent ? a->k : with_head(a->k, cache, v_dim);
    a->v.shape[a->v.ndim - 1] = v_dim;
    a->out = with_head(a->q, dtype, v_dim);
    a->q = with_head(a->q, ONE_IN(2) ? cache : dtype, dim);
    if (e4m3 && ONE_IN(2)) {
        a->k_scale = TENSOR(TLF_F32, 1);
        a->v_scale = TENSOR(TLF_F32, a->k.shape[a->k.ndim - 2]);
    }
    tlf_call_info info = {.struct_size = sizeof info};
    if (tlf_attention_query(a, &info) == TLF_UNSUPPORTED && strstr(tlf_last_error(), "q is e4m3"))
        a->q = with_head(a->q, dtype, dim);
}

void vary_attention(tlf_attention_args *a) {
    a->causal = ONE_IN(2);
    a->top_left = ONE_IN(4);
    if (ONE_IN(2))
        add_options(a);
    if (ONE_IN(2))
        vary_heads(a);
}

call random_attention(tlf_dtype dtype) {
    int64_t batch = random_size(64), queries = random_size(1 << 14), keys = random_size(1 << 18);
    int64_t kv_heads = up_to(16), heads = kv_heads * ONE_OF(1, 1, 2, 4, 7, 8, 71);
    int64_t dim = ONE_IN(2) ? ONE_OF(64, 128, 256) : 8 * between(1, 32);
    call c = attention_call(dtype, batch, queries, keys, heads, kv_heads, dim);
    vary_attention(&c.attention);
    const tlf_tensor *q = &c.attention.q, *v = &c.attention.v;
    note("attention: batch %ld, %ld x %ld, heads %ld / %ld, dims %ld and %ld, types %d and %d",
         batch, queries, keys, heads, kv_heads, q->shape[q->ndim - 1], v->shape[v->ndim - 1],
         q->dtype, v->dtype);
    return c;
}

call random_gemm(tlf_dtype dtype) {
    int64_t m = random_size(1 << 15), n = random_size(1 << 16), k = 16 * random_size(1 << 11);
    int64_t batch = ONE_IN(2) ? 0 : up_to(256);
    bool grouped = batch && ONE_IN(2);
    int64_t out_batch = grouped ? 0 : batch, a_batch = ONE_IN(4) ? 0 : out_batch;
    tlf_nvfp4_layout layout = (tlf_nvfp4_layout)ONE_OF(0, 1, 2, 2);
    note("gemm: %ld x %ld x %ld, L %ld, grouped %d, layout %d", m, n, k, batch, grouped, layout);
    call c = blank_call(GEMM);
    if (dtype == TLF_F16 && ONE_IN(4))
        c.gemm.a_nvfp4 = nvfp4_matrix((tlf_nvfp4_layout)between(0, 2), a_batch, m, k);
    else
        c.gemm.a = random_rows(batch_of(dtype, a_batch, m, k), 2);
    c.gemm.b = nvfp4_matrix(layout, batch, n, k);
    if (layout != TLF_NVFP4_PREPACKED_V1)
        c.gemm.b.data = random_rows(c.gemm.b.data, 1);
    if (ONE_IN(2))
        c.gemm.b2 = nvfp4_matrix(layout, batch, n, k);
    else if (ONE_IN(2))
        c.gemm.bias = TENSOR(TLF_F32, n);
    if (grouped)
        c.gemm.ends = TENSOR(TLF_I32, batch);
    c.gemm.out = random_rows(batch_of(ONE_IN(4) ? TLF_F32 : dtype, out_batch, m, n), 4);
    return c;
}

call random_create(tlf_dtype dtype) {
    int64_t height = ONE_OF(1, 5, 16, 32, 48, 64, 128, 256);
    int64_t width = ONE_IN(2) ? height : ONE_OF(1, 8, 16, 24, 32, 64, 128);
    int64_t rows = height * up_to(48) - (ONE_IN(3) ? between(0, height) : 0);
    int64_t cols = width * up_to(48) - (ONE_IN(3) ? between(0, width) : 0);
    note("bsr: %ld x %ld in blocks of %ld x %ld", rows, cols, height, width);
    call c = create_call(dtype, rows, cols, height, width, ONE_OF(0, 5, 25, 100));
    c.create.no_merge = ONE_IN(3);
    c.create.typical_n = ONE_IN(3) ? (int32_t)up_to(4096) : 0;
    return c;
}

tlf_tensor random_order(tlf_dtype dtype, int64_t rows, int64_t columns) {
    if (!ONE_IN(3))
        return random_rows(TENSOR(dtype, rows, columns), 4);
    tlf_tensor t = random_rows(TENSOR(dtype, columns, rows), 4);
    return (tlf_tensor){t.data, t.dtype, 2, {rows, columns}, {1, t.strides[0]}};
}

call random_matmul(const tlf_bsr *plan) {
    int64_t n = random_size(1 << 17);
    call c = matmul_call(plan, n);
    tlf_dtype dtype = (tlf_dtype)c.matmul.b.dtype;
    c.matmul.b = random_order(dtype, c.matmul.b.shape[0], n);
    c.matmul.out = random_order(ONE_IN(4) ? TLF_F32 : dtype, c.matmul.out.shape[0], n);
    return c;
}

call random_conversion(void) {
    entry entry = (enum entry)ONE_OF(MERGE, QUANTIZE, DEQUANTIZE, REPACK, NORM, APPEND);
    int64_t batch = random_size(1 << 10), rows = random_size(1 << 17), blocks = up_to(1 << 10);
    note("%s: %ld x %ld x %ld", name_of(entry), batch, rows, blocks);
    if (entry == NORM)
        return norm_call(rows, 8 * up_to(4096));
    if (entry == APPEND)
        return append_call(rows, up_to(64), 8 * up_to(128));
    if (entry == MERGE)
        return merge_call((int)up_to(TLF_MAX_MERGE_PARTS), batch, rows, up_to(64), 8 * up_to(32));
    return conversion_call(entry, batch, rows, 16 * blocks);
}
