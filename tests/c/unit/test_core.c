/* Division by multiplication, cells, overlap, and the text of a variant. */
#include "core/cells.h"
#include "core/choice.h"
#include "core/overlap.h"
#include "support/testing.h"

static void check_division(int64_t x, int64_t value) {
    int32_t rest = (int32_t)tlf_clamp(x, 0, INT32_MAX), whole = rest;
    int32_t digit = tlf_take_digit(&rest, tlf_make_divisor(value));
    if (rest != whole / value || digit != whole % value)
        fail_at(HERE, "%d / %ld gave %d, remainder %d", whole, value, rest, digit);
}

/* The multiplier's error grows with x, so the last multiples are where it would show. */
static void check_divisor(int64_t value) {
    int64_t last = INT32_MAX / value * value, some = between(0, INT32_MAX / value) * value;
    const int64_t xs[] = {0, value, some, last, INT32_MAX};
    for (int i = 0; i < TLF_COUNT(xs); i++)
        for (int step = -1; step <= 1; step++)
            check_division(xs[i] + step, value);
}

TEST(divisors_are_exact) {
    for (int64_t value = 1; value <= 1 << 16; value++)
        check_divisor(value);
    for (int bit = 16; bit <= 31; bit++)
        for (int step = -2; step <= 2; step++)
            check_divisor(tlf_min(((int64_t)1 << bit) + step, INT32_MAX));
    for (int i = 0; i < 100000; i++)
        check_divisor(up_to(INT32_MAX));
}

TEST(cells_count_in_row_major_order_past_32_bits) {
    for (int i = 0; i < 100000; i++) {
        int64_t layers = up_to(1 << 20), rows = up_to(1 << 20), columns = up_to(1 << 20);
        int64_t l = between(0, layers - 1), r = between(0, rows - 1), c = between(0, columns - 1);
        tlf_cells cells = tlf_make_cells(layers, rows, columns);
        tlf_cell cell = tlf_cell_at(&cells, (l * rows + r) * columns + c);
        CHECK(cells.count == layers * rows * columns);
        CHECK(cell.layer == l && cell.row == r && cell.column == c);
    }
}

static uint8_t memory[1 << 12];

static tlf_tensor random_view(void) {
    tlf_tensor t = {.dtype = ONE_OF(TLF_U8, TLF_F16, TLF_F32), .ndim = (int)between(0, 3)};
    t.data = memory + 4 * between(0, 40);
    for (int i = 0; i < t.ndim; i++) {
        t.shape[i] = between(0, 5);
        t.strides[i] = ONE_OF(0, 1, 1, 2, 3, 8, 12, 24, 40);
    }
    return t;
}

/* Sets `bit` in each of the view's bytes, and returns all the bits that those then hold. */
static int mark(const tlf_tensor *t, int bit) {
    int bytes = tlf_dtype_bytes(t->dtype), seen = 0;
    for (int64_t i = 0; i < tlf_elements(t) * bytes; i++) {
        int64_t rest = i / bytes, offset = 0;
        for (int d = 0; d < t->ndim; rest /= t->shape[d++])
            offset += rest % t->shape[d] * t->strides[d];
        seen |= ((uint8_t *)t->data)[offset * bytes + i % bytes] |= (uint8_t)bit;
    }
    return seen;
}

TEST(views_overlap_only_if_they_share_a_byte) {
    int interleaved = 0;
    for (int i = 0; i < 100000; i++) {
        tlf_tensor out = random_view(), in = random_view();
        if (tlf_check_overlap(&TLF_TENSORS(1, {"out", &out})) != TLF_OK)
            continue;
        memset(memory, 0, sizeof memory);
        mark(&out, 1);
        bool shared = mark(&in, 2) & 1;
        CHECK(shared == (tlf_check_overlap(&TLF_TENSORS(1, {"out", &out}, {"in", &in})) != TLF_OK));
        interleaved += !shared && tlf_meets(&in, out.data, (size_t)tlf_span_bytes(&out));
    }
    CHECK(interleaved > 100);
}

