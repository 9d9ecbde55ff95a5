/* tlf_add_rms_norm and tlf_kv_append with any options. On the CPU they get any bytes, slots and
 * positions, and a call must give what its tokens give one at a time. For a made-up GPU they get
 * any sizes, and a launch must have room for all the work. */
#include "layer/append.h"
#include "planning.h"
#include "tensors.h"

static bool on_gpu;

#define NEW(...) (on_gpu ? TENSOR(__VA_ARGS__) : DENSE(__VA_ARGS__))

/* For a GPU, a product of these may pass a limit. */
static int64_t draw_size(int64_t on_cpu, int bits_on_gpu) {
    return up_to(on_gpu ? (int64_t)1 << bits_on_gpu : on_cpu);
}

static tlf_tensor maybe(tlf_tensor t) {
    return one_in(2) ? t : (tlf_tensor){0};
}

static tlf_tensor indices(int64_t count, int64_t high) {
    tlf_tensor t = NEW(between(TLF_I32, TLF_I64), count);
    return on_gpu ? t : mostly_up_to(t, high);
}

static int64_t index_at(const tlf_tensor *t, int64_t i) {
    return t->dtype == TLF_I64 ? ((int64_t *)t->data)[i] : ((int32_t *)t->data)[i];
}

static tlf_tensor copy_of(tlf_tensor t) {
    if (tlf_present(&t))
        t.data = memcpy(dense(t.dtype, t.ndim, t.shape).data, t.data, bytes_of(&t));
    return t;
}

static bool same(const tlf_tensor *a, const tlf_tensor *b) {
    return !tlf_present(a) || !memcmp(a->data, b->data, bytes_of(a));
}

/* Entry i of the first dimension, or with a cache, slot i. */
static void narrow(tlf_tensor *t, int64_t i) {
    int dim = t->ndim == 4;
    if (!tlf_present(t))
        return;
    t->data = (char *)t->data + i * t->strides[dim] * tlf_dtype_bytes(t->dtype);
    t->shape[0] = t->shape[dim] = 1;
}

static call draw_norm(void) {
    call c = blank_call(NORM);
    tlf_add_rms_norm_args *a = &c.norm;
    tlf_dtype dtype = between(TLF_F16, TLF_BF16);
    int64_t rows = draw_size(6, 31) - 1, width = 8 * draw_size(80, 13);
    a->x = NEW(dtype, rows, width);
    a->residual = maybe(NEW(dtype, rows, width));
    a->sum = maybe(NEW(dtype, rows, width));
    a->weight = NEW(between(TLF_F16, TLF_F32), width);
    if (width % 16 == 0)
        a->out_scale = maybe(NEW(TLF_F32, rows));
    a->out = NEW(tlf_present(&a->out_scale) ? TLF_E4M3 : dtype, rows, width);
    a->eps = one_in(2) ? 0 : 1e-5f;
    a->weight_offset = one_in(2);
    return c;
}

/* A row alone is worked in place, where it can be. */
static void check_norm(tlf_add_rms_norm_args whole) {
    tlf_add_rms_norm_args rows = whole;
    if (one_in(2))
        rows.x = modest(rows.x), rows.residual = modest(rows.residual);
    SUCCEEDS(tlf_add_rms_norm(&whole));
    rows.out = tlf_present(&whole.out_scale) ? dense(TLF_E4M3, 2, whole.out.shape) : rows.x;
    if (tlf_present(&whole.sum))
        rows.sum = tlf_present(&rows.residual) ? rows.residual : copy_of(rows.x);
    if (tlf_present(&whole.out_scale))
        rows.out_scale = DENSE(TLF_F32, whole.x.shape[0]);
    for (int64_t row = 0; row < whole.x.shape[0]; row++) {
        tlf_add_rms_norm_args a = rows;
        tlf_tensor *parts[] = {&a.x, &a.residual, &a.sum, &a.out, &a.out_scale};
        for (int i = 0; i < TLF_COUNT(parts); i++)
            narrow(parts[i], row);
        SUCCEEDS(tlf_add_rms_norm(&a));
    }
    CHECK(same(&whole.out, &rows.out) && same(&whole.sum, &rows.sum));
    CHECK(same(&whole.out_scale, &rows.out_scale));
}

static void draw_cache(const tlf_tensor *from, int64_t pages, int64_t page_size, tlf_tensor *cache,
                       tlf_tensor *scale) {
    bool e4m3 = from->shape[2] % 16 == 0 && one_in(2);
    *cache = NEW(e4m3 ? TLF_E4M3 : from->dtype, pages, page_size, from->shape[1], from->shape[2]);
    if (e4m3)
        *scale = maybe(NEW(TLF_F32, one_in(2) ? 1 : from->shape[1]));
}

