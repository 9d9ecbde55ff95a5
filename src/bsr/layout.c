#include "bsr/layout.h"

#include "core/tensor.h"

#include <stdlib.h>

/* Both patterns are one box wide, so an entry of `bands` is one load of B. */
typedef struct boxes {
    tlf_bsr_pattern rows, bands;
    int per_step;
} boxes;

static tlf_status find_boxes(const tlf_bsr_pattern *pattern, tlf_bsr_format format, boxes *b) {
    int box = tlf_bsr_box(format);
    *b = (boxes){.per_step = TLF_BSR_STEP_DEPTH / box};
    TLF_TRY(tlf_bsr_pattern_cover(pattern, format.height, box, &b->rows));
    return tlf_bsr_pattern_cover(&b->rows, (int64_t)format.height * format.stack, box, &b->bands);
}

static void free_boxes(boxes *b) {
    tlf_bsr_pattern_free(&b->rows);
    tlf_bsr_pattern_free(&b->bands);
}

static int64_t steps_of(const boxes *b, int64_t band) {
    return tlf_ceil_div(b->bands.starts[band + 1] - b->bands.starts[band], b->per_step);
}

static tlf_bsr_counts count_boxes(const boxes *b, tlf_bsr_format format) {
    tlf_bsr_counts counts = {.bands = b->bands.block_rows};
    for (int64_t band = 0; band < counts.bands; band++) {
        counts.steps += steps_of(b, band);
        counts.longest = tlf_max(counts.longest, steps_of(b, band));
    }
    for (int64_t band = 0; band < counts.bands; band++)
        counts.outsized += steps_of(b, band) * counts.bands > 2 * counts.steps;
    int64_t entries = tlf_bsr_entries(&b->rows);
    for (int64_t i = 0; i < entries; i++)
        counts.blocks += b->rows.columns[i] * b->rows.width % format.width == 0;
    counts.pieces = format.stack == 1 ? counts.steps * TLF_BSR_STEP_SLICES
                                      : entries * b->rows.width / TLF_BSR_SLICE;
    return counts;
}

tlf_status tlf_bsr_count(const tlf_bsr_pattern *pattern, tlf_bsr_format format,
                         tlf_bsr_counts *counts) {
    boxes b;
    tlf_status status = find_boxes(pattern, format, &b);
    if (status == TLF_OK)
        *counts = count_boxes(&b, format);
    free_boxes(&b);
    return status;
}

/* Sets each slice's k. */
static void place_slices(const boxes *b, int64_t band, tlf_bsr_step *steps) {
    int64_t box = b->bands.width, absent = tlf_round_up(b->bands.cols, TLF_BSR_STEP_DEPTH);
    for (int64_t slice = 0; slice < steps_of(b, band) * TLF_BSR_STEP_SLICES; slice++) {
        int64_t depth = slice * TLF_BSR_SLICE, entry = b->bands.starts[band] + depth / box;
        int64_t k = entry < b->bands.starts[band + 1] ? b->bands.columns[entry] * box : absent;
        steps[slice / TLF_BSR_STEP_SLICES].k[slice % TLF_BSR_STEP_SLICES] =
            (int32_t)(k + depth % box);
    }
}

/* Sets the mask bits of the band's block row `level`. */
static void mark_pieces(const boxes *b, int64_t band, int stack, int level, tlf_bsr_step *steps) {
    const int32_t *columns = b->bands.columns + b->bands.starts[band];
    int slices = TLF_BSR_STEP_SLICES / b->per_step;
    int64_t row = band * stack + level, at = 0;
    for (int64_t entry = b->rows.starts[row]; entry < b->rows.starts[row + 1]; entry++) {
        while (columns[at] != b->rows.columns[entry])
            at++;
        int bit = level * TLF_BSR_STEP_SLICES + (int)(at % b->per_step) * slices;
        steps[at / b->per_step].mask |= (((uint64_t)1 << slices) - 1) << bit;
    }
}

