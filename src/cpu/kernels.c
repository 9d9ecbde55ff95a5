#include "cpu/kernels.h"

extern const tlf_cpu_kernels tlf_cpu_generic, tlf_cpu_avx2, tlf_cpu_avx512;

const tlf_cpu_kernels *tlf_cpu_kernels_for(tlf_cpu_isa isa) {
    switch (isa) {
#ifdef __x86_64__
    case TLF_CPU_AVX512:
        return &tlf_cpu_avx512;
    case TLF_CPU_AVX2:
        return &tlf_cpu_avx2;
#endif
    default:
        return &tlf_cpu_generic;
    }
}
