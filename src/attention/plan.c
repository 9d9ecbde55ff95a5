/* Picks the tile and the number of key splits that a simple cost model expects to be fastest. */
#include "attention/plan.h"

#include <math.h>

static const char *const features[] = {"a head dim of up to 64",
                                       "a head dim from 72 to 128",
                                       "a head dim over 128",
                                       "lengths or packed sequences",
                                       "pages",
                                       "a window",
                                       "sinks",
                                       "a mask, a softcap or an unusual scale"};
TLF_DEFINE_VARIANTS(attention, features);

enum { MAX_SPLITS = 256 };

/* The model's constants, in SM cycles, from timings on an H100. */
TLF_COST(TILE_CYCLES, 2000);         /* a tile's first block and epilogue cost extra */
TLF_COST(MERGE_CYCLES, 400);         /* on chip, per 64 dims */
TLF_COST(MERGE_CYCLES_PER_WARP, 65); /* for each that sends its rows */
TLF_COST(JOIN_CYCLES, 3800);
TLF_COST(JOIN_CYCLES_PER_SPLIT, 60);
TLF_COST(DRAM_BYTES_PER_CYCLE, 1700);
TLF_COST(CROWDED_DRAM_SLOWDOWN, 1.06); /* with two rings loading on one SM */

bool tlf_attention_transforms(const tlf_attention_problem *p) {
    return p->softcap > 0 || tlf_present(&p->mask) || p->scale < 0x1p-40F || p->scale > 0x1p40F;
}

static unsigned features_of(const tlf_attention_problem *p) {
    const tlf_batch *b = &p->batch;
    return (p->dim <= 64    ? TLF_ATTENTION_DIM_64
            : p->dim <= 128 ? TLF_ATTENTION_DIM_128
                            : TLF_ATTENTION_DIM_256) |
           (b->cu_seqlens_q || b->cu_seqlens_k || b->kv_lengths ? TLF_ATTENTION_LENGTHS : 0) |
           (b->page_size ? TLF_ATTENTION_PAGES : 0) |
           (b->left != TLF_OPEN_SIDE ? TLF_ATTENTION_WINDOW : 0) |
           (tlf_present(&p->sinks) ? TLF_ATTENTION_SINKS : 0) |
           (tlf_attention_transforms(p) ? TLF_ATTENTION_TRANSFORM : 0);
}

/* For a packed q, the mean. */
static int64_t typical_queries(const tlf_batch *b) {
    int64_t queries = b->max_queries;
    if (b->cu_seqlens_q && b->size)
        queries = tlf_min(queries, tlf_ceil_div(b->q_tokens, b->size));
    return tlf_max(queries, 1);
}

/* The divisor of the head group that needs the fewest tiles; of equals, the largest. */
static int choose_pack(int group, int rows, int64_t queries) {
    int best = 1;
    int64_t fewest = INT64_MAX;
    for (int pack = 1; pack <= group && pack <= rows; pack++) {
        if (group % pack)
            continue;
        int64_t tiles = group / pack * tlf_ceil_div(queries, rows / pack);
        if (tiles <= fewest) {
            fewest = tiles;
            best = pack;
        }
    }
    return best;
}

/* How a variant's tiles cover the problem, before any split. */
typedef struct tiling {
    const tlf_variant *variant;
    int pack;
    int64_t head_tiles;
    int64_t query_tiles; /* of a typical sequence */
    int64_t tiles;
    double longest, shortest; /* a tile's blocks of keys */
    double sharers;           /* the tiles that read one block of keys */
} tiling;

static double blocks_seen(const tlf_batch *b, int64_t position, int64_t queries, int64_t keys,
                          int block_keys) {
    int64_t first = tlf_max(position - b->left, 0) / block_keys;
    int64_t end = tlf_ceil_div(tlf_clamp(position + queries + b->right, 0, keys), block_keys);
    return (double)tlf_max(end - first, 1);
}

