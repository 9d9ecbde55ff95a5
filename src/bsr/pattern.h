/* Which blocks of a matrix exist: the sorted form, and the same matrix in another block size.
 * Both take time and memory linear in the blocks and block rows. */
#ifndef TLF_BSR_PATTERN_H
#define TLF_BSR_PATTERN_H

#include "core/status.h"

typedef struct tlf_bsr_pattern {
    int64_t rows, cols;    /* of the matrix */
    int64_t height, width; /* of a block */
    int64_t block_rows;
    int64_t *starts;  /* [block_rows + 1] */
    int32_t *columns; /* rising within each block row */

    /* Where each entry's values are, if it has any. In the caller's pattern that is an index in
     * `values`, and duplicates are kept, as neighbours in the order given. */
    int64_t *sources;
} tlf_bsr_pattern;

static inline int64_t tlf_bsr_entries(const tlf_bsr_pattern *pattern) {
    return pattern->starts[pattern->block_rows];
}

/* A zeroed array, or NULL with the message set. */
void *tlf_bsr_array(int64_t count, size_t element_bytes);

/* Sorts by key, which is never negative, and keeps the order of equal ones. */
tlf_status tlf_bsr_sort(int32_t *keys, int64_t *payloads, int64_t count);

/* One with no arrays yet. */
tlf_bsr_pattern tlf_bsr_pattern_shaped(int64_t rows, int64_t cols, int64_t height, int64_t width);

/* After either of these, `pattern` needs tlf_bsr_pattern_free() even if they fail. */

/* Reads and checks the indices of arguments whose shapes are valid. */
tlf_status tlf_bsr_pattern_read(const tlf_bsr_create_args *args, tlf_bsr_pattern *pattern);

/* The blocks of height x width that meet any block of `from`. */
tlf_status tlf_bsr_pattern_cover(const tlf_bsr_pattern *from, int64_t height, int64_t width,
                                 tlf_bsr_pattern *pattern);

void tlf_bsr_pattern_free(tlf_bsr_pattern *pattern);

#endif
