/* The block-sparse operator on the CPU, where pieces are row-major and the stack is 1. */
#ifndef TLF_BSR_CPU_H
#define TLF_BSR_CPU_H

#include "bsr/matrix.h"
#include "cpu/isa.h"

tlf_status tlf_bsr_cpu_gather(const tlf_bsr_gather *gather, int threads);

/* For a problem whose out is not empty. */
tlf_status tlf_bsr_cpu_matmul(const tlf_bsr_problem *problem, tlf_cpu_isa isa, int threads);

#endif
