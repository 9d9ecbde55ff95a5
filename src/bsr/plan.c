#include "bsr/plan.h"

#include "bsr/cost.h"
#include "core/planner.h"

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
static const double COPY_HANDICAP = 1.5;     /* and so must a second copy */

/* A queue takes a pass to zero its counter, and a tile must hide the drawing of the next. */
static const double LEAST_QUEUED_NS = 100e3, LEAST_QUEUED_TILE_NS = 8e3;

static const char *const features[] = {"a block-sparse b, since it stacks block rows"};
TLF_DEFINE_VARIANTS(bsr, features);

/* Unasked, a cluster is at most a pair. A tile wholly outside B is slow to load and holds up its
 * partner, so an odd number of tiles must be large. */
static bool may_cluster(tlf_bsr_work w, const tlf_gpu *gpu, tlf_choice request) {
    if (!(w.variant->choices & TLF_CHOICE_CLUSTER))
        return w.cluster == 1;
    if (request.cluster)
        return w.cluster == request.cluster;
    int64_t tiles = tlf_ceil_div(w.b.n, w.variant->tile.columns);
    return w.cluster == 1 || (w.cluster == 2 && gpu->clusters[2] && (tiles % 2 == 0 || tiles > 16));
}

static bool reads(const tlf_variant *v, tlf_bsr_format format) {
    return v->tile.part_rows == format.height && v->tile.rows == format.height * format.stack;
}

/* All that the pick for a dense B depends on. */
typedef struct product_shape {
    tlf_bsr_counts own, stacked;
    tlf_bsr_format own_format, stacked_format;
    tlf_bsr_b_shape b;
} product_shape;

static tlf_status price_product(tlf_search *s, const tlf_variant *v) {
    const product_shape *shape = s->shape;
    tlf_bsr_listing listing = {.format = shape->own_format, .counts = shape->own};
    if (reads(v, shape->stacked_format))
        listing = (tlf_bsr_listing){.format = shape->stacked_format, .counts = shape->stacked};
    for (tlf_bsr_work w = {v, &listing, 1, shape->b}; w.cluster <= MAX_CLUSTER; w.cluster *= 2)
        if (reads(v, listing.format) && may_cluster(w, s->gpu, s->request))
            tlf_offer(s, (tlf_choice){v, .cluster = w.cluster}, tlf_bsr_product_ns(w, s->gpu));
    return TLF_OK;
}

/* Leaves in `found` the fastest choice that its request allows on either listing. */
static tlf_status fastest(const tlf_bsr_listing *own, const tlf_bsr_listing *stacked,
                          tlf_bsr_b_shape b, tlf_search *found) {
    int cluster = found->request.cluster;
    if (cluster && (cluster > MAX_CLUSTER || cluster == 3 || !found->gpu->clusters[cluster]))
        return TLF_REFUSE("exec.variant has cluster=%d; expected 1, 2 or 4, which the device runs",
                          cluster);
    product_shape shape = {own->counts, stacked->counts, own->format, stacked->format, b};
    tlf_search s = {&tlf_bsr_variants,
                    found->gpu,
                    found->request,
                    found->dtype,
                    .price = price_product,
                    .shape = &shape,
                    .shape_bytes = sizeof shape};
    TLF_TRY(tlf_pick(&s));
    found->best = s.best;
    found->cost = s.cost;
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
    tlf_search pick; /* of the variant whose format is best */
    const tlf_bsr_pattern *given;
    const tlf_bsr_pattern *fine; /* covers alike, and has no blocks of under 16 rows */
    int64_t typical_n;
    double merge_limit; /* the most elements that a merged format may store; negative for none */
    double held;        /* the elements of a first copy, which count against that limit */
    tlf_bsr_formats best;
    double best_elements, best_narrow_ns;
} search;

/* The format of a second listing that another variant of v's family could read, or all zero. */
static tlf_bsr_format stacked_format(const search *s, const tlf_variant *v, tlf_bsr_format own) {
    const tlf_variant_table *table = &tlf_bsr_family_of(v)->table;
    bool open = !s->pick.request.variant && own.stack == 1 && own.width == TLF_BSR_STEP_DEPTH;
    for (int i = 0; open && i < table->count; i++) {
        tlf_bsr_format other = tlf_bsr_format_of(&table->rows[i]);
        if (other.height == own.height && other.stack > 1)
            return (tlf_bsr_format){own.height, other.stack, own.width};
    }
    return (tlf_bsr_format){0};
}

