/* `tilefish demo`: runs, verifies and times the main operators on the best device. */
#include <stdio.h>

#include "bench.h"
#include "device.h"

typedef struct {
    const Operator *op;
    const char *flags;
} Showcase;

static const Showcase gpu_cases[] = {
    {&attention_operator, "--heads 8 --seq-q 512 --seq-k 512 --dim 64"},
    {&attention_operator, "--heads 16 --seq-q 1024 --seq-k 1024 --dim 64"},
    {&gemm_operator, "--m 256 --n 4096 --k 7168 --gated --layout prepacked"},
    {&gemm_operator, "--m 512 --n 4096 --k 7168 --gated --layout prepacked"},
    {&gemm_operator, "--m 256 --n 3072 --k 4096 --gated --layout prepacked"},
    {&gemm_operator, "--m 512 --n 3072 --k 7168 --gated --layout prepacked"},
    {&gemm_operator, "--m 2048 --n 4096 --k 7168 --dtype bf16 --prepacked 2 --precision fp8"},
    {&gemm_operator, "--m 16 --n 4096 --k 7168 --dtype bf16 --format int4 --prepacked 2"},
    {&moe_operator, "--tokens 256 --hidden 2880 --inner 2880 --experts 32 --dtype bf16 "
                    "--format mxfp4 --prepacked 2 --activation clamped --bias bf16"},
    {&bsr_operator, "--m 8192 --n 8192 --k 8192 --block 128 --sparsity 0.78"},
    {0},
};

static const Showcase cpu_cases[] = {
    {&attention_operator, "--heads 8 --seq-q 512 --seq-k 512 --dim 64"},
    {&gemm_operator, "--m 128 --n 1024 --k 2048 --gated --layout prepacked"},
    {&moe_operator,
     "--tokens 64 --hidden 1024 --inner 512 --experts 8 --format mxfp4 --prepacked 2"},
    {&bsr_operator, "--m 2048 --n 512 --k 2048 --block 128 --sparsity 0.78"},
    {0},
};

static int run(const Request *request) {
    const Options *options = &request->options;
    int code = options_open_device(options);
    if (code)
        return code;
    if (!device.is_gpu && !options->json)
        puts("Running on the CPU, with smaller shapes than a GPU would get.");
    for (const Showcase *show = device.is_gpu ? gpu_cases : cpu_cases; show->op; show++) {
        Case c = case_from_flags(show->op, show->flags, request->chosen.seed);
        int case_code = bench_case(&c, options);
        code = code ? code : case_code;
        case_destroy(&c);
    }
    if (!options->json)
        puts(code ? "\nFAILED" : "\nEvery output agrees with its fp64 reference.");
    return code;
}

#define PARAM_OWNER Options
static const Param options[] = {OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(PARAM_ENTRY){0}};

const Command demo_command = {
    .name = "demo",
    .summary = "run, verify and time the main operators",
    .details =
        "Runs, verifies and times attention, 4-bit GEMMs, a layer of experts and the block-sparse\n"
        "product as `bench` does. A CPU gets smaller shapes than a GPU.",
    .options = options,
    .run = run,
};
