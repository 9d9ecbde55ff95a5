/* Tensors for the CPU in memory of the exact size, so that ASan sees any access past the end. */
#ifndef FUZZ_TENSORS_H
#define FUZZ_TENSORS_H

#include "core/tensor.h"
#include "input.h"

#define ON_ONE_THREAD .exec = {.threads = 1}
#define DENSE(dtype, ...)                                                                          \
    dense((dtype), TLF_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Calls draw_from() too. */
void begin_tensors(const uint8_t *data, size_t bytes);
void free_tensors(void);

size_t bytes_of(const tlf_tensor *t);

/* Its bytes are random: the fuzzer's own would run out. */
tlf_tensor dense(int32_t dtype, int ndim, const int64_t *shape);

/* 16-bit values that are finite and under 2, in either type. */
tlf_tensor modest(tlf_tensor t);

/* Most are from -1 to `high`, and the rest are anything. */
tlf_tensor mostly_up_to(tlf_tensor t, int64_t high);

#endif
