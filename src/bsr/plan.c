#include "bsr/plan.h"

#include "bsr/variants.h"

#include <inttypes.h>
#include <math.h>

enum {
    MAX_GROWTH = 5, /* of the storage, by merging */
    DEFAULT_CLUSTER = 2,
    DEALT_PARTS = 8,         /* dealing is even enough if no tile is over 1 / 8 of a share */
    MAX_PANEL_STRIPS = 1024, /* the most that a choice can spell */
    LINE_ALIGNMENT = 8,      /* elements in 16 bytes */
    WIDE_N = 8192,           /* a format is judged on a wide product and two narrow ones */
    NARROW_N = 16
};

/* One H100 multiprocessor, in nanoseconds, fitted to products of 8192^3. */
static const double FLOPS_PER_NS = 7100, L2_BYTES_PER_NS = 62;
static const double TILE_NS = 600;          /* the epilogue and the restart after it */
static const double UNBUFFERED_NS = 1800;   /* more, where the consumers wait for their stores */
static const double BOX_NS = 30;            /* each load of B beyond a step's first */
static const double STACKED_STEP_NS = 190;  /* a step of a stack overlaps little with the next */
static const double STACKED_RUN_NS = 35;    /* the least that a run of pieces takes */
static const double PLACING_NS = 80;        /* one unit of a greedy schedule, with a margin */
static const double MERGING_HANDICAP = 1.1; /* merging costs memory, so it must win clearly */

/* The portable kernels on the same multiprocessor, estimated from its peaks. */
static const double PORTABLE_FLOPS_PER_NS = 4200, PORTABLE_BYTES_PER_NS = 50;
static const double PORTABLE_OUTPUTS_PER_NS = 20; /* in the epilogue */

/* The whole device: a pass that copies to the workspace, by the bytes that it writes. */
static const double PASS_NS = 2000, PASS_BYTES_PER_NS = 1300;

static int cluster_for(tlf_bsr_variant v, const tlf_bsr_counts *counts, int64_t n,
                       tlf_choice request) {
    if (v.arch == TLF_SM80)
        return 1;
    if (request.cluster)
        return request.cluster;
    int64_t tiles = tlf_ceil_div(n, v.columns);
    bool little_waste = tiles % DEFAULT_CLUSTER == 0 || tiles > (int64_t)8 * DEFAULT_CLUSTER;
    /* Sharing A ties blocks together. Where bands are about equally long, blocks keep in step with
     * each other anyway, and it pays only if A is half of a step's loads or the tile is very flat.
     */
    bool even = counts->longest * counts->bands <= counts->steps + counts->steps / 4;
    bool heavy = counts->pieces * v.height >= counts->steps * TLF_BSR_STEP_SLICES * v.columns;
    bool pays = heavy || (v.stack == 1 && (!even || v.columns >= 8 * v.height));
    return pays && little_waste ? DEFAULT_CLUSTER : 1;
}

static int64_t strips_for(tlf_bsr_variant v, int64_t n, int cluster) {
    return tlf_ceil_div(n, (int64_t)v.columns * cluster);
}

/* The mean step takes as long as the slower of its arithmetic and its loads. */
static double step_ns(tlf_bsr_variant v, tlf_bsr_format format, const tlf_bsr_counts *counts,
                      int cluster) {
    double pieces = (double)counts->pieces / (double)tlf_max(counts->steps, 1);
    double piece_size = v.height * TLF_BSR_SLICE;
    double bytes = 2 * (pieces * piece_size / cluster + TLF_BSR_STEP_DEPTH * v.columns);
    if (v.arch == TLF_SM80)
        return fmax(2 * pieces * piece_size * v.columns / PORTABLE_FLOPS_PER_NS,
                    bytes / PORTABLE_BYTES_PER_NS);
    double piece_ns = 2 * piece_size * v.columns / FLOPS_PER_NS;
    int run = tlf_bsr_box(format) >= v.height ? v.height / TLF_BSR_SLICE : 1;
    double compute = v.stack == 1 ? pieces * piece_ns
                                  : STACKED_STEP_NS + pieces * fmax(piece_ns, STACKED_RUN_NS / run);
    int boxes = TLF_BSR_STEP_DEPTH / tlf_bsr_box(format);
    return fmax(compute, bytes / L2_BYTES_PER_NS) + (boxes - 1) * BOX_NS;
}

