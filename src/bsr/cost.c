#include "bsr/cost.h"

#include <math.h>

TLF_COST(PASS_NS, 2000);
TLF_COST(PASS_BYTES_PER_NS, 1300); /* that it writes */

int64_t tlf_bsr_strips(tlf_bsr_work w) {
    return tlf_ceil_div(w.b.n, (int64_t)w.variant->tile.columns * w.cluster);
}

static int64_t units_of(tlf_bsr_work w) {
    return w.listing->counts.bands * tlf_bsr_strips(w);
}

static double tile_ns(tlf_bsr_work w, double steps, int64_t clusters) {
    const tlf_bsr_family *family = tlf_bsr_family_of(w.variant);
    return steps * family->step_ns(w, clusters) + family->epilogue_ns(w.variant->tile);
}

static double mean_tile_ns(tlf_bsr_work w, int64_t clusters) {
    const tlf_bsr_counts *counts = &w.listing->counts;
    return tile_ns(w, (double)counts->steps / (double)tlf_max(counts->bands, 1), clusters);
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
                tile_ns(w, (double)w.listing->counts.longest, busy));
}

double tlf_bsr_product_ns(tlf_bsr_work w, const tlf_gpu *gpu) {
    return tlf_bsr_family_of(w.variant)->product_ns(w, gpu, tlf_bsr_tiles_ns(w, gpu));
}

double tlf_bsr_staging_ns(int64_t cells) {
    return cells ? PASS_NS + 2.0 * TLF_BSR_CELL * (double)cells / PASS_BYTES_PER_NS : 0;
}
