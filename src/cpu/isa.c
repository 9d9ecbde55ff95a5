#include "cpu/isa.h"

#include "core/integers.h"

static TLF_FITTED tlf_variant rows[] = {
    {.name = "cpu_generic"}, {.name = "cpu_avx2"}, {.name = "cpu_avx512"}};
static const tlf_variant_table table = {rows, TLF_COUNT(rows)};
const tlf_variants tlf_cpu_variants = {.families = {&table}};

#ifdef __x86_64__
#include <cpuid.h>
#include <stdatomic.h>

/* Older compilers' __builtin_cpu_supports lacks F16C. The answer is kept, since cpuid is slow in a
 * virtual machine. */
static bool has_f16c(void) {
    static atomic_int known = -1;
    if (known < 0) {
        unsigned a, b, c, d;
        known = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    }
    return known;
}
#endif

bool tlf_cpu_runs(tlf_cpu_isa isa) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    if (isa == TLF_CPU_AVX2)
        return avx2;
    if (isa == TLF_CPU_AVX512)
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
    return isa == TLF_CPU_GENERIC;
}

tlf_cpu_isa tlf_cpu_best(void) {
    if (tlf_cpu_runs(TLF_CPU_AVX512))
        return TLF_CPU_AVX512;
    return tlf_cpu_runs(TLF_CPU_AVX2) ? TLF_CPU_AVX2 : TLF_CPU_GENERIC;
}
