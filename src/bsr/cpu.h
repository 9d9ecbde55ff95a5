/* The block-sparse operator on the CPU, where pieces are row-major and the stack is 1. */
#ifndef TLF_BSR_CPU_H
#define TLF_BSR_CPU_H

#include "bsr/problem.h"
#include "cpu/kernels.h"

static inline tlf_cpu_view tlf_bsr_view_at(const tlf_bsr_dense *d, int64_t row, int64_t column) {
    int64_t row_stride = d->column_major ? 1 : d->stride;
    int64_t col_stride = d->column_major ? d->stride : 1;
    int64_t offset = (row * row_stride + column * col_stride) * tlf_dtype_bytes(d->dtype);
    return (tlf_cpu_view){(char *)d->data + offset, d->dtype, row_stride, col_stride};
}

tlf_status tlf_bsr_cpu_gather(const tlf_bsr_gather *gather, int threads);

/* Both are for an out that is not empty. */
tlf_status tlf_bsr_cpu_matmul(const tlf_bsr_problem *problem, tlf_cpu_isa isa, int threads);
tlf_status tlf_bsr_cpu_product(const tlf_bsr_product *product, const tlf_bsr_dense *out,
                               tlf_cpu_isa isa, int threads);

#endif
