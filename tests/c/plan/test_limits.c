/* The limits that the docs state. At each a call is launched, and one step past it is refused. */
#include "plan/recorder.h"
#include "support/layers.h"
#include "support/problems.h"

#include <stdio.h>

#define TWO_TO(bits) ((int64_t)1 << (bits))
#define MOST TWO_TO(30)
#define A c.attention

static void check_side(place at, call c, bool past, const char *text) {
    tlf_call_info info;
    recorded.count = 0;
    tlf_status status = provide_workspace(&c, &info);
    status = status == TLF_OK ? submit(&c) : status;
    if (!past)
        check_status(at, status, TLF_OK, "");
    else
        check_status(at, status, status == TLF_INVALID_ARGUMENT ? status : TLF_UNSUPPORTED, text);
    if ((recorded.count > 0) == past)
        fail_at(at, "%d launches", recorded.count);
}

/* The last arguments make the call `c` for the size `n`. */
#define LIMIT(limit, step, text, ...)                                                              \
    for (int64_t n = (limit); n <= (limit) + (step); n += (step)) {                                \
        start_on(TLF_CUDA);                                                                        \
        describe_h100();                                                                           \
        call c;                                                                                    \
        __VA_ARGS__;                                                                               \
        check_side(HERE, c, n > (limit), text);                                                    \
    }

static call forcing(call c, const char *format, int64_t number) {
    static char variant[96];
    (void)snprintf(variant, sizeof variant, format, (int)number);
    c.exec.variant = variant;
    return c;
}

static call attend(int64_t batch, int64_t queries, int64_t keys, int64_t heads) {
    return attention_call(TLF_F16, batch, queries, keys, heads, 1, 8);
}

static call paged(int64_t pages, int64_t page_size, int64_t listed) {
    call c = attend(1, 1, 1, 1);
    A.k = A.v = TENSOR(TLF_F16, pages, page_size, 1, 8);
    A.block_table = TENSOR(TLF_I32, 1, listed);
    return c;
}

/* Each tile has a list of its own, with a length and one block. */
static call listed(int64_t tiles) {
    call c = attend(1, 1, 64, tiles);
    A.key_block_indices = TENSOR(TLF_I32, 1, tiles, 1, 1);
    A.key_block_counts = TENSOR(TLF_I32, 1, tiles, 1);
    return c;
}

/* With an e4m3 q. A key takes 1 KiB. */
static call fp8_cache(int64_t keys) {
    call c = attention_call(TLF_E4M3, 1, 1, keys, 4, 4, 256);
    A.out = TENSOR(TLF_F16, 1, 1, 4, 256);
    return c;
}

static call gemm_of(int64_t m, int64_t n, int64_t k, int64_t groups) {
    return layer_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, m, (layer){n, k, false, groups});
}

static call experts_of(int64_t tokens, int64_t top_k, int64_t experts) {
    return experts_call(TLF_F16, PREPACKED_NVFP4, TLF_EXACT, tokens, top_k,
                        (layer){16, 16, true, experts});
}

TEST(any_call) {
    LIMIT(TWO_TO(46) - 2, 1, "overflow the address space", c = attend(1, 1, 2, 1),
          A.mask = TENSOR(TLF_F16, 1, 1, 1, 2), A.mask.strides[3] = n + 1);
    LIMIT(4096, 1, "expected 0 to 4096", c = norm_call(1, 8), c.exec.threads = (int32_t)n);
}

