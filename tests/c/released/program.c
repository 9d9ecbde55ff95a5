/* A program written against release 0.1's header, and linked with today's shared library. It calls
 * every function on the CPU, with garbage after each struct, where today's have more fields. */
#include "0.1/tilefish.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 32, BLOCK = 16, SLACK = 1024, GARBAGE = 0x5A };

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == TLF_OK)
#define VIEW(data, dtype, ...)                                                                     \
    tlf_contiguous((data), (dtype), sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__})

/* It lasts until the next one is made. */
#define STRUCT(type, ...)                                                                          \
    ((type *)before_garbage(&(type){.struct_size = sizeof(type), __VA_ARGS__}, sizeof(type)))

static _Noreturn void fail(int line, const char *condition) {
    (void)fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, tlf_last_error());
    exit(1);
}

/* Each use first checks that the library kept within the last one's struct. */
static void *before_garbage(const void *value, size_t bytes) {
    static _Alignas(16) uint8_t room[sizeof(tlf_nvfp4_gemm_args) + SLACK];
    static size_t used = sizeof room;
    for (size_t i = used; i < sizeof room; i++)
        CHECK(room[i] == GARBAGE);
    memset(room, GARBAGE, sizeof room);
    used = bytes;
    return memcpy(room, value, bytes);
}

/* The query, and then the call. */
#define RUN(function, ...)                                                                         \
    do {                                                                                           \
        function##_args args = {.struct_size = sizeof args, __VA_ARGS__};                          \
        tlf_call_info *info = STRUCT(tlf_call_info, .workspace_bytes = 1);                         \
        OK(function##_query(&args, info));                                                         \
        CHECK(!info->workspace_bytes && !strncmp(info->variant, "cpu_", 4));                       \
        OK(function(before_garbage(&args, sizeof args)));                                          \
    } while (0)

typedef uint16_t bf16;

static bf16 narrow(float x) {
    uint32_t bits = 0;
    memcpy(&bits, &x, sizeof x);
    return (bf16)(bits >> 16);
}

static double wide(bf16 x) {
    uint32_t bits = (uint32_t)x << 16;
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Values that NVFP4 holds exactly: each block of 16 has a 6 and other e2m1 values, over 8. */
static void draw(bf16 x[N][N]) {
    static const float codes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    static uint32_t seed = 1;
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            seed = seed * 1664525 + 1013904223;
            x[i][j] = narrow(codes[j % BLOCK ? seed >> 29 : 7] / (seed >> 28 & 1 ? -8.0F : 8.0F));
        }
}

static double dot(const bf16 *x, const bf16 *y) {
    double sum = 0;
    for (int i = 0; i < N; i++)
        sum += wide(x[i]) * wide(y[i]);
    return sum;
}

static _Alignas(16) bf16 a[N][N], b[N][N], c[N][N];
static float result[N][N];

static tlf_tensor poisoned_result(void) {
    return VIEW(memset(result, 0xFF, sizeof result), TLF_F32, N, N);
}

static void library(void) {
    CHECK(strtod(tlf_version(), NULL) >= 0.1);
    CHECK(tlf_attention(NULL) == TLF_INVALID_ARGUMENT && strstr(tlf_last_error(), "NULL"));
    CHECK(!strcmp(tlf_status_name(TLF_INVALID_ARGUMENT), "invalid argument"));
    int32_t gpus = -1;
    tlf_status status = tlf_cuda_device_count(&gpus);
    CHECK(status == TLF_OK ? gpus > 0 : status == TLF_NO_DEVICE && gpus == 0);
    tlf_device_info *cpu = STRUCT(tlf_device_info, .supported = 0);
    OK(tlf_device_get(TLF_CPU, 0, cpu));
    CHECK(cpu->supported && cpu->processors > 0);
    for (tlf_operator op = TLF_OP_ATTENTION; op <= TLF_OP_BSR_MATMUL; op++) {
        int generic = 0;
        for (int i = 0; i < tlf_variant_count(op); i++) {
            tlf_variant_info *v = STRUCT(tlf_variant_info, .name = "");
            OK(tlf_variant_get(op, i, 0, v));
            generic += !strcmp(v->name, "cpu_generic") && v->backend == TLF_CPU && v->available;
        }
        CHECK(generic == 1);
    }
    const char text[] = "tilefish-tuning 1\nNVIDIA H200 | nvfp4_gemm m=1 | sm90_t16_r128_raw";
    OK(tlf_tuning_load_text(text, strlen(text)));
    OK(tlf_tuning_load(NULL));
    CHECK(tlf_tuning_load("no/such/file") == TLF_INVALID_ARGUMENT);
}

/* Queries a, keys b and values c. Each half of the keys is attended to, and the two are merged. */
static void attention(void) {
    _Alignas(16) bf16 out[3][N][N];
    float lse[3][N];
    tlf_tensor outs[3], lses[3];
    memset(out, 0xFF, sizeof out);
    memset(lse, 0xFF, sizeof lse);
    for (int i = 0; i < 3; i++) {
        outs[i] = VIEW(out[i], TLF_BF16, 1, N, 1, N);
        lses[i] = VIEW(lse[i], TLF_F32, 1, 1, N);
    }
    for (int half = 0; half < 2; half++)
        RUN(tlf_attention, .q = VIEW(a, TLF_BF16, 1, N, 1, N),
            .k = VIEW(b[half * N / 2], TLF_BF16, 1, N / 2, 1, N),
            .v = VIEW(c[half * N / 2], TLF_BF16, 1, N / 2, 1, N), .out = outs[half],
            .lse = lses[half], .has_scale = 1, .scale = 1, .causal = half);
    OK(tlf_attention_merge(STRUCT(tlf_attention_merge_args, .parts = 2, .outs = outs, .lses = lses,
                                  .out = outs[2], .lse = lses[2])));
    for (int i = 0; i < N; i++) {
        double total = 0, sums[N] = {0};
        for (int key = 0; key < N / 2 || key <= i; key++) {
            double weight = exp(dot(a[i], b[key]));
            total += weight;
            for (int j = 0; j < N; j++)
                sums[j] += weight * wide(c[key][j]);
        }
        CHECK(fabs(lse[2][i] - log(total)) < 1e-4);
        for (int j = 0; j < N; j++)
            CHECK(fabs(wide(out[2][i][j]) - sums[j] / total) < 0x1p-7);
    }
}

static tlf_nvfp4 prepack(bf16 x[N][N]) {
    uint8_t data[N][N / 2], scales[N][N / BLOCK];
    memset(data, 0xFF, sizeof data);
    memset(scales, 0xFF, sizeof scales);
    tlf_nvfp4 plain = {VIEW(data, TLF_U8, N, N / 2), VIEW(scales, TLF_U8, N, N / BLOCK),
                       .has_global_scale = 1, .global_scale = 4};
    RUN(tlf_nvfp4_quantize, .x = VIEW(x, TLF_BF16, N, N), .out = plain);

    int64_t bytes = 0, scale_bytes = 1;
    OK(tlf_nvfp4_bytes(TLF_NVFP4_PREPACKED_V1, N, N, &bytes, &scale_bytes));
    CHECK(bytes > 0 && !scale_bytes);
    tlf_nvfp4 packed = {VIEW(aligned_alloc(16, (size_t)bytes), TLF_U8, bytes),
                        .layout = TLF_NVFP4_PREPACKED_V1,
                        .has_global_scale = 1,
                        .global_scale = 4,
                        .rows = N,
                        .k = N};
    OK(tlf_nvfp4_repack(STRUCT(tlf_nvfp4_repack_args, .x = plain, .out = packed)));
    OK(tlf_nvfp4_dequantize(
        STRUCT(tlf_nvfp4_dequantize_args, .x = packed, .out = poisoned_result())));
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++)
            CHECK(result[i][j] == wide(x[i][j]));
    return packed;
}