static tlf_status consider(search *s, const tlf_variant *v, tlf_bsr_format format) {
    bool merged = !keeps_side(s->given->height, format.height) ||
                  (format.width != s->given->width && !keeps_side(s->given->width, format.width));
    if (merged && s->merge_limit < 0)
        return TLF_OK;
    tlf_bsr_listing own = {.format = format}, stacked = {.format = stacked_format(s, v, format)};
    TLF_TRY(tlf_bsr_count(s->fine, format, &own.counts));
    double elements = (double)own.counts.pieces * format.height * TLF_BSR_SLICE;
    if ((merged || s->held > 0) && s->held + elements > s->merge_limit)
        return TLF_OK;
    if (stacked.format.stack)
        TLF_TRY(tlf_bsr_count(s->fine, stacked.format, &stacked.counts));
    tlf_search wide = s->pick, narrow = s->pick;
    int64_t k = s->given->cols, n = s->typical_n;
    TLF_TRY(fastest(&own, &stacked, (tlf_bsr_b_shape){k, n ? n : WIDE_N, true}, &wide));
    TLF_TRY(fastest(&own, &stacked, (tlf_bsr_b_shape){k, n ? n : NARROW_N, true}, &narrow));
    double ns = pow(wide.cost, 1 - NARROW_WEIGHT) * pow(narrow.cost, NARROW_WEIGHT) *
                (merged ? MERGING_HANDICAP : 1);
    if (ns < s->pick.cost) {
        s->best = (tlf_bsr_formats){format, stacked.format, merged};
        s->best_elements = elements;
        s->best_narrow_ns = narrow.cost;
    }
    tlf_offer(&s->pick, (tlf_choice){.variant = v}, ns);
    return TLF_OK;
}

/* Tries the plain width, and those that are loaded in larger boxes. Neighbouring variants that read
 * the same format are judged together. */
static tlf_status price_formats(tlf_search *pick, const tlf_variant *v) {
    search *s = (search *)pick;
    tlf_bsr_format format = tlf_bsr_format_of(v);
    if (!pick->request.variant && v > tlf_bsr_family_of(v)->table.rows && reads(v - 1, format))
        return TLF_OK;
    format.width = tlf_bsr_plain_format(s->given).width;
    for (; tlf_bsr_box(format) < TLF_BSR_STEP_DEPTH; format.width = 2 * tlf_bsr_box(format))
        TLF_TRY(consider(s, v, format));
    return consider(s, v, format);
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
    TLF_TRY(tlf_pick(&s->pick));
    if (s->pick.best.variant)
        return TLF_OK;
    return TLF_REFUSE("exec.variant is %s, which would merge blocks of %" PRId64 " x %" PRId64
                      " %s",
                      s->pick.request.variant->name, s->given->height, s->given->width,
                      s->merge_limit < 0 ? "though no_merge is set" : "past 5 times the storage");
}

static tlf_status search_second_copy(const search *first, tlf_bsr_formats *formats) {
    search s = *first;
    s.typical_n = NARROW_N;
    s.held = first->best_elements;
    TLF_TRY(tlf_pick(&s.pick));
    const tlf_variant *v = s.pick.best.variant;
    if (v && v->family == first->pick.best.variant->family &&
        s.best_narrow_ns * COPY_HANDICAP < first->best_narrow_ns)
        *formats = s.best;
    return TLF_OK;
}

tlf_status tlf_bsr_choose_formats(const tlf_bsr_pattern *given, const tlf_gpu *gpu,
                                  tlf_choice request, const tlf_bsr_create_args *args,
                                  tlf_bsr_formats formats[2]) {
    tlf_bsr_pattern cover = {0};
    bool exact = given->height % TLF_BSR_SLICE == 0 && given->width % TLF_BSR_SLICE == 0;
    tlf_status status =
        exact ? TLF_OK : tlf_bsr_pattern_cover(given, TLF_BSR_SLICE, TLF_BSR_SLICE, &cover);
    search s = {{&tlf_bsr_variants, gpu, request, args->values.dtype, .price = price_formats},
                .given = given,
                .fine = exact ? given : &cover,
                .typical_n = args->typical_n};
    if (status == TLF_OK) {
        s.merge_limit = args->no_merge ? -1 : merge_limit(&s);
        status = search_formats(&s);
    }
    formats[0] = s.best;
    formats[1] = (tlf_bsr_formats){0};
    if (status == TLF_OK && !args->typical_n && !args->no_merge && !request.variant)
        status = search_second_copy(&s, &formats[1]);
    tlf_bsr_pattern_free(&cover);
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
    return tlf_bsr_family_of(w.variant)->places_tiles && clusters <= TLF_BSR_GREEDY_CLUSTERS &&
           w.listing->counts.longest < TLF_BSR_GREEDY_STEPS &&
           (double)clusters * PLACING_NS < tlf_bsr_mean_tile_ns(w, gpu);
}

