/* The limits that cuda.h documents for a tiled tensor map, for the types that Hopper has.
 *
 * Two rules are added: a box fits shared memory, and the map lies within one buffer. One is left
 * out: cuda.h's sketch has strides that grow outwards, which an H100 does not need. */
#include "internal.h"

static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *base, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    ENTER(CONTEXT);
    REQUIRE(CUDA_ERROR_NOT_SUPPORTED, fake.compute_capability[fake_current_device()] >= 90);
    VALUE(map && (uintptr_t)map % 64 == 0);
    VALUE(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ);
    VALUE(interleave <= CU_TENSOR_MAP_INTERLEAVE_32B);
    VALUE(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
    VALUE(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
    VALUE(fill <= CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA);
    VALUE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);

    bool interleaved = interleave != CU_TENSOR_MAP_INTERLEAVE_NONE;
    unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
    VALUE(rank >= (interleaved ? 3 : 1) && rank <= 5);
    VALUE(base && (uintptr_t)base % alignment == 0);
    VALUE(alignment == 16 || swizzle == CU_TENSOR_MAP_SWIZZLE_32B);

    uint64_t box_bytes = element_bytes[type], span = sizes[0] * element_bytes[type];
    for (unsigned i = 0; i < rank; i++) {
        VALUE(sizes[i] >= 1 && sizes[i] <= (uint64_t)1 << 32);
        VALUE(box[i] >= 1 && box[i] <= 256);
        VALUE(steps[i] >= 1 && steps[i] <= 8);
        box_bytes *= box[i];
    }
    for (unsigned i = 0; i + 1 < rank; i++) {
        VALUE(strides[i] % alignment == 0 && strides[i] < (uint64_t)1 << 40);
        span += (sizes[i + 1] - 1) * strides[i];
    }
    unsigned inner_bytes = box[0] * element_bytes[type];
    VALUE(interleaved || inner_bytes % 16 == 0);
    VALUE(interleaved || swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || inner_bytes <= 16U << swizzle);
    VALUE(box_bytes <= MAX_SHARED_BYTES);
    VALUE(fake_holds(base, span));
    memset(map, 0x7e, sizeof *map);
    return CUDA_SUCCESS;
}
