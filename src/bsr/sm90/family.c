/* Block-sparse products on Hopper: the variants, their costs, and their tensor maps. */
#include "bsr/variants.h"

#include <math.h>

static_assert((int)TLF_BSR_SHARED_BYTES == (int)TLF_SHARED_BYTES_sm90, "a block has a whole SM");

/* A wider tile leaves no shared memory to buffer its output. */
enum { MAX_BUFFERED_COLUMNS = 256 };

/* One multiprocessor. These are fitted together, so none is exactly the rate that it names. */
TLF_COST(FLOPS_PER_NS, 7800);
TLF_COST(OUTPUTS_PER_NS, 17);
TLF_COST(TILE_NS, 140);        /* the restart after an epilogue */
TLF_COST(UNBUFFERED_NS, 1300); /* more, where the consumers wait for their stores */
TLF_COST(STEP_NS, 43);         /* beyond its arithmetic */
TLF_COST(STACKED_STEP_NS, 69); /* a step of a stack overlaps little with the next */
TLF_COST(STACKED_RUN_NS, 38);  /* the least that a run of pieces takes */
TLF_COST(BOX_NS, 5.7);         /* each box of B beyond a step's first */
TLF_COST(STRIP_NS, 11);        /* each further load, where a box comes strip by strip */

/* The whole device. */
TLF_COST(L2_BYTES_PER_NS, 9600);
TLF_COST(DRAM_BYTES_PER_NS, 2400);
TLF_COST(POWER_FLOPS_PER_NS, 900e3); /* what the power limit allows */
TLF_COST(LAUNCH_NS, 2800);
TLF_COST(CLUSTER_LAUNCH_NS, 240);

TLF_DECLARE_IMAGES(bsr_sm90);