static double epilogue_ns(tlf_bsr_variant v) {
    if (v.arch == TLF_SM80)
        return TILE_NS + v.height * v.columns / PORTABLE_OUTPUTS_PER_NS;
    return TILE_NS + (v.columns > TLF_BSR_MAX_BUFFERED_COLUMNS ? UNBUFFERED_NS : 0);
}

static double mean_tile_ns(tlf_bsr_variant v, const tlf_bsr_counts *counts, double step) {
    return (double)counts->steps / (double)tlf_max(counts->bands, 1) * step + epilogue_ns(v);
}

static double product_ns(tlf_bsr_variant v, tlf_bsr_format format, const tlf_bsr_counts *counts,
                         int64_t n, int cluster, const tlf_gpu *gpu) {
    double step = step_ns(v, format, counts, cluster);
    int64_t rounds =
        tlf_ceil_div(counts->bands * strips_for(v, n, cluster), tlf_max(gpu->clusters[cluster], 1));
    return fmax((double)rounds * mean_tile_ns(v, counts, step),
                (double)counts->longest * step + epilogue_ns(v));
}

static bool reads(int variant, tlf_bsr_format format) {
    return tlf_bsr_variants[variant].height == format.height &&
           tlf_bsr_variants[variant].stack == format.stack;
}

/* Another family's variant runs only by name. */
static bool allows(tlf_choice request, const tlf_gpu *gpu, int variant) {
    return request.variant == TLF_ANY_VARIANT ? tlf_bsr_variants[variant].arch == gpu->arch
                                              : request.variant == variant;
}

/* The time of the fastest choice that `request` allows, which it puts in *choice. */
static double fastest(tlf_bsr_format format, const tlf_bsr_counts *counts, int64_t n,
                      const tlf_gpu *gpu, tlf_choice request, tlf_choice *choice) {
    double best = INFINITY;
    for (int i = 0; i < tlf_bsr_names.count; i++) {
        if (!reads(i, format) || !allows(request, gpu, i))
            continue;
        int cluster = cluster_for(tlf_bsr_variants[i], counts, n, request);
        cluster = gpu->clusters[cluster] ? cluster : 1;
        double ns = product_ns(tlf_bsr_variants[i], format, counts, n, cluster, gpu);
        if (ns < best) {
            best = ns;
            *choice = (tlf_choice){.variant = i, .cluster = cluster};
        }
    }
    return best;
}

static tlf_status check_request(tlf_choice request, const tlf_gpu *gpu) {
    bool portable =
        request.variant != TLF_ANY_VARIANT && tlf_bsr_variants[request.variant].arch == TLF_SM80;
    TLF_TRY(tlf_check_choices(request, (portable ? 0 : TLF_CHOICE_CLUSTER) | TLF_CHOICE_BAND,
                              tlf_bsr_names));
    int cluster = request.cluster;
    if (cluster && (cluster > 4 || cluster == 3 || !gpu->clusters[cluster]))
        return TLF_REFUSE("exec.variant has cluster=%d; expected 1, 2 or 4, which the device runs",
                          cluster);
    return TLF_OK;
}

/* Whether storing a side of `given` as `stored`, a power of two, is not merging. It either cuts the
 * blocks exactly, or is no larger than needed to hold a side that cannot be cut so. */
static bool keeps_side(int64_t given, int64_t stored) {
    if (given % TLF_BSR_SLICE == 0)
        return given % stored == 0;
    return stored == TLF_BSR_SLICE || stored < 2 * given;
}

tlf_bsr_format tlf_bsr_plain_format(const tlf_bsr_pattern *given) {
    int64_t height = tlf_max(tlf_gcd(given->height, TLF_BSR_MAX_BAND_ROWS), TLF_BSR_SLICE);
    int64_t width = given->width % TLF_BSR_SLICE ? TLF_BSR_SLICE : given->width;
    return (tlf_bsr_format){(int32_t)height, 1, (int32_t)width};
}

typedef struct search {
    const tlf_bsr_pattern *given;
    const tlf_bsr_pattern *fine; /* covers alike, and has no blocks of under 16 rows */
    const tlf_gpu *gpu;
    tlf_choice request;
    double merge_limit; /* the most elements that a merged format may store; negative for none */

    double best_ns;
    tlf_bsr_format best;
    bool merged;
} search;

