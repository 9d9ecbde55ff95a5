/* A GPU's limits follow from its clock and memory bus. The CPU's are measured once, on all its
 * threads: fp32 multiply-adds in the widest vectors it has, and a read of a large buffer. */
#include "roofline.h"

#include <math.h>
#include <stdlib.h>

#include "device.h"

enum { CHAINS = 12, STEPS = 1 << 19, TRIALS = 5 };

/* Runs independent chains of multiply-adds, and returns their FLOP. */
#define DEFINE_MULTIPLY_ADDS(name, lanes, attributes)                                              \
    attributes static double name(void) {                                                          \
        typedef float Vector __attribute__((vector_size(4 * (lanes))));                            \
        volatile float opaque = 0.5f;                                                              \
        Vector factor = (Vector){0} + opaque, sums[CHAINS];                                        \
        for (int i = 0; i < CHAINS; i++)                                                           \
            sums[i] = factor + (float)i;                                                           \
        for (int step = 0; step < STEPS; step++) {                                                 \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] =                    \
                sums[i] * factor + factor;                                                         \
        }                                                                                          \
        for (int i = 0; i < CHAINS; i++)                                                           \
            factor += sums[i];                                                                     \
        volatile Vector used = factor;                                                             \
        (void)used;                                                                                \
        return 2.0 * (lanes)*CHAINS * STEPS;                                                       \
    }

DEFINE_MULTIPLY_ADDS(multiply_adds_128, 4, )
#ifdef __x86_64__
DEFINE_MULTIPLY_ADDS(multiply_adds_256, 8, __attribute__((target("avx2,fma"))))
DEFINE_MULTIPLY_ADDS(multiply_adds_512, 16, __attribute__((target("avx512f"))))
#endif

static double multiply_adds(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return multiply_adds_512();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return multiply_adds_256();
#endif
    return multiply_adds_128();
}

/* A trial takes about a millisecond, and a busy machine can spoil many in a row. */
static bool wants_trial(int trial, double began) {
    return trial < TRIALS || now_seconds() - began < 0.2;
}

static double measure_flops(void) {
    double best = 0, began = now_seconds();
    for (int trial = 0; wants_trial(trial, began); trial++) {
        double flops = 0, start = now_seconds();
#pragma omp parallel reduction(+ : flops)
        flops += multiply_adds();
        best = fmax(best, flops / (now_seconds() - start));
    }
    return best;
}

static double measure_bandwidth(void) {
    enum { WORDS = 20 << 20, LINE = 8 };
    uint64_t *words = allocate(WORDS * sizeof *words);
#pragma omp parallel for
    for (int64_t i = 0; i < WORDS; i += LINE)
        words[i] = (uint64_t)i;
    double best = 0, began = now_seconds();
    for (int trial = 0; wants_trial(trial, began); trial++) {
        uint64_t sum = 0;
        double start = now_seconds();
#pragma omp parallel for reduction(+ : sum)
        for (int64_t i = 0; i < WORDS; i += LINE) /* one word brings in its cache line */
            sum += words[i];
        best = fmax(best, WORDS * sizeof *words / (now_seconds() - start));
        volatile uint64_t used = sum;
        (void)used;
    }
    free(words);
    return best;
}

/* Dense 16-bit tensor-core FLOP per clock and multiprocessor, with fp32 accumulation. Within other
 * compute capabilities it differs from card to card. */
static double tensor_rate(int compute_capability) {
    return compute_capability == 90 ? 4096 : compute_capability == 80 ? 2048 : NAN;
}

const Roofline *device_roofline(void) {
    static Roofline roofline;
    const tlf_device_info *info = &device.info;
    if (roofline.source)
        return &roofline;
    if (!device.is_gpu) {
        roofline = (Roofline){measure_flops(), measure_bandwidth(), "measured, in fp32"};
        return &roofline;
    }
    double clock = info->clock_khz ? 1e3 * info->clock_khz : NAN;
    roofline.flops = tensor_rate(info->compute_capability) * info->processors * clock;
    roofline.bytes = info->memory_bytes_per_second ? (double)info->memory_bytes_per_second : NAN;
    roofline.source = "nominal, at the highest clock";
    return &roofline;
}
