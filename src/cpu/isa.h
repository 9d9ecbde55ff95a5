/* The CPU variants, which all operators share: one per instruction set. */
#ifndef TLF_CPU_ISA_H
#define TLF_CPU_ISA_H

#include "core/choice.h"

#include <stdbool.h>

typedef enum tlf_cpu_isa { TLF_CPU_GENERIC, TLF_CPU_AVX2, TLF_CPU_AVX512 } tlf_cpu_isa;

/* One table, in the order of tlf_cpu_isa. */
extern const tlf_variants tlf_cpu_variants;

static inline tlf_cpu_isa tlf_cpu_isa_of(const tlf_variant *v) {
    return (tlf_cpu_isa)(v - tlf_variant_at(&tlf_cpu_variants, 0));
}

bool tlf_cpu_runs(tlf_cpu_isa isa);
tlf_cpu_isa tlf_cpu_best(void);

#endif
