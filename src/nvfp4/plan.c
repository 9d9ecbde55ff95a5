/* Picks the tile and the number of K splits that a simple cost model expects to be fastest. */
#include "nvfp4/plan.h"

#include "nvfp4/params.h"

#include <math.h>

const tlf_nvfp4_variant tlf_nvfp4_variants[] = {
#define HOPPER(tokens, narrow, rows, consumers, weights, cycles)                                   \
    {tokens,                                                                                       \
     narrow,                                                                                       \
     rows,                                                                                         \
     TLF_WEIGHTS_##weights,                                                                        \
     cycles,                                                                                       \
     TLF_SM90,                                                                                     \
     128 * (1 + (consumers)),                                                                      \
     TLF_NVFP4_SHARED_BYTES},
#define PORTABLE(tokens, rows, parts, teams, stages, weights, cycles)                              \
    {                                                                                              \
        tokens,        tokens,                                                                     \
        rows,          TLF_WEIGHTS_##weights,                                                      \
        cycles,        TLF_SM80,                                                                   \
        128 * (parts), TLF_NVFP4_PORTABLE_BYTES(tokens, rows, parts, teams, stages)},
#include "nvfp4/variants.def"
};

static const char *const names[] = {
#define HOPPER(tokens, narrow, rows, consumers, weights, cycles)                                   \
    TLF_NVFP4_NAME(sm90, tokens, rows, weights),
#define PORTABLE(tokens, rows, parts, teams, stages, weights, cycles)                              \
    TLF_NVFP4_NAME(sm80, tokens, rows, weights),
#include "nvfp4/variants.def"
};
const tlf_variant_names tlf_nvfp4_names = {names, TLF_COUNT(names)};

enum { CHUNK = TLF_NVFP4_CHUNK, DEFAULT_BAND = 16, DEFAULT_STAGES = 6 };

/* The model's constants, in SM cycles at 1.75 GHz, from timings on an H100. A sum is one token by
 * one weight row. */
static const double TILE_CYCLES = 500;
static const double REFILL_CYCLES = 2000; /* an estimate: portable tiles start on empty rings */
static const double STEP_CYCLES_PER_SUM = 0.045; /* that the narrow loop saves */
static const double STORE_CYCLES_PER_SUM = 0.05;
static const double SPLIT_CYCLES = 200; /* for each split */
static const double RELAUNCH_CYCLES =
    2500; /* a block that splits does one tile, and then the next starts */
static const double SPLIT_CYCLES_PER_SUM = 0.2; /* of those that a block sends away */
static const double DRAM_BYTES_PER_CYCLE = 1700;

int tlf_nvfp4_a_batch(const tlf_nvfp4_problem *p) {
    return tlf_present(&p->a) ? (int)p->a.shape[0] : p->a_nvfp4.batch;
}

static bool inbox_fits(const tlf_nvfp4_variant *v, int splits) {
    return tlf_ceil_div(v->tokens / CHUNK, splits) * (splits - 1) * CHUNK * v->rows * 4 <=
           TLF_NVFP4_RING_BYTES(v->rows);
}

static int most_stages(const tlf_nvfp4_variant *v) {
    return (int)tlf_min(TLF_NVFP4_RING_BYTES(v->rows) / TLF_NVFP4_STAGE_BYTES(v->tokens, v->rows),
                        TLF_NVFP4_MAX_STAGES);
}

typedef struct workload {
    int64_t tiles;
    double sharers; /* the tiles that read each weight */
    int splits;
    double narrow; /* the share of the tiles that take the narrow loop */
} workload;

