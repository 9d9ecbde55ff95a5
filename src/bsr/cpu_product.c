/* Sparse times sparse on the CPU. A task is a run of neighbouring tiles. Each tile packs a window
 * of its slices from both plans, and multiplies them. */
#include "bsr/cpu.h"

#include "cpu/tasks.h"

enum {
    WINDOW_SLICES = 8,
    WINDOW = WINDOW_SLICES * TLF_BSR_SLICE,
    TASK_ELEMENTS = 1 << 14 /* of out */
};

typedef struct job {
    const tlf_bsr_product *product;
    const tlf_bsr_dense *out;
    const tlf_cpu_kernels *kernels;
    int64_t task_tiles;
    int64_t stride; /* of the packed B and of the sums */
} job;

/* Packs a box of both matrices. B's pieces past the tile's last column may not exist. */
static void pack_box(const job *j, int64_t a_piece, int64_t b_cell, int64_t columns, float *a,
                     float *b) {
    const tlf_bsr_product *p = j->product;
    int64_t size = (int64_t)p->height * p->box;
    tlf_cpu_view from = {p->a->pieces + a_piece * p->height * TLF_BSR_SLICE, p->a->dtype, size, 1};
    j->kernels->pack(&from, &(tlf_cpu_tile){a, 1, size, size});
    from.row_stride = TLF_BSR_SLICE;
    for (int64_t column = 0; column < columns; column += TLF_BSR_SLICE) {
        from.data = p->b->pieces + b_cell * TLF_BSR_CELL + column * p->b->own.format.height;
        j->kernels->pack(&from, &(tlf_cpu_tile){b + column, p->box, TLF_BSR_SLICE, j->stride});
    }
}

/* Adds a window of the tile's slices, from `first` on. The first window replaces the sums. */
static void multiply_window(const job *j, const tlf_bsr_tile *tile, int64_t first, float *packed,
                            const tlf_cpu_tile *sums) {
    const tlf_bsr_product *p = j->product;
    float *a = packed, *b = packed + (int64_t)p->height * WINDOW;
    tlf_cpu_term terms[WINDOW_SLICES];
    tlf_cpu_product product = {terms, 0, TLF_BSR_SLICE, 1, j->stride, first > 0};
    int64_t end = tlf_min(first + WINDOW_SLICES, (int64_t)tile->steps * TLF_BSR_STEP_SLICES);
    for (int64_t slice = first; slice < end; slice++) {
        const tlf_bsr_pair_step *step = &p->steps[tile->first_step + slice / TLF_BSR_STEP_SLICES];
        int64_t place = slice % TLF_BSR_STEP_SLICES;
        if (step->a_piece[place] < 0)
            break;
        if (place * TLF_BSR_SLICE % p->box == 0)
            pack_box(j, step->a_piece[place], step->b_cell[place], sums->cols, a, b);
        terms[product.count++] = (tlf_cpu_term){a, b, TLF_BSR_SLICE};
        a += (int64_t)p->height * TLF_BSR_SLICE;
        b += TLF_BSR_SLICE * j->stride;
    }
    j->kernels->multiply(&product, sums);
}

/* A tile with no steps has one window with no terms, which gives zeros. */
static void compute_tile(const job *j, const tlf_bsr_tile *tile, float *scratch) {
    const tlf_bsr_product *p = j->product;
    tlf_cpu_tile sums = {scratch, tlf_min(p->height, p->a->rows - tile->row),
                         tlf_min(p->columns, p->b->cols - tile->column), j->stride};
    int64_t slices = tlf_max((int64_t)tile->steps * TLF_BSR_STEP_SLICES, 1);
    for (int64_t first = 0; first < slices; first += WINDOW_SLICES)
        multiply_window(j, tile, first, scratch + p->height * j->stride, &sums);
    tlf_cpu_view to = tlf_bsr_view_at(j->out, tile->row, tile->column);
    j->kernels->store(&sums, &to);
}

static void run_task(const void *context, int64_t index, void *scratch) {
    const job *j = context;
    int64_t end = tlf_min((index + 1) * j->task_tiles, j->product->tile_count);
    for (int64_t tile = index * j->task_tiles; tile < end; tile++)
        compute_tile(j, &j->product->tiles[tile], scratch);
}

tlf_status tlf_bsr_cpu_product(const tlf_bsr_product *product, const tlf_bsr_dense *out,
                               tlf_cpu_isa isa, int threads) {
    int64_t height = product->height, columns = product->columns;
    job j = {.product = product,
             .out = out,
             .kernels = tlf_cpu_kernels_for(isa),
             .task_tiles = tlf_ceil_div(TASK_ELEMENTS, height * columns),
             .stride = TLF_CPU_STRIDE(columns)};
    int64_t floats = height * WINDOW + (WINDOW + height) * j.stride;
    return tlf_cpu_run_tasks(run_task, &j, tlf_ceil_div(product->tile_count, j.task_tiles), threads,
                             (size_t)floats * sizeof(float));
}
