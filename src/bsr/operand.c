#include "bsr/operand.h"

/* Moves each block row's cursor over its pieces inside the matrix, and records them if asked. */
static void walk_pieces(const tlf_bsr *m, int64_t *cursors, tlf_bsr_pattern *record) {
    for (int64_t i = 0; i < m->own.counts.steps; i++) {
        const tlf_bsr_step *step = &m->host_steps[i];
        int64_t piece = step->first_piece;
        for (uint64_t mask = step->mask; mask; mask &= mask - 1, piece++) {
            int bit = __builtin_ctzll(mask), k = step->k[bit % TLF_BSR_STEP_SLICES];
            if (k >= m->cols)
                continue;
            int64_t at = cursors[step->row / m->own.format.height + bit / TLF_BSR_STEP_SLICES]++;
            if (record) {
                record->columns[at] = k / TLF_BSR_SLICE;
                record->sources[at] = piece;
            }
        }
    }
}

tlf_status tlf_bsr_operand_read(const tlf_bsr *matrix, tlf_bsr_operand *stored) {
    tlf_bsr_pattern *p = &stored->blocks;
    *stored = (tlf_bsr_operand){.pieces = matrix->own.counts.pieces};
    *p = tlf_bsr_pattern_shaped(matrix->rows, matrix->cols, matrix->own.format.height,
                                TLF_BSR_SLICE);
    TLF_TRY(tlf_check_extent("the number of stored cells of 16 x 16", tlf_bsr_cells(stored)));
    p->starts = tlf_bsr_array(p->block_rows + 2, sizeof *p->starts);
    p->columns = tlf_bsr_array(stored->pieces, sizeof *p->columns);
    p->sources = tlf_bsr_array(stored->pieces, sizeof *p->sources);
    if (!p->starts || !p->columns || !p->sources)
        return TLF_OUT_OF_MEMORY;
    /* A row's start is found one place late, where recording moves it on to the next row's. */
    walk_pieces(matrix, p->starts + 2, NULL);
    for (int64_t row = 0; row < p->block_rows; row++)
        p->starts[row + 2] += p->starts[row + 1];
    walk_pieces(matrix, p->starts + 1, p);
    return TLF_OK;
}

/* Finds the first piece of each block, unless some block's pieces are missing or lie apart. */
static bool find_in_place(const tlf_bsr_pattern *pieces, tlf_bsr_pattern *view) {
    if (view->height != pieces->height)
        return false;
    int64_t per_block = view->width / TLF_BSR_SLICE;
    int64_t per_row = tlf_ceil_div(view->cols, TLF_BSR_SLICE);
    for (int64_t row = 0, first = 0; row < view->block_rows; row++) {
        for (int64_t entry = view->starts[row]; entry < view->starts[row + 1]; entry++) {
            int64_t column = view->columns[entry] * per_block;
            int64_t more = tlf_min(per_block, per_row - column) - 1, last = first + more;
            if (last >= pieces->starts[row + 1] || pieces->columns[last] != column + more ||
                pieces->sources[last] != pieces->sources[first] + more)
                return false;
            view->sources[entry] = pieces->sources[first];
            first = last + 1;
        }
    }
    return true;
}

tlf_status tlf_bsr_operand_view(const tlf_bsr_operand *stored, int height, int width,
                                tlf_bsr_operand *view) {
    tlf_bsr_pattern *p = &view->blocks;
    *view = (tlf_bsr_operand){.pieces = stored->pieces};
    TLF_TRY(tlf_bsr_pattern_cover(&stored->blocks, height, width, p));
    p->sources = tlf_bsr_array(tlf_bsr_entries(p), sizeof *p->sources);
    if (!p->sources)
        return TLF_OUT_OF_MEMORY;
    if (find_in_place(&stored->blocks, p))
        return TLF_OK;
    view->staged = true;
    view->pieces = 0;
    for (int64_t entry = 0; entry < tlf_bsr_entries(p); entry++) {
        p->sources[entry] = view->pieces;
        view->pieces += width / TLF_BSR_SLICE;
    }
    return TLF_OK;
}

/* The cell of a piece that holds the matrix's `row`. */
static int64_t cell_of(const tlf_bsr_pattern *p, int64_t piece, int64_t row) {
    return (piece * p->height + row % p->height) / TLF_BSR_SLICE;
}

void tlf_bsr_operand_sources(const tlf_bsr_operand *stored, const tlf_bsr_operand *view,
                             int32_t *sources) {
    const tlf_bsr_pattern *from = &stored->blocks, *to = &view->blocks;
    int64_t per_block = to->width / TLF_BSR_SLICE;
    for (int64_t cell = 0; cell < tlf_bsr_staged_cells(view); cell++)
        sources[cell] = -1;
    for (int64_t row = 0; view->staged && row < from->rows; row += TLF_BSR_SLICE) {
        const int64_t *range = from->starts + row / from->height;
        int64_t entry = to->starts[row / to->height];
        for (int64_t i = range[0]; i < range[1]; i++) {
            while (to->columns[entry] != from->columns[i] / per_block)
                entry++;
            int64_t piece = to->sources[entry] + from->columns[i] % per_block;
            sources[cell_of(to, piece, row)] = (int32_t)cell_of(from, from->sources[i], row);
        }
    }
}
