/* The Hopper GEMM for a few tokens: its tiles, its cost, and the pace of its prefetches. */
#include "gemm/sm90/narrow_plan.h"

#include "gemm/cost.h"
#include "gemm/sm90/narrow.h"

#include <math.h>

TLF_COST(NARROW_FIXED_CYCLES, 900);
TLF_COST(NARROW_TURN_CYCLES, 600);        /* of a worker that has a scheduler to itself */
TLF_COST(NARROW_SM_BYTES_PER_CYCLE, 100); /* of tokens, which come ahead of the work */
TLF_COST(NARROW_L2_BYTES_PER_CYCLE, 2900);
TLF_COST(NARROW_SEARCH_CYCLES, 1500); /* for each wave of blocks that read the groups */

enum { SCHEDULERS = 4 };
enum { MOST_ROWS = 1 << 25 };        /* so that a step of all the weights has under 2^32 bytes */
enum { LEAST_PART_BYTES = 4 << 10 }; /* of the tokens */
enum { BURST_BYTES = 8 << 10, MOST_BURST_STEPS = 16 }; /* that a block prefetches at once */
enum { LEAD_SHARE = 4 };                               /* of L2, as its inverse */

typedef struct tiling {
    int tokens, pairs;
    int64_t blocks, busy_blocks; /* they differ if some may find no group */
} tiling;

/* The padding puts neighbouring tokens in different banks. */
static int64_t pitch_of(int64_t k) {
    return 2 * tlf_round_up(k, TLF_UNIT_K) + 16;
}

/* It has no tokens if none fits. Tiles are as small as they can be without another wave. */
static tiling cut_tiles(const tlf_gemm_shape *s, const tlf_gpu *gpu, const tlf_variant *v) {
    int64_t fit = (TLF_SHARED_BYTES_sm90 - v->shared_bytes) / pitch_of(s->k);
    if (!fit || s->n > MOST_ROWS)
        return (tiling){0};
    int64_t tokens = tlf_clamp(s->m, 1, tlf_min(fit, TLF_NARROW_TOKENS));
    if (!s->grouped && s->m > tokens)
        tokens = tlf_ceil_div(s->m, tlf_ceil_div(s->m, tokens));
    int64_t token_tiles = tlf_gemm_token_tiles(s, (int)tokens);
    int64_t of_groups = tlf_min(s->usual_m, s->batch + s->usual_m / tokens);
    int64_t busy = tlf_max(s->grouped ? of_groups : token_tiles, 1);
    int64_t all_pairs = tlf_max(tlf_ceil_div(s->n, 2 * TLF_UNIT_ROWS >> s->gated), 1);
    int64_t waves = tlf_ceil_div(all_pairs * busy, (int64_t)TLF_NARROW_WORKERS * gpu->sms);
    int64_t pairs =
        tlf_min(tlf_ceil_div(all_pairs, tlf_max(waves * gpu->sms / busy, 1)), TLF_NARROW_WORKERS);
    int64_t column_tiles = tlf_ceil_div(all_pairs, pairs);
    if (token_tiles * column_tiles > TLF_MAX_EXTENT)
        return (tiling){0};
    return (tiling){(int)tokens, (int)pairs, token_tiles * column_tiles, busy * column_tiles};
}

static double cycles_of(const tlf_gemm_shape *s, const tlf_gpu *gpu, tlf_choice choice, tiling t) {
    int ways = TLF_NARROW_WORKERS / t.pairs;
    int64_t steps = tlf_ceil_div(s->k, TLF_UNIT_K), waves = tlf_ceil_div(t.busy_blocks, gpu->sms);
    double turn =
        fmax((double)tlf_ceil_div((int64_t)ways * t.pairs, SCHEDULERS) * choice.variant->cost,
             NARROW_TURN_CYCLES);
    double work = (double)(waves * tlf_ceil_div(steps, ways)) * turn;
    double load = (double)t.busy_blocks * (double)steps * 2 * t.pairs * s->unit_bytes /
                  tlf_gemm_dram_bytes_per_cycle(gpu);
    double tokens = t.tokens, search = 0;
    if (s->grouped) {
        tokens = fmin(1 + s->usual_m / fmax(s->batch, 1), tokens);
        search = fmax(ceil((double)t.blocks / gpu->sms) - 1, 0) * NARROW_SEARCH_CYCLES;
    }
    double per_byte =
        1 / NARROW_SM_BYTES_PER_CYCLE + (double)t.busy_blocks / NARROW_L2_BYTES_PER_CYCLE;
    return tlf_gemm_first_pass_cycles(s, choice) + NARROW_FIXED_CYCLES + search +
           tokens * 2 * s->k * per_byte + tlf_gemm_overlap(work, load);
}

tlf_status tlf_narrow_price(tlf_search *s, const tlf_variant *v) {
    const tlf_gemm_shape *shape = s->shape;
    tlf_choice choice = {.variant = v, .band = s->request.band};
    tiling t = cut_tiles(shape, s->gpu, v);
    if (t.tokens)
        tlf_offer(s, choice, cycles_of(shape, s->gpu, choice, t));
    else if (s->request.variant)
        return TLF_REFUSE("variant %s does not serve n=%d and k=%d; expected at most %d rows of b, "
                          "and a row of a that fits shared memory",
                          v->name, shape->n, shape->k, MOST_ROWS);
    return TLF_OK;
}

void tlf_narrow_lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan) {
    const tlf_variant *v = plan->choice.variant;
    tiling t = cut_tiles(shape, gpu, v);
    plan->tokens = t.tokens;
    plan->rows = 2 * TLF_UNIT_ROWS * t.pairs;
    plan->blocks = (int)t.blocks;
    plan->shared_bytes = v->shared_bytes + t.tokens * (int)pitch_of(shape->k);
}

void tlf_narrow_describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                         const tlf_tensor *a, const tlf_gpu *gpu, tlf_gemm_params *p) {
    tlf_gemm_point_at(a, p);
    int units = plan->rows / TLF_UNIT_ROWS, part_bits = 0;
    while (p->steps > TLF_NARROW_PARTS << part_bits ||
           2 * TLF_UNIT_K * plan->tokens << part_bits < LEAST_PART_BYTES)
        part_bits++;
    int64_t own_bytes = (int64_t)units * problem->b.unit_bytes;
    int64_t all_bytes = own_bytes * tlf_clamp(plan->blocks, 1, gpu->sms);
    int64_t burst = tlf_min(tlf_ceil_div(BURST_BYTES, own_bytes), MOST_BURST_STEPS);
    p->narrow = (tlf_gemm_narrow){.pairs = tlf_make_divisor(units / 2),
                                  .ways = TLF_NARROW_WORKERS / (units / 2),
                                  .pitch = (int32_t)pitch_of(problem->k),
                                  .part_bits = part_bits,
                                  .lead_steps = (int32_t)(gpu->l2_bytes / LEAD_SHARE / all_bytes),
                                  .burst_steps = (int32_t)burst,
                                  .burst_cycles = (int32_t)((double)(burst * all_bytes) /
                                                            tlf_gemm_dram_bytes_per_cycle(gpu))};
}
