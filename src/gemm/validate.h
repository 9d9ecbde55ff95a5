/* From the public arguments of a GEMM to a checked problem. */
#ifndef TLF_GEMM_VALIDATE_H
#define TLF_GEMM_VALIDATE_H

#include "gemm/problem.h"
#include "quant/matrix.h"

/* A call's own copy of its arguments. */
typedef struct tlf_gemm_inputs {
    tlf_gemm_args args;
    tlf_matrix_arg a_matrix, b, b2;
} tlf_gemm_inputs;

/* Copies `args`, and checks every rule but those on `exec`. It reads no tensor. The list points
 * into `inputs`. */
tlf_status tlf_gemm_validate(const tlf_gemm_args *args, tlf_matrix_labels a_labels,
                             tlf_gemm_inputs *inputs, tlf_gemm_problem *problem,
                             tlf_tensor_list *tensors);

/* The rules that a layer of experts shares. */
tlf_status tlf_check_precision(int32_t precision);
tlf_status tlf_check_gate(const char *name, const tlf_gate *gate, bool gated);
tlf_status tlf_check_gated_pair(const tlf_matrix_arg *second, const tlf_matrix_arg *first);
tlf_status tlf_check_runs_on(const tlf_exec *exec, const tlf_matrix_arg *weights);

#endif
