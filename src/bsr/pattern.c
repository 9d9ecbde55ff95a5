#include "bsr/pattern.h"

#include "core/integers.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { SHORT_SORT = 32, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

#define MAX_ARRAY_COUNT ((int64_t)1 << 40)

void *tlf_bsr_array(int64_t count, size_t element_bytes) {
    void *array = count < MAX_ARRAY_COUNT ? calloc((size_t)count + 1, element_bytes) : NULL;
    if (!array)
        tlf_set_error("cannot allocate %" PRId64 " entries of %zu bytes for the plan", count,
                      element_bytes);
    return array;
}

static void insertion_sort(int32_t *keys, int64_t *payloads, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        int32_t key = keys[i];
        int64_t payload = payloads[i], at = i;
        for (; at > 0 && keys[at - 1] > key; at--) {
            keys[at] = keys[at - 1];
            payloads[at] = payloads[at - 1];
        }
        keys[at] = key;
        payloads[at] = payload;
    }
}

static void sort_by_digit(const int32_t *keys, const int64_t *payloads, int64_t count, int shift,
                          int32_t *to_keys, int64_t *to_payloads) {
    int64_t places[DIGITS + 1] = {0};
    for (int64_t i = 0; i < count; i++)
        places[(keys[i] >> shift) % DIGITS + 1]++;
    for (int digit = 1; digit < DIGITS; digit++)
        places[digit] += places[digit - 1];
    for (int64_t i = 0; i < count; i++) {
        int64_t at = places[(keys[i] >> shift) % DIGITS]++;
        to_keys[at] = keys[i];
        to_payloads[at] = payloads[i];
    }
}

static bool is_sorted(const int32_t *keys, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        if (keys[i - 1] > keys[i])
            return false;
    return true;
}

tlf_status tlf_bsr_sort(int32_t *keys, int64_t *payloads, int64_t count) {
    if (count <= SHORT_SORT || is_sorted(keys, count)) {
        insertion_sort(keys, payloads, count);
        return TLF_OK;
    }
    int64_t *spare_payloads = tlf_bsr_array(count, sizeof *payloads + sizeof *keys);
    if (!spare_payloads)
        return TLF_OUT_OF_MEMORY;
    int32_t *spare_keys = (int32_t *)(spare_payloads + count);
    for (int shift = 0; shift < 32; shift += 2 * DIGIT_BITS) {
        sort_by_digit(keys, payloads, count, shift, spare_keys, spare_payloads);
        sort_by_digit(spare_keys, spare_payloads, count, shift + DIGIT_BITS, keys, payloads);
    }
    free(spare_payloads);
    return TLF_OK;
}

tlf_bsr_pattern tlf_bsr_pattern_shaped(int64_t rows, int64_t cols, int64_t height, int64_t width) {
    return (tlf_bsr_pattern){.rows = rows,
                             .cols = cols,
                             .height = height,
                             .width = width,
                             .block_rows = tlf_ceil_div(rows, height)};
}

static tlf_status allocate(tlf_bsr_pattern *pattern, int64_t entries) {
    pattern->columns = tlf_bsr_array(entries, sizeof *pattern->columns);
    pattern->starts = tlf_bsr_array(pattern->block_rows + 1, sizeof *pattern->starts);
    return pattern->starts && pattern->columns ? TLF_OK : TLF_OUT_OF_MEMORY;
}

static int64_t index_at(const tlf_tensor *t, int64_t i) {
    i *= t->strides[0];
    return t->dtype == TLF_I32 ? ((const int32_t *)t->data)[i] : ((const int64_t *)t->data)[i];
}

static tlf_status read_offsets(const tlf_tensor *offsets, int64_t blocks, tlf_bsr_pattern *p) {
    for (int64_t i = 0; i <= p->block_rows; i++) {
        int64_t offset = p->starts[i] = index_at(offsets, i);
        if (i == 0 && offset != 0)
            return TLF_INVALID("row_offsets[0] is %" PRId64 "; expected 0", offset);
        if (i > 0 && offset < p->starts[i - 1])
            return TLF_INVALID("row_offsets[%" PRId64 "] is %" PRId64
                               "; expected at least the one before, %" PRId64,
                               i, offset, p->starts[i - 1]);
    }
    if (tlf_bsr_entries(p) != blocks)
        return TLF_INVALID("row_offsets[%" PRId64 "] is %" PRId64
                           "; expected the number of blocks, %" PRId64,
                           p->block_rows, tlf_bsr_entries(p), blocks);
    return TLF_OK;
}

