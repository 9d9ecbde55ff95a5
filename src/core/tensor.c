#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>

/* No address space is larger, and TMA strides must stay below 2^40 bytes. */
#define MAX_SPAN_BYTES ((int64_t)1 << 47)
#define MAX_TMA_STRIDE_BYTES ((int64_t)1 << 40)

static const char *const type_names[] = {
#define X(type, name, bytes) [type] = (name),
    TLF_DTYPES(X)
#undef X
};

static bool known_dtype(int32_t dtype) {
    return dtype >= 0 && dtype < TLF_COUNT(type_names);
}

const char *tlf_dtype_name(int32_t dtype) {
    return known_dtype(dtype) ? type_names[dtype] : "of an unknown type";
}

tlf_tensor tlf_contiguous(const void *data, tlf_dtype dtype, int ndim, const int64_t *shape) {
    /* A bad ndim or shape stays in the view, for the call that takes it to refuse by name. */
    tlf_tensor t = {.data = (void *)data, .dtype = (int32_t)dtype, .ndim = ndim};
    uint64_t stride = 1;
    for (int i = ndim <= TLF_MAX_DIMS ? ndim - 1 : -1; i >= 0; i--) {
        t.shape[i] = shape ? shape[i] : -1;
        t.strides[i] = (int64_t)stride;
        stride *= (uint64_t)tlf_max(t.shape[i], 1);
    }
    return t;
}

tlf_text tlf_list_text(const int64_t *values, int count) {
    tlf_text out = {"["};
    int used = 1;
    for (int i = 0; i < count; i++)
        used += snprintf(out.chars + used, sizeof out.chars - (size_t)used, "%s%" PRId64,
                         i ? ", " : "", values[i]);
    out.chars[used] = ']';
    return out;
}

static tlf_text types_text(unsigned types) {
    tlf_text out = {""};
    int used = 0;
    for (int dtype = 0; dtype < TLF_COUNT(type_names); dtype++)
        if (types & TLF_TYPE(dtype))
            used += snprintf(out.chars + used, sizeof out.chars - (size_t)used, "%s%s",
                             used ? " or " : "", type_names[dtype]);
    return out;
}

int64_t tlf_elements(const tlf_tensor *t) {
    int64_t count = tlf_present(t);
    for (int i = 0; count && i < t->ndim; i++)
        count *= t->shape[i];
    return count;
}

/* -1 past MAX_SPAN_BYTES, which a checked view never is. */
int64_t tlf_span_bytes(const tlf_tensor *t) {
    if (!tlf_elements(t))
        return 0;
    int64_t last = 0;
    for (int i = 0; i < t->ndim; i++) {
        int64_t reach = 0;
        if (__builtin_mul_overflow(t->shape[i] - 1, t->strides[i], &reach) ||
            reach > MAX_SPAN_BYTES)
            return -1;
        last += reach;
    }
    int64_t bytes = (last + 1) * tlf_dtype_bytes(t->dtype);
    return bytes > MAX_SPAN_BYTES ? -1 : bytes;
}

static tlf_status check_sizes(const char *name, const tlf_tensor *t) {
    int64_t count = 1;
    for (int i = 0; i < t->ndim; i++) {
        if (t->shape[i] < 0)
            return TLF_INVALID("%s.shape[%d] is %" PRId64 "; expected 0 or more", name, i,
                               t->shape[i]);
        if (t->strides[i] < 0)
            return TLF_INVALID("%s.strides[%d] is %" PRId64 "; expected 0 or more", name, i,
                               t->strides[i]);
        if (__builtin_mul_overflow(count, tlf_max(t->shape[i], 1), &count))
            return TLF_INVALID("%s has shape %s, whose element count overflows", name,
                               tlf_list_text(t->shape, t->ndim).chars);
    }
    if (tlf_span_bytes(t) < 0)
        return TLF_INVALID("%s has shape %s and strides %s, which overflow the address space", name,
                           tlf_list_text(t->shape, t->ndim).chars,
                           tlf_list_text(t->strides, t->ndim).chars);
    return TLF_OK;
}

