/* Picks the tile and the number of key splits that a simple cost model expects to be fastest. */
#include "attention/plan.h"

#include <math.h>

enum { ARCH_sm80 = TLF_SM80, ARCH_sm90 = TLF_SM90 };

const tlf_attention_variant tlf_attention_variants[] = {
#define VARIANT(arch, dim, rows, keys, stages, q_stages, kind, cycles)                             \
    {ARCH_##arch, dim, rows, keys, stages, q_stages, TLF_KIND_##kind, cycles},
#include "attention/variants.def"
#undef VARIANT
};

static const char *const names[] = {
#define VARIANT(arch, dim, rows, keys, stages, q_stages, kind, cycles)                             \
#arch "_d" #dim "_q" #rows "_k" #keys "_" #kind,
#include "attention/variants.def"
#undef VARIANT
};
const tlf_variant_names tlf_attention_names = {names, TLF_COUNT(names)};

enum { MAX_SPLITS = 256 };

/* The model's constants, in SM cycles, from timings on an H100. */
static const double TILE_CYCLES = 2000;         /* a tile's first block and epilogue cost extra */
static const double MERGE_CYCLES = 400;         /* on chip, per 64 dims */
static const double MERGE_CYCLES_PER_WARP = 65; /* for each that sends its rows */
static const double JOIN_CYCLES = 3800, JOIN_CYCLES_PER_SPLIT = 60;
static const double SHARED_SM_SLOWDOWN = 1.38; /* of each of two blocks on one SM */
static const double DRAM_BYTES_PER_CYCLE = 1700;
static const double CROWDED_DRAM_SLOWDOWN = 1.06; /* with two rings loading on one SM */
static const double BLOCK_BYTES_PER_CYCLE = 24;   /* what one block's ring can pull from DRAM */

/* The same for the portable kernel, as estimates. */
static const double SM80_SLOWDOWN_PER_BLOCK = 0.7; /* for each further block on the SM */
static const double SM80_BLOCK_BYTES_PER_CYCLE = 10;

bool tlf_attention_transforms(const tlf_attention_problem *p) {
    return p->softcap > 0 || tlf_present(&p->mask) || p->scale < 0x1p-40F || p->scale > 0x1p40F;
}

static bool needs_general(const tlf_attention_problem *p) {
    const tlf_batch *b = &p->batch;
    return tlf_attention_transforms(p) || tlf_present(&p->sinks) || b->left != TLF_OPEN_SIDE ||
           b->cu_seqlens_q || b->cu_seqlens_k || b->kv_lengths || b->page_size;
}

static int padded_dim(int dim) {
    return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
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
    const tlf_attention_variant *variant;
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

static tiling tile_with(const tlf_attention_problem *p, const tlf_attention_variant *v) {
    const tlf_batch *b = &p->batch;
    int group = p->heads && p->kv_heads ? p->heads / p->kv_heads : 1;
    int64_t queries = typical_queries(b), keys = b->max_keys;
    tiling t = {.variant = v, .pack = choose_pack(group, v->rows, queries)};
    int64_t tile_queries = tlf_min(v->rows / t.pack, queries);
    int64_t diagonal = b->top_left ? 0 : keys - queries;
    t.head_tiles = p->heads / t.pack;
    t.query_tiles = tlf_ceil_div(queries, tile_queries);
    t.tiles = b->size * t.head_tiles * t.query_tiles;
    t.shortest = blocks_seen(b, diagonal, tile_queries, keys, v->keys);
    t.longest = blocks_seen(b, diagonal + queries - tile_queries, tile_queries, keys, v->keys);
    t.sharers = (double)t.query_tiles * group / t.pack;
    return t;
}

/* The units of work, or for a packed q a bound on them. */
static int64_t count_units(const tlf_batch *b, const tiling *t, const tlf_attention_plan *plan) {
    int64_t unit_queries = (int64_t)(t->variant->rows / t->pack) << plan->paired;
    int64_t query_units = b->size * tlf_ceil_div(b->max_queries, unit_queries);
    if (b->cu_seqlens_q)
        query_units = tlf_min(query_units, b->q_tokens / unit_queries + b->size);
    return query_units * t->head_tiles * plan->choice.splits;
}

/* The cycles per block of keys while `running` thread blocks are at work. */
static double block_cycles(const tlf_attention_problem *p, const tiling *t, int64_t sms,
                           int64_t running) {
    bool hopper = t->variant->arch == TLF_SM90;
    int64_t others = tlf_ceil_div(running, sms) - 1;
    double slowdown = hopper ? SHARED_SM_SLOWDOWN : 1 + SM80_SLOWDOWN_PER_BLOCK * (double)others;
    double compute = t->variant->cycles * (others > 0 ? slowdown : 1);
    double pull = hopper ? BLOCK_BYTES_PER_CYCLE : SM80_BLOCK_BYTES_PER_CYCLE;
    double bytes = 4.0 * t->variant->keys * p->dim / t->sharers;
    pull *= (double)p->dim / t->variant->dim; /* padding takes room in the ring */
    double readers = (double)running * (hopper && others > 0 ? CROWDED_DRAM_SLOWDOWN : 1);
    return fmax(compute, bytes * fmax(1 / pull, readers / DRAM_BYTES_PER_CYCLE));
}

static int blocks_per_sm(const tlf_gpu *gpu, const tlf_attention_variant *v, bool on_chip) {
    if (v->arch == TLF_SM80) {
        int64_t fit =
            gpu->sm_shared_bytes / (tlf_attention_variant_bytes(v) + TLF_RESERVED_SHARED_BYTES);
        return (int)tlf_max(tlf_min(fit, TLF_ATTENTION_SM80_BLOCKS_PER_SM(v->dim, v->rows)), 1);
    }
    /* The inbox of a merge leaves room for a second block only at the smallest dim. */
    return on_chip && v->dim > 64 ? 1 : TLF_ATTENTION_BLOCKS_PER_SM(v->dim, v->rows);
}

/* Blocks must start early, beside the kernel ahead. Where each key has one reader, as in decode,
 * prefetching was measured to cost time on padded rows, and on a middling amount of keys. */
static bool prefetch_pays(const tlf_attention_problem *p, const tlf_gpu *gpu, const tiling *t,
                          int blocks) {
    double bytes = 4.0 * p->batch.size * p->batch.max_keys * p->kv_heads * p->dim;
    double of_l2 = bytes / (double)gpu->l2_bytes;
    bool middling = of_l2 > 0.125 && of_l2 < 1;
    return blocks <= gpu->sms && (t->sharers > 1 || (p->dim == t->variant->dim && !middling));
}

/* Completes a plan whose choice is set, and returns its expected cycles. */
static double lay_out(const tlf_attention_problem *p, const tlf_gpu *gpu, const tiling *t,
                      tlf_attention_plan *plan) {
    const tlf_attention_variant *v = t->variant;
    int splits = plan->choice.splits;
    bool hopper = v->arch == TLF_SM90;
    bool on_chip = hopper && v->rows == 64 && (splits == 2 || splits == 4 || splits == 8);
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
        (on_chip ? (MERGE_CYCLES + MERGE_CYCLES_PER_WARP * senders) * v->dim / 64 : 0);
    cycles += (double)tlf_ceil_div(units, slots) * (1 + plan->paired) * per_tile;
    if (partial_rows)
        cycles += JOIN_CYCLES + JOIN_CYCLES_PER_SPLIT * splits +
                  2 * (double)plan->workspace_bytes / DRAM_BYTES_PER_CYCLE;
    return cycles;
}

static tlf_status check_request(const tlf_attention_problem *p, tlf_choice request) {
    if (request.variant == TLF_ANY_VARIANT)
        return TLF_OK;
    const tlf_attention_variant *v = &tlf_attention_variants[request.variant];
    if (v->dim != padded_dim(p->dim))
        return TLF_REFUSE("variant %s does not serve head dim %d", names[request.variant], p->dim);
    if (!v->general && needs_general(p))
        return TLF_REFUSE("variant %s does only full and causal attention", names[request.variant]);
    if (request.splits > MAX_SPLITS)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", request.splits,
                          MAX_SPLITS);
    return tlf_check_choices(request, TLF_CHOICE_SPLITS, tlf_attention_names);
}

/* The portable kernel's small tiles are all general, and serve plain problems too. On Hopper, rows
 * that fit the smallest tile gain nothing from a taller one. */
static bool is_candidate(const tlf_attention_problem *p, const tlf_attention_variant *v,
                         const tlf_gpu *gpu, bool general) {
    if (v->arch != gpu->arch || v->dim != padded_dim(p->dim))
        return false;
    if (v->arch == TLF_SM80)
        return v->general || !general;
    bool few_rows = p->batch.max_queries * (int64_t)p->heads <= 64 * (int64_t)p->kv_heads;
    return v->general == general && (v->rows == 64 || !few_rows);
}

tlf_status tlf_attention_plan_for(const tlf_attention_problem *p, const tlf_gpu *gpu,
                                  tlf_choice request, tlf_attention_plan *plan) {
    TLF_TRY(check_request(p, request));
    bool general = needs_general(p);
    double best = INFINITY;
    for (int i = 0; i < TLF_COUNT(names); i++) {
        const tlf_attention_variant *v = &tlf_attention_variants[i];
        if (request.variant == TLF_ANY_VARIANT ? !is_candidate(p, v, gpu, general)
                                               : request.variant != i)
            continue;
        tiling t = tile_with(p, v);
        int busy = gpu->sms * (v->arch == TLF_SM80 ? blocks_per_sm(gpu, v, false) : 1);
        int fill = (int)tlf_clamp(busy / tlf_max(t.tiles, 1), 1, MAX_SPLITS);
        /* Splits pay only while the tiles are few. */
        const int candidates[] = {request.splits ? request.splits : 1, 2, 3, 4, 8, fill};
        int count = request.splits || !t.tiles || t.tiles > 2 * (int64_t)gpu->sms
                        ? 1
                        : TLF_COUNT(candidates);
        for (int j = 0; j < count; j++) {
            if (j && candidates[j] > t.longest)
                continue;
            tlf_attention_plan candidate = {.choice = {.variant = i, .splits = candidates[j]}};
            double cycles = lay_out(p, gpu, &t, &candidate);
            if (cycles < best) {
                best = cycles;
                *plan = candidate;
            }
        }
    }
    return tlf_check_extent("the number of attention tiles", plan->units);
}
