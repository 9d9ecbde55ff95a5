/* Pins the stored layouts. The matrix is ragged in both directions, so padding is pinned too. */
#include "support/matrices.h"
#include "support/problems.h"

enum { ROWS = 11, K = 144, BYTES = 4 * 576 };

static const char *const golden_lines =
#include "prepacked_v1.inc"
    ;

static uint8_t hex_digit(char c) {
    return (uint8_t)(c <= '9' ? c - '0' : c - 'a' + 10);
}

static void write_hex(const char *hex, uint8_t *bytes, int64_t count) {
    assert_int_equal(strlen(hex), 2 * count);
    for (int i = 0; i < count; i++)
        bytes[i] = (uint8_t)(hex_digit(hex[2 * i]) << 4 | hex_digit(hex[2 * i + 1]));
}

static int code_at(int row, int k) {
    return (row * 5 + k * 3 + k / 16 * 7 + row * k / 7) % 16;
}

static tlf_nvfp4 known_matrix(void) {
    tlf_nvfp4 x = nvfp4_matrix(TLF_NVFP4_PLAIN, 0, ROWS, K);
    uint8_t *data = x.data.data, *scales = x.scales.data;
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < K; k += 2) {
            data[(row * K + k) / 2] = (uint8_t)(code_at(row, k) | code_at(row, k + 1) << 4);
            scales[(row * K + k) / 16] = (uint8_t)(1 + row * 9 + k / 16);
        }
    return x;
}

static tlf_nvfp4 repacked(tlf_nvfp4 x, tlf_nvfp4_layout layout) {
    call c = blank_call(REPACK);
    c.repack.x = x;
    tlf_nvfp4 *out = &c.repack.out;
    *out = nvfp4_matrix(layout, 0, ROWS, K);
    memset(out->data.data, 0xee, (size_t)(out->data.shape[0] * out->data.strides[0]));
    if (out->scales.data)
        memset(out->scales.data, 0xee, (size_t)(out->scales.shape[0] * out->scales.strides[0]));
    SUCCEEDS(submit(&c));
    return *out;
}

TEST(layouts_keep_their_numbers) {
    const int numbers[] = {TLF_NVFP4_PLAIN, TLF_NVFP4_BLOCKED, TLF_NVFP4_PREPACKED_V1};
    assert_memory_equal(numbers, ((int[]){0, 1, 2}), sizeof numbers);
}

TEST(prepacking_gives_the_golden_bytes) {
    uint8_t golden[BYTES];
    write_hex(golden_lines, golden, BYTES);
    tlf_nvfp4 sources[] = {known_matrix(), repacked(known_matrix(), TLF_NVFP4_BLOCKED)};
    for (int i = 0; i < TLF_COUNT(sources); i++) {
        tlf_nvfp4 packed = repacked(sources[i], TLF_NVFP4_PREPACKED_V1);
        CHECK(packed.data.shape[0] == BYTES);
        assert_memory_equal(packed.data.data, golden, BYTES);
    }
}

TEST(the_golden_bytes_still_load) {
    tlf_nvfp4 stored = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 0, ROWS, K), x = known_matrix();
    write_hex(golden_lines, stored.data.data, BYTES);
    tlf_nvfp4 loaded = repacked(stored, TLF_NVFP4_PLAIN);
    assert_memory_equal(loaded.data.data, x.data.data, ROWS * K / 2);
    assert_memory_equal(loaded.scales.data, x.scales.data, ROWS * K / 16);
}

enum { K2 = 160 };

/* For MXFP4's tops: row 1 has only zeros under its largest scale, row 2 has nothing else, and row 3
 * has a NaN scale. */
static const tlf_matrix *known_in(tlf_matrix format) {
    const tlf_matrix *x = matrix_like(format, TLF_PLAIN, 0, ROWS, K2);
    uint8_t *data = x->data.data, *scales = x->scales.data, *zeros = x->zeros.data;
    int64_t blocks = x->scales.shape[1], size = x->scale_dtype ? 2 : 1;
    for (int row = 0; row < ROWS; row++) {
        for (int k = 0; k < K2; k += 2) {
            int kept = (row == 1 && k >= 128) || row == 2 ? 0x88 : 0xff;
            *data++ = (uint8_t)((code_at(row, k) | code_at(row, k + 1) << 4) & kept);
        }
        for (int i = 0; i < blocks * size; i++)
            *scales++ = (uint8_t)(row == 3 && i / size == 1 ? 255 : 1 + row * 9 + i);
        for (int i = 0; zeros && i < blocks; i++)
            *zeros++ = (uint8_t)((row + 3 * i) % 16);
    }
    return x;
}

static size_t bytes_in(const tlf_tensor *t) {
    return (size_t)(t->shape[0] * t->strides[0]) * (t->dtype == TLF_F16 ? 2 : 1);
}

static void check_repack(const tlf_matrix *from, const tlf_matrix *want) {
    call c = blank_call(MATRIX_REPACK);
    const tlf_matrix *got = matrix_like(*want, (tlf_layout)want->layout, 0, ROWS, K2);
    const tlf_tensor *parts[][2] = {
        {&got->data, &want->data}, {&got->scales, &want->scales}, {&got->zeros, &want->zeros}};
    c.matrix_repack.x = from;
    c.matrix_repack.out = got;
    for (int i = 0; i < TLF_COUNT(parts) && parts[i][0]->data; i++)
        memset(parts[i][0]->data, 0xee, bytes_in(parts[i][0]));
    SUCCEEDS(submit(&c));
    for (int i = 0; i < TLF_COUNT(parts) && parts[i][0]->data; i++)
        assert_memory_equal(parts[i][0]->data, parts[i][1]->data, bytes_in(parts[i][0]));
}

TEST(version_2_is_written_and_read_as_stored) {
    const tlf_matrix formats[] = {NVFP4_FORMAT, MXFP4_FORMAT, INT4_FORMAT(32, 1),
                                  INT4_FORMAT(0, 1)};
    static const char *const samples[] = {
#include "prepacked_v2_nvfp4.inc"
        ,
#include "prepacked_v2_mxfp4.inc"
        ,
#include "prepacked_v2_int4.inc"
        ,
#include "prepacked_v2_int4_row.inc"
    };
    for (int i = 0; i < TLF_COUNT(formats); i++) {
        const tlf_matrix *stored = matrix_like(formats[i], TLF_PREPACKED_V2, 0, ROWS, K2);
        write_hex(samples[i], stored->data.data, stored->data.shape[0]);
        check_repack(known_in(formats[i]), stored);
        check_repack(stored, known_in(formats[i]));
    }
}

RUN(CASE(layouts_keep_their_numbers), CASE(prepacking_gives_the_golden_bytes),
    CASE(the_golden_bytes_still_load), CASE(version_2_is_written_and_read_as_stored))
