/* The GEMM cases that `check` runs: random ones, edge cases and tiny ones. */
#include "cases/gemm.h"
#include "device.h"

static void draw_shape(GemmParams *p, Size size, Rng *rng) {
    if (size == SIZE_SMALL) {
        p->m = rng_size(rng, (int64_t)RNG_PICK(rng, 16, 70, 300, 600));
        p->n = rng_size(rng, p->m > 300 ? 280 : 520);
        p->k = rng_chance(rng, 0.5) ? 128 * rng_int(rng, 1, 8) : 16 * rng_int(rng, 1, 64);
    } else if (size == SIZE_SWEPT) {
        p->n = rng_int(rng, 130, 270);
        p->k = 16 * rng_int(rng, 9, 24);
    } else if (size == SIZE_DEEP) {
        p->m = rng_size(rng, device.is_gpu ? 300 : 60);
        p->n = rng_int(rng, 200, 400);
        p->k = 16 * rng_int(rng, 300, 512);
    } else if (!device.is_gpu) {
        p->m = rng_int(rng, 300, 500);
        p->n = rng_int(rng, 600, 1100);
        p->k = 16 * rng_int(rng, 20, 40);
    } else { /* 400 tiles of 256 x 128, or as many of one short row */
        bool flat = rng_chance(rng, 0.2);
        p->m = flat ? rng_size(rng, 16) : rng_int(rng, 1850, 2048);
        p->n = flat ? rng_int(rng, 52000, 54000) : rng_int(rng, 6400, 6600);
        p->k = 16 * rng_int(rng, 36, 56);
    }
    if (rng_chance(rng, 0.5))
        p->n = round_up(p->n, 8);
    if ((size == SIZE_WIDE || size == SIZE_DEEP) && rng_chance(rng, 0.5))
        p->k = round_up(p->k, 256);
    p->k = fp4_round_k(p->format, p->k);
}

static void draw_batch(GemmParams *p, Size size, Rng *rng) {
    if (rng_chance(rng, 0.25) && p->n < 10000) {
        p->groups = rng_int(rng, 1, 9);
        p->ends = rng_int(rng, ENDS_EQUAL, ENDS_BAD);
        if (size == SIZE_SMALL && rng_chance(rng, 0.2)) {
            p->groups = (int64_t)RNG_PICK(rng, 33, 130, 512, 700, TLF_MAX_GROUPS);
            p->n = min64(p->n, 72);
            p->k = min64(p->k, 128);
        }
    } else if (rng_chance(rng, 0.2)) {
        p->batch = rng_int(rng, 1, 3);
        p->shared = rng_maybe(rng, 0.5, SHARED_A, SHARED_B);
        p->n = size == SIZE_WIDE ? p->n / p->batch : p->n;
    }
}

static void draw_gate(GemmParams *p, Rng *rng) {
    p->gated = rng_chance(rng, 0.5);
    p->activate = !p->gated && rng_chance(rng, 0.3);
    if (p->gated || p->activate)
        p->activation = rng_int(rng, TLF_SILU, p->gated ? TLF_CLAMPED_SILU : TLF_RELU_SQUARED);
    if (p->activation == TLF_CLAMPED_SILU && rng_chance(rng, 0.5)) {
        p->slope = RNG_PICK(rng, 0.5, 1, -1);
        p->limit = RNG_PICK(rng, 0.75, 3, INFINITY);
        p->offset = RNG_PICK(rng, 0, -2.5);
    }
    p->bias = rng_maybe(rng, 0.5, TLF_F16, TLF_F32);
    p->bias2 = p->gated ? rng_maybe(rng, 0.5, TLF_F16, TLF_F32) : 0;
    p->bias_each = (p->bias || p->bias2) && (p->batch || p->groups) && rng_chance(rng, 0.5);
}

