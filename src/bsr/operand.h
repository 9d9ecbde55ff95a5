/* A planned matrix as one side of sparse times sparse.
 *
 * The kernel wants A in blocks as high as its tile and B in blocks as wide, each block's pieces
 * side by side in memory. A plan whose pieces already lie so is read in place. Any other is staged:
 * each product first copies its cells into the workspace, with zeros between. */
#ifndef TLF_BSR_OPERAND_H
#define TLF_BSR_OPERAND_H

#include "bsr/problem.h"

typedef struct tlf_bsr_operand {
    tlf_bsr_pattern blocks; /* `sources` has each block's first piece */
    int64_t pieces;         /* in the memory that is read */
    bool staged;
} tlf_bsr_operand;

static inline int64_t tlf_bsr_cells(const tlf_bsr_operand *operand) {
    return operand->pieces * (operand->blocks.height / TLF_BSR_SLICE);
}

static inline int64_t tlf_bsr_staged_cells(const tlf_bsr_operand *operand) {
    return operand->staged ? tlf_bsr_cells(operand) : 0;
}

/* After either of these, `blocks` needs tlf_bsr_pattern_free() even if they fail. */

/* The plan as it is stored, with each piece a block. */
tlf_status tlf_bsr_operand_read(const tlf_bsr *matrix, tlf_bsr_operand *stored);

/* The same matrix in blocks of height x width, both powers of two from 16. */
tlf_status tlf_bsr_operand_view(const tlf_bsr_operand *stored, int height, int width,
                                tlf_bsr_operand *view);

/* For each staged cell, the stored cell that it copies, or -1 for zeros. */
void tlf_bsr_operand_sources(const tlf_bsr_operand *stored, const tlf_bsr_operand *view,
                             int32_t *sources);

#endif
