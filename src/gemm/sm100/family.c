/* The GEMM's variants for the B200 and its kin. */
#include "gemm/fp4/host.h"
#include "gemm/sm100/layout.h"

extern tlf_image tlf_image_gemm_sm100;

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(rows, depth, stages)                                                               \
    TLF_FP4_VARIANT(sm100, rows, depth, stages, TLF_GEMM_SM100_THREADS)
#include "gemm/sm100/variants.def"
};

const tlf_gemm_family tlf_gemm_sm100 = {
    {variants, TLF_COUNT(variants)}, tlf_fp4_price, tlf_fp4_lay_out, NULL};
