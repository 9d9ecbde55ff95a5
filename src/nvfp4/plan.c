/* Picks the tile and the number of K splits that a simple cost model expects to be fastest. */
#include "nvfp4/plan.h"

#include "nvfp4/params.h"

#include <math.h>

const tlf_nvfp4_variant tlf_nvfp4_variants[] = {
#define TILE(...) {__VA_ARGS__, true}, {__VA_ARGS__, false},
#include "nvfp4/variants.def"
#undef TILE
};

static const char *const names[] = {
#define TILE(tokens, rows, consumers, ...)                                                         \
    TLF_NVFP4_NAME(tokens, rows, consumers, prepacked),                                            \
        TLF_NVFP4_NAME(tokens, rows, consumers, raw),
#include "nvfp4/variants.def"
#undef TILE
};
const tlf_variant_names tlf_nvfp4_names = {names, TLF_COUNT(names)};

/* The model's constants, in SM cycles, from timings on an H100. */
static const double TILE_CYCLES = 500;
static const double STORE_CYCLES_PER_SUM = 0.05;
static const double SPLIT_CYCLES = 600;
static const double SPLIT_CYCLES_PER_SUM = 0.1; /* of those that a block sends away */
static const double ALONE_ON_SM = 0.6;          /* the time of a block built to share its SM */
static const double DRAM_BYTES_PER_CYCLE = 1700;

int tlf_nvfp4_a_batch(const tlf_nvfp4_problem *p) {
    return tlf_present(&p->a) ? (int)p->a.shape[0] : p->a_nvfp4.batch;
}

static bool inbox_fits(const tlf_nvfp4_variant *v, int splits) {
    return tlf_ceil_div(v->tokens / 16, splits) * (splits - 1) * 16 * v->rows * 4 <=
           (int64_t)v->stages * TLF_NVFP4_STAGE_BYTES(v->tokens, v->rows);
}

/* The cycles for `tiles` tiles on `slots` thread blocks. `sharers` tiles read each weight. */
static double run_cycles(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, const tlf_nvfp4_variant *v,
                         int splits, int64_t slots, int64_t tiles, double sharers) {
    double steps = (double)tlf_ceil_div(tlf_ceil_div(p->k, TLF_UNIT_K), splits);
    double sums = v->tokens * v->rows, bytes = v->rows * (9.0 * TLF_UNIT_K / 16) / sharers;
    double fixed = TILE_CYCLES + sums * STORE_CYCLES_PER_SUM;
    if (splits > 1)
        fixed += SPLIT_CYCLES + sums * (splits - 1) / splits * SPLIT_CYCLES_PER_SUM;
    int64_t waves = tiles * splits / slots, rest = tiles * splits % slots;
    double full = fmax(v->cycles, (double)slots * bytes / DRAM_BYTES_PER_CYCLE);
    double last = fmax(v->cycles * (v->per_sm > 1 && rest <= gpu->sms ? ALONE_ON_SM : 1),
                       (double)rest * bytes / DRAM_BYTES_PER_CYCLE);
    return (double)waves * (steps * full + fixed) + (rest ? steps * last + fixed : 0);
}

/* Group sizes are not known here, so this takes the mean over a few ways that they may fall. */
static double grouped_cycles(const tlf_nvfp4_problem *p, const tlf_gpu *gpu,
                             const tlf_nvfp4_variant *v, int splits, int64_t slots,
                             int64_t column_tiles) {
    static const double unused_per_group[] = {0, 0.4, 0.7};
    double occupied = p->batch * (double)p->m / (p->m + 0.5 * p->batch), cycles = 0;
    for (int i = 0; i < TLF_COUNT(unused_per_group); i++) {
        double token_tiles =
            ceil(fmax((double)p->m / v->tokens + occupied * unused_per_group[i], occupied));
        int64_t tiles = (int64_t)token_tiles * column_tiles;
        cycles += run_cycles(p, gpu, v, tiles * splits <= slots ? splits : 1, slots, tiles,
                             fmax(token_tiles / fmax(occupied, 1), 1));
    }
    return cycles / TLF_COUNT(unused_per_group);
}

