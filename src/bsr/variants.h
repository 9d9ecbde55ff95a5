/* The block-sparse kernels that a plan can choose from, and what each family says about its own.
 *
 * A variant's tile is a band of `rows` by `columns` of B. The band is a stack of block rows, each
 * `part_rows` high. */
#ifndef TLF_BSR_VARIANTS_H
#define TLF_BSR_VARIANTS_H

#include "bsr/params.h"
#include "bsr/problem.h"
#include "cuda/launch.h"

enum { TLF_BSR_SPARSE_B = 1 }; /* the one feature */

extern const tlf_variants tlf_bsr_variants;

typedef struct tlf_bsr_b_shape {
    int64_t k, n;
    int64_t row_major;
} tlf_bsr_b_shape;

/* A variant's work on one listing, of which only the format and the counts are read. */
typedef struct tlf_bsr_work {
    const tlf_variant *variant;
    const tlf_bsr_listing *listing;
    int cluster;
    tlf_bsr_b_shape b;
} tlf_bsr_work;

typedef struct tlf_bsr_family {
    tlf_variant_table table;
    bool places_tiles;       /* whether a warp is spare to give each tile to the idlest cluster */
    bool reads_ragged_lines; /* of B, which end within a run of 16 bytes */

    /* In nanoseconds: a mean step while `clusters` are at work, the end of a tile, and a whole
     * product whose tiles would take `tiles_ns` if L2 held their operands. */
    double (*step_ns)(tlf_bsr_work work, int64_t clusters);
    double (*epilogue_ns)(tlf_tile tile);
    double (*product_ns)(tlf_bsr_work work, const tlf_gpu *gpu, double tiles_ns);

    /* These say how the kernel finds a dense B, a sparse one's pieces, and an aligned out. */
    tlf_status (*describe_b)(const tlf_bsr_dense *b, int columns, const tlf_cuda_scope *scope,
                             tlf_bsr_params *p);
    tlf_status (*describe_pieces)(const tlf_bsr_product *product, const uint16_t *pieces,
                                  const tlf_cuda_scope *scope, tlf_bsr_params *p);
    tlf_status (*describe_out)(const tlf_bsr_dense *out, const tlf_cuda_scope *scope,
                               tlf_bsr_params *p); /* optional */
} tlf_bsr_family;

static inline const tlf_bsr_family *tlf_bsr_family_of(const tlf_variant *v) {
    return (const tlf_bsr_family *)tlf_bsr_variants.families[v->family];
}

/* The stored format that a variant reads, for any width. */
static inline tlf_bsr_format tlf_bsr_format_of(const tlf_variant *v) {
    return (tlf_bsr_format){v->tile.part_rows, v->tile.rows / v->tile.part_rows, 0};
}

static inline double tlf_bsr_step_pieces(tlf_bsr_work w) {
    return (double)w.listing->counts.pieces / (double)tlf_max(w.listing->counts.steps, 1);
}

/* What a block does in a mean step. */
static inline double tlf_bsr_step_flops(tlf_bsr_work w) {
    return 2 * tlf_bsr_step_pieces(w) * w.variant->tile.part_rows * TLF_BSR_SLICE *
           w.variant->tile.columns;
}

static inline double tlf_bsr_step_bytes(tlf_bsr_work w) {
    return 2 * (tlf_bsr_step_pieces(w) * w.variant->tile.part_rows * TLF_BSR_SLICE / w.cluster +
                TLF_BSR_STEP_DEPTH * w.variant->tile.columns);
}

#endif