TEST(attention) {
    static const char splits[] = "sm90_d64_q64_k128_plain,splits=%d";
    LIMIT(MOST, 1, "q.shape[0] is 1073741825", c = attend(n, 1, 1, 1));
    LIMIT(MOST, 1, "q.shape[1] is 1073741825", c = attend(1, n, 1, 1));
    LIMIT(MOST, 1, "q.shape[2] is 1073741825", c = attend(1, 1, 1, n));
    LIMIT(MOST, 1, "k.shape[1] is 1073741825", c = attend(1, 1, n, 1));
    LIMIT(MOST, 1, "k.shape[0] is 1073741825", c = paged(n, 1, 1));
    LIMIT(MOST / 16, 1, "the page size is 1073741840", c = paged(1, 16, n));
    LIMIT(512, 8, "over 512", c = attention_call(TLF_F16, 1, 1, 1, 1, 1, n));
    LIMIT(576, 8, "to 576", c = attention_call(TLF_F16, 1, 1, 1, 1, 1, n), A.v = A.k,
          A.v.shape[3] = A.out.shape[3] = 512);
    LIMIT(TWO_TO(39) - 8, 8, "under 2^40 bytes", c = attend(1, 2, 1, 1), A.out.strides[1] = n);
    LIMIT(TWO_TO(26) - 1, 1, "64 GiB", c = fp8_cache(n));
    LIMIT(256, 1, "the limit is 256", c = forcing(attend(1, 1, 1 << 20, 1), splits, n));
    LIMIT(MOST / 2, 1, "attention tiles", c = attention_call(TLF_F16, n, 1, 1, 2, 2, 8));
    LIMIT(MOST / 256, 1, "partial rows", c = forcing(attend(n, 16, 4096, 1), splits, 16));
    LIMIT(MOST / 2 - 1, 1, "all lists of key blocks",
          c = forcing(listed(n), "sm90_d64_q64_k128_general,queue=%d", 1));
    LIMIT(32, 1, "expected 1 to 32", c = merge_call(32, 1, 1, 1, 8), c.merge.parts = n);
}

TEST(gemm) {
    LIMIT(MOST, 1, "out's M is 1073741825", c = gemm_of(n, 1, 16, 0));
    LIMIT(MOST, 1, "M is 1073741825", c = gemm_of(n, 1, 16, 2));
    LIMIT(MOST, 1, "b has 1073741825 rows", c = gemm_of(1, MOST, 16, 0),
          edited(&c.matrix_gemm.b)->rows = n);
    LIMIT(MOST, 16, "K = 1073741840", c = gemm_of(1, 1, MOST, 0), edited(&c.matrix_gemm.b)->k = n);
    LIMIT(MOST, 1, "out's L is 1073741825", c = gemm_of(1, 1, 16, 0),
          c.matrix_gemm.a = TENSOR(TLF_F16, n, 1, 16),
          c.matrix_gemm.out = TENSOR(TLF_F16, n, 1, 1));
    LIMIT(MOST / 2, 1, "GEMM tiles",
          c = forcing(gemm_of(1, 65, 16, 0), "sm80_t16_r64_nvfp4,splits=%d", 1),
          c.matrix_gemm.a = TENSOR(TLF_F16, n, 1, 16),
          c.matrix_gemm.out = TENSOR(TLF_F16, n, 1, 65));
    LIMIT(1024, 1, "expected 1 to 1024", c = gemm_of(1, 1, 16, n));
    LIMIT(512, 1, "ends has 513 groups", c = gemm_call(TLF_F16, TLF_NVFP4_PLAIN, 1, 1, 16),
          c.gemm.b = nvfp4_matrix(TLF_NVFP4_PLAIN, n, 1, 16), c.gemm.ends = TENSOR(TLF_I32, n));
    LIMIT(8, 1, "the limit is 8",
          c = forcing(gemm_of(1, 64, 8192, 0), "sm90_t256_r128_nvfp4,splits=%d", n));
    LIMIT(1, 1, "the limit is 1",
          c = forcing(gemm_of(1, 64, 8192, 0), "sm80_t16_r64_nvfp4,splits=%d", n));
}

TEST(experts) {
    LIMIT(1024, 1, "up has 1025 experts", c = experts_of(1, 1, n));
    LIMIT(MOST, 1, "tokens is 1073741825", c = experts_of(n, 1, 8));
    LIMIT(MOST / 8, 1, "tokens * top_k", c = experts_of(8, n, 8));
    LIMIT(MOST, 1, "total_experts", c = experts_of(1, 1, 8), c.matrix_moe.total_experts = n);
}

