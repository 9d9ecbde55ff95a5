#include "bsr/cost.h"

#include "bsr/params.h"

#include <math.h>

/* One multiprocessor. These are fitted together, to every variant's times on the benchmark's shapes
 * and on bench/tuning/draw.py's seeds 1 to 9, so none is exactly the rate that it names. */
static const double FLOPS_PER_NS = 7800, OUTPUTS_PER_NS = 17;
static const double TILE_NS = 140;        /* the restart after an epilogue */
static const double UNBUFFERED_NS = 1300; /* more, where the consumers wait for their stores */
static const double STEP_NS = 43;         /* beyond its arithmetic */
static const double STACKED_STEP_NS = 69; /* a step of a stack overlaps little with the next */
static const double STACKED_RUN_NS = 38;  /* the least that a run of pieces takes */
static const double BOX_NS = 5.7;         /* each box of B beyond a step's first */
static const double STRIP_NS = 11;        /* each further load, where a box comes strip by strip */

/* The whole device, from the same fit. A pass counts the bytes that it writes. */
static const double L2_BYTES_PER_NS = 9600, DRAM_BYTES_PER_NS = 2400;
static const double POWER_FLOPS_PER_NS = 900e3; /* what the power limit allows */
static const double LAUNCH_NS = 2800, CLUSTER_LAUNCH_NS = 240;
static const double PASS_NS = 2000, PASS_BYTES_PER_NS = 1300;

/* The portable kernels on one multiprocessor, estimated from its peaks. */
static const double PORTABLE_FLOPS_PER_NS = 4200, PORTABLE_BYTES_PER_NS = 50;
static const double PORTABLE_TILE_NS = 600, PORTABLE_OUTPUTS_PER_NS = 20;

int64_t tlf_bsr_strips(tlf_bsr_work w) {
    return tlf_ceil_div(w.b.n, (int64_t)w.variant.columns * w.cluster);
}

static int64_t units_of(tlf_bsr_work w) {
    return w.listing->counts.bands * tlf_bsr_strips(w);
}

/* The mean step takes as long as its own arithmetic, or its share of L2 and of power while
 * `clusters` are at work. */
static double step_ns(tlf_bsr_work w, int64_t clusters) {
    tlf_bsr_variant v = w.variant;
    double pieces = (double)w.listing->counts.pieces / (double)tlf_max(w.listing->counts.steps, 1);
    double piece_size = v.height * TLF_BSR_SLICE;
    double bytes = 2 * (pieces * piece_size / w.cluster + TLF_BSR_STEP_DEPTH * v.columns);
    if (v.arch == TLF_SM80)
        return fmax(2 * pieces * piece_size * v.columns / PORTABLE_FLOPS_PER_NS,
                    bytes / PORTABLE_BYTES_PER_NS);
    double piece_ns = 2 * piece_size * v.columns / FLOPS_PER_NS;
    int box = tlf_bsr_box(w.listing->format), boxes = TLF_BSR_STEP_DEPTH / box;
    int run = box >= v.height ? v.height / TLF_BSR_SLICE : 1;
    double compute = v.stack == 1 ? STEP_NS + pieces * piece_ns
                                  : STACKED_STEP_NS + pieces * fmax(piece_ns, STACKED_RUN_NS / run);
    double busy = (double)clusters * w.cluster;
    double shared = busy * fmax(bytes / L2_BYTES_PER_NS,
                                2 * pieces * piece_size * v.columns / POWER_FLOPS_PER_NS);
    int strips = w.b.row_major && w.b.n % TLF_BSR_STRIP ? v.columns / TLF_BSR_STRIP : 1;
    return fmax(compute, shared) + (boxes - 1) * BOX_NS + boxes * (strips - 1) * STRIP_NS;
}

static double epilogue_ns(tlf_bsr_variant v) {
    double outputs = v.height * v.stack * v.columns;
    if (v.arch == TLF_SM80)
        return PORTABLE_TILE_NS + outputs / PORTABLE_OUTPUTS_PER_NS;
    return TILE_NS + outputs / OUTPUTS_PER_NS +
           (v.columns > TLF_BSR_MAX_BUFFERED_COLUMNS ? UNBUFFERED_NS : 0);
}

static double mean_tile_ns(tlf_bsr_work w, int64_t clusters) {
    const tlf_bsr_counts *counts = &w.listing->counts;
    return (double)counts->steps / (double)tlf_max(counts->bands, 1) * step_ns(w, clusters) +
           epilogue_ns(w.variant);
}

static int64_t busy_clusters(tlf_bsr_work w, const tlf_gpu *gpu) {
    return tlf_max(tlf_min(units_of(w), gpu->clusters[w.cluster]), 1);
}

double tlf_bsr_mean_tile_ns(tlf_bsr_work w, const tlf_gpu *gpu) {
    return mean_tile_ns(w, busy_clusters(w, gpu));
}

double tlf_bsr_tiles_ns(tlf_bsr_work w, const tlf_gpu *gpu) {
    int64_t busy = busy_clusters(w, gpu), rounds = units_of(w) / busy, rest = units_of(w) % busy;
    return fmax((double)rounds * mean_tile_ns(w, busy) + (rest ? mean_tile_ns(w, rest) : 0),
                (double)w.listing->counts.longest * step_ns(w, busy) + epilogue_ns(w.variant));
}

/* The tiles' work and DRAM's overlap, but not fully: this lies between their maximum and sum. */
double tlf_bsr_product_ns(tlf_bsr_work w, const tlf_gpu *gpu) {
    double tiles = tlf_bsr_tiles_ns(w, gpu);
    if (w.variant.arch == TLF_SM80)
        return tiles;
    const tlf_bsr_counts *counts = &w.listing->counts;
    double rows = (double)counts->bands * w.variant.height * w.variant.stack;
    double elements = (double)counts->pieces * w.variant.height * TLF_BSR_SLICE +
                      ((double)w.b.k + rows) * (double)w.b.n;
    double dram = 2 * elements / DRAM_BYTES_PER_NS;
    return LAUNCH_NS + (w.cluster > 1 ? CLUSTER_LAUNCH_NS : 0) +
           cbrt(tiles * tiles * tiles + dram * dram * dram);
}

double tlf_bsr_staging_ns(int64_t cells) {
    return cells ? PASS_NS + 2.0 * TLF_BSR_CELL * (double)cells / PASS_BYTES_PER_NS : 0;
}