static tiling tile_with(const tlf_attention_problem *p, const tlf_variant *v) {
    const tlf_batch *b = &p->batch;
    int group = p->heads && p->kv_heads ? p->heads / p->kv_heads : 1;
    int64_t queries = typical_queries(b), keys = b->max_keys;
    tiling t = {.variant = v, .pack = choose_pack(group, v->tile.rows, queries)};
    int64_t tile_queries = tlf_min(v->tile.rows / t.pack, queries);
    int64_t diagonal = b->top_left ? 0 : keys - queries;
    t.head_tiles = p->heads / t.pack;
    t.query_tiles = tlf_ceil_div(queries, tile_queries);
    t.tiles = b->size * t.head_tiles * t.query_tiles;
    t.shortest = blocks_seen(b, diagonal, tile_queries, keys, v->tile.columns);
    t.longest =
        blocks_seen(b, diagonal + queries - tile_queries, tile_queries, keys, v->tile.columns);
    t.sharers = (double)t.query_tiles * group / t.pack;
    return t;
}

/* The units of work, or for a packed q a bound on them. */
static int64_t count_units(const tlf_batch *b, const tiling *t, const tlf_attention_plan *plan) {
    int64_t unit_queries = (int64_t)(t->variant->tile.rows / t->pack) << plan->paired;
    int64_t query_units = b->size * tlf_ceil_div(b->max_queries, unit_queries);
    if (b->cu_seqlens_q)
        query_units = tlf_min(query_units, b->q_tokens / unit_queries + b->size);
    return query_units * t->head_tiles * plan->choice.splits;
}

/* The cycles per block of keys while `running` thread blocks are at work. */
static double block_cycles(const tlf_attention_problem *p, const tiling *t, int64_t sms,
                           int64_t running) {
    bool hopper = tlf_attention_family_of(t->variant)->persistent;
    int64_t others = tlf_ceil_div(running, sms) - 1;
    const tlf_attention_family *family = tlf_attention_family_of(t->variant);
    double compute = t->variant->cost * family->slowdown(others), pull = family->pull();
    double bytes = 4.0 * t->variant->tile.columns * p->dim / t->sharers;
    pull *= (double)p->dim / t->variant->tile.depth; /* padding takes room in the ring */
    double readers = (double)running * (hopper && others > 0 ? CROWDED_DRAM_SLOWDOWN : 1);
    return fmax(compute, bytes * fmax(1 / pull, readers / DRAM_BYTES_PER_CYCLE));
}

static int blocks_per_sm(const tlf_gpu *gpu, const tlf_variant *v, bool on_chip) {
    if (!tlf_attention_family_of(v)->persistent) {
        int64_t fit = gpu->sm_shared_bytes / (v->shared_bytes + TLF_RESERVED_SHARED_BYTES);
        return (int)tlf_max(tlf_min(fit, v->blocks_per_sm), 1);
    }
    /* The inbox of a merge leaves room for a second block only at the smallest dim. */
    return on_chip && v->tile.depth > 64 ? 1 : v->blocks_per_sm;
}

/* Blocks must start early, beside the kernel ahead. Where each key has one reader, as in decode,
 * prefetching was measured to cost time on padded rows, and on a middling amount of keys. */
static bool prefetch_pays(const tlf_attention_problem *p, const tlf_gpu *gpu, const tiling *t,
                          int blocks) {
    double bytes = 4.0 * p->batch.size * p->batch.max_keys * p->kv_heads * p->dim;
    double of_l2 = bytes / (double)gpu->l2_bytes;
    bool middling = of_l2 > 0.125 && of_l2 < 1;
    return blocks <= gpu->sms &&
           (t->sharers > 1 || (p->dim == t->variant->tile.depth && !middling));
}

