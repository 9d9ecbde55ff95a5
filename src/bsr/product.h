/* The object behind tlf_bsr_product. */
#ifndef TLF_BSR_PRODUCT_H
#define TLF_BSR_PRODUCT_H

#include "bsr/matrix.h"

struct tlf_bsr_product {
    tlf_bsr *a, *b;   /* retained */
    tlf_choice bound; /* on the CPU, TLF_ANY_VARIANT unless one was given */

    int32_t height, columns; /* of a tile */
    int32_t box;             /* a step's slices come in runs of this many consecutive k */
    int64_t b_pieces;        /* in the memory that b is read from */
    int64_t list_count, tile_count, step_count;

    /* The cells that are copied to the workspace, a's first. One with none is read in place. */
    int64_t staged_a, staged_b;

    /* One allocation on the plans' device, and its parts. */
    tlf_bsr_storage storage;
    const tlf_bsr_list *lists;
    const tlf_bsr_tile *tiles;
    const tlf_bsr_pair_step *steps;
    const int32_t *staged_sources;
    const uint16_t *zeros; /* a box of pieces of a */
};

/* Plans a zeroed product. After a failure it still needs tlf_bsr_product_destroy(). */
tlf_status tlf_bsr_product_build(const tlf_bsr_product_create_args *args, const tlf_call *call,
                                 tlf_bsr_product *product);

static inline size_t tlf_bsr_product_workspace(const tlf_bsr_product *product) {
    return (size_t)(product->staged_a + product->staged_b) * TLF_BSR_CELL * sizeof(uint16_t);
}

#endif
