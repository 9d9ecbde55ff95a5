/* Every code of every narrow format against its definition in fp64, and the rounding on both sides
 * of every midpoint between two codes. */
#include "core/formats.h"
#include "support/testing.h"

#include <math.h>

typedef struct format {
    tlf_dtype dtype; /* TLF_U8 stands for e4m3, and TLF_NONE for e2m1 */
    int exponent_bits, fraction_bits;
    uint32_t largest;  /* the last finite code */
    uint32_t overflow; /* what larger values become */
    uint32_t nan;
} format;

static const format formats[] = {{TLF_F16, 5, 10, 0x7bff, 0x7c00, 0x7fff},
                                 {TLF_BF16, 8, 7, 0x7f7f, 0x7f80, 0x7fff},
                                 {TLF_U8, 4, 3, 0x7e, 0x7e, 0x7f},
                                 {TLF_NONE, 2, 1, 7, 7, 7}};

static float widen(const format *f, uint32_t code) {
    if (f->dtype == TLF_F16 || f->dtype == TLF_BF16)
        return tlf_load_element(&(uint16_t){(uint16_t)code}, f->dtype, 0);
    return f->dtype == TLF_U8 ? tlf_e4m3_to_f32((uint8_t)code) : tlf_e2m1_to_f32(code);
}

static uint32_t narrow(const format *f, float x) {
    if (f->dtype == TLF_F16 || f->dtype == TLF_BF16)
        return f->dtype == TLF_F16 ? tlf_f32_to_f16(x) : tlf_f32_to_bf16(x);
    return f->dtype == TLF_U8 ? tlf_f32_to_e4m3(x) : tlf_f32_to_e2m1(x);
}

static uint32_t sign_of(const format *f) {
    return 1U << (f->exponent_bits + f->fraction_bits);
}

/* Of an unsigned code, as if the format had no infinity or NaN. */
static double value_of(const format *f, uint32_t code) {
    int one = 1 << f->fraction_bits, bias = (1 << (f->exponent_bits - 1)) - 1;
    int exponent = (int)code / one, fraction = (int)code % one;
    return exponent ? ldexp(one + fraction, exponent - bias - f->fraction_bits)
                    : ldexp(fraction, 1 - bias - f->fraction_bits);
}

TEST(every_code_widens_exactly) {
    for (const format *f = formats; f < formats + TLF_COUNT(formats); f++)
        for (uint32_t code = 0; code < sign_of(f); code++) {
            note("e%dm%d code %#x", f->exponent_bits, f->fraction_bits, code);
            float plus = widen(f, code), minus = widen(f, code | sign_of(f));
            if (code > f->overflow) {
                CHECK(isnan(plus) && isnan(minus));
                continue;
            }
            double expected = code > f->largest ? INFINITY : value_of(f, code);
            CHECK(plus == expected && minus == -expected && !signbit(plus) && signbit(minus));
        }
}

static void check_narrowing(const format *f, float x, uint32_t code) {
    code = code > f->largest ? f->overflow : code;
    if (narrow(f, x) != code || narrow(f, -x) != (code | sign_of(f)))
        fail_at(HERE, "%a became %#x in e%dm%d; expected %#x", x, narrow(f, x), f->exponent_bits,
                f->fraction_bits, code);
}

TEST(narrowing_rounds_to_nearest_even) {
    for (const format *f = formats; f < formats + TLF_COUNT(formats); f++)
        for (uint32_t code = 0; code <= f->largest; code++) {
            float low = (float)value_of(f, code);
            float middle = (float)((value_of(f, code) + value_of(f, code + 1)) / 2);
            check_narrowing(f, low, code);
            check_narrowing(f, nextafterf(low, 0), code);
            check_narrowing(f, nextafterf(low, INFINITY), code);
            check_narrowing(f, nextafterf(middle, 0), code);
            check_narrowing(f, middle, code + code % 2);
            check_narrowing(f, nextafterf(middle, INFINITY), code + 1);
        }
}

TEST(overflow_and_nan_narrow_as_documented) {
    const uint32_t nans[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (const format *f = formats; f < formats + TLF_COUNT(formats); f++) {
        for (int doublings = 0; doublings < 130; doublings++)
            check_narrowing(f, (float)ldexp(value_of(f, f->largest + 1), doublings), f->overflow);
        for (int i = 0; i < TLF_COUNT(nans); i++) {
            uint32_t code = narrow(f, tlf_float_of(nans[i]));
            CHECK((f->dtype == TLF_NONE ? code & 7 : code) == f->nan);
        }
    }
}

RUN(CASE(every_code_widens_exactly), CASE(narrowing_rounds_to_nearest_even),
    CASE(overflow_and_nan_narrow_as_documented))
