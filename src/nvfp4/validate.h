/* From the public arguments of an NVFP4 GEMM to a checked problem. */
#ifndef TLF_NVFP4_VALIDATE_H
#define TLF_NVFP4_VALIDATE_H

#include "nvfp4/problem.h"

/* The tensors of a call, its output first. They point into its arguments. */
typedef struct tlf_nvfp4_tensors {
    tlf_named_tensor list[13];
} tlf_nvfp4_tensors;

tlf_nvfp4_tensors tlf_nvfp4_tensors_of(const tlf_nvfp4_gemm_args *args);

/* Checks every rule but those on `exec`, and reads no tensor. */
tlf_status tlf_nvfp4_validate(const tlf_nvfp4_gemm_args *args, tlf_nvfp4_problem *problem);

#endif
