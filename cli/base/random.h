/* A seeded generator (SplitMix64) whose streams are cheap to start, so that each row of a tensor
 * can have its own and the data does not depend on the number of threads.
 *
 * C leaves the order of a call's arguments open: draw in separate statements. */
#ifndef CLI_RANDOM_H
#define CLI_RANDOM_H

#include <math.h>

#include "base/util.h"

typedef struct {
    uint64_t state;
} Rng;

static inline uint64_t rng_next(Rng *rng) {
    uint64_t z = rng->state += 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static inline Rng rng_stream(uint64_t seed, uint64_t stream) {
    Rng rng = {seed ^ stream * 0xD1342543DE82EF95u};
    return (Rng){rng_next(&rng)};
}

/* Uniform in [0, 1). */
static inline double rng_unit(Rng *rng) {
    return (double)(rng_next(rng) >> 11) * 0x1p-53;
}

/* Uniform from low to high, both included. */
static inline int64_t rng_int(Rng *rng, int64_t low, int64_t high) {
    return low + (int64_t)(rng_next(rng) % (uint64_t)(high - low + 1));
}

static inline bool rng_chance(Rng *rng, double probability) {
    return rng_unit(rng) < probability;
}

/* From low to high with the given probability, and otherwise 0. */
static inline int64_t rng_maybe(Rng *rng, double probability, int64_t low, int64_t high) {
    return rng_chance(rng, probability) ? rng_int(rng, low, high) : 0;
}

static inline double rng_normal(Rng *rng) {
    double radius = sqrt(-2 * log(1 - rng_unit(rng)));
    return radius * cos(2 * M_PI * rng_unit(rng));
}

/* A size from 1 to high that favours tiny ones and those at or beside a tile's edge. */
static inline int64_t rng_size(Rng *rng, int64_t high) {
    int64_t size = rng_int(rng, 1, high);
    switch (rng_int(rng, 0, 4)) {
    case 0:
        return rng_int(rng, 1, min64(high, 17));
    case 1:
        return min64(high, round_up(size, 64) + rng_int(rng, -1, 1));
    default:
        return size;
    }
}

#define RNG_PICK(rng, ...)                                                                         \
    ((const double[]){__VA_ARGS__}[rng_int(rng, 0, COUNT(((const double[]){__VA_ARGS__})) - 1)])

static inline void rng_shuffle(Rng *rng, int64_t *items, int64_t count) {
    for (int64_t i = count - 1; i > 0; i--) {
        int64_t other = rng_int(rng, 0, i), item = items[i];
        items[i] = items[other];
        items[other] = item;
    }
}

#endif
