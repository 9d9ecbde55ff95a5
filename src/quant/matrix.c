#include "quant/matrix.h"

#include <inttypes.h>
#include <math.h>

const char *tlf_format_name(int32_t format) {
    static const char *const names[] = {"NVFP4", "MXFP4", "INT4"};
    return names[format];
}

static tlf_status read_int4_options(const char *name, const tlf_matrix *x, tlf_packed *m) {
    if (x->block && x->block != 32 && x->block != 64 && x->block != 128)
        return TLF_INVALID("%s has block %d; expected 32, 64 or 128, or 0 for a whole row", name,
                           x->block);
    if (x->scale_dtype != TLF_F16 && x->scale_dtype != TLF_BF16)
        return TLF_INVALID("%s has scale_dtype %d; expected TLF_F16 or TLF_BF16", name,
                           x->scale_dtype);
    m->block_bits = x->block ? __builtin_ctz((unsigned)x->block) : TLF_WHOLE_ROW_BITS;
    m->scale_dtype = x->scale_dtype;
    m->has_zeros = x->has_zeros != 0;
    return TLF_OK;
}

/* Begins `m`, with all that needs neither a shape nor a tensor. */
static tlf_status read_format(const char *name, const tlf_matrix *x, tlf_packed *m) {
    if (x->reserved)
        return TLF_INVALID("%s.reserved is %d; expected 0", name, x->reserved);
    if (x->format < TLF_FORMAT_NVFP4 || x->format > TLF_FORMAT_INT4)
        return TLF_INVALID("%s has format %d; expected a tlf_format", name, x->format);
    if (x->layout < TLF_PLAIN || x->layout > TLF_PREPACKED_V2)
        return TLF_INVALID("%s has layout %d; expected a tlf_layout", name, x->layout);
    if (x->format != TLF_FORMAT_NVFP4 && x->layout != TLF_PLAIN && x->layout != TLF_PREPACKED_V2)
        return TLF_INVALID("%s has layout %d; expected TLF_PLAIN or TLF_PREPACKED_V2 for %s", name,
                           x->layout, tlf_format_name(x->format));
    *m = (tlf_packed){.format = x->format,
                      .layout = x->layout,
                      .block_bits = x->format == TLF_FORMAT_MXFP4 ? 5 : 4,
                      .scale_dtype = TLF_U8,
                      .global_scale = 1};
    if (x->format == TLF_FORMAT_INT4)
        TLF_TRY(read_int4_options(name, x, m));
    else if (x->block || x->scale_dtype || x->has_zeros)
        return TLF_INVALID(
            "%s has block %d, scale_dtype %d and has_zeros %d; expected all 0 for %s", name,
            x->block, x->scale_dtype, x->has_zeros, tlf_format_name(x->format));
    int row_bytes = tlf_unit_blocks(m) * (tlf_scale_bytes(m) + m->has_zeros);
    m->unit_bytes = (int32_t)tlf_round_up(TLF_UNIT_CODE_BYTES + TLF_UNIT_ROWS * row_bytes, 16);
    return TLF_OK;
}

static tlf_status read_sides(const char *name, int64_t rows, int64_t k, tlf_packed *m) {
    int multiple = m->format == TLF_FORMAT_MXFP4 ? 32 : 16;
    if (rows < 0)
        return TLF_INVALID("%s has %" PRId64 " rows; expected 0 or more", name, rows);
    if (k < 0 || k % multiple)
        return TLF_INVALID("%s has K = %" PRId64 "; expected a multiple of %d, 0 or more", name, k,
                           multiple);
    if (rows > TLF_MAX_EXTENT || k > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s has %" PRId64 " rows and K = %" PRId64 "; the limit on each is 2^30",
                          name, rows, k);
    m->rows = (int32_t)rows;
    m->k = (int32_t)k;
    return TLF_OK;
}

static int64_t stored_scales(const tlf_packed *m) {
    return (int64_t)tlf_stored_rows(m) * tlf_stored_blocks(m);
}

static int64_t prepacked_bytes(const tlf_packed *m) {
    return tlf_unit_offset(m, 0, m->k + TLF_UNIT_K - 1) + tlf_stored_tops(m);
}

