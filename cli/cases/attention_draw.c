/* The attention cases that `check` runs: known hard inputs, and random ones. */
#include "cases/attention.h"
#include "device.h"

/* A variant may serve one kind of head alone, and declines the cases of the others. */
#define SIXTEEN_BITS(X, ...)                                                                       \
    X(" --dim 64", __VA_ARGS__), X(" --dim 128 --dtype bf16", __VA_ARGS__),                        \
        X(" --dim 256", __VA_ARGS__), X(" --dim 192", __VA_ARGS__),                                \
        X(" --dim 512 --dtype bf16", __VA_ARGS__)
#define EVERY_KIND(X, ...)                                                                         \
    SIXTEEN_BITS(X, __VA_ARGS__), X(" --dim 192 --v-dim 128 --dtype bf16", __VA_ARGS__),           \
        X(" --dim 576 --latent", __VA_ARGS__),                                                     \
        X(" --dim 64 --kv-dtype e4m3 --dtype bf16 --scales one", __VA_ARGS__),                     \
        X(" --dim 128 --kv-dtype e4m3 --scales kv-heads", __VA_ARGS__),                            \
        X(" --dim 192 --v-dim 128 --kv-dtype e4m3", __VA_ARGS__),                                  \
        X(" --dim 256 --kv-dtype e4m3 --dtype bf16 --v-factor 0.3", __VA_ARGS__),                  \
        X(" --dim 512 --kv-dtype e4m3 --scales mixed", __VA_ARGS__),                               \
        X(" --dim 576 --latent --kv-dtype e4m3 --dtype bf16 --scales one", __VA_ARGS__),           \
        X(" --dim 64 --dtype e4m3 --out-dtype f16", __VA_ARGS__),                                  \
        X(" --dim 128 --dtype e4m3 --scales kv-heads", __VA_ARGS__),                               \
        X(" --dim 192 --v-dim 128 --dtype e4m3", __VA_ARGS__),                                     \
        X(" --dim 256 --dtype e4m3 --scales one", __VA_ARGS__)

#define EDGE(kind, flags) flags kind
#define EVERY_DIM(flags) EVERY_KIND(EDGE, flags)
#define BOTH_CACHES(flags) flags, flags " --kv-dtype e4m3 --scales one"
#define BF16_OVER_E4M3(dim, flags) flags " --dim " #dim " --kv-dtype e4m3 --dtype bf16"
#define EVERY_CACHE_DIM(flags)                                                                     \
    BF16_OVER_E4M3(64, flags), BF16_OVER_E4M3(128, flags), BF16_OVER_E4M3(256, flags)
