/* Tiles are taken panel by panel, so that a panel of B stays in cache while A passes over it, and
 * each goes to the list with the least work so far. Outsized tiles come first and the last few
 * rounds fall in length, so that all lists end together. */
#include "bsr/pairs.h"

#include <stdlib.h>

enum { OUTSIZED = 4 /* times the mean work */, FALLING_ROUNDS = 4 };

tlf_status tlf_bsr_operands_view(const tlf_bsr_operands *stored, int height, int box, int columns,
                                 tlf_bsr_operands *views) {
    *views = (tlf_bsr_operands){0};
    TLF_TRY(tlf_bsr_operand_view(&stored->a, height, box, &views->a));
    return tlf_bsr_operand_view(&stored->b, (int)stored->b.blocks.height, columns, &views->b);
}

void tlf_bsr_operands_free(tlf_bsr_operands *operands) {
    tlf_bsr_pattern_free(&operands->a.blocks);
    tlf_bsr_pattern_free(&operands->b.blocks);
}

/* The start and end of the blocks of b that a block of a meets. */
static const int64_t *partners(const tlf_bsr_operands *v, int64_t entry) {
    return v->b.blocks.starts + v->a.blocks.columns[entry] * v->a.blocks.width / v->b.blocks.height;
}

int64_t tlf_bsr_count_pairs(const tlf_bsr_operands *views) {
    int64_t count = 0;
    for (int64_t entry = 0; entry < tlf_bsr_entries(&views->a.blocks); entry++)
        count += partners(views, entry)[1] - partners(views, entry)[0];
    return count;
}

static void record_pair(const tlf_bsr_operands *v, int64_t a_entry, int64_t b_entry, int64_t slice,
                        tlf_bsr_pair_step *steps) {
    const tlf_bsr_pattern *a = &v->a.blocks, *b = &v->b.blocks;
    int64_t k = a->columns[a_entry] * a->width;
    int64_t cell = (b->sources[b_entry] * b->height + k % b->height) / TLF_BSR_SLICE;
    for (int64_t i = 0; i < a->width / TLF_BSR_SLICE; i++, slice++) {
        tlf_bsr_pair_step *step = &steps[slice / TLF_BSR_STEP_SLICES];
        step->a_piece[slice % TLF_BSR_STEP_SLICES] = (int32_t)(a->sources[a_entry] + i);
        step->b_cell[slice % TLF_BSR_STEP_SLICES] = (int32_t)(cell + i);
    }
}

/* Moves each tile's cursor over its slices, by rising k, and records them if there are `steps`. */
static void walk_pairs(const tlf_bsr_operands *v, int64_t *cursors, tlf_bsr_pair_step *steps) {
    const tlf_bsr_pattern *a = &v->a.blocks;
    for (int64_t row = 0; row < a->block_rows; row++, cursors += tlf_bsr_tiles_across(v)) {
        for (int64_t entry = a->starts[row]; entry < a->starts[row + 1]; entry++) {
            const int64_t *range = partners(v, entry);
            for (int64_t partner = range[0]; partner < range[1]; partner++) {
                int64_t *cursor = &cursors[v->b.blocks.columns[partner]];
                if (steps)
                    record_pair(v, entry, partner, *cursor, steps);
                *cursor += a->width / TLF_BSR_SLICE;
            }
        }
    }
}

/* Tiles are numbered row by row. */
typedef struct sharing {
    const tlf_bsr_operands *views;
    int64_t *slices; /* by tile: first how many it has, then where the next one goes */
    int64_t *order;  /* the tiles, as they are taken */
    int32_t *keys;   /* by place in the order: what it is sorted by next */
    int64_t *loads;  /* by list */
} sharing;

static int64_t steps_of(const sharing *s, int64_t tile) {
    return tlf_ceil_div(s->slices[tile], TLF_BSR_STEP_SLICES);
}

/* In steps, of which the epilogue is worth about one. */
static int64_t work_of(const sharing *s, int64_t tile) {
    return steps_of(s, tile) + 1;
}

/* Every other panel runs upwards, so that it starts with the part of A that is still in cache. */
static void order_by_panel(const sharing *s, int64_t panel) {
    int64_t down = s->views->a.blocks.block_rows, across = tlf_bsr_tiles_across(s->views), at = 0;
    for (int64_t first = 0; first < across; first += panel)
        for (int64_t i = 0; i < down; i++)
            for (int64_t column = first; column < tlf_min(first + panel, across); column++)
                s->order[at++] = (first / panel % 2 ? down - 1 - i : i) * across + column;
}

