#include "attention/layout.h"

/* A mask whose lists would be longer is read whole instead. */
enum { MAX_MASK_LIST_ENTRIES = 1 << 24 };

void tlf_attention_guess(const tlf_attention_shape *s, tlf_sequences kinds[2]) {
    int64_t queries = tlf_max(s->queries, 1), longest = s->batch, rest = 1;
    if (s->q_tokens && queries > 1 && s->batch) {
        longest = tlf_clamp((s->q_tokens - s->batch) / (queries - 1), 1, s->batch);
        rest = tlf_ceil_div(s->q_tokens - longest * queries, tlf_max(s->batch - longest, 1));
    }
    kinds[0] = (tlf_sequences){longest, queries, s->keys};
    kinds[1] = (tlf_sequences){s->batch - longest, tlf_clamp(rest, 1, queries), s->keys};
}

static double blocks_seen(const tlf_attention_shape *s, int64_t position, int64_t queries,
                          int64_t keys, int block_keys) {
    int64_t first = tlf_max(position - s->left, 0) / block_keys;
    int64_t end = tlf_ceil_div(tlf_clamp(position + queries + s->right, 0, keys), block_keys);
    int64_t most = s->listed_keys ? s->listed_keys / block_keys : end;
    return (double)tlf_max(tlf_min(end - first, most), 1);
}

void tlf_attention_blocks(const tlf_attention_shape *s, const tlf_attention_plan *plan,
                          tlf_sequences kind, double *first, double *last) {
    tlf_tile tile = plan->choice.variant->tile;
    int64_t queries = tlf_min(tile.rows / plan->pack, kind.queries);
    int64_t diagonal = s->top_left ? 0 : kind.keys - kind.queries;
    *first = blocks_seen(s, diagonal, queries, kind.keys, tile.columns);
    *last = blocks_seen(s, diagonal + kind.queries - queries, queries, kind.keys, tile.columns);
}

/* The divisor of the head group that needs the fewest tiles. A larger one reads keys less often,
 * and so may need a few more. A tile must not straddle two lists of key blocks. */
static int choose_pack(const tlf_attention_shape *s, int rows) {
    int group = s->heads && s->kv_heads ? s->heads / s->kv_heads : 1, best = 1;
    int64_t fewest = INT64_MAX;
    tlf_sequences kinds[2];
    tlf_attention_guess(s, kinds);
    for (int pack = 1; pack <= group && pack <= rows; pack++) {
        if (group % pack ||
            (s->listed_keys && (s->list_group % pack || (rows % pack && s->queries > 64))))
            continue;
        int64_t tiles = 0;
        for (int i = 0; i < 2; i++)
            tiles += kinds[i].count * (group / pack) * tlf_ceil_div(kinds[i].queries, rows / pack);
        if (tiles - (s->q_tokens ? tiles / 16 : 0) <= fewest)
            best = pack;
        fewest = tlf_min(fewest, tiles);
    }
    return best;
}

static int64_t count_units(const tlf_attention_shape *s, const tlf_attention_plan *plan) {
    int64_t unit_queries = (int64_t)(plan->choice.variant->tile.rows / plan->pack) << plan->paired;
    int64_t query_units = s->batch * tlf_ceil_div(s->queries, unit_queries);
    if (s->q_tokens)
        query_units = tlf_min(query_units, s->q_tokens / unit_queries + s->batch);
    return query_units * (s->heads / plan->pack) * plan->choice.splits;
}

/* Blocks must start early, beside the kernel ahead. Where each key has one reader, as in decode,
 * prefetching was measured to cost time on padded rows, and on a middling amount of keys. */
static bool prefetch_pays(const tlf_attention_shape *s, const tlf_gpu *gpu,
                          const tlf_attention_plan *plan) {
    tlf_tile tile = plan->choice.variant->tile;
    double of_l2 = 4.0 * s->batch * s->keys * s->kv_heads * s->dim / (double)gpu->l2_bytes;
    bool middling = of_l2 > 0.125 && of_l2 < 1;
    bool shared = s->queries > tile.rows / plan->pack || plan->pack * s->kv_heads < s->heads;
    return plan->blocks <= gpu->sms && plan->choice.queue != TLF_ON &&
           (shared || (s->dim == tile.depth && !middling));
}

/* Then each sequence has one tile of queries. */
static bool all_light(const tlf_attention_shape *s, const tlf_attention_plan *plan) {
    return (int64_t)plan->pack * s->queries <=
           tlf_min(plan->choice.variant->tile.rows, TLF_LIGHT_ROWS);
}

/* A round of shares leaves a few blocks idle, so that one or two busy SMs delay nothing. The line
 * holds every sequence's light tiles and up to 25 for each block, and its points have 30 bits. */