/* Whether an outsized tile is a large part of one block's work. Its epilogue counts as a step. */
static bool deals_badly(const tlf_bsr_counts *counts, int64_t strips, int64_t blocks) {
    return counts->outsized &&
           counts->longest * blocks * DEALT_PARTS > (counts->steps + counts->bands) * strips;
}

int tlf_bsr_workers(const tlf_variant *v, int cluster, const tlf_gpu *gpu) {
    return gpu->clusters[cluster] * tlf_blocks_per_sm(gpu, v, v->shared_bytes);
}

static tlf_bsr_b_shape shape_of_b(const tlf_bsr_problem *problem) {
    return (tlf_bsr_b_shape){problem->a->cols, problem->n, !problem->b.column_major};
}

static tlf_status plan_schedule(const tlf_bsr_problem *problem, const tlf_call *call,
                                tlf_choice request, tlf_bsr_plan *plan) {
    const tlf_gpu *gpu = call->gpu;
    const tlf_variant *v = plan->choice.variant;
    int cluster = plan->choice.cluster;
    const tlf_bsr_listing *l = plan->listing;
    tlf_bsr_work work = {v, l, cluster, shape_of_b(problem)};
    int64_t bands = l->counts.bands, strips = tlf_bsr_strips(work);
    TLF_TRY(tlf_check_extent("the number of tiles in out", bands * strips));
    int64_t clusters = tlf_min(tlf_bsr_workers(plan->choice.variant, cluster, gpu), bands * strips);
    int64_t panel = request.band ? request.band
                                 : panel_strips(plan->a, l, (int64_t)v->tile.columns * cluster,
                                                strips, clusters, gpu);
    plan->choice.band = (int)tlf_clamp(tlf_min(panel, strips), 1, MAX_PANEL_STRIPS);
    if (v->choices & TLF_CHOICE_QUEUE) {
        bool queues = !call->frugal && bands * strips > clusters &&
                      tlf_bsr_tiles_ns(work, gpu) > LEAST_QUEUED_NS &&
                      tlf_bsr_mean_tile_ns(work, gpu) > LEAST_QUEUED_TILE_NS;
        plan->choice.queue = request.queue ? request.queue : queues ? TLF_ON : TLF_OFF;
    }
    bool greedy = bands * strips > clusters && affords_greedy(work, clusters, gpu);
    if (!tlf_bsr_family_of(v)->places_tiles && deals_badly(&l->counts, strips, clusters))
        clusters = bands * strips;
    plan->schedule = (tlf_bsr_schedule){.clusters = (int32_t)clusters,
                                        .bands = (int32_t)bands,
                                        .outsized = (int32_t)l->counts.outsized,
                                        .strips = (int32_t)strips,
                                        .panel_strips = plan->choice.band,
                                        .greedy = greedy};
    return TLF_OK;
}

static bool reads_in_place(const tlf_variant *v, const tlf_bsr_dense *b) {
    return tlf_bsr_mappable(b) &&
           (tlf_bsr_family_of(v)->reads_ragged_lines || b->length % LINE_ALIGNMENT == 0);
}

