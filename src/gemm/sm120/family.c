/* The GEMM's variants for RTX 50 and RTX PRO cards. */
#include "gemm/fp4/host.h"
#include "gemm/sm120/layout.h"

extern tlf_image tlf_image_gemm_sm120;

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(rows, depth, stages)                                                               \
    TLF_FP4_VARIANT(sm120, rows, depth, stages, TLF_GEMM_SM120_THREADS(rows))
#include "gemm/sm120/variants.def"
};

const tlf_gemm_family tlf_gemm_sm120 = {
    {variants, TLF_COUNT(variants)}, tlf_fp4_price, tlf_fp4_lay_out, NULL};
