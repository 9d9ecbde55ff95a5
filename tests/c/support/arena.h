/* Memory for a test's tensors. For the CPU it is real and small. For CUDA it is addresses with
 * nothing behind them, so any size will do, and host code that touches a tensor crashes. */
#ifndef TESTS_ARENA_H
#define TESTS_ARENA_H

#include "support/testing.h"

/* Forgets all buffers, and sets the back end of the arguments that are made from now on. */
void start_on(tlf_backend backend);
tlf_exec current_exec(void);

void *take(size_t bytes);
tlf_tensor tensor_of(tlf_dtype dtype, int ndim, const int64_t *shape);

#define TENSOR(dtype, ...)                                                                         \
    tensor_of((dtype), TLF_COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* The same shape in new memory, with rows `padding` elements further apart. */
tlf_tensor padded(tlf_tensor t, int padding);

/* The same shape in new memory that starts `bytes` off alignment. */
tlf_tensor shifted(tlf_tensor t, int bytes);

/* Whether one buffer holds the whole range. */
bool arena_holds(const void *start, size_t bytes);

/* For the CPU: fills every buffer with a pattern, and tells whether it is still there. */
void arena_poison(void);
bool arena_untouched(void);

#endif
