/* Quantises two experts to MXFP4, prepacks them and runs the layer on the CPU. For a GPU, pass
 * device pointers and set each exec.backend to TLF_CUDA.
 *
 *     cc examples/experts.c -ltilefish -o experts
 */
#include <stdio.h>
#include <stdlib.h>
#include <tilefish.h>

enum { EXPERTS = 2, WIDTH = 32, TOKENS = 2, TOP_K = 2, BF16_ONE = 0x3F80 };

static void require(tlf_status status) {
    if (status != TLF_OK) {
        fprintf(stderr, "%s: %s\n", tlf_status_name(status), tlf_last_error());
        exit(1);
    }
}

/* The caller frees `*memory`, which holds the result. */
static tlf_matrix prepack(tlf_tensor weights, void **memory) {
    static uint8_t codes[EXPERTS][WIDTH][WIDTH / 2], scales[EXPERTS][WIDTH][WIDTH / 32];
    tlf_matrix plain = {
        .struct_size = sizeof plain,
        .format = TLF_FORMAT_MXFP4,
        .data = tlf_contiguous(codes, TLF_U8, 3, (int64_t[]){EXPERTS, WIDTH, WIDTH / 2}),
        .scales = tlf_contiguous(scales, TLF_U8, 3, (int64_t[]){EXPERTS, WIDTH, WIDTH / 32}),
    };
    tlf_quantize_args quantize = {.struct_size = sizeof quantize, .x = weights, .out = &plain};
    require(tlf_quantize(&quantize));

    tlf_matrix packed = {.struct_size = sizeof packed,
                         .format = TLF_FORMAT_MXFP4,
                         .layout = TLF_PREPACKED_V2,
                         .rows = WIDTH,
                         .k = WIDTH};
    int64_t bytes, scale_bytes, zero_bytes;
    require(tlf_matrix_bytes(&packed, &bytes, &scale_bytes, &zero_bytes));
    *memory = malloc((size_t)(EXPERTS * bytes));
    packed.data = tlf_contiguous(*memory, TLF_U8, 2, (int64_t[]){EXPERTS, bytes});
    tlf_repack_args repack = {.struct_size = sizeof repack, .x = &plain, .out = &packed};
    require(tlf_repack(&repack));
    return packed;
}

int main(void) {
    /* Both products of expert e multiply by e + 1, with a square between: 1 becomes (e + 1)^3. */
    static float weights[EXPERTS][WIDTH][WIDTH], out[TOKENS][WIDTH];
    static uint16_t x[TOKENS][WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        weights[0][i][i] = 1;
        weights[1][i][i] = 2;
        x[0][i] = x[1][i] = BF16_ONE;
    }
    void *memory;
    tlf_matrix experts =
        prepack(tlf_contiguous(weights, TLF_F32, 3, (int64_t[]){EXPERTS, WIDTH, WIDTH}), &memory);

    int32_t ids[TOKENS][TOP_K] = {{0, 1}, {1, -1}}; /* an id out of range adds nothing */
    float shares[TOKENS][TOP_K] = {{0.75f, 0.25f}, {0.5f, 0.5f}};
    tlf_moe_args args = {
        .struct_size = sizeof args,
        .x = tlf_contiguous(x, TLF_BF16, 2, (int64_t[]){TOKENS, WIDTH}),
        .expert_ids = tlf_contiguous(ids, TLF_I32, 2, (int64_t[]){TOKENS, TOP_K}),
        .expert_weights = tlf_contiguous(shares, TLF_F32, 2, (int64_t[]){TOKENS, TOP_K}),
        .out = tlf_contiguous(out, TLF_F32, 2, (int64_t[]){TOKENS, WIDTH}),
        .up = &experts,
        .down = &experts,
        .activation.activation = TLF_RELU_SQUARED,
    };
    tlf_call_info info = {.struct_size = sizeof info};
    require(tlf_moe_query(&args, &info));
    args.exec.workspace = malloc(info.workspace_bytes);
    args.exec.workspace_bytes = info.workspace_bytes;
    require(tlf_moe(&args));
    free(args.exec.workspace);
    free(memory);

    int wrong = 0;
    for (int i = 0; i < WIDTH; i++)
        wrong += out[0][i] != 0.75f * 1 + 0.25f * 8 || out[1][i] != 0.5f * 8;
    printf("experts on %s: %s\n", info.variant, wrong ? "WRONG" : "correct");
    return wrong != 0;
}
