/* Running a validated conversion on each back end. Any of them may be empty. */
#ifndef TLF_QUANT_CONVERT_H
#define TLF_QUANT_CONVERT_H

#include "cuda/device.h"
#include "quant/convert_params.h"

typedef enum tlf_conversion { TLF_QUANTIZE, TLF_DEQUANTIZE, TLF_REPACK } tlf_conversion;

/* Takes the conversion's public arguments. `name` is the call's in the log. */
tlf_status tlf_convert(tlf_conversion conversion, const char *name, const void *args);

void tlf_convert_cpu(tlf_conversion conversion, const tlf_convert_params *params, int threads);

/* Sets params->parts, and returns the bytes of workspace that the GPU needs. */
size_t tlf_convert_plan(tlf_convert_params *params, const tlf_gpu *gpu);

tlf_status tlf_convert_launch(tlf_conversion conversion, const tlf_convert_params *params,
                              const tlf_cuda_scope *scope);

#endif