static tlf_status consider(search *s, tlf_bsr_format format) {
    bool merged = !keeps_side(s->given->height, format.height) ||
                  (format.width != s->given->width && !keeps_side(s->given->width, format.width));
    if (merged && s->merge_limit < 0)
        return TLF_OK;
    tlf_bsr_counts counts;
    TLF_TRY(tlf_bsr_count(s->fine, format, &counts));
    if (merged && (double)counts.pieces * format.height * TLF_BSR_SLICE > s->merge_limit)
        return TLF_OK;
    tlf_choice choice;
    double ns = fastest(format, &counts, WIDE_N, s->gpu, s->request, &choice) +
                2 * fastest(format, &counts, NARROW_N, s->gpu, s->request, &choice);
    ns *= merged ? MERGING_HANDICAP : 1;
    if (ns < s->best_ns) {
        s->best_ns = ns;
        s->best = format;
        s->merged = merged;
    }
    return TLF_OK;
}

/* The plain width, and those that are loaded in larger boxes. */
static tlf_status consider_widths(search *s, tlf_bsr_variant v) {
    tlf_bsr_format format = {v.height, v.stack, tlf_bsr_plain_format(s->given).width};
    for (; tlf_bsr_box(format) < TLF_BSR_STEP_DEPTH; format.width = 2 * tlf_bsr_box(format))
        TLF_TRY(consider(s, format));
    return consider(s, format);
}

/* Growth is measured from the distinct blocks given, or from their tightest cover if larger. */
static double merge_limit(const search *s) {
    const tlf_bsr_pattern *p = s->given;
    int64_t distinct = 0;
    for (int64_t row = 0; row < p->block_rows; row++)
        for (int64_t i = p->starts[row]; i < p->starts[row + 1]; i++)
            distinct += i == p->starts[row] || p->columns[i] != p->columns[i - 1];
    double elements = (double)distinct * (double)p->height * (double)p->width;
    if (s->fine != p)
        elements = fmax(elements, (double)tlf_bsr_entries(s->fine) * TLF_BSR_SLICE * TLF_BSR_SLICE);
    return MAX_GROWTH * elements;
}

static tlf_status search_formats(search *s) {
    for (int i = 0; i < tlf_bsr_names.count; i++) {
        tlf_bsr_variant v = tlf_bsr_variants[i];
        bool seen = i > 0 && allows(s->request, s->gpu, i - 1) &&
                    reads(i - 1, (tlf_bsr_format){v.height, v.stack, 0});
        if (allows(s->request, s->gpu, i) && !seen)
            TLF_TRY(consider_widths(s, v));
    }
    if (s->best_ns < INFINITY)
        return TLF_OK;
    return TLF_REFUSE("exec.variant is %s, which would merge blocks of %" PRId64 " x %" PRId64
                      " %s",
                      tlf_bsr_names.names[s->request.variant], s->given->height, s->given->width,
                      s->merge_limit < 0 ? "though no_merge is set" : "past 5 times the storage");
}

tlf_status tlf_bsr_choose_format(const tlf_bsr_pattern *given, const tlf_gpu *gpu,
                                 tlf_choice request, bool may_merge, tlf_bsr_format *format,
                                 bool *merged) {
    TLF_TRY(check_request(request, gpu));
    tlf_bsr_pattern cover = {0};
    bool exact = given->height % TLF_BSR_SLICE == 0 && given->width % TLF_BSR_SLICE == 0;
    tlf_status status =
        exact ? TLF_OK : tlf_bsr_pattern_cover(given, TLF_BSR_SLICE, TLF_BSR_SLICE, &cover);
    search s = {.given = given,
                .fine = exact ? given : &cover,
                .gpu = gpu,
                .request = request,
                .best_ns = INFINITY};
    if (status == TLF_OK) {
        s.merge_limit = may_merge ? merge_limit(&s) : -1;
        status = search_formats(&s);
    }
    tlf_bsr_pattern_free(&cover);
    *format = s.best;
    *merged = s.merged;
    return status;
}

bool tlf_bsr_mappable(const tlf_bsr_dense *d) {
    tlf_tensor lines = {d->data, d->dtype, 2, {d->lines, d->length}, {d->stride, 1}};
    return tlf_rows_aligned(&lines) && (d->lines <= 1 || d->stride >= d->length);
}

