/* The sm100 kernel's descriptors, and the model's reading of the hardware, are those of CuTe. */
#include "../../model/decode.h"
#include "cute_values.inc"
#include "gemm/sm100/layout.h"
#include "quant/layout.h"
#include "support/testing.h"

enum { BASE = 57 * 1024 };

static uint64_t digest(int rows, int columns, uint32_t (*entry)(uint32_t row, uint32_t column)) {
    uint64_t sum = 0;
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++)
            sum = ((sum ^ sum >> 32) + entry(row, column) + 1) * 0x9e3779b97f4a7c15;
    return sum;
}

TEST(the_kernels_descriptors) {
    CHECK(tlf_sm100_codes(0) == CUTE_CODES_DESCRIPTOR);
    CHECK(tlf_sm100_scales(0) == CUTE_SCALES_DESCRIPTOR);
    CHECK(tlf_sm100_codes(227 << 10) == CUTE_CODES_DESCRIPTOR + (227 << 6));
    CHECK(tlf_sm100_product(16) == CUTE_PRODUCT_16 && tlf_sm100_product(128) == CUTE_PRODUCT_128);
}

TEST(the_model_reads_descriptors_and_refuses_any_other_bit) {
    CHECK(model_read_product(CUTE_PRODUCT_16) == 16 && model_read_product(CUTE_PRODUCT_128) == 128);
    for (int bit = 0; bit < 32; bit++)
        CHECK((bit >= 17 && bit < 22) || !model_read_product(CUTE_PRODUCT_128 ^ 1U << bit));
    model_matrix m;
    for (int bit = 0; bit < 62; bit++) {
        bool is_size = bit < 46 && bit % 16 < 14, is_off_the_swizzle = bit >= 3 && bit < 6;
        note("bit %d", bit);
        CHECK(model_read_matrix(CUTE_CODES_DESCRIPTOR ^ (uint64_t)1 << bit, 32, &m) ==
              (is_size && !is_off_the_swizzle));
    }
    CHECK(!model_read_matrix(CUTE_CODES_DESCRIPTOR + 7, 32, &m));
}

static uint32_t code_byte(uint32_t row, uint32_t byte) {
    model_matrix m;
    CHECK(model_read_matrix(tlf_sm100_codes(BASE + byte / 32 * 32), 32, &m));
    return model_byte_at(&m, row, byte % 32) - BASE;
}

/* The byte that a copy has put where a product looks for this scale. */
static uint32_t copied_scale_byte(uint32_t row, uint32_t block) {
    model_matrix m;
    model_cell cell = model_scale_cell(0, row);
    CHECK(model_read_matrix(tlf_sm100_scales(BASE), 16, &m));
    return model_byte_at(&m, cell.row, 4 * cell.column + block) - BASE;
}

static uint32_t blocked_scale_byte(uint32_t row, uint32_t block) {
    static uint8_t tile[512];
    tlf_packed m = {.scales = tile, .rows = 128, .k = 64, .layout = TLF_BLOCKED};
    return (uint32_t)(tlf_nvfp4_raw_scale_at(&m, 0, row, block) - tile);
}

TEST(shared_memory) {
    CHECK(digest(128, 128, code_byte) == CUTE_CODE_BYTES);
    CHECK(digest(128, 4, copied_scale_byte) == CUTE_SCALE_BYTES);
    CHECK(digest(128, 4, blocked_scale_byte) == CUTE_SCALE_BYTES);
}

static uint32_t address_of(model_cell cell) {
    return cell.row << 16 | cell.column;
}

static uint32_t scale_address(uint32_t row, uint32_t block) {
    return 4 * address_of(model_scale_cell(row / 128, row % 128)) + block;
}

static uint32_t loaded_address(uint32_t thread, uint32_t index) {
    return address_of(model_fragment_cell(thread, index));
}

TEST(tensor_memory) {
    CHECK(digest(4 * 128, 4, scale_address) == CUTE_A_SCALE_CELLS);
    CHECK(digest(4 * 128, 4, scale_address) == CUTE_B_SCALE_CELLS);
    CHECK(digest(32, 8, loaded_address) == CUTE_LOADED_CELLS);
}

/* CuTe numbers a fragment's elements by thread first, and a matrix's by row first. */
static uint32_t element_of(model_holder holder, uint32_t k) {
    return holder.thread + 32 * (8 * holder.index + k % 8);
}

static uint32_t a_element(uint32_t row, uint32_t k) {
    return element_of(model_a_holder(row, k), k);
}

static uint32_t b_element(uint32_t column, uint32_t k) {
    return element_of(model_b_holder(column, k), k);
}

static uint32_t sum_element(uint32_t thread, uint32_t index) {
    model_cell cell = model_fragment_cell(thread, index);
    return cell.row + 16 * cell.column;
}

static uint32_t scaled_row(uint32_t g, uint32_t q) {
    uint32_t row = 0;
    while (row < 16 && model_scale_holder(row) != 4 * g + q)
        row++;
    return row;
}

TEST(the_fragments_of_sm120) {
    CHECK(digest(16, 64, a_element) == CUTE_MMA_A && digest(8, 64, b_element) == CUTE_MMA_B);
    CHECK(digest(32, 4, sum_element) == CUTE_MMA_SUMS);
    CHECK(digest(8, 2, scaled_row) == CUTE_MMA_A_SCALE_ROWS);
    CHECK(digest(8, 1, scaled_row) == CUTE_MMA_B_SCALE_ROWS);
}

static uint32_t halves_above_least(uint32_t row, uint32_t code) {
    return (uint32_t)(2 * model_e2m1(row + code) + 12);
}

static uint32_t least_scales(uint32_t row, uint32_t scale) {
    return (uint32_t)(512 * model_ue4m3(row + scale));
}

TEST(numbers) {
    CHECK(digest(1, 16, halves_above_least) == CUTE_E2M1);
    CHECK(digest(1, 127, least_scales) == CUTE_UE4M3 && isnan(model_ue4m3(127)));
}

RUN(CASE(the_kernels_descriptors), CASE(the_model_reads_descriptors_and_refuses_any_other_bit),
    CASE(shared_memory), CASE(tensor_memory), CASE(the_fragments_of_sm120), CASE(numbers))
