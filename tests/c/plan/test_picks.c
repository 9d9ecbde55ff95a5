/* The planners' picks for models' shapes on an H100, against picks.txt. A change that is meant to
 * move them is reviewed in that file's diff, after `plan_picks --write`. */
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

#include <stdio.h>
#include <stdlib.h>

static FILE *stored;
static bool writing;

static tlf_call_info pick(call c) {
    tlf_call_info info;
    recorded.count = 0;
    SUCCEEDS(provide_workspace(&c, &info));
    SUCCEEDS(submit(&c));
    return info;
}

static void compare(call c) {
    char line[512], expected[512] = "";
    tlf_call_info info = pick(c);
    int blocks = 0;
    for (int i = 0; i < recorded.count; i++)
        blocks += recorded.launches[i].grid.blocks;
    (void)snprintf(line, sizeof line, "%s: %s blocks=%d workspace=%zu\n", info.problem,
                   info.variant, blocks, info.workspace_bytes);
    if (writing)
        CHECK(fputs(line, stored) >= 0);
    else if (!fgets(expected, sizeof expected, stored) || strcmp(line, expected) != 0)
        fail_at(HERE, "the pick is\n%sand picks.txt has\n%s", line, expected);
    start_on(TLF_CUDA);
}

static void use_h100(void) {
    start_on(TLF_CUDA);
    describe_h100();
}

typedef struct heads {
    int query, kv, dim;
} heads;

static call paged_step(heads h, int64_t batch, int64_t tokens, int64_t longest, int64_t keys) {
    call c = attention_call(TLF_BF16, batch * keys / 16, 1, 16, h.query, h.kv, h.dim);
    c.attention.q = TENSOR(TLF_BF16, tokens, h.query, h.dim);
    c.attention.out = padded(c.attention.q, 0);
    c.attention.lse = (tlf_tensor){0};
    c.attention.cu_seqlens_q = TENSOR(TLF_I32, batch + 1);
    c.attention.kv_lengths = TENSOR(TLF_I32, batch);
    c.attention.block_table = TENSOR(TLF_I32, batch, keys / 16);
    c.attention.max_seqlen_q = longest;
    c.attention.causal = 1;
    return c;
}

static call over_e4m3(call c) {
    c.attention.k.dtype = c.attention.v.dtype = TLF_E4M3;
    return c;
}

static call mla_step(int query_heads, int64_t batch, int64_t keys) {
    call c = paged_step((heads){query_heads, 1, 576}, batch, batch, 1, keys);
    c.attention.v = c.attention.k;
    c.attention.v.shape[3] = 512;
    c.attention.out = TENSOR(TLF_BF16, batch, query_heads, 512);
    return c;
}

TEST(mla) {
    use_h100();
    for (int query_heads = 16; query_heads <= 128; query_heads *= 8)
        for (int batch = 4; batch <= 64; batch *= 4)
            for (int keys = 512; keys <= 32768; keys *= 4)
                compare(mla_step(query_heads, batch, keys));
}

TEST(attention) {
    const heads models[] = {{32, 8, 128}, {8, 1, 128}, {64, 8, 64}, {16, 8, 256}, {12, 12, 64}};
    use_h100();
    for (const heads *h = models; h < models + TLF_COUNT(models); h++) {
        for (int batch = 1; batch <= 64; batch *= 8) {
            for (int keys = 512; keys <= 32768; keys *= 8) {
                compare(attention_call(TLF_BF16, batch, 1, keys, h->query, h->kv, h->dim));
                compare(paged_step(*h, batch, batch, 1, keys));
                compare(paged_step(*h, batch, batch + 511, 512, keys));
            }
            compare(over_e4m3(paged_step(*h, batch, batch, 1, 4096)));
            compare(over_e4m3(paged_step(*h, batch, batch + 511, 512, 4096)));
        }
        for (int i = 0; i < 8; i++) {
            int tokens = 256 << i / 2 * 2;
            call c = attention_call(TLF_BF16, 1, tokens, tokens, h->query, h->kv, h->dim);
            c.attention.causal = i % 2;
            compare(c);
        }
    }
}

