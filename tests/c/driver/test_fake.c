/* The fake really refuses: otherwise the other tests here would prove nothing. */
#include "cuda/launch.h"
#include "driver/harness.h"

extern tlf_image tlf_image_probe, tlf_image_quant_convert;

static void check_broken(place at, CUresult result, const char *rule) {
    if (result == CUDA_SUCCESS || !fake.broken || !strstr(fake.broken, rule))
        fail_at(at, "expected a refusal by the rule with \"%s\"", rule);
    fake.broken = NULL;
}

#define BREAKS(call, rule) check_broken(HERE, (call), (rule))

typedef struct map_args {
    cuuint32_t rank;
    char *base;
    cuuint64_t sizes[6], strides[5];
    cuuint32_t box[6], steps[6];
    CUtensorMapFloatOOBfill fill;
} map_args;

static CUresult encode(const map_args *m) {
    tlf_tensor_map map;
    return cuTensorMapEncodeTiled((CUtensorMap *)&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, m->rank,
                                  m->base, m->sizes, m->strides, m->box, m->steps,
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                  CU_TENSOR_MAP_L2_PROMOTION_NONE, m->fill);
}

#define MAP_BREAKS(rule, edit) (m = good, (edit), BREAKS(encode(&m), rule))

DRIVER_TEST(tensor_maps) {
    map_args m, good = {3, take(128 * 10), {64, 10, 1}, {128, 16}, {64, 256, 1}, {1, 1, 1}, 0};
    BREAKS(encode(&good), "started");
    CHECK(!cuInit(0));
    BREAKS(encode(&good), "has_context");
    enter_device(0);
    CHECK(!encode(&good));
    MAP_BREAKS("rank", m.rank = 0);
    MAP_BREAKS("rank", m.rank = 6);
    MAP_BREAKS("base % alignment", m.base += 8);
    MAP_BREAKS("sizes[i]", m.sizes[1] = 0);
    MAP_BREAKS("sizes[i]", m.sizes[0] = ((cuuint64_t)1 << 32) + 1);
    MAP_BREAKS("strides[i]", m.strides[0] = 120);
    MAP_BREAKS("strides[i]", m.strides[1] = (cuuint64_t)1 << 40);
    MAP_BREAKS("box[i]", m.box[1] = 257);
    MAP_BREAKS("box[i]", m.box[2] = 0);
    MAP_BREAKS("steps[i]", m.steps[1] = 9);
    MAP_BREAKS("inner_bytes % 16", m.box[0] = 60);
    MAP_BREAKS("<< swizzle", m.box[0] = 72);
    MAP_BREAKS("box_bytes", m.box[2] = 8);
    MAP_BREAKS("FLOAT16", m.fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA);
    MAP_BREAKS("fake_holds", m.sizes[1] = 11);
}

static CUresult launch(CUkernel kernel, tlf_grid grid) {
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                 .value.clusterDim = {(unsigned)grid.cluster, 1, 1}};
    CUlaunchConfig config = {(unsigned)grid.blocks,
                             1,
                             1,
                             (unsigned)grid.threads,
                             1,
                             1,
                             (unsigned)grid.shared_bytes,
                             NULL,
                             &cluster,
                             1};
    return cuLaunchKernelEx(&config, (CUfunction)kernel, (void *[]){&grid}, NULL);
}

static CUresult load(CUlibrary *library, const void *image) {
    return cuLibraryLoadData(library, image, NULL, NULL, 0, NULL, NULL, 0);
}

static CUresult opt_in(CUkernel kernel, int bytes) {
    return cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes, kernel, 0);
}

DRIVER_TEST(launches) {
    CUlibrary library = NULL;
    CUkernel kernel = NULL;
    enter_device(0);
    BREAKS(load(&library, (uint64_t[4]){0}), "FATBIN_MAGIC");
    CHECK(!load(&library, tlf_image_probe.fatbin));
    BREAKS(load(&library, tlf_image_probe.fatbin), "image != code");
    BREAKS(cuLibraryGetKernel(&kernel, library, "tlf_prob"), "has the kernel");
    CHECK(!cuLibraryGetKernel(&kernel, library, "tlf_probe"));
    CHECK(!launch(kernel, (tlf_grid){8, 1024, 8, 48 << 10}));
    BREAKS(launch(kernel, (tlf_grid){0, 32, 1, 0}), "gridDimX >= 1");
    BREAKS(launch(kernel, (tlf_grid){1, 1056, 1, 0}), "max_threads");
    BREAKS(launch(kernel, (tlf_grid){9, 32, 2, 0}), "gridDimX %");
    BREAKS(launch(kernel, (tlf_grid){16, 32, 16, 0}), "<= 8");
    BREAKS(launch(kernel, (tlf_grid){1, 32, 1, (48 << 10) + 1}), "allowed_shared_bytes");
    BREAKS(opt_in(kernel, (227 << 10) + 1), "block_shared_bytes");
    CHECK(!opt_in(kernel, 227 << 10) && !launch(kernel, (tlf_grid){1, 32, 1, 227 << 10}));
    enter_device(1);
    BREAKS(launch(kernel, (tlf_grid){1, 32, 1, 227 << 10}), "allowed_shared_bytes");
}

DRIVER_TEST(limits_of_an_older_gpu) {
    CUlibrary library = NULL;
    CUkernel kernel = NULL;
    fake.compute_capability[0] = 89;
    enter_device(0);
    BREAKS(encode(&(map_args){0}), ">= 90");
    CHECK(!load(&library, tlf_image_probe.fatbin));
    CHECK(!cuLibraryGetKernel(&kernel, library, "tlf_probe"));
    BREAKS(opt_in(kernel, (99 << 10) + 1), "block_shared_bytes");
    BREAKS(launch(kernel, (tlf_grid){1, 32, 1, 0}), "has_machine_code");
    CHECK(!load(&library, tlf_image_quant_convert.fatbin));
    CHECK(!cuLibraryGetKernel(&kernel, library, "tlf_find_maxima"));
    BREAKS(launch(kernel, (tlf_grid){2, 32, 2, 0}), "capability >= 90");
}

/* This kernel has launch bounds under 1024 threads, and static shared memory. */
DRIVER_TEST(limits_from_the_fatbin) {
    CUlibrary library = NULL;
    CUkernel kernel = NULL;
    enter_device(0);
    CHECK(!load(&library, tlf_image_quant_convert.fatbin));
    CHECK(!cuLibraryGetKernel(&kernel, library, "tlf_find_maxima"));
    BREAKS(launch(kernel, (tlf_grid){1, 1024, 1, 0}), "max_threads");
    BREAKS(opt_in(kernel, 227 << 10), "static_shared_bytes");
}

DRIVER_TEST(memory) {
    CUdeviceptr address = 0;
    const char bytes[17] = "";
    enter_device(0);
    CHECK(!cuMemAlloc(&address, 16) && !cuMemcpyHtoDAsync(address, bytes, 16, NULL));
    BREAKS(cuMemcpyHtoDAsync(address, bytes, 17, NULL), "fake_holds");
    fake.capturing = true;
    BREAKS(cuMemAlloc(&address, 16), "capture");
    BREAKS(cuMemFree(address), "capture");
    BREAKS(cuStreamSynchronize(NULL), "capturing");
    fake.capturing = false;
    CHECK(!cuMemFree(address));
    BREAKS(cuMemFree(address), "sizes[index]");
}

RUN(CASE(tensor_maps), CASE(launches), CASE(limits_of_an_older_gpu), CASE(limits_from_the_fatbin),
    CASE(memory))
