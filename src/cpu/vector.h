/* The vector types that the routines are written in. Each variant's file defines these macros,
 * includes this header, fills in the primitives declared here, and includes cpu/table.h:
 *
 *   LANES       the floats in a vector
 *   REGISTERS   the vector registers that the micro-kernel may count on
 *   TARGET      the function attribute that enables the instruction set
 *   KERNELS     the name of the variant's table */
#ifndef TLF_CPU_VECTOR_H
#define TLF_CPU_VECTOR_H

#include "core/formats.h"

#define ROUTINE static TARGET
#define INLINE static inline TARGET __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats splat(float x);
INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats larger(floats a, floats b); /* both give b if either is NaN */
INLINE floats smaller(floats a, floats b);
INLINE words zero_extend(halves x);
INLINE floats from_f16(halves x);
INLINE halves to_f16(floats x);
INLINE floats e2m1_magnitude(words codes); /* reads the low three bits */

INLINE floats load(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void save(float *to, floats x) {
    memcpy(to, &x, sizeof x);
}

/* `condition` is the result of a vector comparison. */
INLINE floats choose(words condition, floats if_true, floats if_false) {
    return (floats)((condition & (words)if_true) | (~condition & (words)if_false));
}

INLINE floats absolute(floats x) {
    return (floats)((words)x & TLF_F32_MAGNITUDE);
}

/* `magnitude` with the top bit of `sign`. */
INLINE floats with_sign(floats magnitude, words sign) {
    return (floats)((words)magnitude | (sign & ~TLF_F32_MAGNITUDE));
}

#endif
