/* Every small format is a sign, an exponent and a fraction, so one routine rounds to them all. */
#include "reference/formats.h"

#include <float.h>
#include <math.h>
#include <string.h>

typedef struct {
    int exponent_bits, fraction_bits;
    uint32_t overflow; /* the bits of infinity, or of the largest value if the format has none */
} Format;

static const Format F16 = {5, 10, 0x7C00}, BF16 = {8, 7, 0x7F80};
static const Format E4M3 = {4, 3, 0x7E}, E2M1 = {2, 1, 7};

static int lowest_exponent(Format format) {
    return 2 - (1 << (format.exponent_bits - 1));
}

static uint32_t encode_format(Format format, double value) {
    uint32_t sign = 1u << (format.exponent_bits + format.fraction_bits);
    if (isnan(value))
        return sign - 1;
    double magnitude = fmin(fabs(value), 0x1p200);
    int lowest = lowest_exponent(format);
    int exponent = (int)max64(magnitude == 0 ? lowest : ilogb(magnitude), lowest);
    /* The count of steps includes the hidden bit, so a carry moves into the exponent by itself. */
    uint32_t steps = (uint32_t)rint(ldexp(magnitude, format.fraction_bits - exponent));
    uint32_t bits = ((uint32_t)(exponent - lowest) << format.fraction_bits) + steps;
    return (uint32_t)min64(bits, format.overflow) | (signbit(value) ? sign : 0);
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Free of branches, so that loops over it vectorise. */
static inline float f16_value(uint32_t bits) {
    int32_t magnitude = (int32_t)(bits & 0x7FFF);
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x400);
    uint32_t is_special = -(uint32_t)(magnitude >= 0x7C00);
    uint32_t normal = (((uint32_t)magnitude << 13) + (112u << 23)) | (is_special & 0x7F800000);
    uint32_t subnormal = bits_of_float((float)magnitude * 0x1p-24f);
    return float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                           (bits & 0x8000) << 16);
}

static inline float bf16_value(uint32_t bits) {
    return float_from_bits(bits << 16);
}

/* An e4m3, also free of branches. */
static inline float byte_value(uint32_t byte) {
    int32_t magnitude = (int32_t)(byte & 0x7F);
    uint32_t is_subnormal = -(uint32_t)(magnitude < 8), is_nan = -(uint32_t)(magnitude == E4M3_NAN);
    uint32_t normal = (((uint32_t)magnitude << 20) + (120u << 23)) | (is_nan & 0x7FC00000);
    uint32_t subnormal = bits_of_float((float)magnitude * 0x1p-9f);
    return float_from_bits((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                           (byte & 0x80) << 24);
}

int64_t dtype_size(int dtype) {
    static const int8_t sizes[] = {[TLF_F16] = 2, [TLF_BF16] = 2, [TLF_F32] = 4, [TLF_I32] = 4,
                                   [TLF_I64] = 8, [TLF_BOOL] = 1, [TLF_U8] = 1,  [TLF_E4M3] = 1};
    return sizes[dtype];
}

double unit_roundoff(int dtype) {
    return dtype == TLF_F16 ? 0x1p-11 : dtype == TLF_BF16 ? 0x1p-8 : 0x1p-24;
}

double largest_finite(int dtype) {
    return dtype == TLF_F16 ? 65504 : dtype == TLF_BF16 ? 0x1.FEp127 : FLT_MAX;
}

double rounding_error(int dtype, double magnitude) {
    return unit_roundoff(dtype) * fabs(magnitude) + (dtype == TLF_F16 ? 0x1p-25 : FLT_MIN);
}

uint32_t encode(int dtype, double value) {
    switch (dtype) {
    case TLF_F16:
        return encode_format(F16, value);
    case TLF_BF16:
        return encode_format(BF16, value);
    case TLF_E4M3:
        return encode_format(E4M3, value);
    case TLF_F32:
        return bits_of_float((float)value);
    default:
        return (uint32_t)(int32_t)value;
    }
}

double load_element(const void *address, int dtype) {
    switch (dtype) {
    case TLF_F16:
        return f16_value(*(const uint16_t *)address);
    case TLF_BF16:
        return bf16_value(*(const uint16_t *)address);
    case TLF_F32:
        return *(const float *)address;
    case TLF_E4M3:
        return e4m3_value(*(const uint8_t *)address);
    case TLF_I32:
        return *(const int32_t *)address;
    case TLF_I64:
        return (double)*(const int64_t *)address;
    default:
        return *(const uint8_t *)address;
    }
}

void store_element(void *address, int dtype, double value) {
    int64_t bits = dtype == TLF_I64 ? (int64_t)value : encode(dtype, value);
    memcpy(address, &bits, (size_t)dtype_size(dtype)); /* little-endian, as every CUDA host is */
}

/* Adding a number whose last place is the format's step leaves the rounding to the hardware. */
static inline double round_format(Format format, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    int64_t exponent = clamp64((int64_t)(bits >> 52 & 0x7FF) - 1023, lowest_exponent(format), 200);
    bits = (uint64_t)(exponent - format.fraction_bits + 52 + 1023) << 52;
    double large;
    memcpy(&large, &bits, sizeof large);
    return copysign(fabs(value) + large - large, value);
}

double round_to(int dtype, double value) {
    if (dtype == TLF_F32)
        return (float)value;
    if (dtype == TLF_E4M3)
        return fabs(value) > 448 ? copysign(448, value) : round_format(E4M3, value);
    double rounded = dtype == TLF_F16 ? round_format(F16, value) : round_format(BF16, value);
    return fabs(rounded) > largest_finite(dtype) ? copysign(INFINITY, value) : rounded;
}

VECTORISED void load_floats(const void *address, int dtype, int64_t stride, int64_t count,
                            float *out) {
    const uint16_t *halves = address;
    if (dtype == TLF_F16 && stride == 1) {
        for (int64_t i = 0; i < count; i++)
            out[i] = f16_value(halves[i]);
    } else if (dtype == TLF_BF16 && stride == 1) {
        for (int64_t i = 0; i < count; i++)
            out[i] = bf16_value(halves[i]);
    } else if (dtype == TLF_E4M3 && stride == 1) {
        for (int64_t i = 0; i < count; i++)
            out[i] = byte_value(((const uint8_t *)address)[i]);
    } else {
        int64_t step = stride * dtype_size(dtype);
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)load_element((const char *)address + i * step, dtype);
    }
}

const float e2m1_values[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                               -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

float e8m0_value(unsigned byte) {
    return byte == E8M0_NAN ? NAN : byte ? float_from_bits(byte << 23) : 0x1p-127f;
}

float e4m3_value(unsigned byte) {
    return (byte & 0x7F) == E4M3_NAN ? NAN : byte_value(byte);
}

unsigned e2m1_encode(double value) {
    return encode_format(E2M1, value);
}

unsigned e4m3_encode(double value) {
    return encode_format(E4M3, value);
}
