/* The library's own planners on a described H100, for model.py. The command's code turns flags into
 * a query, and the search that this starts is kept, so that it can be priced again at other costs.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cases/cases.h"
#include "core/planner.h"
#include "cuda/scope.h"
#include "device.h"
#include "gemm/variants.h"
#include "options.h"
#include "plan/h100.h"

#pragma GCC visibility push(default)

typedef struct {
    const char *file, *name;
    double *value;
} Constant;

Constant constants[1024];
int constant_count;

void tlf_register_cost(const char *file, const char *name, double *value) {
    if (constant_count == COUNT(constants))
        fatal(EXIT_USAGE, "the planners have over %zu constants", COUNT(constants));
    constants[constant_count++] = (Constant){file, name, value};
}

/* NULL past the family's last variant. */
const double *variant_cost(const tlf_variants *variants, const char *family, int index,
                           const char **name) {
    for (int i = 0; i < TLF_FAMILY_COUNT; i++) {
        const tlf_variant_table *table = variants->families[i];
        if (table && !strcmp(tlf_families[i].name, family) && index < table->count) {
            *name = table->rows[index].name;
            return &table->rows[index].cost;
        }
    }
    return NULL;
}

typedef struct Kept {
    tlf_search search;
    tlf_gpu gpu;
    struct Kept *rival; /* in another precision: the cheaper of the two wins */
    _Alignas(16) unsigned char shape[];
} Kept;

typedef void Listener(const char *candidate, double cost);

static tlf_gpu described;
static Kept *latest;
static Listener *listener;

__typeof__(tlf_pick) __real_tlf_pick;
__typeof__(tlf_offer) __real_tlf_offer;

tlf_status __wrap_tlf_cuda_gpu(int ordinal, const tlf_gpu **gpu) {
    (void)ordinal;
    *gpu = &described;
    return TLF_OK;
}

/* A block-sparse query needs a plan, but never reads that plan's device memory. */
tlf_status __wrap_tlf_cuda_allocate(const void *scope, size_t bytes, void **memory) {
    (void)scope, (void)bytes;
    *memory = (void *)((uintptr_t)1 << 60);
    return TLF_OK;
}

tlf_status __wrap_tlf_cuda_enter(const tlf_gpu *gpu, void *stream, tlf_cuda_scope *scope) {
    (void)stream;
    *scope = (tlf_cuda_scope){.gpu = gpu};
    return TLF_OK;
}

static tlf_status succeed(void) {
    return TLF_OK;
}

__attribute__((alias("succeed"))) __typeof__(succeed) __wrap_tlf_cuda_prepare,
    __wrap_tlf_cuda_launch, __wrap_tlf_cuda_upload, __wrap_tlf_cuda_synchronize;

static void forget(void) {
    while (latest) {
        Kept *rival = latest->rival;
        free(latest);
        latest = rival;
    }
}

/* With no shape_bytes, the copy is priced anew each time. */
tlf_status __wrap_tlf_pick(tlf_search *search) {
    if (search->variants != &tlf_gemm_variants)
        forget();
    if (search->shape_bytes) {
        Kept *rival = latest;
        latest = allocate(sizeof *latest + search->shape_bytes);
        latest->rival = rival;
        latest->search = *search;
        latest->gpu = described;
        latest->search.gpu = &latest->gpu;
        latest->search.shape = memcpy(latest->shape, search->shape, search->shape_bytes);
        latest->search.shape_bytes = 0;
    }
    return __real_tlf_pick(search);
}

void __wrap_tlf_offer(tlf_search *search, tlf_choice choice, double cost) {
    char text[sizeof(((tlf_call_info *)0)->variant)];
    if (listener) {
        tlf_format_choice(choice, text, sizeof text);
        listener(text, cost);
    }
    __real_tlf_offer(search, choice, cost);
}

/* The search of a case with this variant, or with any if it is NULL. It is never freed. `said` is
 * the plan's full name or, for a case that has no search and gives NULL, the reason. A `bandwidth`
 * of 0 is the H100's own. */
Kept *keep_search(const char *name, const char *flags, const char *variant, double bandwidth,
                  const char **said) {
    static tlf_call_info info;
    const Operator *op = find_operator(name);
    if (!op || op == &moe_operator) {
        *said = op ? "it has two plans; time each product as a grouped gemm"
                   : "there is no such operator";
        return NULL;
    }
    tlf_tuning_load(NULL); /* whatever the environment names */
    described = H100;
    if (bandwidth > 0)
        described.memory_speed = bandwidth / TLF_FITTED_BYTES_PER_SECOND;
    device.exec.backend = TLF_CUDA;
    Case c = case_from_flags(op, flags, (uint64_t)default_options().seed);
    Job job;
    const char *reason = job_begin(&job, &c);
    if (!reason) {
        job_place(&job, 1);
        reason = job_query(&job, variant, &info) != TLF_OK ? tlf_last_error()
                 : latest                                  ? NULL
                                                           : "it has no cost model";
    }
    job_end(&job);
    case_destroy(&c);
    if (reason)
        forget();
    Kept *kept = latest;
    latest = NULL;
    *said = reason ? reason : info.variant;
    return kept;
}

void price(Kept *const *kept, int count, double *costs) {
    for (int i = 0; i < count; i++) {
        costs[i] = INFINITY;
        for (Kept *each = kept[i]; each; each = each->rival)
            if (__real_tlf_pick(&each->search) == TLF_OK)
                costs[i] = fmin(costs[i], each->search.cost);
    }
}

void list_offers(Kept *kept, Listener *each) {
    double cost;
    listener = each;
    price(&kept, 1, &cost);
    listener = NULL;
}
