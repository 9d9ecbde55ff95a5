/* Calls run in the workspace that release 0.1 asked for, which mostly was none, and its tuning
 * entries still steer them. 0.1/queries.tuning holds that release's own answers to these calls. */
#include "plan/recorder.h"
#include "support/problems.h"

#include <stdio.h>
#include <stdlib.h>

static FILE *answers;
static int spared; /* the calls that would take more workspace today */

/* The portable GPU is an H100 under TILEFISH_ARCH=sm80. */
static void use_gpu(bool portable) {
    start_on(TLF_CUDA);
    tlf_gpu *gpu = (tlf_gpu *)describe_h100();
    if (portable)
        gpu->family = TLF_PORTABLE;
}

static tlf_call_info run_in(size_t bytes, call c) {
    tlf_call_info info = {.struct_size = sizeof info};
    SUCCEEDS(query_args(c.entry, c.bytes, &info));
    spared += info.workspace_bytes > bytes;
    c.exec.workspace = bytes ? take(bytes) : NULL;
    c.exec.workspace_bytes = bytes;
    recorded.count = 0;
    SUCCEEDS(submit(&c));
    CHECK(recorded.count > 0);
    return info;
}

static void compare(call c) {
    char line[512], key[320], variant[96], count[20];
    do
        CHECK(fgets(line, sizeof line, answers));
    while (sscanf(line, "unnamed | %319[^|]| %95s # %19s", key, variant, count) != 3);
    key[strlen(key) - 1] = 0;
    note("%s", line);
    size_t bytes = strtoull(count, NULL, 10);
    assert_string_equal(run_in(bytes, c).problem, key);

    SUCCEEDS(tlf_tuning_load(ANSWERS_FILE));
    tlf_call_info tuned = run_in(bytes, c);
    SUCCEEDS(tlf_tuning_load(NULL));

    /* Splits of attention that a caller names take what today's query says. */
    c.exec.variant = variant;
    tlf_call_info named = run_in(bytes && c.entry == ATTENTION ? tuned.workspace_bytes : bytes, c);
    CHECK(tuned.tuning == TLF_TUNED && !strcmp(tuned.variant, named.variant));
}

static call paged(int64_t batch, int64_t queries, int64_t keys, int64_t dim) {
    call c = attention_call(TLF_BF16, batch, queries, keys, 32, 8, dim);
    c.attention.k = TENSOR(TLF_BF16, batch * keys / 16, 16, 8, dim);
    c.attention.v = padded(c.attention.k, 0);
    c.attention.block_table = TENSOR(TLF_I32, batch, keys / 16);
    c.attention.kv_lengths = TENSOR(TLF_I32, batch);
    c.attention.causal = 1;
    return c;
}

static void compare_attention(void) {
    const int shapes[][4] = {{1, 1, 4096, 128},  {1, 1, 131072, 64},   {64, 1, 8192, 128},
                             {8, 4, 2048, 192},  {4, 2048, 2048, 128}, {2, 512, 16384, 256},
                             {16, 200, 208, 64}, {1, 8192, 8192, 72}};
    for (int i = 0; i < TLF_COUNT(shapes); i++) {
        const int *s = shapes[i];
        call c = attention_call(TLF_F16, s[0], s[1], s[2], 16, 16, s[3]);
        c.attention.causal = i % 2;
        compare(c);
        c.attention.mask = TENSOR(i % 4 ? TLF_BOOL : TLF_F16, s[0], 1, s[1], s[2]);
        compare(c);
        compare(paged(s[0], s[1], s[2], s[3]));
    }
}

static void compare_gemms(void) {
    for (int m = 1; m <= 4096; m *= 8) {
        compare(gemm_call(TLF_F16, TLF_NVFP4_PLAIN, m, 4096, 7168));
        call c = gemm_call(TLF_BF16, TLF_NVFP4_PREPACKED_V1, m, 14336, 4096);
        compare(c);
        c.gemm.b = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 64, 14336, 4096);
        c.gemm.b2 = nvfp4_matrix(TLF_NVFP4_PREPACKED_V1, 64, 14336, 4096);
        c.gemm.ends = TENSOR(TLF_I32, 64);
        compare(c);
    }
}

