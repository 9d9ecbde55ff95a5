/* The attention cases that `check` runs: known hard inputs, and random ones. */
#include "cases/attention.h"
#include "device.h"

/* A variant may serve one head dimension alone. */
#define EVERY_DIM(flags) flags " --dim 64", flags " --dim 128 --dtype bf16", flags " --dim 256"

const char *const attention_fixed[] = {
    EVERY_DIM("--heads 2 --seq-q 5 --seq-k 2 --causal --lse"),
    EVERY_DIM("--heads 2 --seq-q 5 --seq-k 0 --lse"),
    EVERY_DIM("--heads 2 --seq-q 9 --seq-k 70 --mask bool --lse"),
    EVERY_DIM("--batch 4 --heads 2 --seq-q 3 --seq-k 150 --kv-lengths random"),
    EVERY_DIM(
        "--batch 3 --heads 4 --kv-heads 1 --seq-q 1 --seq-k 150 --page 16 --kv-lengths random"),
    EVERY_DIM(
        "--batch 3 --heads 2 --seq-q 4 --seq-k 200 --page 48 --kv-lengths full --bad-indices"),
    EVERY_DIM("--batch 3 --heads 2 --seq-q 50 --seq-k 50 --varlen both --nan-neighbour --causal"),
    EVERY_DIM("--batch 4 --heads 2 --seq-q 40 --seq-k 40 --varlen both --ragged --lse"),
    EVERY_DIM("--batch 3 --heads 2 --seq-q 7 --seq-k 70 --layout far"),
    EVERY_DIM("--batch 2 --heads 2 --seq-q 20 --seq-k 130 --layout mixed"),
    EVERY_DIM("--batch 2 --heads 4 --kv-heads 2 --seq-q 33 --seq-k 33 --layout packed --causal"),
    EVERY_DIM(
        "--batch 3 --heads 2 --seq-q 3 --seq-k 300 --page 1 --kv-lengths random --bad-indices"),
    EVERY_DIM(
        "--batch 300 --heads 2 --kv-heads 1 --seq-q 150 --seq-k 200 --varlen q --decodes 0.99 --causal "
        "--page 16 --kv-lengths skewed --ragged --zero-rows --sinks f32 --lse"),
    EVERY_DIM(
        "--batch 2 --heads 2 --seq-q 200 --seq-k 500 --key-block 64 --query-block 64 --bad-indices"),
    EVERY_DIM(
        "--batch 2 --heads 4 --kv-heads 2 --seq-q 300 --seq-k 600 --key-block 128 --lists kv-heads --causal"),
    EVERY_DIM("--heads 2 --seq-q 300 --seq-k 800 --mask bool --mask-blocks --mask-broadcast 12"),
    "--batch 0 --heads 2 --varlen both --ragged --zero-rows --lse",
    "--heads 1 --seq-q 2 --seq-k 280000 --density 0.05 --dim 8 --mask bool --mask-blocks --key-block 64",
    "--heads 2 --seq-q 3 --seq-k 0 --sinks f32 --lse",
    "--heads 2 --seq-q 0 --seq-k 9",
    "--batch 0 --heads 2 --seq-q 4 --seq-k 4",
    NULL,
};

/* Two splits are joined within a cluster where the variant can, and three through the workspace. */
#define TINY(flags, choices)                                                                       \
    {flags " --dim 64", choices}, {flags " --dim 128 --dtype bf16", choices}, {                    \
        flags " --dim 256", choices                                                                \
    }

const ListedCase attention_tiny[] = {
    TINY("--heads 1 --seq-q 70 --seq-k 400 --causal --lse", ",splits=1"),
    TINY("--heads 4 --kv-heads 1 --seq-q 1 --seq-k 200", ",splits=2"),
    TINY("--batch 2 --heads 1 --seq-q 9 --seq-k 150 --page 16 --kv-lengths random --varlen q "
         "--mask bool --softcap 30 --sinks f32 --lse",
         ",splits=3"),
    TINY(
        "--batch 3 --heads 2 --seq-q 70 --seq-k 600 --page 3 --kv-lengths skewed --varlen q --decodes 1 "
        "--ragged --zero-rows --causal",
        ",queue=2,balance=2"),
    TINY("--heads 1 --seq-q 140 --seq-k 400 --key-block 128 --mask same", ",queue=2"),
    {0},
};

