#include "attention/cost.h"

#include <math.h>

TLF_COST(TILE_CYCLES, 2000);         /* a tile's first block and epilogue cost extra */
TLF_COST(MERGE_CYCLES, 400);         /* on chip, per 64 dims */
TLF_COST(MERGE_CYCLES_PER_WARP, 65); /* for each that sends its rows */
TLF_COST(JOIN_CYCLES, 3800);
TLF_COST(JOIN_CYCLES_PER_SPLIT, 60);
TLF_COST(QUEUE_CYCLES, 2300);     /* the pass that zeroes the counter, and the first draw */
TLF_COST(LINE_CYCLES, 2600);      /* a block's measuring of the line */
TLF_COST(GENERAL_CYCLES, 1500);   /* a general kernel starts later */
TLF_COST(BALANCE_CYCLES, 3000);   /* more, for one that also reads the lengths */
TLF_COST(WIDE_CUT_CYCLES, 13000); /* more, where a cut leaves many rows of over 256 outputs */
TLF_COST(DRAM_BYTES_PER_CYCLE, 1700);
TLF_COST(CROWDED_DRAM_SLOWDOWN, 1.06); /* with several blocks loading on one SM */

/* The kernel for light tiles does the same work for each byte, whatever its dim. */
TLF_COST(LIGHT_CYCLES_PER_KIB, 46.9);
TLF_COST(LIGHT_SLOWDOWN_PER_BLOCK, 0.484);      /* for each other on its SM */
TLF_COST(LIGHT_CROWDED_CLUSTER_SLOWDOWN, 1.23); /* large clusters load the SMs unevenly */
TLF_COST(LIGHT_TILE_CYCLES, 1810);
TLF_COST(LIGHT_MERGE_CYCLES, 1700);

/* Blocks that stay for several fixed units fall far behind if another kernel holds an SM, or if the
 * units are unequal. */
static const double FIXED_ORDER_HANDICAP = 1.03, UNEVEN_FIXED_ORDER_HANDICAP = 1.25;

/* Masks are often made of blocks of 128, which other tiles straddle. */
static const double UNALIGNED_MASK_HANDICAP = 1.15;

/* Where the host knows every length, plain splits are even already, and balancing must win by this.
 */
static const double KNOWN_LENGTHS_MARGIN_CYCLES = 25000;

enum { SHORT_KEYS = 1024, USUAL_KEYS = 8192 };

typedef struct model {
    const tlf_attention_shape *shape;
    const tlf_gpu *gpu;
    const tlf_attention_plan *plan;
} model;

static double light_cycles(const tlf_attention_plan *plan, int64_t others) {
    tlf_tile tile = plan->choice.variant->tile;
    double alone = LIGHT_CYCLES_PER_KIB * 2 * tile.columns * tile.depth / 1024;
    return alone * (1 + LIGHT_SLOWDOWN_PER_BLOCK * (double)tlf_max(others, 0)) *
           (others > 0 && plan->cluster > 2 ? LIGHT_CROWDED_CLUSTER_SLOWDOWN : 1);
}

/* The cycles per block of keys while `running` thread blocks are at work on such sequences. */
static double block_cycles(model m, tlf_sequences kind, int64_t running) {
    const tlf_attention_shape *s = m.shape;
    const tlf_variant *v = m.plan->choice.variant;
    const tlf_attention_family *family = tlf_attention_family_of(v);
    int64_t others = tlf_ceil_div(running, m.plan->sms) - 1, pack = m.plan->pack;
    int64_t sharers =
        tlf_ceil_div(kind.queries, v->tile.rows / pack) * (s->heads / s->kv_heads / pack);
    double bytes = tlf_attention_block_bytes(v, s->dim, s->v_dim) / (double)sharers;
    double pull = family->pull() * (s->dim + s->v_dim) / (2 * v->tile.depth); /* less the padding */
    double readers = (double)running * (others > 0 ? CROWDED_DRAM_SLOWDOWN : 1);
    double sharing = readers / (DRAM_BYTES_PER_CYCLE * m.gpu->memory_speed);
    if (tlf_attention_is_light(v))
        return fmax(light_cycles(m.plan, others), bytes * sharing);
    return fmax(v->cost * family->slowdown(others), bytes * fmax(1 / pull, sharing));
}

static double tile_cycles(model m, tlf_sequences kind) {
    if (tlf_attention_is_light(m.plan->choice.variant))
        return LIGHT_TILE_CYCLES + (m.plan->cluster > 1 ? LIGHT_MERGE_CYCLES : 0);
    int64_t warps = tlf_ceil_div(tlf_min(kind.queries * m.plan->pack, 64), 16);
    double merge = MERGE_CYCLES + MERGE_CYCLES_PER_WARP * (double)(m.plan->cluster * warps);
    return TILE_CYCLES +
           (m.plan->cluster > 1 ? merge * m.plan->choice.variant->tile.depth / 64 : 0);
}