static int64_t plan_shares(const tlf_attention_shape *s, tlf_attention_plan *plan) {
    tlf_tile tile = plan->choice.variant->tile;
    int64_t head_tiles = tlf_max(s->heads / plan->pack, 1);
    int64_t longest = tlf_ceil_div(s->keys, tile.columns) + 2;
    int64_t light_queries = tlf_max(tlf_min(s->queries, TLF_LIGHT_ROWS / plan->pack), 1);
    int64_t light_tiles = s->batch * tlf_ceil_div(light_queries, tile.rows / plan->pack);
    if ((light_tiles + 25 * plan->workers) * longest > TLF_MAX_EXTENT ||
        head_tiles > 4 * plan->workers)
        return 0;
    plan->most_cuts = (int)tlf_max((plan->workers - plan->workers / 33) / head_tiles, 1);
    int64_t round = plan->most_cuts * head_tiles;
    plan->measures = all_light(s, plan) && plan->choice.queue != TLF_ON;
    int rounds = plan->measures ? 1 : TLF_LIGHT_ROUNDS;
    plan->partial_rows =
        2 * round * tlf_max(rounds * tlf_min(plan->slot_rows, TLF_LIGHT_ROWS), plan->slot_rows);
    return round * rounds;
}

static void plan_grid(const tlf_attention_shape *s, tlf_attention_plan *plan) {
    tlf_choice c = plan->choice;
    bool persistent = c.queue && plan->cluster == 1;
    double first = 0, last = 0;
    tlf_attention_blocks(s, plan, (tlf_sequences){1, tlf_max(s->queries, 1), s->keys}, &first,
                         &last);
    plan->blocks = plan->units = count_units(s, plan);
    if (c.balance == TLF_ON) {
        int64_t shares = plan->shares = plan_shares(s, plan);
        plan->blocks = shares + (shares && all_light(s, plan) ? 0 : plan->units);
    } else if (c.splits > plan->cluster) {
        plan->partial_rows = plan->units * plan->slot_rows;
    } else if (c.splits == 1 && c.queue != TLF_ON && last > first && plan->units > plan->workers) {
        plan->paired = true;
        plan->blocks = plan->units = count_units(s, plan);
    }
    /* Where lengths differ and another block covers each one's start, the hardware deals out the
     * units better than a fixed order can. */
    if (c.queue != TLF_ON && c.balance != TLF_ON && s->ragged && plan->workers > plan->sms)
        persistent = false;
    if (persistent)
        plan->blocks = tlf_min(plan->blocks, plan->workers);
}

static int64_t plan_lists(const tlf_attention_shape *s, tlf_attention_plan *plan) {
    tlf_tile tile = plan->choice.variant->tile;
    if (!s->list_group || (s->frugal && !s->listed_keys))
        return 0;
    int64_t counts[] = {s->list_batch ? s->batch : 1, s->list_heads ? s->heads / plan->pack : 1,
                        tlf_ceil_div(s->queries, tile.rows / plan->pack)};
    int64_t keys = s->listed_keys ? tlf_min(s->keys, s->listed_keys) : s->keys;
    plan->list_entries = 1 + tlf_ceil_div(keys, tile.columns);
    double entries =
        (double)counts[0] * (double)counts[1] * (double)counts[2] * (double)plan->list_entries;
    if (!s->listed_keys && entries > MAX_MASK_LIST_ENTRIES)
        return 0;
    for (int i = 0; i < 3; i++)
        plan->list_counts[i] = counts[i];
    return entries > TLF_MAX_EXTENT ? TLF_MAX_EXTENT + 1 : 1 + (int64_t)entries;
}

tlf_attention_plan tlf_attention_lay_out(const tlf_attention_shape *s, const tlf_gpu *gpu,
                                         tlf_choice choice) {
    const tlf_variant *v = choice.variant;
    int splits = choice.splits, merge_bytes = tlf_attention_family_of(v)->merge_bytes(v);
    bool on_chip =
        merge_bytes && choice.queue != TLF_ON && (splits == 2 || splits == 4 || splits == 8);
    tlf_attention_plan plan = {choice, choose_pack(s, v->tile.rows), on_chip ? splits : 1,
                               .shared_bytes = v->shared_bytes + (on_chip ? merge_bytes : 0)};
    plan.sms = tlf_max(gpu->clusters[plan.cluster], 1) * plan.cluster;
    plan.workers = plan.sms * tlf_blocks_per_sm(gpu, v, plan.shared_bytes);
    plan.slot_rows = (int)tlf_min(v->tile.rows, (int64_t)plan.pack * s->queries);
    plan_grid(s, &plan);
    plan.prefetches = prefetch_pays(s, gpu, &plan);

    int64_t tables = choice.balance == TLF_ON ? 4 * (int64_t)s->batch : 0;
    if (choice.queue == TLF_ON || (choice.balance == TLF_ON && !plan.measures))
        plan.lists_at = sizeof(tlf_attention_work) + 4 * (size_t)tables;
    plan.partials_at = (size_t)tlf_round_up((int64_t)plan.lists_at + 4 * plan_lists(s, &plan), 16);
    plan.workspace_bytes =
        plan.partials_at + 4 * (size_t)plan.partial_rows * (size_t)(s->v_dim + 1);
    return plan;
}