static TLF_FITTED tlf_variant variants[] = {
#define VARIANT(name, height, stack, columns)                                                      \
    {#name,                                                                                        \
     TLF_FAMILY_sm90,                                                                              \
     {(height) * (stack), columns, TLF_BSR_STEP_DEPTH, height},                                    \
     .features = (stack) == 1 ? TLF_BSR_SPARSE_B : 0,                                              \
     .choices = TLF_CHOICE_CLUSTER | TLF_CHOICE_BAND | TLF_CHOICE_QUEUE,                           \
     .threads = TLF_BSR_THREADS,                                                                   \
     .shared_bytes = TLF_BSR_SHARED_BYTES,                                                         \
     .blocks_per_sm = 1,                                                                           \
     TLF_16_BIT_KERNELS(bsr_sm90, "tlf_bsr_" #name)},
#include "bsr/sm90/variants.def"
};

/* A step takes as long as its own arithmetic, or its share of L2 and of power. */
static double step_ns(tlf_bsr_work w, int64_t clusters) {
    tlf_tile t = w.variant->tile;
    double pieces = tlf_bsr_step_pieces(w);
    double piece_ns = 2.0 * t.part_rows * TLF_BSR_SLICE * t.columns / FLOPS_PER_NS;
    int box = tlf_bsr_box(w.listing->format), boxes = TLF_BSR_STEP_DEPTH / box;
    int run = box >= t.part_rows ? t.part_rows / TLF_BSR_SLICE : 1;
    double compute = t.rows == t.part_rows
                         ? STEP_NS + pieces * piece_ns
                         : STACKED_STEP_NS + pieces * fmax(piece_ns, STACKED_RUN_NS / run);
    double shared =
        (double)clusters * w.cluster *
        fmax(tlf_bsr_step_bytes(w) / L2_BYTES_PER_NS, tlf_bsr_step_flops(w) / POWER_FLOPS_PER_NS);
    int strips = w.b.row_major && w.b.n % TLF_BSR_STRIP ? t.columns / TLF_BSR_STRIP : 1;
    return fmax(compute, shared) + (boxes - 1) * BOX_NS + boxes * (strips - 1) * STRIP_NS;
}

static double epilogue_ns(tlf_tile t) {
    return TILE_NS + t.rows * t.columns / OUTPUTS_PER_NS +
           (t.columns > MAX_BUFFERED_COLUMNS ? UNBUFFERED_NS : 0);
}

/* The tiles' work and DRAM's overlap, but not fully: this lies between their maximum and sum. */
static double product_ns(tlf_bsr_work w, const tlf_gpu *gpu, double tiles) {
    const tlf_bsr_counts *counts = &w.listing->counts;
    double rows = (double)counts->bands * w.variant->tile.rows;
    double elements = (double)counts->pieces * w.variant->tile.part_rows * TLF_BSR_SLICE +
                      ((double)w.b.k + rows) * (double)w.b.n;
    double dram = 2 * elements / (DRAM_BYTES_PER_NS * gpu->memory_speed);
    return LAUNCH_NS + (w.cluster > 1 ? CLUSTER_LAUNCH_NS : 0) +
           cbrt(tiles * tiles * tiles + dram * dram * dram);
}

/* The view in strips would read past the end of a ragged row, so it needs whole ones. */
static tlf_status map_b(const tlf_bsr_dense *b, int columns, const tlf_cuda_scope *scope,
                        tlf_bsr_params *p) {
    tlf_map_spec spec = {b->data, 2, 128, 3,
                         .dims = {{b->length, 1, TLF_BSR_STRIP},
                                  {b->lines, b->stride, p->box},
                                  {1, TLF_BSR_STRIP, 1}}};
    if (b->column_major) {
        p->b_layout = TLF_BSR_B_COLUMNS;
        p->box_columns = (int32_t)tlf_min(columns, TLF_BSR_MAX_BOX);
        spec.swizzle_bytes = 2 * p->box;
        spec.dims[0].box = p->box;
        spec.dims[1].box = p->box_columns;
    } else if (b->length % TLF_BSR_STRIP) {
        p->b_layout = TLF_BSR_B_ROWS;
        p->box_columns = TLF_BSR_STRIP;
    } else {
        p->b_layout = TLF_BSR_B_STRIPS;
        p->box_columns = columns;
        spec.dims[0].size = TLF_BSR_STRIP;
        spec.dims[2].size = b->length / TLF_BSR_STRIP;
        spec.dims[2].box = columns / TLF_BSR_STRIP;
    }
    return tlf_cuda_encode_map(scope, &spec, &p->b_map);
}

/* A line is eight rows of a piece. With pieces as the next dimension, a box lands as matrices of
 * 8 x 8 that are evenly spaced along both n and k, as wgmma needs. */
static tlf_status map_pieces(const tlf_bsr_product *product, const uint16_t *pieces,
                             const tlf_cuda_scope *scope, tlf_bsr_params *p) {
    enum { LINE_ROWS = 8, LINE = LINE_ROWS * TLF_BSR_SLICE };
    int64_t height = product->b->own.format.height;
    p->box_columns = product->columns;
    p->b_cells_log2 = __builtin_ctzll((uint64_t)height / TLF_BSR_SLICE);
    tlf_map_spec spec = {
        pieces, 2, 0, 3,
        .dims = {{LINE, 1, LINE},
                 {product->b_pieces, height * TLF_BSR_SLICE, product->columns / TLF_BSR_SLICE},
                 {height / LINE_ROWS, LINE, product->box / LINE_ROWS}}};
    return tlf_cuda_encode_map(scope, &spec, &p->b_map);
}

static tlf_status map_out(const tlf_bsr_dense *out, const tlf_cuda_scope *scope,
                          tlf_bsr_params *p) {
    tlf_map_spec spec = {
        out->data, 2, 128, 2,
        .dims = {{out->length, 1, TLF_BSR_STRIP}, {out->lines, out->stride, TLF_BSR_STRIP}}};
    return tlf_cuda_encode_map(scope, &spec, &p->out_map);
}

const tlf_bsr_family tlf_bsr_sm90 = {{variants, TLF_COUNT(variants)},
                                     .places_tiles = true,
                                     .reads_ragged_lines = true,
                                     step_ns,
                                     epilogue_ns,
                                     product_ns,
                                     map_b,
                                     map_pieces,
                                     map_out};