static tlf_status read_columns(const tlf_tensor *indices, tlf_bsr_pattern *p) {
    int64_t block_cols = tlf_ceil_div(p->cols, p->width);
    for (int64_t i = 0; i < tlf_bsr_entries(p); i++) {
        int64_t column = index_at(indices, i);
        if (column < 0 || column >= block_cols)
            return TLF_INVALID("col_indices[%" PRId64 "] is %" PRId64
                               "; expected 0 or more, and under the %" PRId64 " block columns",
                               i, column, block_cols);
        p->columns[i] = (int32_t)column;
        p->sources[i] = i;
    }
    return TLF_OK;
}

tlf_status tlf_bsr_pattern_read(const tlf_bsr_create_args *args, tlf_bsr_pattern *pattern) {
    int64_t blocks = args->values.shape[0];
    *pattern = tlf_bsr_pattern_shaped(args->rows, args->cols, args->values.shape[1],
                                      args->values.shape[2]);
    TLF_TRY(allocate(pattern, blocks));
    pattern->sources = tlf_bsr_array(blocks, sizeof *pattern->sources);
    if (!pattern->sources)
        return TLF_OUT_OF_MEMORY;
    TLF_TRY(read_offsets(&args->row_offsets, blocks, pattern));
    TLF_TRY(read_columns(&args->col_indices, pattern));
    for (int64_t row = 0; row < pattern->block_rows; row++) {
        int64_t first = pattern->starts[row];
        TLF_TRY(tlf_bsr_sort(pattern->columns + first, pattern->sources + first,
                             pattern->starts[row + 1] - first));
    }
    return TLF_OK;
}

/* The most cells of `side` that a block of `size` meets along a dimension of `extent`. */
static int64_t cells_met(int64_t size, int64_t side, int64_t extent) {
    int64_t worst_start = side - tlf_gcd(size, side);
    return tlf_min(tlf_ceil_div(worst_start + size, side), tlf_ceil_div(extent, side));
}

static int64_t cover_bound(const tlf_bsr_pattern *from, const tlf_bsr_pattern *to) {
    int64_t whole = to->block_rows * tlf_ceil_div(to->cols, to->width), sum = 0;
    int64_t each =
        cells_met(from->height, to->height, to->rows) * cells_met(from->width, to->width, to->cols);
    return __builtin_mul_overflow(each, tlf_bsr_entries(from), &sum) ? whole : tlf_min(sum, whole);
}

/* The lowest k from `k` on that block rows [first, end) hold, or INT64_MAX. Moves each row's cursor
 * past the blocks that end by `k`. */
static int64_t next_held(const tlf_bsr_pattern *p, int64_t first, int64_t end, int64_t *cursors,
                         int64_t k) {
    int64_t lowest = INT64_MAX;
    for (int64_t row = first; row < end; row++) {
        int64_t at = cursors[row - first], stop = p->starts[row + 1];
        while (at < stop && (p->columns[at] + (int64_t)1) * p->width <= k)
            at++;
        if (at < stop)
            lowest = tlf_min(lowest, tlf_max(p->columns[at] * p->width, k));
        cursors[row - first] = at;
    }
    return lowest;
}

static void cover_row(const tlf_bsr_pattern *from, int64_t row, int64_t *cursors,
                      tlf_bsr_pattern *to) {
    int64_t first = row * to->height / from->height;
    int64_t end = tlf_ceil_div(tlf_min((row + 1) * to->height, to->rows), from->height);
    memcpy(cursors, from->starts + first, (size_t)(end - first) * sizeof *cursors);
    int64_t count = to->starts[row];
    for (int64_t k = next_held(from, first, end, cursors, 0); k < to->cols;) {
        int64_t column = k / to->width;
        to->columns[count++] = (int32_t)column;
        k = next_held(from, first, end, cursors, (column + 1) * to->width);
    }
    to->starts[row + 1] = count;
}

tlf_status tlf_bsr_pattern_cover(const tlf_bsr_pattern *from, int64_t height, int64_t width,
                                 tlf_bsr_pattern *pattern) {
    *pattern = tlf_bsr_pattern_shaped(from->rows, from->cols, height, width);
    TLF_TRY(allocate(pattern, cover_bound(from, pattern)));
    int64_t *cursors = tlf_bsr_array(height / from->height + 2, sizeof *cursors);
    if (!cursors)
        return TLF_OUT_OF_MEMORY;
    for (int64_t row = 0; row < pattern->block_rows; row++)
        cover_row(from, row, cursors, pattern);
    free(cursors);
    return TLF_OK;
}

void tlf_bsr_pattern_free(tlf_bsr_pattern *pattern) {
    free(pattern->starts);
    free(pattern->columns);
    free(pattern->sources);
    *pattern = (tlf_bsr_pattern){0};
}
