/* The AVX-512 variant. */
#ifdef __x86_64__

#define LANES 16
#define REGISTERS 32
#define TARGET __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#define KERNELS tlf_cpu_avx512
#include "cpu/vector.h"

#include <immintrin.h>

INLINE floats splat(float x) {
    return _mm512_set1_ps(x);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats larger(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

INLINE words zero_extend(halves x) {
    return (words)_mm512_cvtepu16_epi32((__m256i)x);
}

INLINE floats from_f16(halves x) {
    return _mm512_cvtph_ps((__m256i)x);
}

INLINE halves to_f16(floats x) {
    return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

INLINE floats e2m1_magnitude(words codes) {
    const floats table = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return _mm512_permutexvar_ps((__m512i)codes, table);
}

#include "cpu/table.h"

#endif
