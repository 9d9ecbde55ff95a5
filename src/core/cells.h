/* A three-dimensional space of work, numbered so that any number of threads can stride through it.
 * For C and for kernels. */
#ifndef TLF_CORE_CELLS_H
#define TLF_CORE_CELLS_H

#include "core/integers.h"

typedef struct tlf_cells {
    int64_t count;
    tlf_divisor rows;
    tlf_divisor columns;
} tlf_cells;

typedef struct tlf_cell {
    int32_t layer;
    int32_t row;
    int32_t column; /* varies fastest */
} tlf_cell;

/* Each size is from 0 to 2^31 - 1, and their product fits 63 bits. */
TLF_INLINE tlf_cells tlf_make_cells(int64_t layers, int64_t rows, int64_t columns) {
    tlf_cells cells = {layers * rows * columns, tlf_make_divisor(tlf_max(rows, 1)),
                       tlf_make_divisor(tlf_max(columns, 1))};
    return cells;
}

TLF_INLINE tlf_cell tlf_cell_at(const tlf_cells *cells, int64_t index) {
    tlf_cell cell;
    if (index <= INT32_MAX) {
        cell.layer = (int32_t)index;
        cell.column = tlf_take_digit(&cell.layer, cells->columns);
        cell.row = tlf_take_digit(&cell.layer, cells->rows);
        return cell;
    }
    int64_t line = index / cells->columns.value, layer = line / cells->rows.value;
    cell.layer = (int32_t)layer;
    cell.row = (int32_t)(line - layer * cells->rows.value);
    cell.column = (int32_t)(index - line * cells->columns.value);
    return cell;
}

#endif