TEST(layer_steps) {
    LIMIT(32768, 8, "the limit is 32768", c = norm_call(1, n));
    LIMIT(MOST, 1, "rows in x", c = norm_call(n, 8));
    LIMIT(MOST / 4, 1, "over all tokens", c = append_call(n, 1, 8));
    LIMIT(MOST, 1, "slots in k_cache", c = append_call(1, 1, 8),
          c.append.k_cache = TENSOR(TLF_F16, n, 1, 8), c.append.v_cache = TENSOR(TLF_F16, n, 1, 8));
}

/* One block. */
static call sparse_of(int64_t rows, int64_t cols, int64_t height, int64_t width) {
    call c = create_call(TLF_F16, 1, 1, 1, 1, 100);
    c.create.rows = rows;
    c.create.cols = cols;
    c.create.values = TENSOR(TLF_F16, 1, height, width);
    return c;
}

static call times_dense(call create, int64_t n) {
    SUCCEEDS(submit(&create));
    return matmul_call(last_plan(), n);
}

/* Of two full matrices, side x k and k x side. */
static tlf_status plan_product(int64_t side, int64_t k) {
    tlf_bsr_product_create_args args = {sizeof args, current_exec(), NULL, NULL};
    tlf_bsr_product *product = NULL;
    call a = sparse_of(side, k, side, k), b = sparse_of(k, side, k, side);
    recorded.count = 0;
    SUCCEEDS(submit(&a));
    args.a = last_plan();
    SUCCEEDS(submit(&b));
    args.b = last_plan();
    return tlf_bsr_product_create(&args, &product);
}

TEST(block_sparse) {
    LIMIT(MOST, 1, "cols is 1073741825", c = sparse_of(16, n, 16, 16));
    LIMIT(MOST, 1, "values.shape[1], is 1073741825", c = sparse_of(16, 16, n, 16));
    LIMIT(MOST, 1, "values.shape[2], is 1073741825", c = sparse_of(16, 16, 16, n));
    LIMIT(MOST, 1, "N is 1073741825", c = times_dense(sparse_of(16, 16, 16, 16), n));
    LIMIT(MOST / 32, 1, "tiles in out", c = sparse_of(1 << 16, 16, 1 << 16, 16),
          c.exec.variant = "sm80_h16_n128", c = times_dense(c, n));
    check_side(HERE, sparse_of(MOST + 1, 16, MOST, 16), true, "rows is 1073741825");
    check_side(HERE, sparse_of(1 << 22, 1 << 21, 1 << 22, 1 << 21), true, "stored pieces");
    FAILS(plan_product(1 << 23, 16), TLF_UNSUPPORTED, "tiles in out");
    FAILS(plan_product(1 << 21, 1 << 10), TLF_UNSUPPORTED, "block products");
}

static tlf_status load_entry(int gpu, int problem, int variant) {
    char text[640];
    int bytes = snprintf(text, sizeof text, "tilefish-tuning 1\n%0*d|%0*d|%0*d", gpu, 0, problem, 0,
                         variant, 0);
    return tlf_tuning_load_text(text, (size_t)bytes);
}

/* One long comment. */
static tlf_status load_file(int bytes) {
    char path[32];
    FILE *file = tmpfile();
    CHECK(file && fprintf(file, "#%*s", bytes - 1, "") == bytes && !fflush(file));
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    tlf_status status = tlf_tuning_load(path);
    (void)fclose(file);
    return status;
}

TEST(tuning) {
    SUCCEEDS(load_entry(127, 319, 95));
    FAILS(load_entry(128, 1, 1), TLF_INVALID_ARGUMENT, "name is too long; expected under 128");
    FAILS(load_entry(1, 320, 1), TLF_INVALID_ARGUMENT, "problem is too long; expected under 320");
    FAILS(load_entry(1, 1, 96), TLF_INVALID_ARGUMENT, "variant is too long; expected under 96");
    SUCCEEDS(load_file((16 << 20) - 1));
    FAILS(load_file(16 << 20), TLF_INVALID_ARGUMENT, "expected under 16 MiB");
}

RUN(CASE(any_call), CASE(attention), CASE(gemm), CASE(experts), CASE(layer_steps),
    CASE(block_sparse), CASE(tuning))