void gemm_draw(void *params, Size size, Rng *rng) {
    GemmParams *p = params;
    Fp4Format format = fp4_draw_format(rng);
    SET_FORMAT(p, format);
    draw_shape(p, size, rng);
    if (size != SIZE_SWEPT)
        draw_batch(p, size, rng);
    draw_gate(p, rng);
    bool nvfp4 = p->format == TLF_FORMAT_NVFP4;
    p->layout = fp4_draw_layout(p->format, rng);
    p->precision = rng_chance(rng, p->layout == TLF_PREPACKED_V2 ? 0.4 : 0.1);
    p->dtype = (int64_t)RNG_PICK(rng, 0, 0, 1, 1, A_E4M3, nvfp4 ? A_NVFP4 : 1);
    p->dtype = size == SIZE_SWEPT ? p->dtype % 2 : p->dtype;
    p->a_scale = p->dtype == A_E4M3 && rng_chance(rng, 0.7);
    p->a_layout = p->dtype == A_NVFP4 ? rng_int(rng, TLF_PLAIN, TLF_PREPACKED_V2) : 0;
    p->out_dtype = rng_maybe(rng, 0.5, TLF_F16, TLF_F32);
    p->global = rng_int(rng, GLOBAL_NONE, GLOBAL_BOTH);
    p->mixed_layouts = nvfp4 && p->gated && p->layout <= TLF_BLOCKED && rng_chance(rng, 0.2);
    if (size == SIZE_SMALL && rng_chance(rng, 0.15)) {
        p->data = FP4_WIDE;
        p->out_dtype = rng_int(rng, TLF_BF16, TLF_F32);
    }
    p->nan = size == SIZE_SMALL && rng_chance(rng, 0.08);
    DRAW_ALIGNMENT(p, rng);
}

void gemm_draw_choice(Text *variant, Rng *rng) {
    if (rng_chance(rng, 1.0 / 3))
        text_add(variant, ",splits=%g", RNG_PICK(rng, 2, 3, 4, 8));
    if (rng_chance(rng, 0.3))
        text_add(variant, ",tokens=%d", 16 * (int)rng_size(rng, 16));
    if (rng_chance(rng, 0.4))
        text_add(variant, ",queue=%d", (int)rng_int(rng, 1, 2));
    if (rng_chance(rng, 0.1))
        text_add(variant, ",stages=%d", (int)rng_int(rng, 2, 4));
    if (rng_chance(rng, 0.1))
        text_add(variant, ",band=%d", (int)rng_int(rng, 1, 5));
}

/* Each type has a main loop for each width. Tiles are evened out, so m nearly fills two. */
#define WIDTH(tokens, m)                                                                           \
    {"--dtype f16 --m " #m, ",tokens=" #tokens}, {                                                 \
        "--dtype bf16 --m " #m, ",tokens=" #tokens                                                 \
    }

#define BOTH_BLOCKED(flags) flags " --dtype nvfp4 --layout blocked --a-layout blocked"

const ListedCase gemm_swept[] = {
    {BOTH_BLOCKED("--m 500 --k 1344"), ",tokens=128"},
    {BOTH_BLOCKED("--m 187 --k 1344"), ",tokens=96"},
    WIDTH(16, 27),
    WIDTH(32, 59),
    WIDTH(48, 91),
    WIDTH(64, 123),
    WIDTH(96, 187),
    WIDTH(128, 251),
    WIDTH(160, 315),
    WIDTH(192, 379),
    WIDTH(224, 443),
    WIDTH(256, 507),
    {"--m 123 --k 1056", ",splits=2,tokens=128"},
    {"--m 59 --k 1056", ",splits=3"},
    {"--m 13 --k 2080", ",splits=8"},
    {"--m 59 --k 1056", ",stages=2"},
    {"--m 251 --k 1056", ",stages=3"},
    {"--m 13 --k 2080", ",stages=7"},
    {"--m 1100", ",band=3"},
    /* Every block gets several tiles. */
    {"--m 700 --n 2400 --k 288", ",queue=1,tokens=16"},
    {"--m 1400 --n 2400 --k 288", ",queue=2,tokens=32"},
    {"--m 2040 --n 4400 --k 288", ",queue=2"},
    {0},
};

/* A variant may serve one layout, format and precision alone. */
#define BOTH_PRECISIONS(flags) flags " --prepacked 2", flags " --prepacked 2 --precision fp8"
#define ALL_NVFP4(flags)                                                                           \
    flags, flags " --layout blocked", flags " --layout prepacked", BOTH_PRECISIONS(flags)
#define OTHER_FORMATS(flags)                                                                       \
    BOTH_PRECISIONS(flags " --format mxfp4"),                                                      \
        flags " --format int4 --block 32 --zeros --prepacked 2"
#define ALL_WEIGHTS(flags) ALL_NVFP4(flags), OTHER_FORMATS(flags)

