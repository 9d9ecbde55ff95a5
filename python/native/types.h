/* The element types that a tensor may have. */
#ifndef TILEFISH_PYTHON_TYPES_H
#define TILEFISH_PYTHON_TYPES_H

#include <dlpack/dlpack.h>

#include "tilefish.h"

/* Indexed by tlf_dtype. A number that has no row has no name. */
static const struct element_type {
    const char *name; /* PyTorch's */
    uint8_t code;     /* DLPack's */
    uint8_t bits;
} element_types[] = {
    [TLF_F16] = {"float16", kDLFloat, 16}, [TLF_BF16] = {"bfloat16", kDLBfloat, 16},
    [TLF_F32] = {"float32", kDLFloat, 32}, [TLF_I32] = {"int32", kDLInt, 32},
    [TLF_I64] = {"int64", kDLInt, 64},     [TLF_BOOL] = {"bool", kDLBool, 8},
    [TLF_U8] = {"uint8", kDLUInt, 8},      [TLF_E4M3] = {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
};

enum { ELEMENT_TYPES = sizeof element_types / sizeof *element_types };

#endif