TEST(the_halves_of_a_large_cache_do_not_overlap) {
    tlf_tensor k = {memory, TLF_BF16, 4, {1 << 20, 16, 8, 128}, {32768, 256, 4096, 1}}, v = k;
    v.data = memory + 256;
    SUCCEEDS(tlf_check_overlap(&TLF_TENSORS(2, {"k", &k}, {"v", &v})));
    v.data = memory + 254;
    FAILS(tlf_check_overlap(&TLF_TENSORS(2, {"k", &k}, {"v", &v})), TLF_INVALID_ARGUMENT,
          "overlaps v");
}

static const tlf_variant rows[] = {{.name = "tile"}, {.name = "tile_wide"}, {.name = "other"}};
static const tlf_variants own = {
    .families = {&(tlf_variant_table){rows, 1}, &(tlf_variant_table){rows + 1, 1}}};
static const tlf_variants foreign = {.families = {&(tlf_variant_table){rows + 2, 1}}};

static void check_parse(const char *text, int variant, int splits, int cluster) {
    tlf_choice choice;
    note("%s", text ? text : "NULL");
    SUCCEEDS(tlf_parse_choice(text, &own, &foreign, &choice));
    CHECK(choice.variant == tlf_variant_at(&own, variant) && choice.splits == splits &&
          choice.cluster == cluster);
}

TEST(choices_parse) {
    check_parse(NULL, -1, 0, 0);
    check_parse("tile", 0, 0, 0);
    check_parse("tile_wide", 1, 0, 0);
    check_parse("tile,splits=1024", 0, 1024, 0);
    check_parse("tile_wide,cluster=2,splits=3", 1, 3, 2);
}

TEST(bad_choices_are_refused) {
    const char *const texts[] = {"",
                                 "til",
                                 "tile_",
                                 "TILE",
                                 ",splits=2",
                                 "tile,",
                                 "tile,,splits=2",
                                 "tile,splits",
                                 "tile,splits=",
                                 "tile,splits=0",
                                 "tile,splits=-1",
                                 "tile,splits=1025",
                                 "tile,splits=99999999999999999999",
                                 "tile,splits=2x",
                                 "tile,splits=2,",
                                 "tile,split=2"};
    tlf_choice choice;
    for (int i = 0; i < TLF_COUNT(texts); i++) {
        note("%s", texts[i]);
        FAILS(tlf_parse_choice(texts[i], &own, &foreign, &choice), TLF_INVALID_ARGUMENT,
              "exec.variant");
    }
    FAILS(tlf_parse_choice("other", &own, &foreign, &choice), TLF_UNSUPPORTED, "\"other\"");
}

TEST(formatted_choices_parse_back) {
    char text[64];
    for (int i = 0; i < 50; i++) {
        tlf_format_choice(
            (tlf_choice){.variant = &rows[i % 2], .splits = i / 2 % 5, .cluster = i / 10}, text,
            sizeof text);
        check_parse(text, i % 2, i / 2 % 5, i / 10);
    }
}

TEST(formatting_stays_in_its_buffer) {
    const char whole[] = "tile,splits=12,cluster=4";
    for (size_t size = 1; size <= sizeof whole; size++) {
        char text[sizeof whole + 1];
        memset(text, '#', sizeof text);
        tlf_format_choice((tlf_choice){rows, .splits = 12, .cluster = 4}, text, size);
        CHECK(!memcmp(text, whole, size - 1) && !text[size - 1] && text[size] == '#');
    }
}

RUN(CASE(divisors_are_exact), CASE(cells_count_in_row_major_order_past_32_bits),
    CASE(views_overlap_only_if_they_share_a_byte), CASE(the_halves_of_a_large_cache_do_not_overlap),
    CASE(choices_parse), CASE(bad_choices_are_refused), CASE(formatted_choices_parse_back),
    CASE(formatting_stays_in_its_buffer))
