/* The GEMM on Hopper: its variants, the ways to run each, and their tensor maps. */
#include "gemm/cost.h"
#include "gemm/sm90/layout.h"
#include "gemm/sm90/narrow.h"
#include "gemm/sm90/narrow_plan.h"
#include "gemm/sm90/pace.h"

enum { DEFAULT_STAGES = 6 }; /* more loads in flight make DRAM slower */
enum { ROOMY_TOKENS = 64 };  /* the widest tile that leaves so many */

static_assert((int)TLF_GEMM_MAX_SPLITS == (int)TLF_MAX_CLUSTER, "a block hears from its cluster");

TLF_DECLARE_IMAGES(gemm_sm90);
TLF_DECLARE_IMAGES(gemm_sm90_narrow);
extern tlf_image tlf_image_gemm_sm90_fp8;

static TLF_FITTED tlf_variant variants[] = {
#define ROW(name, tokens, rows, weights, cycles, ...)                                              \
    {name,                                                                                         \
     TLF_FAMILY_sm90,                                                                              \
     {tokens, rows, TLF_UNIT_K, TLF_GEMM_CHUNK},                                                   \
     .features = TLF_READS(weights),                                                               \
     .choices = TLF_CHOICE_SPLITS | TLF_CHOICE_STAGES | TLF_CHOICE_BAND | TLF_CHOICE_QUEUE |       \
                TLF_CHOICE_TOKENS,                                                                 \
     .threads = 128 + 2 * (rows),                                                                  \
     .blocks_per_sm = 1,                                                                           \
     .cost = (cycles),                                                                             \
     __VA_ARGS__},
#define NAME(tokens, rows, weights) "sm90_t" #tokens "_r" #rows "_" #weights
#define VARIANT(tokens, rows, weights, cycles)                                                     \
    ROW(NAME(tokens, rows, weights), tokens, rows, weights, cycles,                                \
        TLF_16_BIT_KERNELS(gemm_sm90, "gemm_" NAME(tokens, rows, weights)))
#define FP8_VARIANT(tokens, rows, weights, cycles)                                                 \
    ROW(NAME(tokens, rows, weights) "_fp8", tokens, rows, weights, cycles,                         \
        .types = TLF_TYPE(TLF_E4M3),                                                               \
        .kernels = &(tlf_kernel){.image = &tlf_image_gemm_sm90_fp8,                                \
                                 .name = "gemm_" NAME(tokens, rows, weights) "_fp8"})
#define NARROW_KERNEL(weights, type)                                                               \
    { &tlf_image_gemm_sm90_narrow_##type, "gemm_sm90_t8_narrow_" #weights, .shares_sm = true }
#define NARROW_VARIANT(weights, cycles)                                                            \
    {"sm90_t8_narrow_" #weights,                                                                   \
     TLF_FAMILY_sm90,                                                                              \
     {TLF_NARROW_TOKENS, TLF_NARROW_ROWS, TLF_UNIT_K, TLF_GEMM_CHUNK},                             \
     .features = TLF_READS(weights),                                                               \
     .choices = TLF_CHOICE_BAND,                                                                   \
     .threads = TLF_NARROW_THREADS,                                                                \
     .shared_bytes = TLF_NARROW_BYTES(TLF_UNIT_##weights),                                         \
     .blocks_per_sm = 1,                                                                           \
     .cost = (cycles),                                                                             \
     .types = TLF_TYPES_16,                                                                        \
     .kernels = (tlf_kernel[]){NARROW_KERNEL(weights, f16), NARROW_KERNEL(weights, bf16)}},
#include "gemm/sm90/variants.def"
};

static bool is_narrow(const tlf_variant *v) {
    return v->tile.rows == TLF_NARROW_TOKENS;
}

static int control_bytes(const tlf_variant *v) {
    return TLF_GEMM_CONTROL_BYTES + tlf_gemm_in_fp8(v) * TLF_GEMM_TABLE_BYTES;
}

static int inbox_bytes(tlf_choice c) {
    int64_t chunks = tlf_ceil_div(c.tokens / TLF_GEMM_CHUNK, c.splits) * (c.splits - 1);
    return (int)chunks * TLF_GEMM_CHUNK * c.variant->tile.columns * 4;
}

/* It has no stages if too few fit. A consumer waits for the next while it still holds the last.
 * Inboxes lie beside it, unless they would cost it a stage and have room within. */
static tlf_gemm_ring cut_ring(const tlf_gemm_shape *s, tlf_choice c, int *inbox_stages) {
    const tlf_variant *v = c.variant;
    int strips = tlf_gemm_in_fp8(v) ? 1 : 2, strip_bytes = c.tokens * 128;
    int weight_bytes = v->tile.columns / TLF_UNIT_ROWS * s->unit_bytes;
    tlf_gemm_ring ring = {.stage_bytes =
                              (int)tlf_round_up(strips * strip_bytes + weight_bytes, 1024),
                          .strip_bytes = strip_bytes,
                          .atom_bytes = 1024,
                          .region_bytes = strip_bytes >> s->gated};
    ring.regions = tlf_make_divisor(ring.stage_bytes / ring.region_bytes);
    ring.output_stages = s->lines ? (int)tlf_ceil_div(v->tile.columns / 64, ring.regions.value) : 0;
    int room = TLF_SHARED_BYTES_sm90 - control_bytes(v);
    int beside = (room - inbox_bytes(c)) / ring.stage_bytes;
    int most = (int)tlf_min(room / ring.stage_bytes, c.stages ? c.stages : DEFAULT_STAGES);
    *inbox_stages = (int)tlf_ceil_div(inbox_bytes(c), ring.stage_bytes);
    if (beside >= most || *inbox_stages + ring.output_stages > most) {
        *inbox_stages = 0;
        most = (int)tlf_min(most, beside);
    }
    ring.stages = c.stages ? c.stages : most;
    if (ring.stages > tlf_min(most, TLF_GEMM_MAX_STAGES) ||
        ring.stages < tlf_max(ring.output_stages, 2))
        ring.stages = 0;
    return ring;
}

static tlf_status check_request(tlf_choice asked, const tlf_variant *v) {
    if (asked.splits > TLF_MAX_CLUSTER)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", asked.splits,
                          TLF_MAX_CLUSTER);
    if (asked.stages == 1)
        return TLF_REFUSE("exec.variant has stages=1; expected 2 or more");
    if (asked.splits > 1 && asked.queue == TLF_ON)
        return TLF_REFUSE("exec.variant has splits=%d; expected no queue=2 with it", asked.splits);
    if (asked.tokens > v->tile.rows || asked.tokens != TLF_GEMM_LOOP_WIDTH(asked.tokens))
        return TLF_REFUSE(
            "exec.variant has tokens=%d; expected 16, 48 or a multiple of 32, up to %d",
            asked.tokens, v->tile.rows);
    return TLF_OK;
}

/* A split that leaves only two stages has to be asked for. */
static void offer(tlf_search *s, tlf_choice c) {
    const tlf_gemm_shape *shape = s->shape;
    tlf_choice asked = s->request;
    if ((asked.splits && asked.splits != c.splits) || (asked.queue && asked.queue != c.queue) ||
        (shape->frugal && c.queue == TLF_ON))
        return;
    int inbox_stages;
    c.stages = cut_ring(shape, c, &inbox_stages).stages;
    if (c.stages > 2 || (c.stages && (c.splits == 1 || asked.splits || asked.stages)))
        tlf_offer(s, c, tlf_gemm_cycles(shape, s->gpu, c, c.tokens, tlf_gemm_sm90_pace));
}

/* Splits pay only while the blocks are few, and queues when they are many. */
static void offer_schedules(tlf_search *s, const tlf_variant *v, int tokens) {
    const tlf_gemm_shape *shape = s->shape;
    tlf_choice asked = s->request,
               c = {v, 1, 0, asked.stages, asked.band, TLF_OFF, .tokens = tokens};
    tlf_gemm_shape usual = *shape;
    usual.m = shape->usual_m;
    int64_t blocks = tlf_gemm_blocks(&usual, c, tokens), sms = s->gpu->sms;
    for (c.queue = TLF_OFF; c.queue <= (asked.queue || blocks > sms ? TLF_ON : TLF_OFF); c.queue++)
        offer(s, c);
    c.queue = TLF_OFF;
    for (c.splits = 2; c.splits <= TLF_MAX_CLUSTER; c.splits++)
        if (asked.splits || blocks * (c.splits - 1) < 2 * sms)
            offer(s, c);
}

static tlf_status price(tlf_search *s, const tlf_variant *v) {
    if (is_narrow(v))
        return tlf_narrow_price(s, v);
    const tlf_gemm_shape *shape = s->shape;
    int asked = s->request.tokens, m = (int)tlf_max(shape->m, 1);
    TLF_TRY(check_request(s->request, v));
    for (int tokens = TLF_GEMM_CHUNK, below = 0; tokens <= v->tile.rows;
         below = tokens, tokens = TLF_GEMM_LOOP_WIDTH(tokens + 1)) {
        /* A wider tile gains nothing unless it makes fewer. */
        bool gains = !below || (shape->grouped ? m > below
                                               : tlf_ceil_div(m, tokens) < tlf_ceil_div(m, below));
        /* Each tile of a group takes its own width, so there is room for a popular one. */
        bool cramped = shape->grouped && tokens < tlf_min(m, ROOMY_TOKENS) &&
                       tokens < 4 * (int64_t)shape->usual_m / shape->batch + TLF_GEMM_CHUNK;
        if (asked ? tokens == asked : gains && !cramped)
            offer_schedules(s, v, tokens);
    }
    return TLF_OK;
}

/* A block that splits K has one inbox, and so does one tile only. */
static void lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan) {
    tlf_choice c = plan->choice;
    if (is_narrow(c.variant)) {
        tlf_narrow_lay_out(shape, gpu, plan);
        return;
    }
    int64_t most = shape->grouped || c.splits == 1 ? tlf_gemm_slots(gpu, c) : TLF_MAX_EXTENT;
    plan->tokens = c.tokens;
    plan->blocks = (int)tlf_min(tlf_gemm_blocks(shape, c, c.tokens), most);
    plan->ring = cut_ring(shape, c, &plan->inbox_stages);
    plan->shared_bytes = control_bytes(c.variant) + (plan->inbox_stages ? 0 : inbox_bytes(c)) +
                         plan->ring.stages * plan->ring.stage_bytes;
}

