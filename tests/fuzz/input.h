/* Makes the tests' random numbers come from a fuzzer's bytes, and their failures abort. */
#ifndef FUZZ_INPUT_H
#define FUZZ_INPUT_H

#include "support/testing.h"

/* Once the bytes run out, between() gives its lower bound. */
void draw_from(const uint8_t *data, size_t bytes);

/* Unlike ONE_IN(), false once they have. */
static inline bool one_in(int n) {
    return between(1, n) == n;
}

#endif