static double run_cycles(const tlf_nvfp4_problem *p, const tlf_nvfp4_variant *v, int64_t slots,
                         workload w) {
    double steps = (double)tlf_ceil_div(tlf_ceil_div(p->k, TLF_UNIT_K), w.splits);
    double sums = v->tokens * v->rows, fixed = TILE_CYCLES + sums * STORE_CYCLES_PER_SUM / w.splits;
    if (v->arch == TLF_SM80)
        fixed += REFILL_CYCLES;
    if (w.splits > 1)
        fixed += SPLIT_CYCLES * w.splits + (w.tiles * w.splits > slots ? RELAUNCH_CYCLES : 0) +
                 sums * (w.splits - 1) / w.splits * SPLIT_CYCLES_PER_SUM;
    double load = v->rows * (9.0 * TLF_UNIT_K / 16) / w.sharers / DRAM_BYTES_PER_CYCLE;
    double step = v->cycles - w.narrow * (v->tokens - v->narrow) * v->rows * STEP_CYCLES_PER_SUM;
    int64_t waves = w.tiles * w.splits / slots, rest = w.tiles * w.splits % slots;
    return (double)waves * (steps * fmax(step, (double)slots * load) + fixed) +
           (rest ? steps * fmax(step, (double)rest * load) + fixed : 0);
}

/* Group sizes are not known here. A group's last tile is half empty on average, give or take, so
 * this takes the mean over three ways that they may fall. The more tiles a group has, the less
 * likely it is to fit as many narrow ones. */
static double grouped_cycles(const tlf_nvfp4_problem *p, const tlf_nvfp4_variant *v,
                             tlf_choice choice, int64_t slots, int64_t column_tiles) {
    /* Together these have the variance of a rounding, 1 / 12. */
    static const double deviations[] = {-0.45, 0, 0.45}, chances[] = {0.2, 0.6, 0.2};
    double occupied = fmax(ceil(p->batch * (double)p->m / (p->m + 0.5 * p->batch)), 1), cycles = 0;
    double typical = (double)p->m / v->tokens + 0.5 * occupied;
    double fewest = fmax((double)tlf_ceil_div(p->m, v->tokens), occupied);
    for (int i = 0; i < TLF_COUNT(deviations); i++) {
        double token_tiles = fmax(round(typical + deviations[i] * sqrt(occupied - 1)), fewest);
        double per_group = token_tiles / occupied;
        workload w = {(int64_t)token_tiles * column_tiles, per_group, choice.splits,
                      fmax(1 - per_group * (v->tokens - v->narrow) / v->tokens, 0)};
        w.splits = w.tiles * w.splits <= slots ? w.splits : 1;
        cycles += chances[i] * run_cycles(p, v, slots, w);
    }
    return cycles;
}

/* The tiles, or for groups a bound on them. The rows past the last group count as one more. */
static int64_t count_tiles(const tlf_nvfp4_problem *p, const tlf_nvfp4_plan *plan) {
    int tokens = tlf_nvfp4_variants[plan->choice.variant].tokens;
    int64_t token_tiles = p->ends ? tlf_min(p->m / tokens + p->batch + 1, p->m)
                                  : p->batch * tlf_ceil_div(p->m, tokens);
    return token_tiles * tlf_ceil_div(p->n, plan->tile_columns);
}

/* A block that splits K reuses its ring for the sums, and so does one tile only. Portable blocks
 * gain nothing by staying, except to read the groups once, and up to two of them share an SM. */
static int64_t most_blocks(const tlf_nvfp4_problem *p, const tlf_nvfp4_variant *v, int splits,
                           int64_t slots) {
    if (p->ends)
        return v->arch == TLF_SM80 ? 2 * slots : slots;
    return splits > 1 || v->arch == TLF_SM80 ? TLF_MAX_EXTENT : slots;
}

/* Completes a plan whose variant, tokens and splits are set, and returns its expected cycles. */
static double lay_out(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, tlf_nvfp4_plan *plan) {
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[plan->choice.variant];
    int splits = plan->choice.splits;
    int64_t slots = tlf_max(gpu->clusters[splits], 1) * splits;
    plan->tile_columns = p->gated ? v->rows / 2 : v->rows;
    int64_t tiles = count_tiles(p, plan);
    plan->blocks = (int)tlf_min(tiles * splits, most_blocks(p, v, splits, slots));
    if (p->ends)
        return grouped_cycles(p, v, plan->choice, slots, tlf_ceil_div(p->n, plan->tile_columns));
    double sharers = (double)tlf_max(tlf_ceil_div(p->m, v->tokens), 1);
    return run_cycles(p, v, slots, (workload){tiles, sharers, splits, 0});
}