static void draw_small_shape(AttentionParams *p, Rng *rng) {
    int64_t group = (int64_t)RNG_PICK(rng, 1, 1, 1, 1, 2, 3, 4, 4, 7, 8, 16, 80);
    p->batch = rng_int(rng, 1, 4);
    p->kv_heads = group > 8 ? rng_int(rng, 1, 2) : rng_int(rng, 1, 3);
    p->heads = group * p->kv_heads;
    p->seq_q =
        rng_chance(rng, 0.2) ? 1 : rng_size(rng, clamp64(1500 / p->batch / p->heads, 4, 420));
    p->seq_k = rng_size(rng, p->seq_q * p->heads < 64 ? 2500 : 600);
    if (rng_chance(rng, 0.2))
        p->seq_k = p->seq_q;
    if (rng_chance(rng, 0.02))
        p->seq_k = 0;
}

/* On a GPU, at least three tiles of 192 rows per multiprocessor, or three decoding heads. */
static void draw_wide_shape(AttentionParams *p, Rng *rng) {
    int64_t tiles = device.is_gpu ? 400 : 8;
    if (rng_chance(rng, 0.2)) {
        p->kv_heads = 8;
        p->heads = 8 * (int64_t)RNG_PICK(rng, 1, 4, 8);
        p->batch = tiles / 8;
        p->seq_q = rng_int(rng, 1, 2);
        p->seq_k = rng_int(rng, 300, 450);
        return;
    }
    p->kv_heads = device.is_gpu ? 4 : 1;
    p->heads = p->kv_heads * (int64_t)RNG_PICK(rng, 1, 2, 4);
    p->seq_q = rng_int(rng, 600, 1100);
    p->seq_k = rng_chance(rng, 0.5) ? p->seq_q : rng_int(rng, 600, 1100);
    p->batch = ceil_div(tiles * 192, p->heads * p->seq_q);
}

/* A server's step: many short sequences, and a long one. */
static void draw_serving_shape(AttentionParams *p, Rng *rng) {
    p->batch = rng_int(rng, 2, device.is_gpu ? 48 : 6);
    p->kv_heads = rng_int(rng, 1, 4);
    p->heads = p->kv_heads * (int64_t)RNG_PICK(rng, 1, 4, 7);
    p->seq_q = rng_chance(rng, 0.4) ? rng_int(rng, 1, 4) : rng_size(rng, 600);
    p->seq_k = rng_int(rng, 1000, 5000);
    p->varlen = VARLEN_Q;
    p->decodes = 0.9;
    p->kv_lengths = LENGTHS_SKEWED;
}

static void draw_deep_shape(AttentionParams *p, Rng *rng) {
    if (rng_chance(rng, 0.5)) {
        draw_serving_shape(p, rng);
        return;
    }
    p->batch = rng_int(rng, 1, 2);
    p->kv_heads = rng_int(rng, 1, 2);
    p->heads = p->kv_heads * (int64_t)RNG_PICK(rng, 1, 4);
    p->seq_q = rng_size(rng, device.is_gpu ? 400 : 40);
    p->seq_k = rng_int(rng, 4000, 9000);
}

static void draw_logit_options(AttentionParams *p, double chance, Rng *rng) {
    if (rng_chance(rng, chance)) {
        p->window_left = rng_chance(rng, 0.2) ? -1 : rng_size(rng, p->seq_k + 1) - 1;
        p->window_right = rng_chance(rng, 0.4) ? -1 : rng_size(rng, 200) - 1;
    }
    if (rng_chance(rng, chance))
        p->softcap = RNG_PICK(rng, 0.5, 5, 30, 50);
    p->sinks = rng_maybe(rng, chance, TYPE_SAME, TYPE_F32);
    p->mask = rng_maybe(rng, chance, TYPE_SAME, TYPE_BOOL);
    if (p->mask) {
        p->mask_broadcast = rng_maybe(rng, 0.7, 1, 15);
        p->mask_layout = rng_maybe(rng, 0.5, MASK_PADDED, MASK_EXPANDED);
        p->mask_blocks = rng_chance(rng, 0.5);
        if (rng_chance(rng, 0.5)) /* rows that can be read in wide loads */
            p->seq_k = round_up(p->seq_k, 16);
    }
    if (rng_chance(rng, chance)) {
        p->key_block = 64 << rng_int(rng, 0, 1);
        p->query_block = 64 << rng_int(rng, 0, 1);
        p->density = RNG_PICK(rng, 0.1, 0.5, 1);
        p->lists = rng_int(rng, LISTS_HEADS, LISTS_SHARED);
    }
    if (rng_chance(rng, chance / 2))
        p->v_dim = 8 * rng_int(rng, 1, 32);
}