static call draw_append(void) {
    call c = blank_call(APPEND);
    tlf_kv_append_args *a = &c.append;
    tlf_dtype dtype = between(TLF_F16, TLF_BF16);
    int64_t tokens = draw_size(7, 27) - 1, kv_heads = draw_size(3, 6), dim = 8 * draw_size(12, 10);
    int64_t pages = draw_size(5, 20) - 1, page_size = draw_size(6, 12) - 1;
    a->k = NEW(dtype, tokens, kv_heads, dim);
    a->slots = indices(tokens, pages * page_size);
    draw_cache(&a->k, pages, page_size, &a->k_cache, &a->k_scale);
    if (one_in(2)) {
        a->v = NEW(dtype, tokens, kv_heads, 8 * draw_size(12, 10));
        draw_cache(&a->v, pages, page_size, &a->v_cache, &a->v_scale);
    }
    if (one_in(2)) {
        a->q = NEW(dtype, tokens, draw_size(5, 8) - 1, dim);
        a->q_out = NEW(dtype, tokens, a->q.shape[1], dim);
        a->q_norm = maybe(NEW(between(TLF_F16, TLF_F32), dim));
    }
    a->k_norm = maybe(NEW(between(TLF_F16, TLF_F32), dim));
    if (dim >= 16 && one_in(2)) {
        int64_t pairs = 8 * between(1, dim / 16), rows = one_in(2) ? tokens : draw_size(9, 31);
        a->cos = NEW(between(TLF_F16, TLF_F32), rows, pairs);
        a->sin = NEW(a->cos.dtype, rows, pairs);
        if (rows != tokens || one_in(2))
            a->positions = indices(tokens, rows);
        a->interleaved = one_in(2);
        a->rotary_start = 16 * (int32_t)between(0, (dim - 2 * pairs) / 16);
    }
    return c;
}

/* A token alone is given only its own slot and its own angles, and turns q in place. */
static void check_append(tlf_kv_append_args whole) {
    tlf_kv_append_args tokens = whole;
    tokens.k_cache = copy_of(whole.k_cache);
    tokens.v_cache = copy_of(whole.v_cache);
    tokens.q_out = whole.q;
    tokens.positions = (tlf_tensor){0};
    SUCCEEDS(tlf_kv_append(&whole));
    for (int64_t token = 0; token < whole.k.shape[0]; token++) {
        tlf_kv_append_args a = tokens;
        int64_t slot = index_at(&whole.slots, token), position = token, zero = 0;
        if (tlf_present(&whole.positions))
            position = tlf_clamp(index_at(&whole.positions, token), 0, whole.cos.shape[0] - 1);
        tlf_tensor *parts[] = {&a.k, &a.v, &a.q, &a.q_out, &a.cos, &a.sin};
        for (int i = 0; i < TLF_COUNT(parts); i++)
            narrow(parts[i], i < 4 ? token : position);
        a.slots = tlf_contiguous(&zero, TLF_I64, 1, (int64_t[]){1});
        if (slot >= 0 && slot < a.k_cache.shape[0] * a.k_cache.shape[1])
            narrow(&a.k_cache, slot), narrow(&a.v_cache, slot);
        else
            a.k_cache.shape[0] = a.v_cache.shape[0] = 0;
        SUCCEEDS(tlf_kv_append(&a));
    }
    CHECK(same(&whole.k_cache, &tokens.k_cache) && same(&whole.v_cache, &tokens.v_cache));
    CHECK(same(&whole.q_out, &tokens.q_out));
}

static int lane_bits;

static void read_lanes(const tlf_kernel *kernel, const void *params) {
    if (!strcmp(kernel->name, "kv_append"))
        lane_bits = ((const tlf_append_params *)params)->lane_bits;
}

static void check_launch(const call *c) {
    const tlf_kv_append_args *a = &c->append;
    watcher = read_lanes;
    tlf_status status = submit(c);
    int64_t work = c->entry == NORM
                       ? c->norm.x.shape[0]
                       : a->k.shape[0] * (a->q.shape[1] + a->k.shape[1] + a->v.shape[1]);
    CHECK(recorded.count == (status == TLF_OK && work));
    if (status != TLF_OK)
        CHECK(strstr(tlf_last_error(), "the limit is") || strstr(tlf_last_error(), "overflow"));
    tlf_grid grid = recorded.launches[0].grid;
    if (recorded.count && c->entry == NORM)
        CHECK(grid.blocks == work);
    else if (recorded.count)
        CHECK(grid.blocks == tlf_ceil_div(work << lane_bits, grid.threads));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    begin_tensors(data, bytes);
    on_gpu = one_in(3);
    start_on(on_gpu ? TLF_CUDA : TLF_CPU);
    make_up_gpu();
    recorded.count = 0;
    call c = one_in(3) ? draw_norm() : draw_append();
    c.exec.threads = 1;
    if (on_gpu)
        check_launch(&c);
    else if (c.entry == NORM)
        check_norm(c.norm);
    else
        check_append(c.append);
    free_tensors();
    return 0;
}