tlf_status tlf_check_tensor(const char *name, const tlf_tensor *t, unsigned types, int min_ndim,
                            int max_ndim) {
    if (!known_dtype(t->dtype) || !(types & TLF_TYPE(t->dtype)))
        return TLF_INVALID("%s is %s (dtype %d); expected %s", name, tlf_dtype_name(t->dtype),
                           t->dtype, types_text(types).chars);
    if (t->ndim < min_ndim || t->ndim > max_ndim)
        return min_ndim == max_ndim
                   ? TLF_INVALID("%s has %d dimensions; expected %d", name, t->ndim, min_ndim)
                   : TLF_INVALID("%s has %d dimensions; expected %d to %d", name, t->ndim, min_ndim,
                                 max_ndim);
    TLF_TRY(check_sizes(name, t));
    if (!t->data && tlf_elements(t))
        return TLF_INVALID("%s.data is NULL, but its shape is %s", name,
                           tlf_list_text(t->shape, t->ndim).chars);
    if ((uintptr_t)t->data % (uintptr_t)tlf_dtype_bytes(t->dtype))
        return TLF_INVALID("%s.data is %p; expected a multiple of %d for %s", name, t->data,
                           tlf_dtype_bytes(t->dtype), tlf_dtype_name(t->dtype));
    return TLF_OK;
}

tlf_status tlf_check_optional(const char *name, const tlf_tensor *t, unsigned types, int min_ndim,
                              int max_ndim) {
    return tlf_given(t) ? tlf_check_tensor(name, t, types, min_ndim, max_ndim) : TLF_OK;
}

tlf_status tlf_check_shape(const char *name, const tlf_tensor *t, int ndim, const int64_t *shape,
                           const char *meaning) {
    bool same = t->ndim == ndim;
    for (int i = 0; same && i < ndim; i++)
        same = t->shape[i] == shape[i];
    if (same || !tlf_present(t))
        return TLF_OK;
    return TLF_INVALID("%s has shape %s; expected %s = %s", name,
                       tlf_list_text(t->shape, t->ndim).chars, meaning,
                       tlf_list_text(shape, ndim).chars);
}

tlf_status tlf_read_head_scales(const char *name, const tlf_tensor *t, int64_t kv_heads,
                                tlf_tensor *row) {
    TLF_TRY(tlf_check_optional(name, t, TLF_TYPE(TLF_F32), 0, 1));
    *row = tlf_with_ndim(t, 1);
    if (!tlf_present(row) || row->shape[0] == 1 || row->shape[0] == kv_heads)
        return TLF_OK;
    return TLF_INVALID("%s has %" PRId64 " entries; expected 1 or kv_heads = %" PRId64, name,
                       row->shape[0], kv_heads);
}

tlf_status tlf_check_extent(const char *what, int64_t size) {
    if (size > TLF_MAX_EXTENT)
        return TLF_REFUSE("%s is %" PRId64 "; the limit is 2^30", what, size);
    return TLF_OK;
}

static bool has_unit_stride(const tlf_tensor *t) {
    return !tlf_elements(t) || t->ndim == 0 || t->shape[t->ndim - 1] == 1 ||
           t->strides[t->ndim - 1] == 1;
}

tlf_status tlf_check_unit_stride(const char *name, const tlf_tensor *t) {
    if (has_unit_stride(t))
        return TLF_OK;
    return TLF_REFUSE("%s has strides %s; expected 1 in the last dimension", name,
                      tlf_list_text(t->strides, t->ndim).chars);
}

bool tlf_rows_aligned(const tlf_tensor *t) {
    if (!tlf_elements(t))
        return true;
    for (int i = 0; i < t->ndim - 1; i++) {
        int64_t bytes = t->shape[i] > 1 ? t->strides[i] * tlf_dtype_bytes(t->dtype) : 0;
        if (bytes % 16 || bytes >= MAX_TMA_STRIDE_BYTES)
            return false;
    }
    return has_unit_stride(t) && (uintptr_t)t->data % 16 == 0;
}

tlf_status tlf_check_rows_aligned(const char *name, const tlf_tensor *t) {
    TLF_TRY(tlf_check_unit_stride(name, t));
    if (tlf_rows_aligned(t))
        return TLF_OK;
    return TLF_REFUSE("%s is at %p with strides %s; expected every row to start on a multiple of "
                      "16 bytes, and strides under 2^40 bytes",
                      name, t->data, tlf_list_text(t->strides, t->ndim).chars);
}

tlf_tensor tlf_with_ndim(const tlf_tensor *t, int ndim) {
    tlf_tensor out = {0};
    if (!tlf_present(t))
        return out;
    out = (tlf_tensor){.data = t->data, .dtype = t->dtype, .ndim = ndim};
    for (int i = 0; i < ndim; i++) {
        int from = i - (ndim - t->ndim);
        out.shape[i] = from < 0 ? 1 : t->shape[from];
        out.strides[i] = out.shape[i] == 1 ? 0 : t->strides[from];
    }
    return out;
}
