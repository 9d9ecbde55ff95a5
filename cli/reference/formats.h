/* Number formats, from their definitions. Nothing here is shared with the library. */
#ifndef CLI_FORMATS_H
#define CLI_FORMATS_H

#include <tilefish.h>

#include "base/util.h"

/* Compiles a hot loop for AVX2 as well. ThreadSanitizer cannot run the resolver that this needs. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) &&                            \
    !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum { E4M3_ONE = 0x38, E4M3_NAN = 0x7F, E2M1_ONE = 2, E8M0_NAN = 0xFF };

int64_t dtype_size(int dtype);

/* Half the distance from 1 to the next number of a floating-point type. */
double unit_roundoff(int dtype);
double largest_finite(int dtype);
/* The most that rounding a number of this magnitude to the type can move it. */
double rounding_error(int dtype, double magnitude);

/* An element's bits, rounded to nearest even, for any type of at most 4 bytes. */
uint32_t encode(int dtype, double value);
double load_element(const void *address, int dtype);
void store_element(void *address, int dtype, double value);
/* To a floating-point type. Only e4m3 saturates. */
double round_to(int dtype, double value);

/* Widens `count` floating-point elements that lie `stride` elements apart. */
void load_floats(const void *address, int dtype, int64_t stride, int64_t count, float *out);

extern const float e2m1_values[16];
float e8m0_value(unsigned byte);
float e4m3_value(unsigned byte);
/* Both round to nearest even and saturate. */
unsigned e2m1_encode(double value);
unsigned e4m3_encode(double value);

#endif