/* The tiles, or for groups a bound on them. The rows past the last group count as one more. */
static int64_t count_tiles(const tlf_nvfp4_problem *p, const tlf_nvfp4_plan *plan) {
    int tokens = tlf_nvfp4_variants[plan->choice.variant].tokens;
    int64_t token_tiles = p->ends ? tlf_min(p->m / tokens + p->batch + 1, p->m)
                                  : p->batch * tlf_ceil_div(p->m, tokens);
    return token_tiles * tlf_ceil_div(p->n, plan->tile_columns);
}

/* Completes a plan whose choice is set, and returns its expected cycles. */
static double lay_out(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, tlf_nvfp4_plan *plan) {
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[plan->choice.variant];
    int splits = plan->choice.splits;
    int64_t slots = tlf_max(gpu->clusters[splits], 1) * splits * v->per_sm;
    plan->tile_columns = p->gated ? v->rows / 2 : v->rows;
    int64_t tiles = count_tiles(p, plan);
    /* A block that splits K reuses its ring for the sums, and so does one tile only. */
    plan->blocks = (int)tlf_min(tiles * splits, splits > 1 && !p->ends ? TLF_MAX_EXTENT : slots);
    if (p->ends)
        return grouped_cycles(p, gpu, v, splits, slots, tlf_ceil_div(p->n, plan->tile_columns));
    return run_cycles(p, gpu, v, splits, slots, tiles,
                      (double)tlf_max(tlf_ceil_div(p->m, v->tokens), 1));
}

static tlf_status check_request(tlf_choice request, bool prepacked) {
    if (request.variant == TLF_ANY_VARIANT)
        return TLF_OK;
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[request.variant];
    if (v->prepacked != prepacked)
        return TLF_REFUSE("variant %s does not read %s weights", names[request.variant],
                          prepacked ? "prepacked" : "plain or blocked");
    if (request.cluster || request.splits > TLF_MAX_CLUSTER)
        return TLF_REFUSE("NVFP4 variants take only splits=1 to %d", TLF_MAX_CLUSTER);
    if (request.splits && !inbox_fits(v, request.splits))
        return TLF_REFUSE("variant %s has too little shared memory for splits=%d",
                          names[request.variant], request.splits);
    return TLF_OK;
}

tlf_status tlf_nvfp4_plan_for(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, tlf_choice request,
                              tlf_nvfp4_plan *plan) {
    bool prepacked = p->b.layout == TLF_NVFP4_PREPACKED_V1;
    TLF_TRY(check_request(request, prepacked));
    double best = INFINITY;
    for (int i = 0; i < TLF_COUNT(names); i++) {
        const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[i];
        if (request.variant == TLF_ANY_VARIANT ? v->prepacked != prepacked : request.variant != i)
            continue;
        for (int splits = request.splits ? request.splits : 1; splits <= TLF_MAX_CLUSTER;
             splits++) {
            tlf_nvfp4_plan candidate = {.choice = {.variant = i, .splits = splits}};
            double cycles = inbox_fits(v, splits) ? lay_out(p, gpu, &candidate) : INFINITY;
            if (cycles < best) {
                best = cycles;
                *plan = candidate;
            }
            /* More splits pay only while the blocks are few. */
            if (request.splits || candidate.blocks >= gpu->sms * v->per_sm * (p->ends ? 2 : 1))
                break;
        }
    }
    plan->staged = p->k && (!prepacked || !tlf_present(&p->a) || !tlf_rows_aligned(&p->a));
    if (plan->staged)
        plan->workspace_bytes = (size_t)tlf_nvfp4_a_batch(p) * (size_t)p->m *
                                (size_t)tlf_round_up(p->k, TLF_UNIT_K) * 2;
    return tlf_check_extent("the number of GEMM tiles", count_tiles(p, plan) * plan->choice.splits);
}