const char *const gemm_fixed[] = {
    ALL_NVFP4("--m 16 --n 254 --k 16 --data exact"),
    ALL_NVFP4("--m 128 --n 254 --k 128 --data exact --dtype bf16"),
    ALL_NVFP4("--m 16 --n 254 --k 128 --data exact --gated --out-dtype f32"),
    OTHER_FORMATS("--m 128 --n 255 --k 128 --data exact --out-dtype f32"),
    OTHER_FORMATS("--m 128 --n 255 --k 128 --data exact --dtype bf16"),
    ALL_NVFP4("--m 9 --n 130 --k 256 --gated --global host --global-b 0.01 --global-b2 0.1"),
    ALL_NVFP4("--m 1 --n 100 --k 48"),
    ALL_NVFP4("--m 1 --n 100 --k 48 --gated"),
    OTHER_FORMATS("--m 1 --n 100 --k 96 --gated"),
    ALL_WEIGHTS("--group-rows 0,3,0,130 --n 136 --k 128 --global each"),
    ALL_WEIGHTS("--group-rows 0,3,0,130 --n 136 --k 128 --global each --gated"),
    ALL_WEIGHTS("--m 21 --n 70 --k 160 --gated --activation clamped --bias bf16 --bias2 f32 --nan"),
    "--m 64 --n 254 --k 64 --data exact --dtype nvfp4",
    "--m 9 --n 70 --k 160 --data wide --dtype nvfp4 --prepacked 2 --out-dtype f32",
    /* FP4 tensor cores read these in place, or nearly. K goes round any ring twice. */
    BOTH_BLOCKED("--m 256 --n 384 --k 2368 --gated"),
    BOTH_BLOCKED("--m 120 --n 300 --k 576 --batch 2 --bias f32 --global each"),
    BOTH_BLOCKED("--m 130 --n 129 --k 256 --out-dtype f32"),
    BOTH_BLOCKED("--m 70 --n 136 --k 288 --gated"),
    BOTH_BLOCKED("--m 300 --n 136 --k 320 --groups 5 --ends short --gated --global each"),
    BOTH_BLOCKED("--m 3 --n 20 --k 0 --bias f32"),
    "--m 64 --n 254 --k 64 --data exact --dtype e4m3 --prepacked 2",
    "--m 40 --n 255 --k 48 --data exact --format int4 --block 0 --scale-dtype bf16 --prepacked 2",
    "--m 2000 --n 16 --k 32 --groups 1024 --ends random --prepacked 2",
    /* The narrow GEMM has room for only three such tokens. */
    "--m 8 --n 20 --k 28688 --dtype bf16 --prepacked 2",
    "--m 4 --n 64 --k 232",
    "--m 4 --n 64 --k 48 --format mxfp4",
    "--m 3 --n 20 --k 0 --bias f32",
    "--m 3 --n 20 --k 0 --bias f32 --format mxfp4 --prepacked 2 --precision fp8",
    "--m 0 --n 20 --k 64",
    NULL,
};

#define TINY_PAIR(weights)                                                                         \
    {"--m 20 --n 136 --k 1536 --bias f32 " weights, ",splits=1"}, {                                \
        "--m 9 --n 70 --k 512 --gated --dtype bf16 " weights, ",splits=2"                          \
    }

const ListedCase gemm_tiny[] = {
    TINY_PAIR("--layout blocked"),
    TINY_PAIR("--layout prepacked"),
    TINY_PAIR("--prepacked 2 --precision fp8"),
    TINY_PAIR("--prepacked 2 --precision fp8 --format mxfp4"),
    TINY_PAIR("--prepacked 2 --format int4 --zeros"),
    {"--m 5 --n 40 --k 256 --prepacked 2 --dtype e4m3 --a-scale", ""},
    {"--m 5 --n 40 --k 256 --prepacked 2 --format mxfp4", ""},
    {"--group-rows 0,3,18 --n 40 --k 256 --global each --dtype nvfp4", ""},
    {BOTH_BLOCKED("--m 70 --n 72 --k 1344 --gated"), ""},
    {"--m 20 --n 40 --k 48 --dtype nvfp4", ""},
    /* The last matrix starts on 32 bytes, or initcheck would look past its end: docs/stress.md. */
    {"--group-rows 0,3,5,13 --n 40 --k 48 --global each --shift 1 --pad 1 --layout prepacked", ""},
    {0},
};
