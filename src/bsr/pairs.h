/* The work of sparse times sparse: which blocks meet in each tile, and who computes which tiles.
 * It takes time and memory linear in the block products and the tiles. */
#ifndef TLF_BSR_PAIRS_H
#define TLF_BSR_PAIRS_H

#include "bsr/operand.h"

/* A tile is a's height by b's width. a's width is one box: it divides a step and b's height. */
typedef struct tlf_bsr_operands {
    tlf_bsr_operand a, b;
} tlf_bsr_operands;

typedef struct tlf_bsr_pairs {
    int64_t list_count, tile_count, step_count;
    tlf_bsr_list *lists;
    tlf_bsr_tile *tiles;
    tlf_bsr_pair_step *steps; /* and a spare one, which a kernel may read but not use */
} tlf_bsr_pairs;

/* Operands for tiles of height x columns. Free `views` even if this fails. */
tlf_status tlf_bsr_operands_view(const tlf_bsr_operands *stored, int height, int box, int columns,
                                 tlf_bsr_operands *views);
void tlf_bsr_operands_free(tlf_bsr_operands *operands);

static inline int64_t tlf_bsr_tiles_across(const tlf_bsr_operands *views) {
    return tlf_ceil_div(views->b.blocks.cols, views->b.blocks.width);
}

/* The block products, counted in time linear in a's blocks. */
int64_t tlf_bsr_count_pairs(const tlf_bsr_operands *views);

/* Shares the tiles among `workers` lists at most, in panels that are `panel` tiles wide. `pairs`
 * needs tlf_bsr_pairs_free() even if this fails. */
tlf_status tlf_bsr_pair(const tlf_bsr_operands *views, int workers, int64_t panel,
                        tlf_bsr_pairs *pairs);
void tlf_bsr_pairs_free(tlf_bsr_pairs *pairs);

#endif
