/* The conversions on the CPU: threads take equal runs of cells. */
#include "quant/convert.h"
#include "quant/dequantize_cell.h"
#include "quant/quantize_cell.h"
#include "quant/repack_cell.h"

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

static void find_top(const tlf_convert_params *p, int64_t index) {
    tlf_cell cell = tlf_cell_at(&p->tops, index);
    *tlf_top_at(&p->to, cell.layer, cell.row) = (uint8_t)tlf_top_among(&p->from, cell, 0, 1);
}

typedef void cell_function(const tlf_convert_params *p, int64_t index);

static void run(cell_function *function, const tlf_convert_params *p, int64_t count, int threads) {
#pragma omp parallel for num_threads(threads) if (count >= MIN_THREADED_CELLS)
    for (int64_t i = 0; i < count; i++)
        function(p, i);
}

void tlf_convert_cpu(tlf_conversion conversion, const tlf_convert_params *params, int threads) {
    static cell_function *const quantizers[] = {tlf_quantize_nvfp4_cell, tlf_quantize_mxfp4_cell,
                                                tlf_quantize_int4_cell};
    for (int32_t i = 0; i < params->globals; i++)
        find_global_scale(params, i, threads);
    if (params->tops.count)
        run(find_top, params, params->tops.count, threads);
    run(conversion == TLF_QUANTIZE     ? quantizers[params->to.format]
        : conversion == TLF_DEQUANTIZE ? tlf_dequantize_cell
                                       : tlf_repack_cell,
        params, params->cells.count, threads);
}
