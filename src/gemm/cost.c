#include "gemm/cost.h"

#include <math.h>

TLF_COST(DRAM_BYTES_PER_CYCLE, 1910);
TLF_COST(RELAUNCH_CYCLES, 2470); /* a block that splits does one tile, then the next starts */
TLF_COST(PASS_CYCLES, 3220);     /* of a first pass, beside its bytes */
TLF_COST(PASS_BYTES_PER_CYCLE, 1580);
TLF_COST(DRAW_CYCLES, 586); /* for the first tile from a queue */
TLF_COST(DRAWN_TAIL, 0.4);  /* in tiles, by which the last block of unequal groups ends late */
TLF_COST(DEALT_TAIL, 0.577);

/* Blocks that stay for several fixed tiles fall far behind if another kernel holds an SM. */
static const double FIXED_ORDER_HANDICAP = 1.02;

/* The sizes that groups are taken to have: so many deviations from the mean, with these chances. A
 * router makes a few experts far more popular than the others. */
enum { SIZES = 4 };
static const double deviations[SIZES] = {-1.2, 0, 1.1, 5}, chances[SIZES] = {0.3, 0.4, 0.28, 0.02};
static const double UNEVENNESS = 0.1;

typedef struct workload {
    const tlf_gemm_shape *shape;
    const tlf_gpu *gpu;
    tlf_choice choice;
    tlf_gemm_pacer pace;
    int kinds, widths[SIZES];
    double counts[SIZES], token_tiles; /* of each kind, and of all */
    double matrices;                   /* of weights that are read */
} workload;

static int64_t column_tiles(const tlf_gemm_shape *s, tlf_choice choice) {
    return tlf_ceil_div(s->n, tlf_gemm_tile_columns(choice.variant, s->gated));
}

/* The rows past the last group count as one more. */
int64_t tlf_gemm_token_tiles(const tlf_gemm_shape *s, int tokens) {
    return s->grouped ? tlf_min(s->m / tokens + s->batch + 1, s->m)
                      : s->batch * tlf_ceil_div(s->m, tokens);
}

int64_t tlf_gemm_blocks(const tlf_gemm_shape *s, tlf_choice choice, int tokens) {
    return tlf_gemm_token_tiles(s, tokens) * column_tiles(s, choice) * tlf_max(choice.splits, 1);
}

double tlf_gemm_dram_bytes_per_cycle(const tlf_gpu *gpu) {
    return DRAM_BYTES_PER_CYCLE * gpu->memory_speed;
}

double tlf_gemm_overlap(double work, double load) {
    return sqrt(sqrt(sqrt(pow(work, 8) + pow(load, 8))));
}

static void add_matrices(workload *w, double count, int64_t rows, int tokens) {
    int64_t tiles = tlf_ceil_div(rows, tokens);
    w->widths[w->kinds] = (int)(tiles > 2 ? tlf_ceil_div(rows, tiles)
                                          : tlf_min(rows, tlf_gemm_width(rows, tiles, tokens)));
    w->counts[w->kinds++] = count * (double)tiles;
    w->token_tiles += count * (double)tiles;
    w->matrices += count;
}

static void add_groups(workload *w, int tokens) {
    const tlf_gemm_shape *s = w->shape;
    double rows = fmax(s->usual_m, 1);
    double occupied = fmin(round(s->batch * -expm1(-rows / s->batch) + 0.4), rows);
    double mean = rows / occupied, spread = occupied > 1 ? sqrt(mean - 1) + UNEVENNESS * mean : 0;
    for (int i = 0; i < SIZES; i++)
        add_matrices(w, occupied * chances[i],
                     tlf_clamp(llround(mean + deviations[i] * spread), 1, tlf_max(s->m, 1)),
                     tokens);
}

/* The mean time of a tile, while so many blocks run. */
static double tile_cycles(const workload *w, double running) {
    const tlf_gemm_shape *s = w->shape;
    double steps = (double)tlf_ceil_div(tlf_ceil_div(s->k, TLF_UNIT_K), w->choice.splits);
    double bytes = w->choice.variant->tile.columns * (double)s->unit_bytes / TLF_UNIT_ROWS;
    double load =
        running * bytes * w->matrices / w->token_tiles / tlf_gemm_dram_bytes_per_cycle(w->gpu);
    double step = 0, fixed = 0;
    for (int i = 0; i < w->kinds; i++) {
        tlf_gemm_pace pace = w->pace(s, w->choice, w->widths[i], running / w->gpu->sms);
        step += pace.step * w->counts[i] / w->token_tiles;
        fixed += pace.fixed * w->counts[i] / w->token_tiles;
    }
    return steps * tlf_gemm_overlap(step, load) + fixed;
}

double tlf_gemm_first_pass_cycles(const tlf_gemm_shape *s, tlf_choice choice) {
    double bytes =
        (double)s->staged * s->usual_m * s->k * (tlf_gemm_in_fp8(choice.variant) ? 3 : 4);
    bool runs = s->staged || (choice.queue == TLF_ON && !s->counted);
    return (runs ? PASS_CYCLES + bytes / PASS_BYTES_PER_CYCLE : 0) +
           (choice.queue == TLF_ON ? DRAW_CYCLES : 0);
}

double tlf_gemm_cycles(const tlf_gemm_shape *s, const tlf_gpu *gpu, tlf_choice choice, int tokens,
                       tlf_gemm_pacer pace) {
    workload w = {s, gpu, choice, pace, .kinds = 0};
    if (s->grouped)
        add_groups(&w, tokens);
    else
        add_matrices(&w, fmax(s->batch, 1), tlf_max(s->m, 1), tokens);
    double slots = (double)tlf_gemm_slots(gpu, choice);
    double tiles = fmax(round(w.token_tiles), 1) * (double)column_tiles(s, choice);
    if (s->grouped && tiles * choice.splits > slots)
        w.choice.splits = 1;
    double blocks = tiles * w.choice.splits, waves = floor(blocks / slots);
    double rest = blocks - waves * slots, cycles = 0;
    /* Tiles of unequal groups do not end in step. */
    if (s->grouped && s->usual_m > s->batch && waves > 1) {
        waves = blocks / slots + (choice.queue == TLF_ON ? DRAWN_TAIL : DEALT_TAIL);
        rest = 0;
    }
    cycles += waves > 0 ? waves * tile_cycles(&w, slots) : 0;
    cycles += rest > 0 ? tile_cycles(&w, rest) : 0;
    if (w.choice.splits > 1)
        cycles += (ceil(blocks / slots) - 1) * RELAUNCH_CYCLES;
    else if (blocks > slots && choice.queue == TLF_OFF)
        cycles *= FIXED_ORDER_HANDICAP;
    return cycles + tlf_gemm_first_pass_cycles(s, choice);
}
