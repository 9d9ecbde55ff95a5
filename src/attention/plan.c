/* Picks the tile, the splits and the schedule that the cost model expects to be fastest. */
#include "attention/plan.h"

#include "attention/cost.h"

enum { MAX_SPLITS = 256 };

/* With more blocks of keys than this, a split for each may beat eight that merge on chip. */
enum { FEW_BLOCKS = 32 };

static const char *const features[] = {
#define X(name, text) text,
    TLF_ATTENTION_FEATURES(X)
#undef X
};
TLF_DEFINE_VARIANTS(attention, features);

bool tlf_attention_transforms(const tlf_attention_problem *p) {
    bool adds = tlf_present(&p->mask) && p->mask.dtype != TLF_BOOL;
    return p->softcap > 0 || adds || p->scale < 0x1p-40F || p->scale > 0x1p40F;
}

static bool is_ragged(const tlf_batch *b) {
    return b->cu_seqlens_q || b->cu_seqlens_k || b->kv_lengths;
}

static unsigned features_of(const tlf_attention_problem *p) {
    const tlf_batch *b = &p->batch;
    const tlf_key_blocks *k = &p->key_blocks;
    int64_t dim = tlf_max(p->dim, p->v_dim);
    int64_t span = tlf_max(tlf_span_bytes(&p->k), tlf_span_bytes(&p->v));
    bool e4m3 = p->k.dtype == TLF_E4M3;
    return (dim <= 64    ? TLF_SERVES(DIM_64)
            : dim <= 128 ? TLF_SERVES(DIM_128)
            : dim <= 192 ? TLF_SERVES(DIM_192)
            : dim <= 256 ? TLF_SERVES(DIM_256)
            : dim <= 512 ? TLF_SERVES(DIM_512)
                         : TLF_SERVES(DIM_576)) |
           (p->v_dim > 128) * TLF_SERVES(V_OVER_128) | !p->latent * TLF_SERVES(OWN_VALUES) |
           (e4m3 ? TLF_SERVES(CACHE_8) : TLF_SERVES(CACHE_16)) |
           (p->dim != p->v_dim) * TLF_SERVES(OWN_V_DIM) | is_ragged(b) * TLF_SERVES(LENGTHS) |
           (b->page_size > 0) * TLF_SERVES(PAGES) |
           (b->left != TLF_OPEN_SIDE) * TLF_SERVES(WINDOW) |
           tlf_present(&p->sinks) * TLF_SERVES(SINKS) | tlf_present(&p->mask) * TLF_SERVES(MASK) |
           tlf_attention_transforms(p) * TLF_SERVES(TRANSFORM) |
           ((e4m3 || b->page_size % 16) && span >= (int64_t)1 << 36) * TLF_SERVES(FAR_PAGES) |
           (k->keys == 64) * TLF_SERVES(KEY_BLOCKS_64) |
           (k->keys == 128) * TLF_SERVES(KEY_BLOCKS_128) |
           (k->queries == 64) * TLF_SERVES(QUERY_BLOCKS_64) |
           (k->queries == 128) * TLF_SERVES(QUERY_BLOCKS_128);
}

static tlf_attention_shape shape_of(const tlf_attention_problem *p, bool frugal) {
    const tlf_batch *b = &p->batch;
    const tlf_key_blocks *k = &p->key_blocks;
    tlf_attention_shape s = {
        b->size,         b->max_queries, b->max_keys, b->cu_seqlens_q ? b->q_tokens : 0,
        p->heads,        p->kv_heads,    p->dim,      p->v_dim,
        b->left,         b->right,       b->top_left, is_ragged(b),
        .frugal = frugal};
    if (tlf_present(&p->mask) || k->keys) {
        s.list_batch = s.ragged || p->mask.strides[0] || k->index_strides[0] || k->count_strides[0];
        s.list_group = k->keys ? k->group : p->heads;
        s.list_heads = p->mask.strides[1] || s.list_group < p->heads;
    }
    if (k->keys)
        s.listed_keys = (int32_t)tlf_min(tlf_max(k->most, 1) * k->keys, TLF_MAX_EXTENT);
    return s;
}

static void offer(tlf_search *s, tlf_choice choice) {
    const tlf_attention_shape *shape = s->shape;
    const tlf_choice *asked = &s->request;
    choice.queue *= (choice.variant->choices & TLF_CHOICE_QUEUE) != 0;
    choice.balance *= (choice.variant->choices & TLF_CHOICE_BALANCE) != 0;
    if ((asked->splits && asked->splits != choice.splits) ||
        (asked->queue && asked->queue != choice.queue) ||
        (asked->balance && asked->balance != choice.balance))
        return;
    tlf_attention_plan plan = tlf_attention_lay_out(shape, s->gpu, choice);
    if (!shape->frugal || !plan.workspace_bytes)
        tlf_offer(s, choice, tlf_attention_cycles(shape, s->gpu, &plan));
}