static void compare_block_sparse(void) {
    for (int64_t block = 32; block <= 128; block *= 2) {
        call create = create_call(TLF_F16, 64 * block, 64 * block, block, block, 25);
        SUCCEEDS(submit(&create));
        compare(matmul_call(last_plan(), 16));
        compare(matmul_call(last_plan(), 8192));
        compare(matmul_call(last_plan(), 8191));
    }
}

TEST(calls_keep_their_workspace_key_and_tuning) {
    answers = fopen(ANSWERS_FILE, "r");
    CHECK(answers);
    for (int portable = 0; portable < 2; portable++) {
        void (*const operators[])(void) = {compare_attention, compare_gemms, compare_block_sparse};
        for (int i = 0; i < TLF_COUNT(operators); i++) {
            use_gpu(portable);
            spared = 0;
            operators[i]();
            CHECK(spared > 0 || portable);
        }
    }
    CHECK(fgetc(answers) == EOF && !fclose(answers));
}

/* That release merged 2, 4 or 8 splits of Hopper's 64-row tiles on chip. */
TEST(every_attention_name_runs_without_a_workspace) {
    static const char *const names[] = {
        "sm90_d64_q64_k128_plain",    "sm90_d64_q64_k128_general",   "sm90_d64_q192_k128_plain",
        "sm90_d64_q192_k96_general",  "sm90_d128_q64_k64_plain",     "sm90_d128_q64_k64_general",
        "sm90_d128_q128_k128_plain",  "sm90_d128_q128_k128_general", "sm90_d128_q192_k80_plain",
        "sm90_d256_q64_k64_plain",    "sm90_d256_q64_k64_general",   "sm90_d256_q128_k80_plain",
        "sm90_d256_q128_k80_general", "sm80_d64_q64_k64_general",    "sm80_d64_q128_k64_plain",
        "sm80_d128_q64_k64_general",  "sm80_d128_q128_k64_plain",    "sm80_d256_q64_k32_general",
        "sm80_d256_q128_k32_plain"};
    for (int i = 0; i < TLF_COUNT(names); i++) {
        bool hopper = names[i][2] == '9', on_chip = hopper && strstr(names[i], "_q64");
        int64_t most = strtol(names[i] + strlen("sm90_d"), NULL, 10);
        for (int splits = 1; splits <= (on_chip ? 8 : 1); splits *= 2)
            for (int64_t dim = most / 2 + 8; dim <= most; dim += 8) {
                char name[96];
                (void)snprintf(name, sizeof name, "%s,splits=%d", names[i], splits);
                note("%s, dim %d", name, (int)dim);
                use_gpu(!hopper && ONE_IN(2));
                int64_t queries = ONE_OF(1, 4096);
                call c = strstr(name, "plain")
                             ? attention_call(TLF_F16, 8, queries, 4096, 8, 8, dim)
                             : paged(8, queries, 4096, dim);
                c.exec.variant = name;
                CHECK(!strncmp(run_in(0, c).variant, name, strlen(name)));
            }
    }
}

TEST(every_block_sparse_name_runs_without_a_workspace) {
    static const char *const names[] = {"sm90_h256_n128",  "sm90_h256_n64",    "sm90_h128_n256",
                                        "sm90_h128_n128",  "sm90_h128_n64",    "sm90_h64_n512",
                                        "sm90_h64_n256",   "sm90_h64_n64",     "sm90_h64x4_n128",
                                        "sm90_h32x8_n128", "sm90_h16x16_n128", "sm80_h128_n256",
                                        "sm80_h128_n128",  "sm80_h64_n256",    "sm80_h64_n64",
                                        "sm80_h32_n128",   "sm80_h16_n128"};
    for (int i = 0; i < TLF_COUNT(names); i++) {
        note("%s", names[i]);
        use_gpu(names[i][2] == '8');
        call create = create_call(TLF_F16, 8192, 8192, 256, 256, 25);
        create.exec.variant = names[i];
        SUCCEEDS(submit(&create));
        CHECK(!strncmp(run_in(0, matmul_call(last_plan(), 8192)).variant, names[i],
                       strlen(names[i])));
    }
}

RUN(CASE(calls_keep_their_workspace_key_and_tuning),
    CASE(every_attention_name_runs_without_a_workspace),
    CASE(every_block_sparse_name_runs_without_a_workspace))