tlf_status tlf_copy_matrix(tlf_matrix_labels labels, const tlf_matrix *given, tlf_matrix_arg *arg) {
    arg->labels = labels;
    return tlf_read_struct(labels.name, given, TLF_SIZE_THROUGH(tlf_matrix, k), &arg->matrix,
                           sizeof arg->matrix);
}

tlf_status tlf_matrix_bytes(const tlf_matrix *matrix, int64_t *data_bytes, int64_t *scale_bytes,
                            int64_t *zero_bytes) {
    tlf_matrix_arg arg;
    tlf_packed m;
    TLF_TRY(tlf_copy_matrix(TLF_MATRIX_LABELS("matrix"), matrix, &arg));
    TLF_TRY(read_format("the matrix", &arg.matrix, &m));
    TLF_TRY(read_sides("the matrix", arg.matrix.rows, arg.matrix.k, &m));
    if (!data_bytes || !scale_bytes || !zero_bytes)
        return TLF_INVALID("%s is NULL", !data_bytes    ? "data_bytes"
                                         : !scale_bytes ? "scale_bytes"
                                                        : "zero_bytes");
    int64_t scales = tlf_prepacked(&m) ? 0 : stored_scales(&m);
    *data_bytes = tlf_prepacked(&m) ? prepacked_bytes(&m) : (int64_t)m.rows * m.k / 2;
    *scale_bytes = scales * tlf_scale_bytes(&m);
    *zero_bytes = m.has_zeros ? scales : 0;
    return TLF_OK;
}

/* Requires [bytes], or [batch, bytes] if `batched`. */
static tlf_status check_bytes(const char *name, const tlf_tensor *t, bool batched, int64_t batch,
                              int64_t bytes) {
    const int64_t shape[] = {batch, bytes};
    return tlf_check_shape(name, t, 1 + batched, shape + !batched,
                           batched ? "[L, bytes]" : "[bytes]");
}

static tlf_status check_absent(const char *name, const tlf_tensor *t, const char *matrix,
                               const char *reason) {
    if (tlf_given(t))
        return TLF_INVALID("%s is given; expected it absent, since %s %s", name, matrix, reason);
    return TLF_OK;
}

static tlf_status read_prepacked(const tlf_matrix_arg *arg, bool batched, tlf_packed *m) {
    const tlf_matrix_labels *labels = &arg->labels;
    const tlf_matrix *x = &arg->matrix;
    TLF_TRY(read_sides(labels->name, x->rows, x->k, m));
    TLF_TRY(check_absent(labels->scales, &x->scales, labels->name, "is prepacked"));
    TLF_TRY(check_absent(labels->zeros, &x->zeros, labels->name, "is prepacked"));
    TLF_TRY(check_bytes(labels->data, &x->data, batched, m->batch, prepacked_bytes(m)));
    return tlf_check_rows_aligned(labels->data, &x->data);
}

/* Scales or zeros, and their strides in bytes. */
static tlf_status read_per_block(const char *name, const tlf_tensor *t, int32_t dtype, bool batched,
                                 const tlf_packed *m, int64_t *batch_stride, int64_t *row_stride) {
    static const char *const meanings[][2] = {{"[rows, K/16]", "[L, rows, K/16]"},
                                              {"[rows, K/32]", "[L, rows, K/32]"},
                                              {"[rows, blocks]", "[L, rows, blocks]"}};
    bool plain = m->layout == TLF_PLAIN;
    int ndim = 1 + plain + batched;
    TLF_TRY(tlf_check_tensor(name, t, TLF_TYPE(dtype), ndim, ndim));
    const int64_t shape[] = {m->batch, m->rows, tlf_row_blocks(m)};
    TLF_TRY(plain ? tlf_check_shape(name, t, ndim, shape + !batched, meanings[m->format][batched])
                  : check_bytes(name, t, batched, m->batch, stored_scales(m)));
    int bytes = tlf_elements(t) ? tlf_dtype_bytes(dtype) : 0; /* an empty view has any strides */
    *batch_stride = m->batch > 1 ? t->strides[0] * bytes : 0;
    *row_stride = plain && m->rows > 1 ? t->strides[batched] * bytes : 0;
    return tlf_check_unit_stride(name, t);
}