/* Completes a plan whose choice is set, and returns its expected cycles. */
static double lay_out(const tlf_attention_problem *p, const tlf_gpu *gpu, const tiling *t,
                      tlf_attention_plan *plan) {
    const tlf_variant *v = t->variant;
    int splits = plan->choice.splits;
    bool hopper = tlf_attention_family_of(v)->persistent;
    bool on_chip = hopper && v->tile.rows == 64 && (splits == 2 || splits == 4 || splits == 8);
    int per_sm = blocks_per_sm(gpu, v, on_chip);
    plan->pack = t->pack;
    plan->cluster = on_chip ? splits : 1;
    int64_t sms = tlf_max(gpu->clusters[plan->cluster], 1) * plan->cluster, slots = sms * per_sm;
    plan->paired = !on_chip && t->longest > t->shortest && t->tiles * splits > slots;
    plan->units = count_units(&p->batch, t, plan);
    /* Where lengths differ and another block covers each one's start, the hardware deals out the
     * units better than a static order can. The portable kernel gains nothing by staying. */
    bool persistent = hopper && !on_chip && !(per_sm > 1 && p->batch.kv_lengths);
    plan->blocks = (int)tlf_min(plan->units, persistent ? slots : TLF_MAX_EXTENT);
    plan->prefetches = prefetch_pays(p, gpu, t, plan->blocks);
    int64_t partial_rows = splits > 1 && !on_chip ? splits * tlf_elements(&p->out) / p->dim : 0;
    plan->workspace_bytes = (size_t)partial_rows * (size_t)(p->dim + 1) * sizeof(float);

    int64_t units =
        p->batch.size * t->head_tiles * tlf_ceil_div(t->query_tiles, 1 + plan->paired) * splits;
    double blocks = ceil(t->longest / splits) + (plan->paired ? ceil(t->shortest / splits) : 0);
    int64_t waves = units / slots, rest = units % slots;
    double cycles = blocks * ((double)waves * block_cycles(p, t, sms, slots) +
                              (rest ? block_cycles(p, t, sms, rest) : 0));
    double senders =
        (double)(splits * tlf_ceil_div(tlf_min(typical_queries(&p->batch) * t->pack, 64), 16));
    double per_tile =
        TILE_CYCLES +
        (on_chip ? (MERGE_CYCLES + MERGE_CYCLES_PER_WARP * senders) * v->tile.depth / 64 : 0);
    cycles += (double)tlf_ceil_div(units, slots) * (1 + plan->paired) * per_tile;
    if (partial_rows)
        cycles += JOIN_CYCLES + JOIN_CYCLES_PER_SPLIT * splits +
                  2 * (double)plan->workspace_bytes / DRAM_BYTES_PER_CYCLE;
    return cycles;
}

/* The portable kernel's small tiles are all general, and serve plain problems too. On Hopper, rows
 * that fit the smallest tile gain nothing from a taller one. */
static bool is_candidate(const tlf_attention_problem *p, const tlf_variant *v, unsigned needs) {
    bool few_rows = p->batch.max_queries * (int64_t)p->heads <= 64 * (int64_t)p->kv_heads;
    return !tlf_attention_family_of(v)->persistent ||
           (!(v->features & TLF_ATTENTION_general) == !(needs & TLF_ATTENTION_general) &&
            (v->tile.rows == 64 || !few_rows));
}

static tlf_status price(tlf_search *s, const tlf_variant *v) {
    const tlf_attention_problem *p = s->shape;
    int splits = s->request.splits;
    if (splits > MAX_SPLITS)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", splits, MAX_SPLITS);
    if (!s->request.variant && !is_candidate(p, v, s->needs))
        return TLF_OK;
    tiling t = tile_with(p, v);
    int busy = s->gpu->sms *
               (tlf_attention_family_of(v)->persistent ? 1 : blocks_per_sm(s->gpu, v, false));
    int fill = (int)tlf_clamp(busy / tlf_max(t.tiles, 1), 1, MAX_SPLITS);
    /* Splits pay only while the tiles are few. */
    const int candidates[] = {splits ? splits : 1, 2, 3, 4, 8, fill};
    int count =
        splits || !t.tiles || t.tiles > 2 * (int64_t)s->gpu->sms ? 1 : TLF_COUNT(candidates);
    for (int i = 0; i < count; i++) {
        tlf_attention_plan plan = {.choice = {v, .splits = candidates[i]}};
        if (!i || candidates[i] <= t.longest)
            tlf_offer(s, plan.choice, lay_out(p, s->gpu, &t, &plan));
    }
    return TLF_OK;
}

tlf_status tlf_attention_plan_for(const tlf_attention_problem *p, const tlf_gpu *gpu,
                                  tlf_choice request, tlf_attention_plan *plan) {
    tlf_search search = {&tlf_attention_variants, gpu,   request,   p->q.dtype,
                         features_of(p),          price, .shape = p};
    TLF_TRY(tlf_pick(&search));
    *plan = (tlf_attention_plan){.choice = search.best};
    tiling t = tile_with(p, search.best.variant);
    lay_out(p, gpu, &t, plan);
    return tlf_check_extent("the number of attention tiles", plan->units);
}