/* A balanced schedule counts its tiles in 32 bits, and packed sequences that overlap may each
 * claim the longest's. */
static bool can_balance(const tlf_attention_shape *s, const tlf_attention_plan *plan) {
    int64_t tiles = tlf_ceil_div(s->queries, plan->choice.variant->tile.rows / plan->pack);
    return tiles * s->batch <= TLF_MAX_EXTENT / tlf_max(s->heads / plan->pack, 1);
}

/* Rows that fit a tile of 64 gain nothing from a taller one. The kernel for light tiles reads the
 * keys again for every few rows. */
static bool suits(const tlf_attention_shape *s, const tlf_variant *v) {
    int64_t rows = s->queries * (int64_t)s->heads, kv_heads = s->kv_heads;
    return tlf_attention_is_light(v) ? rows <= TLF_LIGHT_ROWS * kv_heads
                                     : v->tile.rows <= 64 || rows > 64 * kv_heads;
}

static tlf_status price(tlf_search *s, const tlf_variant *v) {
    const tlf_attention_shape *shape = s->shape;
    tlf_choice asked = s->request;
    if (asked.splits > MAX_SPLITS)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", asked.splits, MAX_SPLITS);
    if (asked.splits > 1 && asked.balance == TLF_ON)
        return TLF_REFUSE("exec.variant has splits=%d and balance=2; expected one of them",
                          asked.splits);
    if (!asked.variant && !suits(shape, v))
        return TLF_OK;

    tlf_attention_plan whole =
        tlf_attention_lay_out(shape, s->gpu, (tlf_choice){v, 1, .queue = TLF_ON});
    bool balances = can_balance(shape, &whole);
    if (!balances && asked.balance == TLF_ON)
        return TLF_REFUSE("exec.variant has balance=2, and batch times the tiles of the longest "
                          "sequence is over 2^30");

    tlf_choice choice = {v, asked.splits ? asked.splits : 1, .queue = TLF_OFF, .balance = TLF_OFF};
    offer(s, choice);
    offer(s, (tlf_choice){v, choice.splits, .queue = TLF_ON, .balance = TLF_OFF});
    if (balances && v->choices & TLF_CHOICE_BALANCE) {
        offer(s, (tlf_choice){v, 1, .queue = TLF_OFF, .balance = TLF_ON});
        offer(s, (tlf_choice){v, 1, .queue = TLF_ON, .balance = TLF_ON});
    }

    /* Splits pay only while the tiles are few. */
    double first = 0, last = 0;
    tlf_attention_blocks(shape, &whole, (tlf_sequences){1, tlf_max(shape->queries, 1), shape->keys},
                         &first, &last);
    int64_t busy = v->choices & TLF_CHOICE_QUEUE ? whole.sms : whole.workers;
    int64_t blocks = (int64_t)(first > last ? first : last);
    int64_t most = blocks > FEW_BLOCKS ? tlf_min(blocks, MAX_SPLITS) : MAX_SPLITS;
    const int64_t splits[] = {2, 3, 4, 8, tlf_clamp(busy / tlf_max(whole.units, 1), 1, most)};
    for (int i = 0; i < TLF_COUNT(splits) && whole.units <= 2 * whole.sms; i++) {
        choice.splits = (int)splits[i];
        if (choice.splits <= blocks)
            offer(s, choice);
    }
    return TLF_OK;
}

tlf_status tlf_attention_plan_for(const tlf_attention_problem *p, const tlf_call *call,
                                  tlf_choice request, tlf_attention_plan *plan) {
    tlf_attention_shape shape = shape_of(p, call->frugal);
    tlf_search search = {&tlf_attention_variants, call->gpu, request, p->q.dtype,
                         features_of(p),          price,     &shape,  .shape_bytes = sizeof shape};
    TLF_TRY(tlf_pick(&search));
    if (!search.best.variant && call->frugal)
        return TLF_REFUSE("this call needs a workspace");
    if (!search.best.variant) /* the portable kernels serve every other call */
        return TLF_REFUSE("q is e4m3, which only the sm90 kernels serve, with head dims of up to "
                          "256 and a cache of up to 64 GiB; expected 16 bits");
    *plan = tlf_attention_lay_out(&shape, call->gpu, search.best);
    TLF_TRY(tlf_check_extent("the number of attention tiles", plan->units));
    TLF_TRY(tlf_check_extent("the number of partial rows", plan->partial_rows));
    return tlf_check_extent("the length of all lists of key blocks",
                            (int64_t)(plan->partials_at - plan->lists_at) / 4);
}