static double kind_cycles(model m, tlf_sequences kind) {
    const tlf_attention_plan *plan = m.plan;
    if (!kind.count)
        return 0;
    double first = 0, last = 0, each = tile_cycles(m, kind);
    tlf_attention_blocks(m.shape, plan, kind, &first, &last);
    int64_t splits = plan->choice.splits, workers = plan->workers;
    int64_t tiles = tlf_ceil_div(kind.queries, plan->choice.variant->tile.rows / plan->pack);
    int64_t units =
        kind.count * (m.shape->heads / plan->pack) * splits * tlf_ceil_div(tiles, 1 + plan->paired);
    double longest = ceil(fmax(first, last) / (double)splits),
           shortest = ceil(fmin(first, last) / (double)splits);
    double step = block_cycles(m, kind, workers);
    double even = (double)units * ((longest + shortest) / 2 * step + each) / (double)workers;
    /* Large tiles are cut only in their last round, and only where that gains much. */
    if (plan->choice.balance == TLF_ON)
        return even + (kind.queries * plan->pack > TLF_LIGHT_ROWS
                           ? fmin(2 * step, shortest * step / 2)
                           : 0);
    /* Short tiles fill the gaps between long ones. */
    if (plan->choice.queue == TLF_ON && 2 * shortest < longest && units > workers)
        return fmax(even + shortest * step, longest * step + each);
    double blocks = plan->paired && tiles > 1 ? longest + shortest : longest;
    int64_t waves = units / workers, rest = units % workers;
    return blocks * ((double)waves * step + (rest ? block_cycles(m, kind, rest) : 0)) +
           (double)tlf_ceil_div(units, workers) * (plan->paired && tiles > 1 ? 2 : 1) * each;
}

/* With `most` keys in one sequence, and `usual` in the others. */
static double batch_cycles(model m, int64_t usual, int64_t most) {
    const tlf_attention_plan *plan = m.plan;
    tlf_tile tile = plan->choice.variant->tile;
    tlf_sequences kinds[2];
    tlf_attention_guess(m.shape, kinds);
    double cycles = 0;
    for (int i = 0; i < 2; i++) {
        kinds[i].keys = tlf_min(tlf_max(usual, kinds[i].queries), m.shape->keys);
        cycles += kind_cycles(m, kinds[i]);
    }
    tlf_sequences one = kinds[kinds[1].count > 0],
                  longer = {1, one.queries, tlf_max(most, one.keys)};
    one.count = 1;
    cycles += kind_cycles(m, longer) - kind_cycles(m, one);

    bool balances = plan->choice.balance == TLF_ON;
    if (plan->choice.queue == TLF_OFF && !plan->measures &&
        (balances || plan->units > plan->blocks))
        cycles *=
            m.shape->list_group || balances ? UNEVEN_FIXED_ORDER_HANDICAP : FIXED_ORDER_HANDICAP;
    if (m.shape->list_group && (128 % tile.columns || 128 % (tile.rows / plan->pack)))
        cycles *= UNALIGNED_MASK_HANDICAP;
    cycles += (plan->lists_at ? QUEUE_CYCLES : 0) + (plan->choice.balance ? GENERAL_CYCLES : 0);
    if (balances && plan->slot_rows > TLF_LIGHT_ROWS && TLF_IS_WIDE(m.shape->v_dim))
        cycles += WIDE_CUT_CYCLES;
    if (balances)
        return cycles + (plan->measures ? 0 : BALANCE_CYCLES) +
               LINE_CYCLES * (1 + m.shape->batch / 256.0) + JOIN_CYCLES;
    if (plan->partial_rows)
        cycles += JOIN_CYCLES + JOIN_CYCLES_PER_SPLIT * plan->choice.splits +
                  8.0 * (double)plan->partial_rows * m.shape->v_dim / DRAM_BYTES_PER_CYCLE;
    return cycles;
}

double tlf_attention_cycles(const tlf_attention_shape *s, const tlf_gpu *gpu,
                            const tlf_attention_plan *plan) {
    model m = {s, gpu, plan};
    if (!plan->units) /* with no work, the least workspace wins */
        return (double)plan->workspace_bytes;
    if (!s->ragged)
        return batch_cycles(m, s->keys, 0) +
               (plan->choice.balance == TLF_ON && !s->list_group ? KNOWN_LENGTHS_MARGIN_CYCLES : 0);
    /* The expected time. Half the time, one sequence is taken to be as long as the call allows. */
    return batch_cycles(m, SHORT_KEYS, s->keys) / 2 +
           (batch_cycles(m, SHORT_KEYS, 0) + batch_cycles(m, USUAL_KEYS, 0)) / 4;
}
