/* The life of a plan for sparse times sparse: choosing its tile, pairing the blocks, and placing
 * the result on the device. */
#include "bsr/product.h"

#include "bsr/matrix.h"
#include "bsr/plan.h"

#include <stdlib.h>

enum { CPU_COLUMNS = 128 };
enum { LISTS, TILES, STEPS, STAGED_SOURCES, ZEROS, PARTS };

/* What planning needs on the host, until the uploads are over. */
typedef struct draft {
    tlf_bsr_operands stored, views;
    tlf_bsr_pairs pairs;
    int32_t *staged_sources;
    uint16_t *zeros;
} draft;

/* The CPU's tile divides both stored blocks, so it reads them in place. */
static tlf_status choose_tile(const tlf_call *call, const draft *d, tlf_bsr_product *p) {
    p->box = (int32_t)tlf_min(tlf_bsr_box(p->a->own.format), p->b->own.format.height);
    if (!call->gpu) {
        p->bound = call->exec.variant ? call->choice : (tlf_choice){0};
        p->height = p->a->own.format.height;
        p->columns = (int32_t)tlf_gcd(p->b->own.format.width, CPU_COLUMNS);
        return TLF_OK;
    }
    TLF_TRY(tlf_bsr_choose_pairing(&d->stored, p->box, p->a->dtype, call->gpu, call->choice,
                                   &p->bound));
    p->height = p->bound.variant->tile.rows;
    p->columns = p->bound.variant->tile.columns;
    return TLF_OK;
}

static tlf_status pair_blocks(const tlf_gpu *gpu, draft *d, tlf_bsr_product *p) {
    TLF_TRY(tlf_bsr_operands_view(&d->stored, p->height, p->box, p->columns, &d->views));
    int64_t panel = gpu ? p->bound.band : tlf_max(tlf_bsr_tiles_across(&d->views), 1);
    int workers = gpu ? tlf_bsr_workers(p->bound.variant, 1, gpu) : 1;
    TLF_TRY(tlf_bsr_pair(&d->views, workers, panel, &d->pairs));
    p->b_pieces = d->views.b.pieces;
    p->list_count = d->pairs.list_count;
    p->tile_count = d->pairs.tile_count;
    p->step_count = d->pairs.step_count;
    return TLF_OK;
}

static tlf_status plan_staging(draft *d, tlf_bsr_product *p) {
    p->staged_a = tlf_bsr_staged_cells(&d->views.a);
    p->staged_b = tlf_bsr_staged_cells(&d->views.b);
    d->staged_sources = tlf_bsr_array(p->staged_a + p->staged_b, sizeof *d->staged_sources);
    if (!d->staged_sources)
        return TLF_OUT_OF_MEMORY;
    tlf_bsr_operand_sources(&d->stored.a, &d->views.a, d->staged_sources);
    tlf_bsr_operand_sources(&d->stored.b, &d->views.b, d->staged_sources + p->staged_a);
    return TLF_OK;
}

static tlf_status place(const tlf_call *call, draft *d, tlf_bsr_product *p) {
    int64_t zeros = (int64_t)p->height * p->box, staged = p->staged_a + p->staged_b;
    d->zeros = tlf_bsr_array(zeros, sizeof *d->zeros);
    if (!d->zeros)
        return TLF_OUT_OF_MEMORY;
    tlf_bsr_part parts[PARTS] = {
        [LISTS] = {.from = d->pairs.lists, .bytes = p->list_count * (int64_t)sizeof *p->lists},
        [TILES] = {.from = d->pairs.tiles, .bytes = p->tile_count * (int64_t)sizeof *p->tiles},
        [STEPS] = {.from = d->pairs.steps,
                   .bytes = (p->step_count + 1) * (int64_t)sizeof *p->steps},
        [STAGED_SOURCES] = {.from = d->staged_sources, .bytes = staged * (int64_t)sizeof(int32_t)},
        [ZEROS] = {.from = d->zeros, .bytes = zeros * (int64_t)sizeof *p->zeros}};
    TLF_TRY(tlf_bsr_place(call->gpu, call->exec.stream, parts, PARTS, &p->storage));
    p->lists = parts[LISTS].placed;
    p->tiles = parts[TILES].placed;
    p->steps = parts[STEPS].placed;
    p->staged_sources = parts[STAGED_SOURCES].placed;
    p->zeros = parts[ZEROS].placed;
    return tlf_bsr_synchronize(call->gpu, call->exec.stream);
}

static tlf_status build(const tlf_call *call, draft *d, tlf_bsr_product *p) {
    TLF_TRY(tlf_bsr_operand_read(p->a, &d->stored.a));
    TLF_TRY(tlf_bsr_operand_read(p->b, &d->stored.b));
    TLF_TRY(choose_tile(call, d, p));
    TLF_TRY(pair_blocks(call->gpu, d, p));
    if (p->step_count)
        TLF_TRY(plan_staging(d, p));
    return place(call, d, p);
}

tlf_status tlf_bsr_product_build(const tlf_bsr_product_create_args *args, const tlf_call *call,
                                 tlf_bsr_product *product) {
    product->a = tlf_bsr_retain(args->a);
    product->b = tlf_bsr_retain(args->b);
    draft d = {0};
    tlf_status status = build(call, &d, product);
    tlf_bsr_operands_free(&d.stored);
    tlf_bsr_operands_free(&d.views);
    tlf_bsr_pairs_free(&d.pairs);
    free(d.staged_sources);
    free(d.zeros);
    return status;
}

void tlf_bsr_product_destroy(tlf_bsr_product *product) {
    if (!product)
        return;
    tlf_bsr_unplace(product->a->gpu, product->storage);
    tlf_bsr_destroy(product->a);
    tlf_bsr_destroy(product->b);
    free(product);
}
