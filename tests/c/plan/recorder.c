#include "plan/recorder.h"

#include "cuda/memory.h"
#include "gemm/params.h"
#include "gemm/sm90/narrow.h"
#include "plan/h100.h"
#include "support/arena.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

recording recorded;
void (*watcher)(const tlf_kernel *kernel, const void *params);
static tlf_gpu made_up;

/* Clusters cannot span groups, whose sizes differ. */
static void add_group(int sms) {
    made_up.sms += sms;
    for (int size = 1; size <= TLF_MAX_CLUSTER; size++)
        made_up.clusters[size] += sms / size;
}

const tlf_gpu *describe_h100(void) {
    made_up = H100;
    return &made_up;
}

const tlf_gpu *make_up_gpu(void) {
    made_up = (tlf_gpu){.memory_speed = 1,
                        .family = TLF_FAMILY_sm90,
                        .sm_shared_bytes = 228 << 10,
                        .l2_bytes = between(4, 128) << 20};
    for (int groups = ONE_OF(1, 2, 4, 7, 8, 8, 12); groups > 0; groups--)
        add_group(ONE_OF(10, 14, 16, 18));
    return &made_up;
}

const tlf_gpu *make_up_portable_gpu(void) {
    make_up_gpu();
    made_up.family = TLF_PORTABLE;
    made_up.sm_shared_bytes = (int)ONE_OF(100, 164, 228) << 10;
    for (int size = 2; size <= TLF_MAX_CLUSTER; size++)
        made_up.clusters[size] = 0;
    return &made_up;
}

tlf_status tlf_cuda_describe(int device, tlf_device_info *info) {
    *info = (tlf_device_info){.supported = 1, .compute_capability = 90, .processors = made_up.sms};
    return TLF_OK;
}

tlf_status tlf_cuda_gpu(int device, const tlf_gpu **gpu) {
    CHECK(made_up.sms > 0);
    *gpu = &made_up;
    return TLF_OK;
}

tlf_status tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope) {
    *scope = (tlf_cuda_scope){.gpu = gpu, .stream = stream};
    return TLF_OK;
}

tlf_status tlf_cuda_leave(const tlf_cuda_scope *scope, tlf_status status) {
    return status;
}

tlf_status tlf_cuda_prepare(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid) {
    return TLF_OK;
}

/* A block takes one tile and no more, so the grid must serve the worst that the ends can hold. */
static void check_narrow_tiles(const tlf_gemm_params *p, int blocks) {
    int64_t tokens = p->tokens.value, across = tlf_ceil_div(p->n, p->tile_columns);
    CHECK(tokens >= 1 && tokens <= TLF_NARROW_TOKENS);
    CHECK(p->tile_columns == (int)p->narrow.pairs.value * TLF_UNIT_ROWS * (p->gated ? 1 : 2));
    if (p->ends)
        CHECK(blocks >= across * tlf_min((p->m + (p->batch + 1) * (tokens - 1)) / tokens, p->m));
    else
        CHECK(blocks == across * p->batch * tlf_ceil_div(p->m, tokens));
}

/* What the narrow GEMM takes on trust from its planner. */
static void check_narrow(const tlf_gemm_params *p, tlf_grid grid) {
    const tlf_gemm_narrow *n = &p->narrow;
    check_narrow_tiles(p, grid.blocks);
    CHECK(n->ways >= 1 && n->ways * n->pairs.value <= TLF_NARROW_WORKERS);
    CHECK(p->steps <= TLF_NARROW_PARTS << n->part_bits);
    CHECK(n->burst_steps >= 1 && 2 * n->burst_steps <= 32);
    CHECK(n->pitch % 16 == 0 && n->pitch >= 2 * TLF_UNIT_K * p->steps);
    CHECK(grid.shared_bytes >=
          TLF_NARROW_BYTES(p->halves[0].unit_bytes) + (int64_t)p->tokens.value * n->pitch);
    CHECK(p->unit_step_bytes <= UINT32_MAX);
    if (p->steps)
        CHECK((uintptr_t)p->a % 16 == 0 && p->a_batch_stride % 8 == 0 &&
              (p->m == 1 || p->a_row_stride % 8 == 0));
}

tlf_status tlf_cuda_launch(const tlf_cuda_scope *scope, tlf_kernel *kernel, tlf_grid grid,
                           const void *params) {
    bool portable = kernel->image->families >> TLF_PORTABLE & 1;
    CHECK(grid.blocks >= 1);
    CHECK(grid.threads >= 32 && grid.threads <= 1024 && grid.threads % 32 == 0);
    CHECK(grid.shared_bytes >= 0 && grid.shared_bytes <= (portable ? 99 : 227) * 1024);
    CHECK(portable || made_up.family == TLF_FAMILY_sm90);
    CHECK(grid.cluster >= 0 && grid.cluster <= (portable ? 1 : 8));
    CHECK(!grid.cluster || grid.blocks % grid.cluster == 0);
    CHECK(recorded.count < TLF_COUNT(recorded.launches));
    recorded.launches[recorded.count].kernel = kernel;
    recorded.launches[recorded.count++].grid = grid;
    if (strstr(kernel->name, "_narrow_"))
        check_narrow(params, grid);
    if (watcher)
        watcher(kernel, params);
    return TLF_OK;
}

/* The driver's own rules are the fake driver's concern. This is what keeps loads in bounds. */
tlf_status tlf_cuda_encode_map(const tlf_cuda_scope *scope, const tlf_map_spec *spec,
                               tlf_tensor_map *map) {
    int64_t elements = spec->dims[0].size;
    for (int i = 0; i < spec->rank; i++) {
        CHECK(spec->dims[i].size >= 1);
        elements += i ? (spec->dims[i].size - 1) * spec->dims[i].stride : 0;
    }
    CHECK(arena_holds(spec->base, (size_t)(elements * spec->element_bytes)));
    return TLF_OK;
}

tlf_status tlf_cuda_allocate(const tlf_cuda_scope *scope, size_t bytes, void **memory) {
    *memory = take(bytes);
    return TLF_OK;
}

void tlf_cuda_free(const tlf_cuda_scope *scope, void *memory) {}

tlf_status tlf_cuda_upload(const tlf_cuda_scope *scope, void *to, const void *from, size_t bytes) {
    CHECK(arena_holds(to, bytes));
    return TLF_OK;
}

tlf_status tlf_cuda_synchronize(const tlf_cuda_scope *scope) {
    return TLF_OK;
}
/* NOLINTEND(misc-unused-parameters) */
