/* The element types. For C and for kernels. */
#ifndef TLF_CORE_TYPES_H
#define TLF_CORE_TYPES_H

#include "core/integers.h"
#include "tilefish.h"

/* X(tlf_dtype, its name in messages, bytes) */
#define TLF_DTYPES(X)                                                                              \
    X(TLF_NONE, "absent", 0)                                                                       \
    X(TLF_F16, "fp16", 2)                                                                          \
    X(TLF_BF16, "bf16", 2)                                                                         \
    X(TLF_F32, "fp32", 4)                                                                          \
    X(TLF_I32, "int32", 4)                                                                         \
    X(TLF_I64, "int64", 8)                                                                         \
    X(TLF_BOOL, "bool", 1)                                                                         \
    X(TLF_U8, "uint8", 1)                                                                          \
    X(TLF_E4M3, "e4m3", 1)

/* Sets of types. */
#define TLF_TYPE(dtype) (1u << (dtype))
#define TLF_TYPES_16 (TLF_TYPE(TLF_F16) | TLF_TYPE(TLF_BF16))
#define TLF_TYPES_FLOAT (TLF_TYPES_16 | TLF_TYPE(TLF_F32))

/* The first expression for fp16, and the second for bf16. Any other type stops the host, where
 * the CPU's tests meet it, and costs a kernel nothing. So no type passes for another. */
#ifdef __CUDA_ARCH__
#define TLF_BY_16_BIT_TYPE(dtype, for_f16, for_bf16) ((dtype) == TLF_F16 ? (for_f16) : (for_bf16))
#else
#define TLF_BY_16_BIT_TYPE(dtype, for_f16, for_bf16)                                               \
    ((dtype) == TLF_F16 ? (for_f16)                                                                \
                        : ((dtype) == TLF_BF16 ? (void)0 : __builtin_trap(), (for_bf16)))
#endif

/* 0 for an unknown type. */
TLF_INLINE int tlf_dtype_bytes(int32_t dtype) {
#define X(type, name, bytes) dtype == (type) ? (bytes):
    return TLF_DTYPES(X) 0;
#undef X
}

#endif