tlf_status tlf_bsr_plan_for(const tlf_bsr_problem *problem, const tlf_call *call,
                            tlf_choice request, tlf_bsr_plan *plan) {
    const tlf_bsr *a = problem->a;
    const tlf_gpu *gpu = call->gpu;
    tlf_search found = {.gpu = gpu, .request = request, .dtype = a->dtype}, second = found;
    TLF_TRY(fastest(&a->own, &a->stacked, shape_of_b(problem), &found));
    if (a->narrow) {
        TLF_TRY(fastest(&a->narrow->own, &a->narrow->stacked, shape_of_b(problem), &second));
        if (second.cost < found.cost) {
            found = second;
            a = a->narrow;
        }
    }
    const tlf_variant *v = found.best.variant;
    if (!v)
        return TLF_REFUSE("exec.variant is %s, but the plan stores blocks of height %d in stacks "
                          "of %d; give the variant when making the plan",
                          request.variant ? request.variant->name : "absent", a->own.format.height,
                          a->own.format.stack);
    *plan = (tlf_bsr_plan){.choice = found.best,
                           .a = a,
                           .listing = reads(v, a->stacked.format) ? &a->stacked : &a->own};
    if (a->own.counts.steps && problem->n && !reads_in_place(v, &problem->b)) {
        plan->staged_stride = tlf_round_up(problem->b.length, LINE_ALIGNMENT);
        plan->counter_at = (size_t)(problem->b.lines * plan->staged_stride) * sizeof(uint16_t);
    }
    TLF_TRY(plan_schedule(problem, call, request, plan));
    plan->workspace_bytes = plan->counter_at + (plan->choice.queue == TLF_ON ? 16 : 0);
    plan->streams_a = plan->schedule.panel_strips == 1 && tlf_bsr_crowds_l2(a->storage.bytes, gpu);
    if (!(v->choices & TLF_CHOICE_CLUSTER))
        plan->choice.cluster = 0;
    return TLF_OK;
}

/* Each tile counts as a band with one strip. About half of its last step is filling. */
static double pairing_ns(const tlf_variant *v, const tlf_bsr_operands *views, const tlf_gpu *gpu) {
    int64_t box = views->a.blocks.width, per_step = TLF_BSR_STEP_DEPTH / box;
    int64_t pairs = tlf_bsr_count_pairs(views);
    tlf_bsr_counts counts = {.bands = views->a.blocks.block_rows * tlf_bsr_tiles_across(views)};
    counts.steps = (pairs + tlf_min(pairs, counts.bands) * (per_step - 1) / 2) / per_step;
    counts.pieces = counts.steps * TLF_BSR_STEP_SLICES;
    int64_t staged = tlf_bsr_staged_cells(&views->a) + tlf_bsr_staged_cells(&views->b);
    tlf_bsr_listing tiles = {.format = {v->tile.rows, 1, (int32_t)box}, .counts = counts};
    return tlf_bsr_tiles_ns((tlf_bsr_work){v, &tiles, 1, {.n = 1}}, gpu) +
           tlf_bsr_staging_ns(staged);
}

/* Equal panels that each fit a third of L2, but are no narrower than a square round of tiles. */
static int64_t panel_tiles(const tlf_bsr_operands *views, const tlf_gpu *gpu) {
    int64_t across = tlf_max(tlf_bsr_tiles_across(views), 1);
    int64_t panels = 1 + tlf_bsr_cells(&views->b) * TLF_BSR_CELL * 2 * 3 / gpu->l2_bytes;
    return tlf_clamp(tlf_ceil_div(across, panels), llround(sqrt(gpu->sms)), across);
}

typedef struct pairing {
    const tlf_bsr_operands *stored;
    int box;
} pairing;

static tlf_status price_pairing(tlf_search *s, const tlf_variant *v) {
    const pairing *p = s->shape;
    tlf_bsr_operands views;
    tlf_status status =
        tlf_bsr_operands_view(p->stored, v->tile.rows, p->box, v->tile.columns, &views);
    if (status == TLF_OK) {
        int64_t panel = s->request.band ? s->request.band : panel_tiles(&views, s->gpu);
        tlf_offer(s, (tlf_choice){v, .band = (int)tlf_min(panel, MAX_PANEL_STRIPS)},
                  pairing_ns(v, &views, s->gpu));
    }
    tlf_bsr_operands_free(&views);
    return status;
}

tlf_status tlf_bsr_choose_pairing(const tlf_bsr_operands *stored, int box, int32_t dtype,
                                  const tlf_gpu *gpu, tlf_choice request, tlf_choice *choice) {
    TLF_TRY(tlf_check_choices(request, TLF_CHOICE_BAND));
    tlf_search s = {&tlf_bsr_variants,
                    gpu,
                    request,
                    dtype,
                    TLF_BSR_SPARSE_B,
                    price_pairing,
                    .shape = &(pairing){stored, box}};
    TLF_TRY(tlf_pick(&s));
    *choice = s.best;
    return TLF_OK;
}
