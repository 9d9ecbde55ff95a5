/* Attention on Hopper: its variants, their costs, and how they find q, k and v. */
#include "attention/sm90/layout.h"
#include "attention/sm90/light.h"
#include "attention/variants.h"

TLF_DECLARE_IMAGES(attention_sm90);
extern tlf_image tlf_image_attention_sm90_fp8, tlf_image_attention_sm90_light;

static TLF_FITTED tlf_variant variants[] = {
#define ROW(name, dim, v_dim, rows, keys, stages, q_stages, kind, cycles, ...)                     \
    {name,                                                                                         \
     TLF_FAMILY_sm90,                                                                              \
     {rows, keys, dim, rows},                                                                      \
     .features = TLF_SERVES_DIMS(dim, v_dim) | TLF_SERVES_##kind(rows, keys),                      \
     .choices = TLF_CHOICES(kind) | TLF_CHOICE_QUEUE,                                              \
     .threads = 128 + 2 * (rows) + 128 * TLF_IS_WIDE(dim),                                         \
     .shared_bytes =                                                                               \
         TLF_ATTENTION_SHARED_BYTES(dim, v_dim, rows, keys, stages, q_stages, TLF_KIND_##kind),    \
     .blocks_per_sm = TLF_ATTENTION_BLOCKS_PER_SM(dim, rows),                                      \
     .cost = (cycles),                                                                             \
     __VA_ARGS__},
#define NAME(dims, rows, keys, kind) "sm90_d" #dims "_q" #rows "_k" #keys "_" #kind
#define VARIANT(dims, rows, keys, stages, q_stages, kind, cycles)                                  \
    ROW(NAME(dims, rows, keys, kind), TLF_K_DIM_##dims, TLF_V_DIM_##dims, rows, keys, stages,      \
        q_stages, kind, cycles,                                                                    \
        TLF_16_BIT_KERNELS(attention_sm90, "attention_" NAME(dims, rows, keys, kind)))
#define FP8_VARIANT(dims, rows, keys, stages, q_stages, cycles)                                    \
    ROW(NAME(dims, rows, keys, fp8), TLF_K_DIM_##dims, TLF_V_DIM_##dims, rows, keys, stages,       \
        q_stages, fp8, cycles, .types = TLF_TYPE(TLF_E4M3),                                        \
        .kernels = &(tlf_kernel){.image = &tlf_image_attention_sm90_fp8,                           \
                                 .name = "attention_" NAME(dims, rows, keys, fp8)})
#include "attention/sm90/variants.def"
#define LIGHT_KERNEL(dim, keys)                                                                    \
    { .image = &tlf_image_attention_sm90_light, .name = "attention_" NAME(dim, 16, keys, light) }
#define LIGHT_VARIANT(dim, keys, stages, blocks)                                                   \
    {NAME(dim, 16, keys, light),                                                                   \
     TLF_FAMILY_sm90,                                                                              \
     {TLF_LIGHT_TILE_ROWS, keys, dim, TLF_LIGHT_TILE_ROWS},                                        \
     .types = TLF_TYPES_16 | TLF_TYPE(TLF_E4M3),                                                   \
     .features = TLF_SERVES_DIMS(dim, dim) | TLF_SERVES_light,                                     \
     .choices = TLF_CHOICE_SPLITS | TLF_CHOICE_BALANCE,                                            \
     .threads = 32 * TLF_LIGHT_WARPS,                                                              \
     .shared_bytes = TLF_LIGHT_WARPS * TLF_LIGHT_WARP_BYTES(dim, keys, stages),                    \
     .blocks_per_sm = (blocks),                                                                    \
     .kernels = (tlf_kernel[]){LIGHT_KERNEL(dim, keys), LIGHT_KERNEL(dim, keys),                   \
                               LIGHT_KERNEL(dim, keys)}},
#include "attention/sm90/light.def"
};

TLF_COST(SHARED_SM_SLOWDOWN, 1.38);
TLF_COST(BLOCK_BYTES_PER_CYCLE, 24);

static int merge_bytes(const tlf_variant *v) {
    if (tlf_attention_is_light(v))
        return TLF_LIGHT_INBOX_BYTES(v->tile.depth);
    int bytes = 4 * TLF_ATTENTION_WARP_INBOX_BYTES(v->tile.depth);
    bool fits = v->shared_bytes + bytes <= TLF_SHARED_BYTES_sm90;
    return v->tile.rows == 64 && !TLF_IS_WIDE(v->tile.depth) && fits ? bytes : 0;
}

static double slowdown(int64_t others) {
    return others > 0 ? SHARED_SM_SLOWDOWN : 1;
}

static double pull(void) {
    return BLOCK_BYTES_PER_CYCLE;
}

static tlf_status encode(const tlf_cuda_scope *scope, const tlf_tensor *t, int heads, int rows,
                         tlf_tensor_map *map) {
    return tlf_cuda_map_tensor(scope, t, 128, (int[TLF_MAX_DIMS]){128, heads, rows, 1}, map);
}

static tlf_status encode_maps(const tlf_attention_problem *problem, const tlf_cuda_scope *scope,
                              tlf_attention_params *p) {
    /* A map cannot be empty. With no keys every load is out of range, so any memory will do. */
    bool has_keys = tlf_elements(&problem->k) > 0;
    int keys = (int)tlf_gcd(p->block_keys.value, p->batch.page_size);
    p->segment = keys % 16 ? 0 : keys;
    TLF_TRY(encode(scope, &problem->q, (int)p->pack.value, (int)p->tile_queries.value, &p->q_map));
    if (problem->k.dtype != problem->q.dtype)
        return TLF_OK;
    TLF_TRY(encode(scope, has_keys ? &problem->k : &problem->q, 1, keys, &p->k_map));
    return encode(scope, has_keys ? &problem->v : &problem->q, 1, keys, &p->v_map);
}

const tlf_attention_family tlf_attention_sm90 = {
    {variants, TLF_COUNT(variants)}, merge_bytes, slowdown, pull, encode_maps};