#define MLA(flags) BOTH_CACHES("--dim 576 --latent --kv-heads 1 " flags)
#define FP8(flags)                                                                                 \
    flags " --dim 128 --kv-dtype e4m3 --dtype bf16", flags " --dim 128 --dtype e4m3 --out-dtype f16"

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
    SIXTEEN_BITS(EDGE,
                 "--batch 2 --heads 4 --kv-heads 2 --seq-q 33 --seq-k 33 --layout packed --causal"),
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
    MLA("--batch 3 --heads 8 --seq-q 1 --seq-k 700 --page 16 --kv-lengths random --lse"),
    MLA("--batch 2 --heads 16 --seq-q 3 --seq-k 1500 --page 64 --kv-lengths skewed --causal --dtype bf16"),
    MLA("--batch 2 --heads 128 --seq-q 1 --seq-k 500 --page 64 --kv-lengths full --dtype bf16"),
    MLA("--batch 2 --heads 128 --seq-q 4 --seq-k 200 --page 32 --varlen q --causal --lse"),
    /* Sparse MLA: each query is a sequence, whose pages are the tokens that it picked. */
    MLA("--batch 4 --heads 64 --seq-q 1 --seq-k 2048 --page 1 --pool 5000 --kv-lengths random --dtype bf16"),
    FP8("--batch 2 --heads 8 --kv-heads 4 --seq-q 70 --seq-k 200 --causal --scales kv-heads --odd-scales negative"),
    FP8("--batch 2 --heads 8 --kv-heads 4 --seq-q 70 --seq-k 200 --causal --scales kv-heads --odd-scales zero"),
    FP8("--batch 2 --heads 8 --kv-heads 4 --seq-q 70 --seq-k 200 --causal --scales kv-heads --odd-scales tiny"),
    /* A bf16 q may lie far outside fp16's range. */
    EVERY_CACHE_DIM("--heads 4 --kv-heads 1 --seq-q 3 --seq-k 90 --q-gain 1e9 --scale 1e-10 --lse"),
    EVERY_CACHE_DIM("--heads 4 --kv-heads 1 --seq-q 3 --seq-k 90 --q-gain 1e-30 --scale 1e29"),
    /* Long runs of small pages, as a server's speculative step has them. */
    EVERY_CACHE_DIM(
        "--batch 3 --heads 8 --kv-heads 2 --seq-q 4 --seq-k 5000 --page 2 --varlen q "
        "--kv-lengths random --causal --window-left 3000 --sinks f32 --softcap 30 --lse"),
    FP8("--heads 2 --kv-heads 1 --seq-q 2 --seq-k 131072 --data needle --lse"),
    "--batch 2 --heads 4 --kv-heads 2 --seq-q 33 --seq-k 33 --layout packed --dtype e4m3",
    "--heads 160 --kv-heads 1 --seq-q 1 --seq-k 1 --dim 192 --dtype e4m3 --lse --data negative",
    "--heads 160 --kv-heads 160 --seq-q 1 --seq-k 12 --dim 192 --dtype e4m3 --scale 1 --data negative",
    "--batch 0 --heads 2 --varlen both --ragged --zero-rows --lse",
    "--heads 1 --seq-q 2 --seq-k 280000 --density 0.05 --dim 8 --mask bool --mask-blocks --key-block 64",
    "--heads 2 --seq-q 3 --seq-k 0 --sinks f32 --lse",
    "--heads 2 --seq-q 0 --seq-k 9",
    "--batch 0 --heads 2 --seq-q 4 --seq-k 4",
    NULL,
};

bool attention_needs_hopper(const void *params) {
    const AttentionParams *p = params;
    return p->dtype == Q_E4M3;
}

/* Two splits are joined within a cluster where the variant can, and three through the workspace. */
#define LISTED(kind, flags, choices)                                                               \
    { flags kind, choices }
#define TINY(flags, choices) EVERY_KIND(LISTED, flags, choices)
#define SPECULATIVE_STEP                                                                               \
    "--batch 3 --heads 4 --kv-heads 1 --seq-q 3 --seq-k 2000 --page 1 --kv-lengths random --varlen q " \
    "--bad-indices --causal --softcap 30 --sinks f32 --lse"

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
    TINY("--heads 1 --seq-q 140 --seq-k 400 --key-block 128 --mask f32", ",queue=2"),
    /* For the kernels that serve no mask. */
    {BF16_OVER_E4M3(64, SPECULATIVE_STEP), ",splits=3"},
    {BF16_OVER_E4M3(128, SPECULATIVE_STEP), ",balance=2"},
    {BF16_OVER_E4M3(256, SPECULATIVE_STEP), ",splits=4"},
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

/* Decoding with MLA: many heads of a few queries share one head of a paged cache. */
static void draw_latent_shape(AttentionParams *p, Size size, Rng *rng) {
    p->batch = size == SIZE_WIDE && device.is_gpu ? rng_int(rng, 100, 200) : rng_int(rng, 1, 4);
    p->kv_heads = 1;
    p->heads = (int64_t)RNG_PICK(rng, 8, 16, 16, 20, 32, 64, 96, 128, 128);
    p->seq_q = rng_int(rng, 1, 4);
    p->seq_k = size == SIZE_DEEP ? rng_int(rng, 4000, 9000) : rng_size(rng, 700);
    p->page = (int64_t)RNG_PICK(rng, 0, 1, 16, 64, 64);
    p->kv_lengths = rng_int(rng, LENGTHS_NONE, LENGTHS_SKEWED);
}