/* A box's rows are swizzled, unless they are codes. */
static tlf_status encode(const tlf_cuda_scope *scope, const tlf_tensor *t, int row_bytes, int rows,
                         tlf_tensor_map *map) {
    const int box[TLF_MAX_DIMS] = {row_bytes, rows, 1};
    return tlf_cuda_map_tensor(scope, t, t->dtype == TLF_U8 ? 0 : row_bytes, box, map);
}

static tlf_status describe(const tlf_gemm_problem *problem, const tlf_gemm_plan *plan,
                           const tlf_tensor *a, const tlf_tensor codes[2],
                           const tlf_cuda_scope *scope, tlf_gemm_params *p) {
    if (is_narrow(plan->choice.variant)) {
        tlf_narrow_describe(problem, plan, a, scope->gpu, p);
        return TLF_OK;
    }
    p->ring = plan->ring;
    p->inbox_stages = plan->inbox_stages;
    p->box = plan->tokens;
    if (p->ring.output_stages && plan->tokens > TLF_GEMM_CHUNK)
        TLF_TRY(encode(scope, &problem->out, 128 >> p->gated, TLF_GEMM_CHUNK, &p->out_map));
    for (int half = 0; p->codes_aligned && half < 2; half++)
        TLF_TRY(encode(scope, &codes[half], TLF_UNIT_K / 2, plan->choice.variant->tile.columns / 2,
                       &p->code_maps[half]));
    const int boxes[] = {p->box, TLF_GEMM_MIDDLE_BOX, TLF_GEMM_CHUNK};
    for (int i = 0; problem->k && i < TLF_COUNT(boxes); i++)
        if (i == 0 || boxes[i] < p->box)
            TLF_TRY(encode(scope, a, 128, boxes[i], &p->a_maps[i]));
    return TLF_OK;
}

const tlf_gemm_family tlf_gemm_sm90 = {{variants, TLF_COUNT(variants)}, price, lay_out, describe};
