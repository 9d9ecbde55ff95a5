/* The kinds of field that belong to one operator's structs. */
#ifndef TILEFISH_PYTHON_KINDS_H
#define TILEFISH_PYTHON_KINDS_H

#include "fields.h"

/* COMPOUND, for tlf_attention_args. The alignment is that of PyTorch's causality: top-left, unless
 * its flag is set. It is read after `causal`. */
extern const kind scale_kind, v_factor_kind, window_kind, alignment_kind;

/* For a tensor whose missing leading dimensions are 1. */
extern const kind four_dims_kind;

/* COMPOUND, for tlf_attention_merge_args: its outs and lses. */
extern const kind parts_kind;

/* A pointer to a tlf_matrix travels as data, scales, global scales or None, global scale, facts and
 * zeros. If there are no facts, the matrix is absent. Each nvfp4 kind is for the operators that
 * know only that format: it has no zeros, and only the first three facts. */
extern const kind matrix_kind, nvfp4_kind;

/* A matrix with no tensors, from (layout, rows, K, format, block, scale type, has zeros). */
tlf_matrix read_facts(call *c, PyObject *facts);

/* COMPOUND, for tlf_gemm_args: as a matrix, whose data is a dense `a` if it is absent. */
extern const kind gemm_input_kind, nvfp4_input_kind;

/* COMPOUND, for tlf_quantize_args: a matrix with one more argument, the global scales to find,
 * before those that are given. */
extern const kind quantized_kind, nvfp4_quantized_kind;

/* For a tlf_gate. */
extern const kind gate_kind;

#endif