static void fill_band(const boxes *b, int64_t band, int stack, tlf_bsr_step *steps,
                      int32_t *pieces) {
    place_slices(b, band, steps);
    for (int level = 0; level < stack && band * stack + level < b->rows.block_rows; level++)
        mark_pieces(b, band, stack, level, steps);
    for (int64_t i = 0; i < steps_of(b, band); i++) {
        if (stack == 1)
            steps[i].mask = (1 << TLF_BSR_STEP_SLICES) - 1;
        steps[i].row = (int32_t)(band * b->bands.height);
        steps[i].first_piece = *pieces;
        *pieces += __builtin_popcountll(steps[i].mask);
    }
}

static void fill_bands(const boxes *b, int stack, const int64_t *order, tlf_bsr_layout *layout) {
    int32_t steps = 0, pieces = 0;
    for (int64_t rank = 0; rank < layout->counts.bands; rank++) {
        int64_t band = order[rank];
        layout->bands[rank] = (tlf_bsr_band){.first_step = steps,
                                             .steps = (int32_t)steps_of(b, band),
                                             .row = (int32_t)(band * b->bands.height)};
        fill_band(b, band, stack, layout->steps + steps, &pieces);
        steps += layout->bands[rank].steps;
    }
}

static tlf_status lay_out_boxes(const boxes *b, tlf_bsr_format format, tlf_bsr_layout *layout) {
    tlf_bsr_counts counts = layout->counts = count_boxes(b, format);
    TLF_TRY(tlf_check_extent("the number of stored pieces of 16 columns", counts.pieces));
    layout->bands = tlf_bsr_array(counts.bands, sizeof *layout->bands);
    layout->steps = tlf_bsr_array(counts.steps + TLF_BSR_SPARE_STEPS, sizeof *layout->steps);
    int32_t *shortfalls = tlf_bsr_array(counts.bands, sizeof *shortfalls);
    int64_t *order = tlf_bsr_array(counts.bands, sizeof *order);
    tlf_status status = TLF_OUT_OF_MEMORY;
    if (layout->bands && layout->steps && shortfalls && order) {
        for (int64_t band = 0; band < counts.bands; band++) {
            shortfalls[band] = (int32_t)(counts.longest - steps_of(b, band));
            order[band] = band;
        }
        status = tlf_bsr_sort(shortfalls, order, counts.bands);
    }
    if (status == TLF_OK)
        fill_bands(b, format.stack, order, layout);
    free(shortfalls);
    free(order);
    return status;
}

tlf_status tlf_bsr_lay_out(const tlf_bsr_pattern *pattern, tlf_bsr_format format,
                           tlf_bsr_layout *layout) {
    *layout = (tlf_bsr_layout){0};
    boxes b;
    tlf_status status = find_boxes(pattern, format, &b);
    if (status == TLF_OK)
        status = lay_out_boxes(&b, format, layout);
    free_boxes(&b);
    return status;
}

tlf_status tlf_bsr_share_pieces(const tlf_bsr_layout *stacked, int height, tlf_bsr_layout *single) {
    int32_t *next_step = tlf_bsr_array(single->counts.bands, sizeof *next_step);
    if (!next_step)
        return TLF_OUT_OF_MEMORY;
    for (int64_t i = 0; i < single->counts.bands; i++)
        next_step[single->bands[i].row / height] = single->bands[i].first_step;
    for (int64_t i = 0; i < stacked->counts.steps; i++) {
        const tlf_bsr_step *step = &stacked->steps[i];
        int32_t piece = step->first_piece, row = step->row / height;
        for (uint64_t mask = step->mask; mask; mask >>= TLF_BSR_STEP_SLICES, row++) {
            if (mask & 1) {
                single->steps[next_step[row]++].first_piece = piece;
                piece += TLF_BSR_STEP_SLICES;
            }
        }
    }
    free(next_step);
    return TLF_OK;
}

void tlf_bsr_layout_free(tlf_bsr_layout *layout) {
    free(layout->bands);
    free(layout->steps);
    *layout = (tlf_bsr_layout){0};
}