static void draw_types(AttentionParams *p, Rng *rng) {
    p->dtype = rng_chance(rng, 0.2) ? Q_E4M3 : rng_int(rng, 0, 1);
    p->kv_dtype = p->dtype == Q_E4M3 || rng_chance(rng, 0.3);
    if (p->dtype == Q_E4M3)
        p->out_dtype = rng_int(rng, TLF_F16, TLF_BF16);
    if (!p->kv_dtype)
        return;
    p->scales = rng_int(rng, SCALES_NONE, SCALES_MIXED);
    p->odd_scales = p->scales ? rng_maybe(rng, 0.25, ODD_NEGATIVE, ODD_TINY) : ODD_NONE;
    if (rng_chance(rng, 0.25))
        p->v_factor = RNG_PICK(rng, 0.03, 0.7, 3, -1.5, 0);
}

/* A head dim of over `low` and at most `high`, which it is as often as not. */
static int64_t draw_dim(const AttentionParams *p, int64_t low, int64_t high, Rng *rng) {
    int64_t unit = p->kv_dtype ? 16 : 8;
    return rng_chance(rng, 0.5) ? high : unit * rng_int(rng, low / unit + 1, high / unit);
}

/* Every range is common enough that `check`, which draws until a variant's query accepts, soon
 * finds the one that the variant serves. */
static void draw_dims(AttentionParams *p, Rng *rng) {
    static const int64_t ends[] = {0, 64, 128, 192, 256, MAX_V_DIM, LATENT_DIM};
    int range = (int)RNG_PICK(rng, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5);
    p->dim = draw_dim(p, ends[range], ends[range + 1], rng);
    p->latent = p->dim > MAX_V_DIM || rng_chance(rng, p->dim > 256 ? 0.25 : 0.05);
    if (p->latent)
        p->v_dim = rng_chance(rng, 0.6) ? 0 : draw_dim(p, 0, min64(p->dim, MAX_V_DIM), rng);
    else if (range == 2 && rng_chance(rng, 0.5))
        p->v_dim = draw_dim(p, 64, 128, rng);
    else if (rng_chance(rng, 0.1))
        p->v_dim = draw_dim(p, 0, ends[rng_int(rng, 1, 5)], rng);
}

static void draw_logit_options(AttentionParams *p, double chance, Rng *rng) {
    if (rng_chance(rng, chance)) {
        p->window_left = rng_chance(rng, 0.2) ? -1 : rng_size(rng, p->seq_k + 1) - 1;
        p->window_right = rng_chance(rng, 0.4) ? -1 : rng_size(rng, 200) - 1;
    }
    if (rng_chance(rng, chance))
        p->softcap = RNG_PICK(rng, 0.5, 5, 30, 50);
    p->sinks = rng_maybe(rng, chance, TYPE_SAME, TYPE_F32);
    p->mask = rng_maybe(rng, chance, p->dtype == Q_E4M3 ? TYPE_F32 : TYPE_SAME, TYPE_BOOL);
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
}

static void draw_sequence_options(AttentionParams *p, double chance, Rng *rng) {
    if (rng_chance(rng, chance))
        p->page = (int64_t)RNG_PICK(rng, 1, 1, 7, 16, 16, 24, 32, 48, 64, 128, 256, 256, 272);
    if (p->page && rng_chance(rng, 0.2))
        p->pool = 2 * ceil_div(p->seq_k, p->page);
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
    draw_types(p, rng);
    draw_dims(p, rng);
    if (p->latent && rng_chance(rng, 0.6))
        draw_latent_shape(p, size, rng);
    else if (size == SIZE_SMALL)
        draw_small_shape(p, rng);
    else
        (size == SIZE_WIDE ? draw_wide_shape : draw_deep_shape)(p, rng);
    p->causal = rng_chance(rng, 0.5);
    p->lse = rng_chance(rng, 0.5);
    p->layout = rng_maybe(rng, 0.5, LAYOUT_HEADS_FIRST, LAYOUT_PACKED);
    p->data = rng_maybe(rng, 0.3, LOGITS_OUTLIERS, LOGITS_NEEDLE);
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