static void draw_sequence_options(AttentionParams *p, double chance, Rng *rng) {
    if (rng_chance(rng, chance))
        p->page = (int64_t)RNG_PICK(rng, 1, 1, 7, 16, 16, 24, 32, 48, 64, 128, 256, 256, 272);
    if (rng_chance(rng, chance)) {
        p->varlen = (int64_t)RNG_PICK(rng, VARLEN_Q, VARLEN_K, 3, 3, 3);
        p->max_seqlen = rng_maybe(rng, 0.3, MAX_SEQLEN_ZERO, MAX_SEQLEN_CUT);
        p->ragged = rng_chance(rng, 0.5);
        p->zero_rows = rng_chance(rng, 0.5);
    }
    if (rng_chance(rng, p->page ? 0.7 : chance))
        p->kv_lengths = rng_int(rng, LENGTHS_FULL, LENGTHS_SKEWED);
    p->bad_indices =
        (p->page || p->varlen || p->kv_lengths || p->key_block) && rng_chance(rng, 0.2);
}

void attention_draw(void *params, Size size, Rng *rng) {
    AttentionParams *p = params;
    (size == SIZE_SMALL  ? draw_small_shape
     : size == SIZE_WIDE ? draw_wide_shape
                         : draw_deep_shape)(p, rng);
    p->dim = rng_chance(rng, 0.7) ? 64 << rng_int(rng, 0, 2) : 8 * rng_int(rng, 1, 32);
    p->dtype = rng_int(rng, 0, 1);
    p->causal = rng_chance(rng, 0.5);
    p->lse = rng_chance(rng, 0.5);
    p->layout = rng_maybe(rng, 0.5, LAYOUT_HEADS_FIRST, LAYOUT_PACKED);
    p->data = rng_maybe(rng, 0.3, LOGITS_OUTLIERS, LOGITS_RISING);
    p->nan_neighbour = size == SIZE_SMALL && p->batch > 1 && rng_chance(rng, 0.15);
    p->repeat = rng_maybe(rng, 0.08, REPEAT_Q, REPEAT_KV_HEADS);
    p->top_left = p->causal && size != SIZE_DEEP && rng_chance(rng, 0.2);
    if (rng_chance(rng, 0.15))
        p->scale = RNG_PICK(rng, 0, -0.125, -0.125, 0.02, 0.3, 1);
    if (rng_chance(rng, 0.5))
        return;

    double chance = RNG_PICK(rng, 0.15, 0.4);
    draw_logit_options(p, chance, rng);
    draw_sequence_options(p, 1.5 * chance, rng);
    if (p->window_left >= 0 || p->window_right >= 0)
        p->top_left = rng_chance(rng, 0.2);
    if (p->mask && size != SIZE_SMALL) { /* a full mask would dwarf the other tensors */
        p->mask_broadcast |= 12;
        p->max_seqlen = MAX_SEQLEN_EXACT;
    }
}

void attention_draw_choice(Text *variant, Rng *rng) {
    if (rng_chance(rng, 0.3))
        text_add(variant, ",splits=%g", RNG_PICK(rng, 2, 3, 4, 8, 11, 16));
    else if (rng_chance(rng, 0.5))
        text_add(variant, ",balance=2");
    if (rng_chance(rng, 0.5))
        text_add(variant, ",queue=%g", RNG_PICK(rng, 1, 2, 2));
}
