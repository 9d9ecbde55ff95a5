/* Compiles the routines for the variant that includes this, and gathers them in its table. */
#ifndef TLF_CPU_TABLE_H
#define TLF_CPU_TABLE_H

#include "cpu/convert.h"
#include "cpu/elementwise.h"
#include "cpu/multiply.h"

const tlf_cpu_kernels KERNELS = {
    .lanes = LANES,
    .pack = pack,
    .store = store,
    .multiply = multiply,
    .scale_columns = scale_columns,
    .soft_limit = soft_limit,
    .gate = gate,
    .softmax_step = softmax_step,
    .expand_e2m1 = expand_e2m1,
    .expand_int4 = expand_int4,
};

#endif
