/* Embedded kernels, their launch, and the tensor maps that they take. */
#ifndef TLF_CUDA_LAUNCH_H
#define TLF_CUDA_LAUNCH_H

#include "core/types.h"
#include "core/variant.h"
#include "cuda/scope.h"
#include "cuda/tensor_map.h"

/* A fatbin, defined by tilefish_image() in an images.cmake and loaded on first use. */
typedef struct tlf_image {
    const unsigned char *fatbin;
    unsigned families; /* that it holds code for, one bit each */
    void *library;
} tlf_image;

/* Give it static storage, and set only `image`, `name` and `shares_sm`. */
typedef struct tlf_kernel {
    tlf_image *image;
    const char *name; /* of an extern "C" kernel that takes one params struct */
    bool shares_sm;   /* whether its SMs keep all their shared memory, for the next launch */
    void *handle;
    _Atomic uint64_t ready; /* one bit per device */
} tlf_kernel;

/* A variant's kernels, from the fp16 and the bf16 image of tilefish_typed_images(). */
#define TLF_DECLARE_IMAGES(images)                                                                 \
    extern tlf_image tlf_image_##images##_f16, tlf_image_##images##_bf16
#define TLF_16_BIT_KERNELS(images, kernel_name)                                                    \
    .types = TLF_TYPES_16, .kernels = (tlf_kernel[]) {                                             \
        {.image = &tlf_image_##images##_f16, .name = (kernel_name)}, {                             \
            .image = &tlf_image_##images##_bf16, .name = (kernel_name)                             \
        }                                                                                          \
    }

/* `dtype` is one of the variant's types. */
static inline tlf_kernel *tlf_kernel_for(const tlf_variant *v, int32_t dtype) {
    return v->kernels + __builtin_popcount(v->types & (TLF_TYPE(dtype) - 1));
}

typedef struct tlf_grid {
    int blocks;
    int threads;
    int cluster;      /* 0 or 1 for none; otherwise it divides `blocks` */
    int shared_bytes; /* dynamic; a kernel that has any has no static shared memory */
} tlf_grid;

/* Loads a kernel without launching it. A call with several launches prepares the later ones first,
 * so that it fails before it writes. */
tlf_status tlf_cuda_prepare(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid);

/* In a family that starts early, a kernel may start before the one ahead of it in the stream has
 * ended. It must call wait_for_prior_grid() before it touches global memory. */
tlf_status tlf_cuda_launch(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                           const void *params);

tlf_status tlf_cuda_active_clusters(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                                    int *count);

/* Dimensions are innermost first, and none is empty. Reads outside them give zeros. */
typedef struct tlf_map_spec {
    const void *base;
    int element_bytes; /* 1 or 2 */
    int swizzle_bytes; /* 0, 32, 64 or 128 */
    int rank;
    struct {
        int64_t size;
        int64_t stride; /* in elements; ignored for the innermost, where it is 1 */
        int box;
    } dims[5];
} tlf_map_spec;

tlf_status tlf_cuda_encode_map(const tlf_cuda_scope *scope, const tlf_map_spec *spec,
                               tlf_tensor_map *map);

/* The map of a whole view. `box` has the bytes of a row, and then its sizes going outwards. */
static inline tlf_status tlf_cuda_map_tensor(const tlf_cuda_scope *scope, const tlf_tensor *t,
                                             int swizzle_bytes, const int box[TLF_MAX_DIMS],
                                             tlf_tensor_map *map) {
    int bytes = TLF_TYPE(t->dtype) & TLF_TYPES_16 ? 2 : 1;
    tlf_map_spec spec = {t->data, bytes, swizzle_bytes, .rank = t->ndim};
    for (int i = 0, dim = t->ndim - 1; dim >= 0; i++, dim--) {
        spec.dims[i].size = t->shape[dim];
        spec.dims[i].stride = i ? t->strides[dim] : 1;
        spec.dims[i].box = i ? box[i] : box[0] / bytes;
    }
    return tlf_cuda_encode_map(scope, &spec, map);
}

#endif
