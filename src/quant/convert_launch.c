/* Sizing and launching the conversion kernels. */
#include "cuda/launch.h"
#include "quant/convert.h"

enum {
    RESIDENT_BLOCKS = 2048 / TLF_CONVERT_THREADS, /* the most that an SM holds */
    /* Several waves of blocks leave a short tail, however many of them an SM really holds. */
    WAVES = 8
};

extern tlf_image tlf_image_quant_convert;

#define KERNEL(kernel_name)                                                                        \
    { .image = &tlf_image_quant_convert, .name = (kernel_name) }

static tlf_kernel maxima_kernel = KERNEL("tlf_find_maxima");
static tlf_kernel globals_kernel = KERNEL("tlf_find_globals");
static tlf_kernel tops_kernel = KERNEL("tlf_find_tops");
static tlf_kernel dequantize_kernel = KERNEL("tlf_dequantize_cells");
static tlf_kernel repack_kernel = KERNEL("tlf_repack_cells");
static tlf_kernel quantize_kernels[] = {[TLF_FORMAT_NVFP4] = KERNEL("tlf_quantize_nvfp4_cells"),
                                        [TLF_FORMAT_MXFP4] = KERNEL("tlf_quantize_mxfp4_cells"),
                                        [TLF_FORMAT_INT4] = KERNEL("tlf_quantize_int4_cells")};

size_t tlf_convert_plan(tlf_convert_params *params, const tlf_gpu *gpu) {
    if (!params->globals)
        return 0;
    int64_t useful = tlf_ceil_div(params->cells_per_global, TLF_CONVERT_THREADS);
    int64_t room = (int64_t)gpu->sms * RESIDENT_BLOCKS / params->globals;
    params->parts = (int32_t)tlf_max(tlf_min(useful, room), 1);
    return (size_t)tlf_round_up((int64_t)params->globals * params->parts * 4, 16);
}

/* Every kernel strides through the work that its grid does not cover. */
static tlf_grid grid_for(int64_t blocks, const tlf_gpu *gpu) {
    return (tlf_grid){.blocks = (int)tlf_min(blocks, (int64_t)gpu->sms * RESIDENT_BLOCKS * WAVES),
                      .threads = TLF_CONVERT_THREADS};
}

static tlf_status find_global_scales(const tlf_convert_params *params,
                                     const tlf_cuda_scope *scope) {
    tlf_grid parts = grid_for((int64_t)params->globals * params->parts, scope->gpu);
    tlf_grid globals = grid_for(params->globals, scope->gpu);
    TLF_TRY(tlf_cuda_prepare(scope, &globals_kernel, globals));
    TLF_TRY(tlf_cuda_launch(scope, &maxima_kernel, parts, params));
    return tlf_cuda_launch(scope, &globals_kernel, globals, params);
}

tlf_status tlf_convert_launch(tlf_conversion conversion, const tlf_convert_params *params,
                              const tlf_cuda_scope *scope) {
    tlf_kernel *kernel = conversion == TLF_QUANTIZE     ? &quantize_kernels[params->to.format]
                         : conversion == TLF_DEQUANTIZE ? &dequantize_kernel
                                                        : &repack_kernel;
    tlf_grid grid = grid_for(tlf_ceil_div(params->cells.count, TLF_CONVERT_THREADS), scope->gpu);
    if (grid.blocks && (params->globals || params->tops.count))
        TLF_TRY(tlf_cuda_prepare(scope, kernel, grid));
    if (params->globals)
        TLF_TRY(find_global_scales(params, scope));
    if (params->tops.count) {
        int64_t blocks = tlf_ceil_div(params->tops.count, TLF_CONVERT_THREADS / TLF_TOP_LANES);
        TLF_TRY(tlf_cuda_launch(scope, &tops_kernel, grid_for(blocks, scope->gpu), params));
    }
    return grid.blocks ? tlf_cuda_launch(scope, kernel, grid, params) : TLF_OK;
}
