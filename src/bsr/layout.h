/* From a pattern to the bands and steps of a stored format. */
#ifndef TLF_BSR_LAYOUT_H
#define TLF_BSR_LAYOUT_H

#include "bsr/format.h"
#include "bsr/pattern.h"

/* The size of a matrix in one format. */
typedef struct tlf_bsr_counts {
    int64_t blocks, bands, steps, pieces;
    int64_t longest;  /* the most steps in a band */
    int64_t outsized; /* the bands of more than twice the mean length */
} tlf_bsr_counts;

typedef struct tlf_bsr_layout {
    tlf_bsr_counts counts;
    tlf_bsr_band *bands; /* longest first */
    tlf_bsr_step *steps;
} tlf_bsr_layout;

tlf_status tlf_bsr_count(const tlf_bsr_pattern *pattern, tlf_bsr_format format,
                         tlf_bsr_counts *counts);

/* `layout` needs tlf_bsr_layout_free() even if this fails. */
tlf_status tlf_bsr_lay_out(const tlf_bsr_pattern *pattern, tlf_bsr_format format,
                           tlf_bsr_layout *layout);

/* Points the steps of `single`, whose stack is 1, at the pieces of `stacked`. Both lay out the same
 * pattern, in blocks of one `height` that are a step deep. */
tlf_status tlf_bsr_share_pieces(const tlf_bsr_layout *stacked, int height, tlf_bsr_layout *single);

void tlf_bsr_layout_free(tlf_bsr_layout *layout);

#endif