/* Tries the splits that `choice` allows, and keeps in `plan` whatever beats `*best`. */
static void search(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, tlf_choice choice, double *best,
                   tlf_nvfp4_plan *plan) {
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[choice.variant];
    if (choice.stages > most_stages(v))
        return;
    for (int splits = choice.splits ? choice.splits : 1; splits <= TLF_MAX_CLUSTER; splits++) {
        tlf_nvfp4_plan candidate = {.choice = choice};
        candidate.choice.splits = splits;
        double cycles = lay_out(p, gpu, &candidate);
        if (cycles < *best && inbox_fits(v, splits)) {
            *best = cycles;
            *plan = candidate;
        }
        /* More splits pay only while the blocks are few. */
        if (choice.splits || v->arch == TLF_SM80 ||
            count_tiles(p, &candidate) * splits >= 2 * (int64_t)gpu->sms)
            break;
    }
}

static tlf_status check_request(tlf_choice request, bool prepacked) {
    if (request.variant == TLF_ANY_VARIANT)
        return TLF_OK;
    const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[request.variant];
    const char *name = names[request.variant];
    if (v->prepacked != prepacked)
        return TLF_REFUSE("variant %s does not read %s weights", name,
                          prepacked ? "prepacked" : "plain or blocked");
    int most_splits = v->arch == TLF_SM90 ? TLF_MAX_CLUSTER : 1;
    if (request.splits > most_splits)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", request.splits,
                          most_splits);
    if (v->arch == TLF_SM80)
        return tlf_check_choices(request, TLF_CHOICE_SPLITS | TLF_CHOICE_BAND, tlf_nvfp4_names);
    /* A consumer waits for the next stage while it still holds the last. */
    if (request.stages == 1)
        return TLF_REFUSE("exec.variant has stages=1; expected 2 or more");
    return tlf_check_choices(request, TLF_CHOICE_SPLITS | TLF_CHOICE_STAGES | TLF_CHOICE_BAND,
                             tlf_nvfp4_names);
}

tlf_status tlf_nvfp4_plan_for(const tlf_nvfp4_problem *p, const tlf_gpu *gpu, tlf_choice request,
                              tlf_nvfp4_plan *plan) {
    bool prepacked = p->b.layout == TLF_NVFP4_PREPACKED_V1;
    TLF_TRY(check_request(request, prepacked));
    double best = INFINITY;
    for (int i = 0; i < TLF_COUNT(names); i++) {
        tlf_choice choice = request;
        choice.variant = i;
        const tlf_nvfp4_variant *v = &tlf_nvfp4_variants[i];
        if (request.variant == TLF_ANY_VARIANT ? v->prepacked == prepacked && v->arch == gpu->arch
                                               : request.variant == i)
            search(p, gpu, choice, &best, plan);
    }
    if (best == INFINITY)
        return TLF_REFUSE("exec.variant asks for more splits or stages than shared memory holds");
    tlf_choice *chosen = &plan->choice;
    /* Too many loads in flight make DRAM slower. */
    if (!chosen->stages && tlf_nvfp4_variants[chosen->variant].arch == TLF_SM90)
        chosen->stages =
            (int)tlf_min(most_stages(&tlf_nvfp4_variants[chosen->variant]), DEFAULT_STAGES);
    if (!chosen->band)
        chosen->band = DEFAULT_BAND;
    plan->staged = p->k && (!prepacked || !tlf_present(&p->a) || !tlf_rows_aligned(&p->a));
    if (plan->staged)
        plan->workspace_bytes = (size_t)tlf_nvfp4_a_batch(p) * (size_t)p->m *
                                (size_t)tlf_round_up(p->k, TLF_UNIT_K) * 2;
    return tlf_check_extent("the number of GEMM tiles", count_tiles(p, plan) * chosen->splits);
}
