#include "gemm/cost.h"

#include <math.h>

/* A sum is one token by one weight row. */
TLF_COST(TILE_CYCLES, 500);
TLF_COST(STEP_CYCLES_PER_SUM, 0.045); /* that the narrow loop saves */
TLF_COST(STORE_CYCLES_PER_SUM, 0.05);
TLF_COST(SPLIT_CYCLES, 200);         /* for each split */
TLF_COST(RELAUNCH_CYCLES, 2500);     /* a block that splits does one tile, then the next starts */
TLF_COST(SPLIT_CYCLES_PER_SUM, 0.2); /* of those that a block sends away */
TLF_COST(DRAM_BYTES_PER_CYCLE, 1700);

typedef struct workload {
    const tlf_gemm_shape *shape;
    const tlf_gpu *gpu;
    const tlf_variant *variant;
    double restart;
    int64_t slots;
    int splits;
    int64_t tiles;
    double sharers; /* the tiles that read each weight */
    double narrow;  /* the share of the tiles that take the narrow loop */
} workload;

static double run_cycles(workload w) {
    tlf_tile t = w.variant->tile;
    double steps = (double)tlf_ceil_div(tlf_ceil_div(w.shape->k, t.depth), w.splits);
    double sums = t.rows * t.columns;
    double fixed = TILE_CYCLES + sums * STORE_CYCLES_PER_SUM / w.splits + w.restart;
    if (w.splits > 1)
        fixed += SPLIT_CYCLES * w.splits + (w.tiles * w.splits > w.slots ? RELAUNCH_CYCLES : 0) +
                 sums * (w.splits - 1) / w.splits * SPLIT_CYCLES_PER_SUM;
    double load =
        t.columns * (9.0 * t.depth / 16) / w.sharers / (DRAM_BYTES_PER_CYCLE * w.gpu->memory_speed);
    double step =
        w.variant->cost - w.narrow * (t.rows - t.part_rows) * t.columns * STEP_CYCLES_PER_SUM;
    int64_t waves = w.tiles * w.splits / w.slots, rest = w.tiles * w.splits % w.slots;
    return (double)waves * (steps * fmax(step, (double)w.slots * load) + fixed) +
           (rest ? steps * fmax(step, (double)rest * load) + fixed : 0);
}

static int64_t column_tiles(const tlf_gemm_shape *s, const tlf_variant *v) {
    return tlf_ceil_div(s->n, tlf_gemm_tile_columns(v, s->gated));
}

/* Group sizes are not known here. A group's last tile is half empty on average, give or take, so
 * this takes the mean over three ways that they may fall. The more tiles a group has, the less
 * likely it is to fit as many narrow ones. */
static double grouped_cycles(workload w) {
    /* Together these have the variance of a rounding, 1 / 12. */
    static const double deviations[] = {-0.45, 0, 0.45}, chances[] = {0.2, 0.6, 0.2};
    const tlf_gemm_shape *s = w.shape;
    tlf_tile t = w.variant->tile;
    double occupied = fmax(ceil(s->batch * (double)s->m / (s->m + 0.5 * s->batch)), 1), cycles = 0;
    double typical = (double)s->m / t.rows + 0.5 * occupied;
    double fewest = fmax((double)tlf_ceil_div(s->m, t.rows), occupied);
    for (int i = 0, splits = w.splits; i < TLF_COUNT(deviations); i++) {
        double token_tiles = fmax(round(typical + deviations[i] * sqrt(occupied - 1)), fewest);
        w.tiles = (int64_t)token_tiles * column_tiles(s, w.variant);
        w.sharers = token_tiles / occupied;
        w.narrow = fmax(1 - w.sharers * (t.rows - t.part_rows) / t.rows, 0);
        w.splits = w.tiles * splits <= w.slots ? splits : 1;
        cycles += chances[i] * run_cycles(w);
    }
    return cycles;
}

/* The rows past the last group count as one more. */
int64_t tlf_gemm_tiles(const tlf_gemm_shape *s, const tlf_variant *v) {
    int64_t token_tiles = s->grouped ? tlf_min(s->m / v->tile.rows + s->batch + 1, s->m)
                                     : s->batch * tlf_ceil_div(s->m, v->tile.rows);
    return token_tiles * column_tiles(s, v);
}

double tlf_gemm_cycles(const tlf_gemm_shape *s, const tlf_gpu *gpu, tlf_choice choice,
                       double restart) {
    const tlf_variant *v = choice.variant;
    workload w = {s,
                  gpu,
                  v,
                  restart,
                  tlf_gemm_slots(gpu, choice.splits),
                  choice.splits,
                  .tiles = tlf_gemm_tiles(s, v),
                  .sharers = (double)tlf_max(tlf_ceil_div(s->m, v->tile.rows), 1)};
    return s->grouped ? grouped_cycles(w) : run_cycles(w);
}
