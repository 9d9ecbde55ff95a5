/* From the public arguments of an NVFP4 GEMM to a checked problem. */
#ifndef TLF_GEMM_VALIDATE_H
#define TLF_GEMM_VALIDATE_H

#include "gemm/problem.h"

/* The list points into `args`. */
tlf_tensor_list tlf_nvfp4_tensors(const tlf_nvfp4_gemm_args *args);

/* Checks every rule but those on `exec`, and reads no tensor. */
tlf_status tlf_nvfp4_validate(const tlf_nvfp4_gemm_args *args, tlf_gemm_problem *problem);

#endif
