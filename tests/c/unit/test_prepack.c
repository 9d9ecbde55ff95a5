/* Pins the stored layouts. The matrix is ragged in both directions, so padding is pinned too. */
#include "support/problems.h"

enum { ROWS = 11, K = 144, BYTES = 4 * 576 };

static const char *const golden_lines =
#include "prepacked_v1.inc"
    ;

static uint8_t hex_digit(char c) {
    return (uint8_t)(c <= '9' ? c - '0' : c - 'a' + 10);
}

static void write_golden(uint8_t *bytes) {
    CHECK(strlen(golden_lines) == 2 * BYTES);
    for (int i = 0; i < BYTES; i++)
        bytes[i] =
            (uint8_t)(hex_digit(golden_lines[2 * i]) << 4 | hex_digit(golden_lines[2 * i + 1]));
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
    write_golden(golden);
    tlf_nvfp4 sources[] = {known_matrix(), repacked(known_matrix(), TLF_NVFP4_BLOCKED)};
    for (int i = 0; i < TLF_COUNT(sources); i++) {
        tlf_nvfp4 packed = repacked(sources[i], TLF_NVFP4_PREPACKED_V1);
        CHECK(packed.data.shape[0] == BYTES);
        assert_memory_equal(packed.data.data, golden, BYTES);
    }
}

TEST(the_golden_bytes_still_load) {
    tlf_nvfp4 stored = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 0, ROWS, K), x = known_matrix();
    write_golden(stored.data.data);
    tlf_nvfp4 loaded = repacked(stored, TLF_NVFP4_PLAIN);
    assert_memory_equal(loaded.data.data, x.data.data, ROWS * K / 2);
    assert_memory_equal(loaded.scales.data, x.scales.data, ROWS * K / 16);
}

RUN(CASE(layouts_keep_their_numbers), CASE(prepacking_gives_the_golden_bytes),
    CASE(the_golden_bytes_still_load))
