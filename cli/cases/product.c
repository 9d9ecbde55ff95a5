/* What the cases of the GEMM and of a layer of experts share. */
#include "cases/product.h"

#include "device.h"

const Need product_needs[] = {
    {"--slope", "--activation clamped"},
    {"--limit", "--activation clamped"},
    {"--offset", "--activation clamped"},
    {0},
};

tlf_gate gate_of(int64_t activation, double slope, double limit, double offset) {
    if (activation != TLF_CLAMPED_SILU)
        return (tlf_gate){.activation = (int32_t)activation};
    return (tlf_gate){TLF_CLAMPED_SILU, (float)slope, (float)limit, (float)offset};
}

Array *vector_array(Job *job, const char *name, int64_t dtype, int64_t count, int64_t cols,
                    int64_t pad, int64_t shift) {
    if (!dtype)
        return NULL;
    tlf_tensor view = view_layout((int)dtype, NULL, pad, SHAPE(max64(count, 1), cols));
    Array *array = job_array(job, name, ROLE_INPUT, view, shift);
    array->squeezed = !count;
    return array;
}

Arithmetic exact_arithmetic(int dtype) {
    return (Arithmetic){.kind = device.is_gpu ? ON_GPU : ON_CPU, .dtype = dtype};
}

void expect_estimates(Job *job, const Array *out, const int64_t *rows, int64_t count,
                      const Estimate *results) {
    int dtype = out->host.dtype;
    int64_t cols = out->host.shape[out->host.ndim - 1];
    Expectation *e = job_expect(job, out, count, cols);
    for (int64_t i = 0; i < count; i++)
        e->first[i] = rows[i] * cols;
#pragma omp parallel for if (count * cols > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < count * cols; i++) {
        Estimate x = results[i];
        bool certain = x.error == 0 && round_to(dtype, x.value) == x.value;
        e->want[i] = x.value;
        e->tolerance[i] = certain ? 0 : x.error + rounding_error(dtype, fabs(x.value) + x.error);
    }
}
