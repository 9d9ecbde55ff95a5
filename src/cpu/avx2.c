/* The AVX2 variant. It also needs FMA and F16C. */
#ifdef __x86_64__

#define LANES 8
#define REGISTERS 16
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define KERNELS tlf_cpu_avx2
#include "cpu/vector.h"

#include <immintrin.h>

INLINE floats splat(float x) {
    return _mm256_set1_ps(x);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats larger(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

INLINE words zero_extend(halves x) {
    return (words)_mm256_cvtepu16_epi32((__m128i)x);
}

INLINE floats from_f16(halves x) {
    return _mm256_cvtph_ps((__m128i)x);
}

INLINE halves to_f16(floats x) {
    return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE floats e2m1_magnitude(words codes) {
    return _mm256_permutevar8x32_ps((floats){0, 0.5f, 1, 1.5f, 2, 3, 4, 6}, (__m256i)codes);
}

#include "cpu/table.h"

#endif