static void gated_gemm(void) {
    tlf_nvfp4 gate = prepack(b), up = prepack(c);
    RUN(tlf_nvfp4_gemm, .a = VIEW(a, TLF_BF16, N, N), .b = gate, .b2 = up, .out = poisoned_result(),
        .activation = TLF_SILU);
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            double g = dot(a[i], b[j]);
            CHECK(fabs(result[i][j] - g / (1 + exp(-g)) * dot(a[i], c[j])) < 1e-4);
        }
    free(gate.data.data);
    free(up.data.data);
}

/* Every sum is exact in fp32. */
static void check_product(bf16 x[N][N], bf16 y[N][N]) {
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            double sum = 0;
            for (int k = 0; k < N; k++)
                sum += wide(x[i][k]) * wide(y[k][j]);
            CHECK(result[i][j] == sum);
        }
}

/* Two block rows, of which the second holds the one block: the lower half of a, and then of b. */
static void block_sparse(void) {
    const int32_t offsets[] = {0, 0, 1}, columns[] = {0};
    bf16 dense[N][N] = {{0}};
    memcpy(dense[BLOCK], b[BLOCK], sizeof b / 2);
    tlf_bsr *plan = NULL;
    OK(tlf_bsr_create(STRUCT(tlf_bsr_create_args, .rows = N, .cols = N,
                             .row_offsets = VIEW(offsets, TLF_I32, 3),
                             .col_indices = VIEW(columns, TLF_I32, 1),
                             .values = VIEW(a[BLOCK], TLF_BF16, 1, BLOCK, N)),
                      &plan));
    tlf_bsr_info *facts = STRUCT(tlf_bsr_info, .rows = 0);
    OK(tlf_bsr_describe(plan, facts));
    CHECK(facts->rows == N && facts->cols == N && facts->blocks > 0 && facts->dtype == TLF_BF16);
    OK(tlf_bsr_update(STRUCT(tlf_bsr_update_args, .plan = plan,
                             .values = VIEW(b[BLOCK], TLF_BF16, 1, BLOCK, N))));
    RUN(tlf_bsr_matmul, .a = plan, .b = VIEW(c, TLF_BF16, N, N), .out = poisoned_result());
    check_product(dense, c);

    tlf_bsr_product *square = NULL;
    OK(tlf_bsr_product_create(STRUCT(tlf_bsr_product_create_args, .a = plan, .b = plan), &square));
    tlf_bsr_destroy(plan);
    RUN(tlf_bsr_product_matmul, .product = square, .out = poisoned_result());
    check_product(dense, dense);
    tlf_bsr_product_destroy(square);
}

int main(void) {
    draw(a);
    draw(b);
    draw(c);
    library();
    attention();
    gated_gemm();
    block_sparse();
    return 0;
}
