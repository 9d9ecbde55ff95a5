/* What the model's host and device sides agree on. docs/testing.md describes the model. */
#ifndef TESTS_MODEL_H
#define TESTS_MODEL_H

#include "gemm/fp4/params.h"

#define MODEL_REFUSALS(X)                                                                          \
    X(STALLED, "a barrier's phase never ended")                                                    \
    X(UNCOMMITTED, "products were started and never committed")                                    \
    X(IDLE, "the block's threads never ended")                                                     \
    X(NO_FENCE_AFTER, "tcgen05 follows a barrier with no fence::after_thread_sync")                \
    X(NO_FENCE_BEFORE, "a barrier follows tcgen05 with no fence::before_thread_sync")              \
    X(NO_LOAD_WAIT, "a load of tensor memory has no wait::ld")                                     \
    X(NO_PROXY_FENCE, "a stage that was read is freed with no fence.proxy.async")                  \
    X(BAD_ALLOCATION, "an allocation is a second one, or not of 32, 64 ... 512 columns")           \
    X(BAD_FREE, "a dealloc is not of what its warp allocated")                                     \
    X(LEAK, "the block ended with no dealloc")                                                     \
    X(BAD_MATRIX, "a matrix descriptor has wrong reserved bits, or is off its swizzle")            \
    X(BAD_PRODUCT, "an instruction descriptor is not of NVFP4")                                    \
    X(OUTSIDE_SHARED, "a matrix lies outside the kernel's shared memory")                          \
    X(OUTSIDE_COLUMNS, "columns lie outside the allocation")                                       \
    X(MISALIGNED, "scales start on an odd column")                                                 \
    X(FOREIGN_LANES, "an address names lanes that the instruction may not use")                    \
    X(DIVERGED, "a warp's threads give different operands")                                        \
    X(SECOND_ISSUER, "a second thread issues, and nothing orders it with the first")               \
    X(COPY_TOO_EARLY, "a copy overwrites columns that a product may still use")                    \
    X(LOAD_TOO_EARLY, "a load reads columns that a product may still use")                         \
    X(FREE_TOO_EARLY, "a dealloc comes before the products have ended")

/* TILEFISH_MODEL_FAULT plants one of these between a kernel and the model. */
#define MODEL_FAULTS(X)                                                                            \
    X(none)                                                                                        \
    X(no_fence_after)                                                                              \
    X(no_fence_before)                                                                             \
    X(no_load_wait)                                                                                \
    X(no_proxy_fence)                                                                              \
    X(no_dealloc)                                                                                  \
    X(no_arrival)                                                                                  \
    X(plain_arrival)                                                                               \
    X(no_version_bit)                                                                              \
    X(other_scale_type)                                                                            \
    X(foreign_lanes)                                                                               \
    X(half_the_columns)                                                                            \
    X(always_adds)                                                                                 \
    X(swapped_scales)                                                                              \
    X(wrong_slice)

typedef enum model_refusal {
    MODEL_CONTENT,
#define X(name, text) name,
    MODEL_REFUSALS(X)
#undef X
} model_refusal;

typedef enum model_fault {
#define X(name) FAULT_##name,
    MODEL_FAULTS(X)
#undef X
} model_fault;

/* It is in the host's memory, where it outlives a kernel that traps. */
typedef union model_report {
    struct {
        uint16_t refusal, thread;
        uint32_t block;
    } is;
    uint64_t bits;
} model_report;

typedef struct model_params {
    tlf_fp4_params kernel;
    model_report *report;
    int32_t fault;
} model_params;

/* What the model adds to a block. Its shared memory follows the kernel's. */
enum { MODEL_BLOCK_BYTES = 512, MODEL_TENSOR_BYTES = 5120, MODEL_TENSOR_THREADS = 128 };

#endif
