/* From the public arguments of a layer of experts to a checked problem. */
#ifndef TLF_MOE_VALIDATE_H
#define TLF_MOE_VALIDATE_H

#include "moe/problem.h"
#include "quant/matrix.h"

/* A call's own copy of its arguments. */
typedef struct tlf_moe_inputs {
    tlf_moe_args args;
    tlf_matrix_arg gate, up, down;
} tlf_moe_inputs;

/* Copies `args`, and checks every rule but those on `exec`. It reads no tensor. The list points
 * into `inputs`. */
tlf_status tlf_moe_validate(const tlf_moe_args *args, tlf_moe_inputs *inputs,
                            tlf_moe_problem *problem, tlf_tensor_list *tensors);

#endif