static tlf_status read_unpacked(const tlf_matrix_arg *arg, bool batched, tlf_packed *m) {
    const tlf_matrix_labels *labels = &arg->labels;
    const tlf_matrix *x = &arg->matrix;
    int64_t rows = x->data.shape[batched], row_bytes = x->data.shape[batched + 1];
    TLF_TRY(read_sides(labels->name, rows, 2 * tlf_min(row_bytes, INT64_MAX / 32 * 16), m));
    if ((x->rows && x->rows != m->rows) || (x->k && x->k != m->k))
        return TLF_INVALID("%s has rows = %" PRId64 " and k = %" PRId64
                           "; expected 0, or its data's %d and %d",
                           labels->name, x->rows, x->k, m->rows, m->k);
    m->data_row_stride = rows > 1 ? x->data.strides[batched] : 0;
    m->scales = x->scales.data;
    m->zeros = x->zeros.data;
    TLF_TRY(read_per_block(labels->scales, &x->scales, m->scale_dtype, batched, m,
                           &m->scale_batch_stride, &m->scale_row_stride));
    TLF_TRY(m->has_zeros ? read_per_block(labels->zeros, &x->zeros, TLF_U8, batched, m,
                                          &m->zero_batch_stride, &m->zero_row_stride)
                         : check_absent(labels->zeros, &x->zeros, labels->name, "lacks has_zeros"));
    return tlf_check_unit_stride(labels->data, &x->data);
}

tlf_status tlf_read_matrix(tlf_matrix_arg *arg, tlf_packed *m) {
    const tlf_tensor *data = &arg->matrix.data;
    TLF_TRY(read_format(arg->labels.name, &arg->matrix, m));
    int ndim = tlf_prepacked(m) ? 1 : 2;
    TLF_TRY(tlf_check_tensor(arg->labels.data, data, TLF_TYPE(TLF_U8), ndim, ndim + 1));
    bool batched = data->ndim > ndim;
    int64_t batch = batched ? data->shape[0] : 1;
    if (batch > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s has L = %" PRId64 "; the limit is 2^30", arg->labels.name, batch);
    m->data = data->data;
    m->data_batch_stride = batch > 1 ? data->strides[0] : 0;
    m->batch = (int32_t)batch;
    TLF_TRY(tlf_prepacked(m) ? read_prepacked(arg, batched, m) : read_unpacked(arg, batched, m));
    arg->shape = batched ? (tlf_tensor){.dtype = TLF_U8, .ndim = 3, .shape = {batch, m->rows, m->k}}
                         : (tlf_tensor){.dtype = TLF_U8, .ndim = 2, .shape = {m->rows, m->k}};
    return TLF_OK;
}

tlf_status tlf_read_global(const tlf_matrix_arg *arg, int64_t count, tlf_packed *m) {
    const tlf_matrix_labels *labels = &arg->labels;
    m->global_scale = arg->matrix.has_global_scale ? arg->matrix.global_scale : 1;
    if (!isfinite(m->global_scale))
        return TLF_INVALID("%s.global_scale is %g; expected a finite number", labels->name,
                           m->global_scale);
    const tlf_tensor *scales = &arg->matrix.global_scales;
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

tlf_status tlf_read_weights(tlf_matrix_labels labels, const tlf_matrix *given, tlf_matrix_arg *arg,
                            tlf_packed *m) {
    TLF_TRY(tlf_copy_matrix(labels, given, arg));
    TLF_TRY(tlf_read_matrix(arg, m));
    return tlf_read_global(arg, m->batch, m);
}

tlf_status tlf_check_same_format(const tlf_matrix_arg *arg, const tlf_matrix_arg *model) {
    const tlf_matrix *x = &arg->matrix, *y = &model->matrix;
    if (x->format != y->format)
        return TLF_INVALID("%s is %s; expected %s, as %s is", arg->labels.name,
                           tlf_format_name(x->format), tlf_format_name(y->format),
                           model->labels.name);
    if (x->block != y->block || x->scale_dtype != y->scale_dtype || !x->has_zeros != !y->has_zeros)
        return TLF_INVALID(
            "%s has block %d, %s scales and has_zeros %d; expected %s's %d, %s and %d",
            arg->labels.name, x->block, tlf_dtype_name(x->scale_dtype), x->has_zeros,
            model->labels.name, y->block, tlf_dtype_name(y->scale_dtype), y->has_zeros);
    return TLF_OK;
}
