#include "quant/matrix.h"

#include <inttypes.h>
#include <math.h>

enum { SCALE_TILE_ROWS = 128, SCALE_TILE_BLOCKS = 4, BLOCK_CODE_BYTES = TLF_NVFP4_BLOCK / 2 };

int64_t tlf_nvfp4_padded_rows(int32_t layout, int64_t rows) {
    if (layout == TLF_NVFP4_PLAIN)
        return rows;
    return tlf_round_up(rows, layout == TLF_NVFP4_BLOCKED ? SCALE_TILE_ROWS : TLF_UNIT_ROWS);
}

int64_t tlf_nvfp4_padded_blocks(int32_t layout, int64_t k) {
    int64_t blocks = k / TLF_NVFP4_BLOCK;
    if (layout == TLF_NVFP4_PLAIN)
        return blocks;
    return tlf_round_up(blocks, layout == TLF_NVFP4_BLOCKED ? SCALE_TILE_BLOCKS
                                                            : TLF_UNIT_K / TLF_NVFP4_BLOCK);
}

static int64_t stored_blocks(int32_t layout, int64_t rows, int64_t k) {
    return tlf_nvfp4_padded_rows(layout, rows) * tlf_nvfp4_padded_blocks(layout, k);
}

static int64_t prepacked_bytes(int64_t rows, int64_t k) {
    return stored_blocks(TLF_NVFP4_PREPACKED_V1, rows, k) * (BLOCK_CODE_BYTES + 1);
}

static tlf_status check_layout(const char *name, int32_t layout) {
    if (layout < TLF_NVFP4_PLAIN || layout > TLF_NVFP4_PREPACKED_V1)
        return TLF_INVALID("%s has layout %d; expected a tlf_nvfp4_layout", name, layout);
    return TLF_OK;
}

static tlf_status check_sides(const char *name, int64_t rows, int64_t k) {
    if (rows < 0)
        return TLF_INVALID("%s has %" PRId64 " rows; expected 0 or more", name, rows);
    if (k < 0 || k % TLF_NVFP4_BLOCK)
        return TLF_INVALID("%s has K = %" PRId64 "; expected a multiple of 16, 0 or more", name, k);
    if (rows > TLF_MAX_EXTENT || k > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s has %" PRId64 " rows and K = %" PRId64 "; the limit on each is 2^30",
                          name, rows, k);
    return TLF_OK;
}

tlf_status tlf_nvfp4_bytes(tlf_nvfp4_layout layout, int64_t rows, int64_t k, int64_t *data_bytes,
                           int64_t *scale_bytes) {
    TLF_TRY(check_layout("the matrix", (int32_t)layout));
    TLF_TRY(check_sides("the matrix", rows, k));
    if (!data_bytes || !scale_bytes)
        return TLF_INVALID("%s is NULL", data_bytes ? "scale_bytes" : "data_bytes");
    bool prepacked = layout == TLF_NVFP4_PREPACKED_V1;
    *data_bytes = prepacked ? prepacked_bytes(rows, k) : rows * k / 2;
    *scale_bytes = prepacked ? 0 : stored_blocks((int32_t)layout, rows, k);
    return TLF_OK;
}

/* Requires [bytes], or [batch, bytes] if `batched`. */
static tlf_status check_bytes(const char *name, const tlf_tensor *t, bool batched, int64_t batch,
                              int64_t bytes) {
    const int64_t shape[] = {batch, bytes};
    return tlf_check_shape(name, t, 1 + batched, shape + !batched,
                           batched ? "[L, bytes]" : "[bytes]");
}

static tlf_status read_prepacked(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                                 tlf_nvfp4_matrix *m) {
    TLF_TRY(check_sides(labels->name, x->rows, x->k));
    m->rows = (int32_t)x->rows;
    m->k = (int32_t)x->k;
    if (tlf_present(&x->scales) || x->scales.data)
        return TLF_INVALID("%s is given; expected it absent, since %s is prepacked", labels->scales,
                           labels->name);
    TLF_TRY(check_bytes(labels->data, &x->data, tlf_nvfp4_batched(x), m->batch,
                        prepacked_bytes(m->rows, m->k)));
    return tlf_check_rows_aligned(labels->data, &x->data);
}

