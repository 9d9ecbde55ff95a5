#include "bsr/plan.h"

#include "bsr/cost.h"

#include <inttypes.h>
#include <math.h>

enum {
    MAX_GROWTH = 5, /* of the storage, by merging */
    MAX_CLUSTER = 4,
    FEW_ROUNDS = 4,
    DEALT_PARTS = 8,         /* dealing is even enough if no tile is over 1 / 8 of a share */
    MAX_PANEL_STRIPS = 1024, /* the most that a choice can spell */
    LINE_ALIGNMENT = 8,      /* elements in 16 bytes */
    WIDE_N = 8192,           /* with no typical N, formats are judged on a wide B and a narrow */
    NARROW_N = 16
};

static const double NARROW_WEIGHT = 0.2;     /* in the geometric mean of those two times */
static const double PLACING_NS = 80;         /* one unit of a greedy schedule, with a margin */
static const double MERGING_HANDICAP = 1.05; /* merging costs memory, so it must win clearly */

/* Unasked, a cluster is at most a pair. A tile wholly outside B is slow to load and holds up its
 * partner, so an odd number of tiles must be large. */
static bool may_cluster(tlf_bsr_work w, const tlf_gpu *gpu, tlf_choice request) {
    if (w.variant.arch == TLF_SM80)
        return w.cluster == 1;
    if (request.cluster)
        return w.cluster == request.cluster;
    int64_t tiles = tlf_ceil_div(w.b.n, w.variant.columns);
    return w.cluster == 1 || (w.cluster == 2 && gpu->clusters[2] && (tiles % 2 == 0 || tiles > 16));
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

typedef struct estimate {
    double ns;
    tlf_choice choice;
    const tlf_bsr_listing *listing;
} estimate;

/* The fastest choice that `request` allows on either listing. */
static estimate fastest(const tlf_bsr_listing *own, const tlf_bsr_listing *stacked,
                        tlf_bsr_b_shape b, const tlf_gpu *gpu, tlf_choice request) {
    estimate best = {.ns = INFINITY};
    for (int i = 0; i < tlf_bsr_names.count; i++) {
        tlf_bsr_work w = {tlf_bsr_variants[i], reads(i, stacked->format) ? stacked : own, 1, b};
        if (!reads(i, w.listing->format) || !allows(request, gpu, i))
            continue;
        for (; w.cluster <= MAX_CLUSTER; w.cluster *= 2) {
            double ns = may_cluster(w, gpu, request) ? tlf_bsr_product_ns(w, gpu) : INFINITY;
            if (ns < best.ns)
                best = (estimate){ns, {.variant = i, .cluster = w.cluster}, w.listing};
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
    if (cluster && (cluster > MAX_CLUSTER || cluster == 3 || !gpu->clusters[cluster]))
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
    int64_t typical_n;
    double merge_limit; /* the most elements that a merged format may store; negative for none */

    double best_ns;
    tlf_bsr_formats best;
} search;

/* The format of a second listing that some variant could read, or all zero. */
static tlf_bsr_format stacked_format(const search *s, tlf_bsr_format own) {
    for (int i = 0; own.stack == 1 && own.width == TLF_BSR_STEP_DEPTH && i < tlf_bsr_names.count;
         i++) {
        tlf_bsr_variant v = tlf_bsr_variants[i];
        if (v.height == own.height && v.stack > 1 && allows(s->request, s->gpu, i))
            return (tlf_bsr_format){own.height, v.stack, own.width};
    }
    return (tlf_bsr_format){0};
}

static double time_at(const search *s, const tlf_bsr_listing *own, const tlf_bsr_listing *stacked,
                      int64_t n) {
    return fastest(own, stacked, (tlf_bsr_b_shape){s->given->cols, n, true}, s->gpu, s->request).ns;
}

static tlf_status consider(search *s, tlf_bsr_format format) {
    bool merged = !keeps_side(s->given->height, format.height) ||
                  (format.width != s->given->width && !keeps_side(s->given->width, format.width));
    if (merged && s->merge_limit < 0)
        return TLF_OK;
    tlf_bsr_listing own = {.format = format}, stacked = {.format = stacked_format(s, format)};
    TLF_TRY(tlf_bsr_count(s->fine, format, &own.counts));
    if (merged && (double)own.counts.pieces * format.height * TLF_BSR_SLICE > s->merge_limit)
        return TLF_OK;
    if (stacked.format.stack)
        TLF_TRY(tlf_bsr_count(s->fine, stacked.format, &stacked.counts));
    double ns = s->typical_n ? time_at(s, &own, &stacked, s->typical_n)
                             : pow(time_at(s, &own, &stacked, WIDE_N), 1 - NARROW_WEIGHT) *
                                   pow(time_at(s, &own, &stacked, NARROW_N), NARROW_WEIGHT);
    ns *= merged ? MERGING_HANDICAP : 1;
    if (ns < s->best_ns) {
        s->best_ns = ns;
        s->best = (tlf_bsr_formats){format, stacked.format, merged};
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

tlf_status tlf_bsr_choose_formats(const tlf_bsr_pattern *given, const tlf_gpu *gpu,
                                  tlf_choice request, const tlf_bsr_create_args *args,
                                  tlf_bsr_formats *formats) {
    TLF_TRY(check_request(request, gpu));
    tlf_bsr_pattern cover = {0};
    bool exact = given->height % TLF_BSR_SLICE == 0 && given->width % TLF_BSR_SLICE == 0;
    tlf_status status =
        exact ? TLF_OK : tlf_bsr_pattern_cover(given, TLF_BSR_SLICE, TLF_BSR_SLICE, &cover);
    search s = {.given = given,
                .fine = exact ? given : &cover,
                .gpu = gpu,
                .request = request,
                .typical_n = args->typical_n,
                .best_ns = INFINITY};
    if (status == TLF_OK) {
        s.merge_limit = args->no_merge ? -1 : merge_limit(&s);
        status = search_formats(&s);
    }
    tlf_bsr_pattern_free(&cover);
    *formats = s.best;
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
static int64_t panel_strips(const tlf_bsr *a, const tlf_bsr_listing *l, int64_t strip_columns,
                            int64_t strips, int64_t clusters, const tlf_gpu *gpu) {
    double strip_bytes = 2.0 * (double)tlf_max(a->cols, 1) * (double)strip_columns;
    double band_bytes = 2.0 * (double)l->counts.pieces * l->format.height * TLF_BSR_SLICE /
                        (double)tlf_max(l->counts.bands, 1);
    /* Over a few rounds, it matters more that the longest tiles of all go first. */
    if (l->counts.bands * strips <= FEW_ROUNDS * clusters ||
        !tlf_bsr_crowds_l2((int64_t)strip_bytes * strips, gpu))
        return strips;
    /* Half as many do where A stays in L2 too, or where stacks sweep B in step with each other. */
    if (l->format.stack > 1 || !tlf_bsr_crowds_l2(a->storage.bytes, gpu))
        return (int64_t)fmax((double)gpu->l2_bytes / 6 / strip_bytes, 1);
    return (int64_t)fmax((double)gpu->l2_bytes / 3 / strip_bytes,
                         round(sqrt((double)clusters * band_bytes / strip_bytes)));
}

/* Whether the scheduler warp can place a whole round of units while one tile runs. */
static bool affords_greedy(tlf_bsr_work w, int64_t clusters, const tlf_gpu *gpu) {
    return w.variant.arch == TLF_SM90 && clusters <= TLF_BSR_GREEDY_CLUSTERS &&
           w.listing->counts.longest < TLF_BSR_GREEDY_STEPS &&
           (double)clusters * PLACING_NS < tlf_bsr_mean_tile_ns(w, gpu);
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

static tlf_bsr_b_shape shape_of_b(const tlf_bsr_problem *problem) {
    return (tlf_bsr_b_shape){problem->a->cols, problem->n, !problem->b.column_major};
}

static tlf_status plan_schedule(const tlf_bsr_problem *problem, const tlf_gpu *gpu, int band,
                                tlf_bsr_plan *plan) {
    tlf_bsr_variant v = tlf_bsr_variants[plan->choice.variant];
    int cluster = plan->choice.cluster;
    const tlf_bsr_listing *l = plan->listing;
    tlf_bsr_work work = {v, l, cluster, shape_of_b(problem)};
    int64_t bands = l->counts.bands, strips = tlf_bsr_strips(work);
    TLF_TRY(tlf_check_extent("the number of tiles in out", bands * strips));
    int64_t clusters = tlf_min(tlf_bsr_workers(plan->choice.variant, cluster, gpu), bands * strips);
    int64_t panel =
        band ? band
             : panel_strips(problem->a, l, (int64_t)v.columns * cluster, strips, clusters, gpu);
    plan->choice.band = (int)tlf_clamp(tlf_min(panel, strips), 1, MAX_PANEL_STRIPS);
    bool greedy = bands * strips > clusters && affords_greedy(work, clusters, gpu);
    if (v.arch == TLF_SM80 && deals_badly(&l->counts, strips, clusters))
        clusters = bands * strips;
    plan->schedule = (tlf_bsr_schedule){.clusters = (int32_t)clusters,
                                        .bands = (int32_t)bands,
                                        .outsized = (int32_t)l->counts.outsized,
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
    estimate best = fastest(&a->own, &a->stacked, shape_of_b(problem), gpu, request);
    if (!best.listing)
        return TLF_REFUSE("exec.variant is %s, but the plan stores blocks of height %d in stacks "
                          "of %d; give the variant when making the plan",
                          tlf_bsr_names.names[request.variant], a->own.format.height,
                          a->own.format.stack);
    *plan = (tlf_bsr_plan){.choice = best.choice, .listing = best.listing};
    tlf_bsr_variant v = tlf_bsr_variants[plan->choice.variant];
    if (a->own.counts.steps && problem->n && !reads_in_place(v, &problem->b)) {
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
    tlf_bsr_listing tiles = {.format = {v.height, 1, (int32_t)box}, .counts = counts};
    return tlf_bsr_tiles_ns((tlf_bsr_work){v, &tiles, 1, {.n = 1}}, gpu) +
           tlf_bsr_staging_ns(staged);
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
