/* The kinds of field that belong to one operator's structs. */
#ifndef TILEFISH_PYTHON_KINDS_H
#define TILEFISH_PYTHON_KINDS_H

#include "fields.h"

/* COMPOUND, for tlf_attention_args. The alignment is that of PyTorch's causality: top-left, unless
 * its flag is set. It is read after `causal`. */
extern const kind scale_kind, window_kind, alignment_kind;

/* For a tensor whose missing leading dimensions are 1. */
extern const kind four_dims_kind;

/* COMPOUND, for tlf_attention_merge_args: its outs and lses. */
extern const kind parts_kind;

/* A tlf_nvfp4 travels as data, scales, global scales or None, global scale, and (layout, rows, K).
 * If the last is empty, the matrix is absent. */
extern const kind nvfp4_kind;

/* COMPOUND, for tlf_nvfp4_gemm_args: as a tlf_nvfp4, whose data is a dense `a` if it is absent. */
extern const kind gemm_input_kind;

/* COMPOUND, for tlf_nvfp4_quantize_args: a tlf_nvfp4 with one more argument, the global scales to
 * find, before those that are given. */
extern const kind quantized_kind;

#endif
