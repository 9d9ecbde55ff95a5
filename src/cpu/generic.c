/* The variant for any processor: 128-bit vectors, which the compiler maps to what the target has.
 */
#define LANES 4
#define REGISTERS 16
#define TARGET
#define KERNELS tlf_cpu_generic
#include "cpu/vector.h"

INLINE floats splat(float x) {
    return (floats){x, x, x, x};
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return a * b + c;
}

INLINE floats larger(floats a, floats b) {
    return choose((words)(a > b), a, b);
}

INLINE floats smaller(floats a, floats b) {
    return choose((words)(a < b), a, b);
}

INLINE words zero_extend(halves x) {
    return __builtin_convertvector(x, words);
}

INLINE floats from_f16(halves x) {
    words bits = zero_extend(x), code = bits & 0x7fff;
    floats normal = (floats)((code << 13) + ((127 - 15) << 23));
    floats subnormal = (floats)(code | tlf_bits_of(0.5f)) - 0.5f; /* whose last place is 2^-24 */
    floats special = (floats)(code << 13 | TLF_F32_INFINITY);
    floats finite = choose((words)(code < 0x400), subnormal, normal);
    return with_sign(choose((words)(code < 0x7c00), finite, special), bits << 16);
}

INLINE halves to_f16(floats x) {
    return (halves){tlf_f32_to_f16(x[0]), tlf_f32_to_f16(x[1]), tlf_f32_to_f16(x[2]),
                    tlf_f32_to_f16(x[3])};
}

/* Read as a normal number, a code is right from 1 up, but 0 and 0.5 come out as 0.5 and 0.75.
 * 2x - 1 mends those two, and is no smaller than x for the rest. */
INLINE floats e2m1_magnitude(words codes) {
    floats x = (floats)(((codes & 7) << 22) + tlf_bits_of(0.5f));
    return smaller(x, 2 * x - 1);
}

#include "cpu/table.h"
