/* The GEMM on Hopper: its variants, their splits and stages, and their tensor maps. */
#include "gemm/cost.h"

enum { DEFAULT_STAGES = 6 }; /* more loads in flight make DRAM slower */

TLF_DECLARE_IMAGES(gemm_sm90);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(tokens, narrow, rows, consumers, weights, cycles)                                  \
    {"sm90_t" #tokens "_r" #rows "_" #weights,                                                     \
     TLF_FAMILY_sm90,                                                                              \
     {tokens, rows, TLF_UNIT_K, narrow},                                                           \
     .features = TLF_GEMM_##weights,                                                               \
     .choices = TLF_CHOICE_SPLITS | TLF_CHOICE_STAGES | TLF_CHOICE_BAND,                           \
     .threads = 128 * (1 + (consumers)),                                                           \
     .shared_bytes = TLF_GEMM_SHARED_BYTES,                                                        \
     .cost = (cycles),                                                                             \
     TLF_16_BIT_KERNELS(gemm_sm90, "nvfp4_sm90_t" #tokens "_r" #rows "_" #weights)},
#include "gemm/sm90/variants.def"
};

static bool inbox_fits(tlf_tile t, int splits) {
    return tlf_ceil_div(t.rows / TLF_GEMM_CHUNK, splits) * (splits - 1) * TLF_GEMM_CHUNK *
               t.columns * 4 <=
           TLF_GEMM_RING_BYTES(t.columns);
}

static int most_stages(tlf_tile t) {
    return (int)tlf_min(TLF_GEMM_RING_BYTES(t.columns) / TLF_GEMM_STAGE_BYTES(t.rows, t.columns),
                        TLF_GEMM_MAX_STAGES);
}

static tlf_status price(tlf_search *s, const tlf_variant *v) {
    tlf_choice choice = s->request;
    if (choice.splits > TLF_MAX_CLUSTER)
        return TLF_REFUSE("exec.variant has splits=%d; the limit is %d", choice.splits,
                          TLF_MAX_CLUSTER);
    /* A consumer waits for the next stage while it still holds the last. */
    if (choice.stages == 1)
        return TLF_REFUSE("exec.variant has stages=1; expected 2 or more");
    if (choice.stages > most_stages(v->tile))
        return TLF_OK;
    choice.variant = v;
    for (choice.splits += !choice.splits; choice.splits <= TLF_MAX_CLUSTER; choice.splits++) {
        if (inbox_fits(v->tile, choice.splits))
            tlf_offer(s, choice, tlf_gemm_cycles(s->shape, s->gpu, choice, 0));
        /* More splits pay only while the blocks are few. */
        if (s->request.splits ||
            tlf_gemm_tiles(s->shape, v) * choice.splits >= 2 * (int64_t)s->gpu->sms)
            break;
    }
    return TLF_OK;
}

/* A block that splits K reuses its ring for the sums, and so does one tile only. */
static void lay_out(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_gemm_plan *plan) {
    tlf_choice *c = &plan->choice;
    int64_t most =
        shape->grouped || c->splits == 1 ? tlf_gemm_slots(gpu, c->splits) : TLF_MAX_EXTENT;
    plan->blocks = (int)tlf_min(tlf_gemm_tiles(shape, c->variant) * c->splits, most);
    if (!c->stages)
        c->stages = (int)tlf_min(most_stages(c->variant->tile), DEFAULT_STAGES);
}

static tlf_status encode(const tlf_cuda_scope *scope, const tlf_tensor *t, int swizzle_bytes,
                         int rows, tlf_tensor_map *map) {
    tlf_map_spec spec = {.base = t->data,
                         .element_bytes = tlf_dtype_bytes(t->dtype),
                         .swizzle_bytes = swizzle_bytes,
                         .rank = 3,
                         .dims = {{t->shape[2], 1, 64},
                                  {t->shape[1], t->strides[1], rows},
                                  {t->shape[0], t->strides[0], 1}}};
    return tlf_cuda_encode_map(scope, &spec, map);
}

static tlf_status describe(const tlf_variant *v, const tlf_tensor *a, const tlf_tensor codes[2],
                           const tlf_cuda_scope *scope, tlf_gemm_params *p) {
    for (int half = 0; p->codes_aligned && half < 2; half++)
        TLF_TRY(encode(scope, &codes[half], 0, v->tile.columns / 2, &p->code_maps[half]));
    TLF_TRY(encode(scope, a, 128, TLF_GEMM_CHUNK, &p->chunk_map));
    if (v->tile.part_rows < v->tile.rows)
        TLF_TRY(encode(scope, a, 128, v->tile.part_rows, &p->narrow_map));
    return encode(scope, a, 128, v->tile.rows, &p->a_map);
}

const tlf_gemm_family tlf_gemm_sm90 = {{variants, TLF_COUNT(variants)}, price, lay_out, describe};