bool tlf_bsr_crowds_l2(int64_t bytes, const tlf_gpu *gpu) {
    return bytes > gpu->l2_bytes / 3;
}

/* As many strips as keep a third of L2 for B. Where that is few, the clusters of one round still
 * share what they load, and load least when they read as many bytes of A as of B. */
static int64_t panel_strips(const tlf_bsr *a, int64_t strip_columns, int64_t clusters,
                            const tlf_gpu *gpu) {
    double strip_bytes = 2.0 * (double)tlf_max(a->cols, 1) * (double)strip_columns;
    double band_bytes = 2.0 * (double)a->counts.pieces * a->format.height * TLF_BSR_SLICE /
                        (double)tlf_max(a->counts.bands, 1);
    /* Half as many do where A stays in L2 too, or where stacks sweep B in step with each other. */
    if (a->format.stack > 1 || !tlf_bsr_crowds_l2(a->storage.bytes, gpu))
        return (int64_t)fmax((double)gpu->l2_bytes / 6 / strip_bytes, 1);
    return (int64_t)fmax((double)gpu->l2_bytes / 3 / strip_bytes,
                         round(sqrt((double)clusters * band_bytes / strip_bytes)));
}

/* Whether the scheduler warp can place a whole round of units while one tile runs. */
static bool affords_greedy(const tlf_bsr *a, tlf_bsr_variant v, int cluster, int64_t clusters) {
    return v.arch == TLF_SM90 && clusters <= TLF_BSR_GREEDY_CLUSTERS &&
           a->counts.longest < TLF_BSR_GREEDY_STEPS &&
           (double)clusters * PLACING_NS <
               mean_tile_ns(v, &a->counts, step_ns(v, a->format, &a->counts, cluster));
}

/* Whether an outsized tile is a large part of one block's work. Its epilogue counts as a step. */
static bool deals_badly(const tlf_bsr_counts *counts, int64_t strips, int64_t blocks) {
    return counts->outsized &&
           counts->longest * blocks * DEALT_PARTS > (counts->steps + counts->bands) * strips;
}

int tlf_bsr_workers(int variant, int cluster, const tlf_gpu *gpu) {
    tlf_bsr_variant v = tlf_bsr_variants[variant];
    int fit = gpu->sm_shared_bytes / (v.shared_bytes + TLF_RESERVED_SHARED_BYTES);
    return gpu->clusters[cluster] * (int)tlf_clamp(fit, 1, v.blocks);
}

static tlf_status plan_schedule(const tlf_bsr_problem *problem, const tlf_gpu *gpu, int band,
                                tlf_bsr_plan *plan) {
    tlf_bsr_variant v = tlf_bsr_variants[plan->choice.variant];
    int cluster = plan->choice.cluster;
    int64_t bands = problem->a->counts.bands, strips = strips_for(v, problem->n, cluster);
    TLF_TRY(tlf_check_extent("the number of tiles in out", bands * strips));
    int64_t clusters = tlf_min(tlf_bsr_workers(plan->choice.variant, cluster, gpu), bands * strips);
    int64_t panel =
        band ? band : panel_strips(problem->a, (int64_t)v.columns * cluster, clusters, gpu);
    plan->choice.band = (int)tlf_clamp(tlf_min(panel, strips), 1, MAX_PANEL_STRIPS);
    bool greedy = bands * strips > clusters && affords_greedy(problem->a, v, cluster, clusters);
    if (v.arch == TLF_SM80 && deals_badly(&problem->a->counts, strips, clusters))
        clusters = bands * strips;
    plan->schedule = (tlf_bsr_schedule){.clusters = (int32_t)clusters,
                                        .bands = (int32_t)bands,
                                        .outsized = (int32_t)problem->a->counts.outsized,
                                        .strips = (int32_t)strips,
                                        .panel_strips = plan->choice.band,
                                        .greedy = greedy};
    return TLF_OK;
}

/* The portable kernels copy only whole runs of 16 bytes. */
static bool reads_in_place(tlf_bsr_variant v, const tlf_bsr_dense *b) {
    return tlf_bsr_mappable(b) && (v.arch == TLF_SM90 || b->length % LINE_ALIGNMENT == 0);
}

