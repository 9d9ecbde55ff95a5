/* The conversions on the CPU: threads take equal runs of cells. */
#include "quant/convert.h"
#include "quant/convert_cell.h"

/* Fewer cells than this take less time than waking the threads. */
enum { MIN_THREADED_CELLS = 1024 };

static void find_global_scale(const tlf_convert_params *p, int64_t index, int threads) {
    int64_t count = p->cells_per_global;
    uint32_t amax = 0;
#pragma omp parallel for num_threads(threads) if (count >= MIN_THREADED_CELLS) reduction(max : amax)
    for (int64_t i = 0; i < count; i++)
        amax = (uint32_t)tlf_max(amax, tlf_finite_amax_of_cell(p, index * count + i));
    tlf_store_global_scale(p, index, amax);
}

void tlf_convert_cpu(tlf_conversion conversion, const tlf_convert_params *params, int threads) {
    for (int32_t i = 0; i < params->globals; i++)
        find_global_scale(params, i, threads);
    int64_t count = params->cells.count;
#pragma omp parallel for num_threads(threads) if (count >= MIN_THREADED_CELLS)
    for (int64_t i = 0; i < count; i++) {
        if (conversion == TLF_QUANTIZE)
            tlf_quantize_cell(params, i);
        else if (conversion == TLF_DEQUANTIZE)
            tlf_dequantize_cell(params, i);
        else
            tlf_repack_cell(params, i);
    }
}
