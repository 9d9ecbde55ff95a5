/* What follows from a choice of variant: the tiles, the grid and the workspace. */
#ifndef TLF_ATTENTION_LAYOUT_H
#define TLF_ATTENTION_LAYOUT_H

#include "attention/variants.h"

typedef struct tlf_attention_plan {
    tlf_choice choice;
    int pack;        /* the query heads that share a tile, all of one KV head */
    int cluster;     /* choice.splits where the splits merge on chip, otherwise 1 */
    bool paired;     /* whether a unit of work is a long tile and a short one */
    bool prefetches; /* whether L2 fetches the first loads while the kernel ahead ends */
    int shared_bytes;
    int64_t sms, workers; /* those that whole clusters fill, and the blocks that run on them */
    int64_t units;        /* in the fixed order; a bound, if q is packed */
    int64_t blocks;

    int slot_rows;
    int most_cuts;                /* see tlf_attention_params */
    bool measures;                /* whether the blocks balance the work with no first pass */
    int64_t shares, partial_rows; /* the most of each */

    int64_t list_counts[3]; /* by sequence, head tile and query tile; all 0 for no lists */
    int64_t list_entries;   /* in each */

    /* The workspace holds tlf_attention_work, its tables for the batch, and then these. */
    size_t lists_at, partials_at, workspace_bytes;
} tlf_attention_plan;

/* Sequences of one size. */
typedef struct tlf_sequences {
    int64_t count, queries, keys;
} tlf_sequences;

/* The likely make-up of a batch: as many of the longest as the tokens allow, and then the rest. */
void tlf_attention_guess(const tlf_attention_shape *shape, tlf_sequences kinds[2]);

/* The blocks of keys that a variant's first and last tile of such a sequence read. */
void tlf_attention_blocks(const tlf_attention_shape *shape, const tlf_attention_plan *plan,
                          tlf_sequences kind, double *first, double *last);

/* Every choice that the variant has must be set. */
tlf_attention_plan tlf_attention_lay_out(const tlf_attention_shape *shape, const tlf_gpu *gpu,
                                         tlf_choice choice);

#endif