static tlf_status order_the_ends(const sharing *s, const tlf_bsr_pairs *p) {
    const int64_t middle = TLF_MAX_EXTENT; /* more than any tile's work */
    int64_t tail = p->tile_count - FALLING_ROUNDS * p->list_count;
    for (int64_t i = 0; i < p->tile_count; i++) {
        int64_t work = work_of(s, s->order[i]);
        bool outsized = work * p->tile_count > OUTSIZED * (p->step_count + p->tile_count);
        s->keys[i] = (int32_t)(outsized ? middle - work : i < tail ? middle : 2 * middle - work);
    }
    return tlf_bsr_sort(s->keys, s->order, p->tile_count);
}

static tlf_status order_by_list(const sharing *s, const tlf_bsr_pairs *p) {
    for (int64_t i = 0; i < p->tile_count; i++) {
        int32_t least = 0;
        for (int32_t list = 1; list < p->list_count; list++)
            least = s->loads[list] < s->loads[least] ? list : least;
        s->loads[least] += work_of(s, s->order[i]);
        s->keys[i] = least;
    }
    return tlf_bsr_sort(s->keys, s->order, p->tile_count);
}

/* Every list has a tile, since there are no more lists than tiles and each tile is some work. */
static void place_tiles(const sharing *s, tlf_bsr_pairs *p) {
    int64_t across = tlf_bsr_tiles_across(s->views);
    for (int32_t i = 0, step = 0; i < p->tile_count; i++) {
        int64_t tile = s->order[i];
        p->tiles[i] = (tlf_bsr_tile){.first_step = step,
                                     .steps = (int32_t)steps_of(s, tile),
                                     .row = (int32_t)(tile / across * s->views->a.blocks.height),
                                     .column = (int32_t)(tile % across * s->views->b.blocks.width)};
        s->slices[tile] = (int64_t)step * TLF_BSR_STEP_SLICES;
        tlf_bsr_list *list = &p->lists[s->keys[i]];
        if (i == 0 || s->keys[i] != s->keys[i - 1])
            *list = (tlf_bsr_list){.first_tile = i, .first_step = step};
        step += p->tiles[i].steps;
        list->end_tile = i + 1;
        list->end_step = step;
    }
}

static tlf_status record_steps(const sharing *s, tlf_bsr_pairs *p) {
    p->steps = tlf_bsr_array(p->step_count + 1, sizeof *p->steps);
    if (!p->steps)
        return TLF_OUT_OF_MEMORY;
    for (int64_t step = 0; step < p->step_count; step++) {
        for (int slice = 0; slice < TLF_BSR_STEP_SLICES; slice++) {
            p->steps[step].a_piece[slice] = -1;
            p->steps[step].b_cell[slice] = (int32_t)tlf_bsr_cells(&s->views->b);
        }
    }
    walk_pairs(s->views, s->slices, p->steps);
    return TLF_OK;
}

static tlf_status share(const sharing *s, int64_t panel, tlf_bsr_pairs *p) {
    walk_pairs(s->views, s->slices, NULL);
    for (int64_t tile = 0; tile < p->tile_count; tile++)
        p->step_count += steps_of(s, tile);
    order_by_panel(s, panel);
    TLF_TRY(order_the_ends(s, p));
    TLF_TRY(order_by_list(s, p));
    place_tiles(s, p);
    return record_steps(s, p);
}

tlf_status tlf_bsr_pair(const tlf_bsr_operands *views, int workers, int64_t panel,
                        tlf_bsr_pairs *pairs) {
    int64_t tiles = views->a.blocks.block_rows * tlf_bsr_tiles_across(views);
    *pairs = (tlf_bsr_pairs){.list_count = tlf_min(workers, tiles), .tile_count = tiles};
    TLF_TRY(tlf_check_extent("the number of tiles in out", tiles));
    TLF_TRY(tlf_check_extent("the number of cells of 16 x 16 in the operands",
                             tlf_bsr_cells(&views->a) + tlf_bsr_cells(&views->b)));
    TLF_TRY(tlf_check_extent("the number of block products", tlf_bsr_count_pairs(views)));
    pairs->lists = tlf_bsr_array(pairs->list_count, sizeof *pairs->lists);
    pairs->tiles = tlf_bsr_array(tiles, sizeof *pairs->tiles);
    sharing s = {.views = views,
                 .slices = tlf_bsr_array(tiles, sizeof *s.slices),
                 .order = tlf_bsr_array(tiles, sizeof *s.order),
                 .keys = tlf_bsr_array(tiles, sizeof *s.keys),
                 .loads = tlf_bsr_array(pairs->list_count, sizeof *s.loads)};
    bool allocated = pairs->lists && pairs->tiles && s.slices && s.order && s.keys && s.loads;
    tlf_status status = allocated ? share(&s, panel, pairs) : TLF_OUT_OF_MEMORY;
    free(s.slices);
    free(s.order);
    free(s.keys);
    free(s.loads);
    return status;
}

void tlf_bsr_pairs_free(tlf_bsr_pairs *pairs) {
    free(pairs->lists);
    free(pairs->tiles);
    free(pairs->steps);
    *pairs = (tlf_bsr_pairs){0};
}