static tlf_status read_scales(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                              tlf_nvfp4_matrix *m) {
    bool batched = tlf_nvfp4_batched(x), plain = x->layout == TLF_NVFP4_PLAIN;
    int ndim = 1 + plain + batched;
    TLF_TRY(tlf_check_tensor(labels->scales, &x->scales, TLF_TYPE(TLF_U8), ndim, ndim));
    const int64_t shape[] = {m->batch, m->rows, m->k / TLF_NVFP4_BLOCK};
    TLF_TRY(plain ? tlf_check_shape(labels->scales, &x->scales, ndim, shape + !batched,
                                    batched ? "[L, rows, K/16]" : "[rows, K/16]")
                  : check_bytes(labels->scales, &x->scales, batched, m->batch,
                                stored_blocks(x->layout, m->rows, m->k)));
    m->scales = x->scales.data;
    m->scale_batch_stride = m->batch > 1 ? x->scales.strides[0] : 0;
    m->scale_row_stride = plain && m->rows > 1 ? x->scales.strides[batched] : 0;
    return tlf_check_unit_stride(labels->scales, &x->scales);
}

static tlf_status read_unpacked(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                                tlf_nvfp4_matrix *m) {
    int row_dim = x->data.ndim - 2;
    int64_t rows = x->data.shape[row_dim], row_bytes = x->data.shape[row_dim + 1];
    TLF_TRY(check_sides(labels->name, rows, 2 * tlf_min(row_bytes, INT64_MAX / 16 * 8)));
    m->rows = (int32_t)rows;
    m->k = (int32_t)(2 * row_bytes);
    m->data_row_stride = rows > 1 ? x->data.strides[row_dim] : 0;
    TLF_TRY(read_scales(labels, x, m));
    return tlf_check_unit_stride(labels->data, &x->data);
}

tlf_status tlf_nvfp4_read_matrix(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x,
                                 tlf_nvfp4_matrix *m) {
    if (x->reserved)
        return TLF_INVALID("%s.reserved is %d; expected 0", labels->name, x->reserved);
    TLF_TRY(check_layout(labels->name, x->layout));
    bool prepacked = x->layout == TLF_NVFP4_PREPACKED_V1;
    TLF_TRY(
        tlf_check_tensor(labels->data, &x->data, TLF_TYPE(TLF_U8), 2 - prepacked, 3 - prepacked));
    int64_t batch = tlf_nvfp4_batched(x) ? x->data.shape[0] : 1;
    if (batch > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s has L = %" PRId64 "; the limit is 2^30", labels->name, batch);
    *m = (tlf_nvfp4_matrix){.data = x->data.data,
                            .data_batch_stride = batch > 1 ? x->data.strides[0] : 0,
                            .batch = (int32_t)batch,
                            .layout = x->layout,
                            .global_scale = 1};
    return prepacked ? read_prepacked(labels, x, m) : read_unpacked(labels, x, m);
}

tlf_status tlf_nvfp4_read_global(const tlf_nvfp4_labels *labels, const tlf_nvfp4 *x, int64_t count,
                                 tlf_nvfp4_matrix *m) {
    m->global_scale = x->has_global_scale ? x->global_scale : 1;
    if (!isfinite(m->global_scale))
        return TLF_INVALID("%s.global_scale is %g; expected a finite number", labels->name,
                           m->global_scale);
    const tlf_tensor *scales = &x->global_scales;
    TLF_TRY(tlf_check_optional(labels->global_scales, scales, TLF_TYPE(TLF_F32), 1, 1));
    if (!tlf_present(scales))
        return TLF_OK;
    if (scales->shape[0] != 1)
        TLF_TRY(tlf_check_shape(labels->global_scales, scales, 1, &count,
                                "[1], or one per matrix or group"));
    m->global_scales = scales->data;
    m->global_stride = scales->shape[0] > 1 ? scales->strides[0] : 0;
    return TLF_OK;
}

tlf_tensor tlf_nvfp4_shape_of(const tlf_nvfp4 *x, const tlf_nvfp4_matrix *m) {
    if (tlf_nvfp4_batched(x))
        return (tlf_tensor){.dtype = TLF_U8, .ndim = 3, .shape = {m->batch, m->rows, m->k}};
    return (tlf_tensor){.dtype = TLF_U8, .ndim = 2, .shape = {m->rows, m->k}};
}