tlf_status tlf_bsr_plan_for(const tlf_bsr_problem *problem, const tlf_gpu *gpu, tlf_choice request,
                            tlf_bsr_plan *plan) {
    const tlf_bsr *a = problem->a;
    TLF_TRY(check_request(request, gpu));
    if (request.variant != TLF_ANY_VARIANT && !reads(request.variant, a->format))
        return TLF_REFUSE("exec.variant is %s, but the plan stores blocks of height %d in stacks "
                          "of %d; give the variant when making the plan",
                          tlf_bsr_names.names[request.variant], a->format.height, a->format.stack);
    *plan = (tlf_bsr_plan){0};
    fastest(a->format, &a->counts, problem->n, gpu, request, &plan->choice);
    tlf_bsr_variant v = tlf_bsr_variants[plan->choice.variant];
    if (a->counts.steps && problem->n && !reads_in_place(v, &problem->b)) {
        plan->staged_stride = tlf_round_up(problem->b.length, LINE_ALIGNMENT);
        plan->workspace_bytes = (size_t)(problem->b.lines * plan->staged_stride) * sizeof(uint16_t);
    }
    TLF_TRY(plan_schedule(problem, gpu, request.band, plan));
    plan->streams_a = plan->schedule.panel_strips == 1 && tlf_bsr_crowds_l2(a->storage.bytes, gpu);
    if (v.arch == TLF_SM80)
        plan->choice.cluster = 0; /* not one of its choices */
    return TLF_OK;
}

/* Each tile counts as a band with one strip. About half of its last step is filling. */
static double pairing_ns(tlf_bsr_variant v, const tlf_bsr_operands *views, const tlf_gpu *gpu) {
    int64_t box = views->a.blocks.width, per_step = TLF_BSR_STEP_DEPTH / box;
    int64_t pairs = tlf_bsr_count_pairs(views);
    tlf_bsr_counts counts = {.bands = views->a.blocks.block_rows * tlf_bsr_tiles_across(views)};
    counts.steps = (pairs + tlf_min(pairs, counts.bands) * (per_step - 1) / 2) / per_step;
    counts.pieces = counts.steps * TLF_BSR_STEP_SLICES;
    int64_t staged = tlf_bsr_staged_cells(&views->a) + tlf_bsr_staged_cells(&views->b);
    return product_ns(v, (tlf_bsr_format){v.height, 1, (int32_t)box}, &counts, 1, 1, gpu) +
           (staged ? PASS_NS + 2.0 * TLF_BSR_CELL * (double)staged / PASS_BYTES_PER_NS : 0);
}

/* Equal panels that each fit a third of L2, but are no narrower than a square round of tiles. */
static int64_t panel_tiles(const tlf_bsr_operands *views, const tlf_gpu *gpu) {
    int64_t across = tlf_max(tlf_bsr_tiles_across(views), 1);
    int64_t panels = 1 + tlf_bsr_cells(&views->b) * TLF_BSR_CELL * 2 * 3 / gpu->l2_bytes;
    return tlf_clamp(tlf_ceil_div(across, panels), llround(sqrt(gpu->sms)), across);
}

tlf_status tlf_bsr_choose_pairing(const tlf_bsr_operands *stored, int box, const tlf_gpu *gpu,
                                  tlf_choice request, tlf_choice *choice) {
    TLF_TRY(tlf_check_choices(request, TLF_CHOICE_BAND, tlf_bsr_names));
    double best = INFINITY;
    for (int i = 0; i < tlf_bsr_names.count; i++) {
        tlf_bsr_variant v = tlf_bsr_variants[i];
        if (v.stack > 1 || !allows(request, gpu, i))
            continue;
        tlf_bsr_operands views;
        tlf_status status = tlf_bsr_operands_view(stored, v.height, box, v.columns, &views);
        double ns = status == TLF_OK ? pairing_ns(v, &views, gpu) : INFINITY;
        if (ns < best) {
            int64_t panel = request.band ? request.band : panel_tiles(&views, gpu);
            *choice = (tlf_choice){.variant = i, .band = (int)tlf_min(panel, MAX_PANEL_STRIPS)};
            best = ns;
        }
        tlf_bsr_operands_free(&views);
        TLF_TRY(status);
    }
    if (best < INFINITY)
        return TLF_OK;
    return TLF_REFUSE("exec.variant is %s, which stacks block rows; expected one that does not, "
                      "for sparse times sparse",
                      tlf_bsr_names.names[request.variant]);
}
