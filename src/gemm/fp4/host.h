/* The host's side of the GEMM on FP4 tensor cores, which the families that have them share. */
#ifndef TLF_GEMM_FP4_HOST_H
#define TLF_GEMM_FP4_HOST_H

#include "gemm/fp4/params.h"
#include "gemm/variants.h"

/* A row of a family's table, whose kernel is in the image gemm_FAMILY. */
#define TLF_FP4_VARIANT(family, rows, depth, stages, block_threads)                                \
    {#family "_t128_r" #rows "_fp4",                                                               \
     TLF_FAMILY_##family,                                                                          \
     {TLF_FP4_TOKENS, rows, depth, TLF_GEMM_CHUNK},                                                \
     .types = TLF_TYPE(TLF_GEMM_CODES),                                                            \
     .features = TLF_READS(raw),                                                                   \
     .choices = TLF_CHOICE_BAND | TLF_CHOICE_TOKENS,                                               \
     .threads = (block_threads),                                                                   \
     .shared_bytes = TLF_FP4_SHARED_BYTES(rows, depth, stages),                                    \
     .blocks_per_sm = 1,                                                                           \
     .kernels = &(tlf_kernel){.image = &tlf_image_gemm_##family,                                   \
                              .name = "gemm_" #family "_t128_r" #rows "_fp4"}},

/* A family's `price` and `lay_out`. It needs no `describe`. */
tlf_status tlf_fp4_price(tlf_search *search, const tlf_variant *v);
void tlf_fp4_lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan);

/* It is 0 if every operand can be read in place, and there is then no first pass. */
size_t tlf_fp4_workspace_bytes(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan);

/* Says where the kernel finds its operands, and what the first pass must put there. */
tlf_status tlf_fp4_describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                            const tlf_cuda_scope *scope, void *workspace, tlf_fp4_params *p,
                            tlf_arrange_params *first);

tlf_kernel *tlf_fp4_first_pass(const tlf_arrange_params *first, const tlf_gpu *gpu, tlf_grid *grid);

#endif
