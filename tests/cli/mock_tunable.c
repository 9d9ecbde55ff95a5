/* Shows the command a GPU whose attention variants have choices, and times that follow a formula on
 * a pretend clock. So the best candidate is known. MOCK_FAULT adds a twist:
 *
 *     wrong  a variant that is fastest, and writes nothing
 *     bound  a variant that is fastest, and that a tuning file cannot select
 *     flat   every candidate takes the same time, with noise and a clock that drifts
 *     vast   one more choice, which makes the space too large to cover
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "mock.h"

typedef struct {
    char name[32];
    int splits, stages, band;
} Toy;

static const char *const names[] = {"toy_plain", "toy_rich", "toy_slow", "toy_twist"};
static char loaded[1024];

tlf_status __wrap_tlf_variant_get(tlf_operator op, int32_t index, int32_t device,
                                  tlf_variant_info *info) {
    int count = (int)COUNT(names) - !(mock_fault("wrong") || mock_fault("bound"));
    if (op != TLF_OP_ATTENTION || device || index >= count)
        return TLF_INVALID_ARGUMENT;
    *info = (tlf_variant_info){sizeof *info, names[index], TLF_CUDA, 1};
    return TLF_OK;
}

/* The real library judges the text. A copy is kept here, since the real one tunes no CPU call. */
__typeof__(tlf_tuning_load) __real_tlf_tuning_load;
tlf_status __wrap_tlf_tuning_load(const char *path) {
    FILE *file = path ? fopen(path, "r") : NULL;
    loaded[file ? fread(loaded, 1, sizeof loaded - 1, file) : 0] = 0;
    if (file)
        fclose(file);
    return __real_tlf_tuning_load(path);
}

__typeof__(tlf_tuning_load_text) __real_tlf_tuning_load_text;
tlf_status __wrap_tlf_tuning_load_text(const char *text, size_t bytes) {
    snprintf(loaded, sizeof loaded, "%.*s", (int)bytes, text);
    return __real_tlf_tuning_load_text(text, bytes);
}

static int choice_in(const char *variant, const char *label, int otherwise) {
    const char *at = strstr(variant, label);
    return at ? (int)strtol(at + strlen(label), NULL, 10) : otherwise;
}

static bool plan(const char *variant, Toy *toy) {
    *toy = (Toy){.splits = choice_in(variant, ",splits=", 1)};
    (void)sscanf(variant, "%31[a-z_]", toy->name);
    bool rich = !strcmp(toy->name, "toy_rich");
    toy->stages = choice_in(variant, ",stages=", rich ? 8 : 0);
    toy->band = choice_in(variant, ",band=", rich && mock_fault("vast"));
    return !strncmp(variant, "toy_", 4) && toy->splits <= 8 && toy->stages <= 8;
}

static double microseconds(const Toy *toy) {
    static Rng rng;
    if (mock_fault("flat"))
        return (100 + 10 * rng_unit(&rng)) * (1 + 0.1 * sin(30 * mock_clock));
    if (!strcmp(toy->name, "toy_rich"))
        return 50 + 4 * abs(toy->splits - 5) + 4 * abs(toy->stages - 3) +
               (toy->band ? 4 * fabs(log2(toy->band / 16.0)) : 0);
    return toy->splits + (!strcmp(toy->name, "toy_plain")  ? 99
                          : !strcmp(toy->name, "toy_slow") ? 999
                                                           : 44);
}

tlf_status __wrap_tlf_attention_query(const tlf_attention_args *args, tlf_call_info *info) {
    *info = (tlf_call_info){.struct_size = sizeof *info};
    snprintf(info->problem, sizeof info->problem, "attention keys=%d", (int)args->k.shape[1]);
    char label[400], entry[96] = "";
    snprintf(label, sizeof label, "\"H100\" | %s | ", info->problem);
    if (!args->exec.variant && strstr(loaded, label))
        (void)sscanf(strstr(loaded, label) + strlen(label), "%95s", entry);
    Toy toy = {0};
    if (*entry)
        info->tuning = plan(entry, &toy) && !(mock_fault("bound") && strstr(entry, "twist"))
                           ? TLF_TUNED
                           : TLF_TUNING_STALE;
    if (info->tuning != TLF_TUNED &&
        !plan(args->exec.variant ? args->exec.variant : names[0], &toy))
        return TLF_UNSUPPORTED;
    Text text = {0};
    text_add(&text, "%s,splits=%d", toy.name, toy.splits);
    if (toy.stages)
        text_add(&text, ",stages=%d", toy.stages);
    if (toy.band)
        text_add(&text, ",band=%d", toy.band);
    snprintf(info->variant, sizeof info->variant, "%.95s", text.data);
    return TLF_OK;
}

static void pass_time(void *toy) {
    mock_clock += 1e-6 * microseconds(toy);
    if (mock_fault("vast"))
        sleep_seconds(1e-4); /* the budget runs on the real clock */
}

/* A call in a graph only takes time, and one outside it only computes. */
__typeof__(tlf_attention) __real_tlf_attention;
tlf_status __wrap_tlf_attention(const tlf_attention_args *args) {
    Toy toy = {0};
    if (!plan(args->exec.variant ? args->exec.variant : names[0], &toy))
        return TLF_UNSUPPORTED;
    mock_clock = fmax(mock_clock, 1);
    if (mock_capture(pass_time, &toy, sizeof toy) ||
        (mock_fault("wrong") && strstr(toy.name, "twist")))
        return TLF_OK;
    tlf_attention_args moved = *args;
    moved.exec = (tlf_exec){.backend = TLF_CPU};
    return __real_tlf_attention(&moved);
}