TEST(gemm) {
    const layer layers[] = {
        {6144, 4096, false, 0},  {4096, 4096, false, 0}, {14336, 4096, true, 0},
        {4096, 14336, false, 0}, {2880, 2880, false, 0}, {18944, 3584, true, 0},
        {1024, 8192, false, 0},  {768, 2048, true, 128}, {2048, 768, false, 128},
        {14336, 4096, true, 8},  {7168, 2048, false, 32}};
    const int tokens[] = {1, 16, 33, 64, 129, 256, 512, 2048, 8192};
    use_h100();
    for (int i = 0; i < TLF_COUNT(layers); i++) {
        for (int j = 0; j < TLF_COUNT(tokens); j++) {
            /* The other weights take turns. */
            weights other = (weights)((i + j) % (WEIGHT_KINDS - 1));
            other += other >= PREPACKED_NVFP4;
            compare(layer_call(TLF_BF16, PREPACKED_NVFP4, TLF_EXACT, tokens[j], layers[i]));
            compare(layer_call(TLF_BF16, PREPACKED_NVFP4, TLF_FP8, tokens[j], layers[i]));
            compare(layer_call(TLF_BF16, other, j % 2 ? TLF_FP8 : TLF_EXACT, tokens[j], layers[i]));
        }
    }
}

TEST(experts) {
    const layer layers[] = {{768, 2048, true, 128}, {2880, 2880, true, 32}, {14336, 4096, true, 8}};
    use_h100();
    for (int i = 0; i < TLF_COUNT(layers); i++) {
        for (int tokens = 1; tokens <= 4096; tokens *= 8) {
            compare(experts_call(TLF_BF16, PREPACKED_NVFP4, TLF_EXACT, tokens, 8 >> i, layers[i]));
            compare(experts_call(TLF_BF16, PREPACKED_MXFP4, TLF_FP8, tokens, 8 >> i, layers[i]));
        }
    }
}

TEST(block_sparse) {
    for (int block = 16; block <= 128; block *= 2) {
        for (int percent = 10; percent <= 50; percent += 20) {
            for (int n = 16; n <= 4096; n *= 4) {
                use_h100();
                int side = (int)tlf_min(128 * block, 8192);
                call create = create_call(TLF_BF16, side, side, block, block, percent);
                recorded.count = 0;
                SUCCEEDS(submit(&create));
                compare(matmul_call(last_plan(), n));
                destroy_plans();
            }
        }
    }
    CHECK(writing || fgetc(stored) == EOF);
}

/* These hold whatever the costs are: one block of keys or of outputs cannot fill the GPU. */
TEST(a_long_reduction_with_few_outputs_is_split) {
    use_h100();
    pick(gemm_call(TLF_BF16, TLF_NVFP4_PREPACKED_V1, 1, 256, 65536));
    CHECK(recorded.launches[0].grid.blocks >= 8);
    pick(attention_call(TLF_BF16, 1, 1, 65536, 4, 1, 128));
    CHECK(recorded.launches[recorded.count > 2].grid.blocks >= 32);
}

TEST(fp8_is_taken_for_many_tokens) {
    use_h100();
    for (weights kind = PREPACKED_NVFP4; kind <= PREPACKED_MXFP4; kind++) {
        layer l = {4096, 4096, true, 0};
        CHECK(pick(layer_call(TLF_BF16, kind, TLF_FP8, 8192, l)).precision == TLF_FP8);
        l.experts = 8;
        CHECK(pick(experts_call(TLF_BF16, kind, TLF_FP8, 8192, 2, l)).precision == TLF_FP8);
    }
}

/* The shard of 8 experts in 256 can expect 16 of these 512 slots. */
TEST(a_shard_is_planned_for_its_share_of_the_slots) {
    use_h100();
    call c =
        experts_call(TLF_BF16, PREPACKED_NVFP4, TLF_EXACT, 64, 8, (layer){2048, 7168, true, 8});
    tlf_call_info whole = pick(c);
    c.matrix_moe.total_experts = 256;
    tlf_call_info shard = pick(c);
    CHECK(strcmp(shard.variant, whole.variant) != 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {CASE(attention),
                                       CASE(mla),
                                       CASE(gemm),
                                       CASE(experts),
                                       CASE(block_sparse),
                                       CASE(a_long_reduction_with_few_outputs_is_split),
                                       CASE(fp8_is_taken_for_many_tokens),
                                       CASE(a_shard_is_planned_for_its_share_of_the_slots)};
    writing = argc == 2 && !strcmp(argv[1], "--write");
    stored = fopen(PICKS_FILE, writing ? "w" : "r");
    if (!stored) {
        perror(PICKS_FILE);
        return EXIT_FAILURE;
    }
    int failures = cmocka_run_group_tests_name(__FILE__, tests, NULL, NULL);
    return fclose(stored) || failures;
}
