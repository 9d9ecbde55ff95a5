#include "gemm/plan.h"

#include "gemm/cost.h"

enum { DEFAULT_BAND = 16 };

static const char *const features[] = {"plain or blocked weights", "prepacked weights"};
TLF_DEFINE_VARIANTS(gemm, features);

static tlf_status price(tlf_search *search, const tlf_variant *v) {
    return tlf_gemm_family_of(v)->price(search, v);
}

tlf_status tlf_gemm_plan_for(const tlf_gemm_problem *p, const tlf_gpu *gpu, tlf_choice request,
                             tlf_gemm_plan *plan) {
    bool prepacked = p->b.layout == TLF_NVFP4_PREPACKED_V1;
    tlf_gemm_shape shape = {p->batch, p->m, p->n, p->k, p->gated, p->ends != NULL};
    tlf_search search = {&tlf_gemm_variants,
                         gpu,
                         request,
                         tlf_gemm_dtype(p),
                         .needs = prepacked ? TLF_GEMM_prepacked : TLF_GEMM_raw,
                         .price = price,
                         .shape = &shape,
                         .shape_bytes = sizeof shape};
    TLF_TRY(tlf_pick(&search));
    const tlf_variant *v = search.best.variant;
    if (!v)
        return TLF_REFUSE("exec.variant asks for more splits or stages than shared memory holds");
    *plan = (tlf_gemm_plan){.choice = search.best};
    if (!plan->choice.band)
        plan->choice.band = DEFAULT_BAND;
    tlf_gemm_family_of(v)->lay_out(&shape, gpu, plan);
    plan->staged = p->k && (!prepacked || !tlf_present(&p->a) || !tlf_rows_aligned(&p->a));
    if (plan->staged)
        plan->workspace_bytes =
            (size_t)tlf_gemm_a_batch(p) * (size_t)p->m * (size_t)tlf_round_up(p->k, TLF_UNIT_K) * 2;
    return tlf_check_extent("the number of GEMM tiles",
                            tlf_gemm_tiles(&shape, v) * search.best.splits);
}
