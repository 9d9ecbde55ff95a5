/* Picks a GEMM's precision and variant, and lays out its workspace. */
#include "gemm/plan.h"

#include "gemm/cost.h"
#include "gemm/fp4/host.h"

enum { DEFAULT_BAND = 16 };

/* Rounding must promise more than the cost model errs by. */
static const double ROUNDING_MARGIN = 0.97;

static const char *const features[] = {
#define X(kind, text) text,
    TLF_GEMM_WEIGHTS(X)
#undef X
};
static const tlf_former_variant former[] = {
#define FORMER(family, tokens, rows, weights, stages)                                              \
    {#family "_t" #tokens "_r" #rows "_" #weights, TLF_FAMILY_##family, TLF_READS(weights), rows,  \
     stages},
#include "gemm/former.def"
    {0}};
TLF_DEFINE_VARIANTS(gemm, features, .former = former);

static unsigned kind_of(const tlf_packed *b) {
    if (b->format != TLF_FORMAT_NVFP4)
        return b->format == TLF_FORMAT_MXFP4 ? TLF_READS(mxfp4) : TLF_READS(int4);
    if (!tlf_prepacked(b))
        return TLF_READS(raw);
    return b->layout == TLF_PREPACKED_V1 ? TLF_READS(prepacked) : TLF_READS(nvfp4);
}

static tlf_gemm_shape shape_of(const tlf_gemm_problem *p, int32_t dtype, bool frugal) {
    bool prepacked = tlf_prepacked(&p->b);
    bool ready =
        dtype == TLF_E4M3 ? p->interleaved : p->a.dtype == dtype && tlf_rows_aligned(&p->a);
    bool staged = p->k && dtype != TLF_GEMM_CODES && !(prepacked && ready);
    return (tlf_gemm_shape){p->batch,
                            p->m,
                            p->n,
                            p->k,
                            p->gated,
                            p->ends != NULL,
                            .usual_m = p->usual_m ? p->usual_m : p->m,
                            .unit_bytes = prepacked ? p->b.unit_bytes : TLF_UNIT_BYTES,
                            .lines = tlf_gemm_stores_lines(p),
                            .staged = staged ? tlf_gemm_a_batch(p) : 0,
                            .counted = staged || p->counter,
                            .frugal = frugal && !p->counter};
}

static tlf_status price(tlf_search *search, const tlf_variant *v) {
    return tlf_gemm_family_of(v)->price(search, v);
}

/* The best way to multiply tokens of one type. */
typedef struct way {
    tlf_gemm_shape shape;
    tlf_search search;
} way;

static tlf_status find_way(const tlf_gemm_problem *p, const tlf_call *call, tlf_choice request,
                           int32_t dtype, way *w) {
    w->shape = shape_of(p, dtype, call->frugal);
    w->search =
        (tlf_search){&tlf_gemm_variants, call->gpu, request,   dtype,
                     kind_of(&p->b),     price,     &w->shape, .shape_bytes = sizeof w->shape};
    return tlf_pick(&w->search);
}

static tlf_status pick(const tlf_gemm_problem *p, const tlf_call *call, tlf_choice request,
                       way *best) {
    if (request.variant ? tlf_gemm_in_fp4(request.variant) : !tlf_present(&p->a)) {
        if (tlf_present(&p->a))
            return TLF_REFUSE("variant %s multiplies 4-bit values; expected an NVFP4 a",
                              request.variant->name);
        TLF_TRY(find_way(p, call, request, TLF_GEMM_CODES, best));
        if (request.variant || best->search.best.variant)
            return TLF_OK;
    }
    bool named_fp8 = request.variant && tlf_gemm_in_fp8(request.variant);
    bool may_round = p->precision == TLF_FP8 && tlf_present(&p->a);
    if (named_fp8 && !may_round)
        return TLF_REFUSE("variant %s rounds to e4m3; expected %s", request.variant->name,
                          tlf_present(&p->a) ? "the precision TLF_FP8" : "an a that is not 4-bit");
    TLF_TRY(find_way(p, call, request, named_fp8 ? TLF_E4M3 : tlf_gemm_dtype(p), best));
    if (request.variant || !may_round)
        return TLF_OK;
    way rounded;
    TLF_TRY(find_way(p, call, request, TLF_E4M3, &rounded));
    bool wins = call->frugal && rounded.shape.staged != best->shape.staged
                    ? !rounded.shape.staged
                    : rounded.search.cost < ROUNDING_MARGIN * best->search.cost;
    if (rounded.search.best.variant && wins)
        *best = rounded;
    return TLF_OK;
}

static void lay_out_workspace(const tlf_gemm_problem *p, tlf_gemm_plan *plan) {
    size_t rows = plan->staged ? (size_t)tlf_gemm_a_batch(p) * p->m : 0;
    size_t row_bytes = tlf_round_up(p->k, TLF_UNIT_K) * tlf_dtype_bytes(plan->dtype);
    size_t *used = &plan->workspace_bytes;
    tlf_reserve(used, plan->choice.queue == TLF_ON && !p->counter ? sizeof *p->counter : 0);
    plan->scales_at = tlf_reserve(used, plan->rounds ? 4 * rows : 0);
    plan->rows_at = tlf_reserve(used, rows * row_bytes);
}

tlf_status tlf_gemm_plan_for(const tlf_gemm_problem *p, const tlf_call *call, tlf_choice request,
                             tlf_gemm_plan *plan) {
    way w = {0};
    TLF_TRY(pick(p, call, request, &w));
    if (!w.search.best.variant && request.loose_stages) {
        request.stages = 0;
        TLF_TRY(pick(p, call, request, &w));
    }
    const tlf_variant *v = w.search.best.variant;
    if (!v)
        return TLF_REFUSE("exec.variant asks for more tokens, splits or stages than shared memory "
                          "holds, or for a queue with no workspace");
    *plan = (tlf_gemm_plan){.choice = w.search.best,
                            .precision = tlf_gemm_in_fp8(v) ? TLF_FP8 : TLF_EXACT,
                            .dtype = w.search.dtype,
                            .staged = w.shape.staged,
                            .rows = v->tile.columns};
    plan->rounds = plan->staged && plan->dtype == TLF_E4M3 && p->a.dtype != TLF_E4M3;
    if (!plan->choice.band)
        plan->choice.band = DEFAULT_BAND;
    tlf_gemm_family_of(v)->lay_out(&w.shape, call->gpu, plan);
    if (tlf_gemm_in_fp4(v))
        plan->workspace_bytes = tlf_fp4_workspace_bytes(p, plan);
    else
        lay_out_workspace(p, plan);
    return tlf_check_extent("the number of GEMM tiles",
                            tlf_gemm_blocks(&w.shape, plan->choice, plan->tokens));
}
