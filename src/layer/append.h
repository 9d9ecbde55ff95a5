/* tlf_kv_append's parameters, and its steps on one head. For C and for kernels.
 *
 * A head is cut into units of two pieces, chosen so that a unit holds both members of each pair
 * that it rotates. So no unit reads what another writes, and q may be turned in place. */
#ifndef TLF_LAYER_APPEND_H
#define TLF_LAYER_APPEND_H

#include "layer/piece.h"

#include <assert.h>

enum { TLF_APPEND_THREADS = 128, TLF_APPEND_UNIT = 16 };
enum { TLF_APPEND_Q, TLF_APPEND_K, TLF_APPEND_V, TLF_APPEND_PARTS };

/* One of q, k and v. Strides are in elements. */
typedef struct tlf_append_part {
    const void *from;
    int64_t from_token_stride, from_head_stride;
    void *to;
    int64_t page_stride, row_stride, head_stride; /* q's rows are its tokens */
    const float *scales;                          /* may be NULL */
    int64_t scale_stride;
    tlf_rms rms; /* with no weight if there is no norm */
    float scale;
    int32_t to_dtype;
    int32_t first_head; /* among those of all three */
    int32_t dim;
    int32_t pairs; /* that are rotated */
    int32_t cached;
} tlf_append_part;

typedef struct tlf_indices {
    const int32_t *words;
    int64_t stride; /* in words */
    int64_t wide;   /* 1 for int64, and 0 for int32 */
} tlf_indices;

typedef struct tlf_append_params {
    tlf_append_part parts[TLF_APPEND_PARTS];
    tlf_indices slots, positions; /* the second may have no words */
    const void *cos, *sin;
    int64_t cos_stride, sin_stride;
    int64_t capacity; /* in slots */
    int64_t last_position;
    tlf_divisor page_size;
    tlf_divisor heads; /* of all three */
    int32_t count;     /* of heads, over all tokens */
    int32_t dtype, table_dtype;
    int32_t interleaved, rotary_start;
    int32_t lane_bits; /* on a GPU, 2^lane_bits neighbouring lanes share a head */
} tlf_append_params;

static_assert(sizeof(tlf_append_params) == 504, "C and CUDA must agree on the layout");

/* A head, and where the device holds what it needs. */
typedef struct tlf_head {
    const tlf_append_part *part;
    int32_t token, index;
    const uint16_t *values;
    const int32_t *slot, *position; /* with no positions, the second is the first */
    const float *scale;             /* may be NULL */
} tlf_head;

TLF_STEP tlf_head tlf_head_at(const tlf_append_params *p, int32_t number) {
    tlf_head head;
    int32_t index = tlf_take_digit(&number, p->heads);
    const tlf_append_part *part = p->parts + (index >= p->parts[TLF_APPEND_K].first_head) +
                                  (index >= p->parts[TLF_APPEND_V].first_head);
    head.part = part;
    head.token = number;
    head.index = index - part->first_head;
    head.values = (const uint16_t *)part->from + head.token * part->from_token_stride +
                  head.index * part->from_head_stride;
    head.slot = p->slots.words + head.token * p->slots.stride;
    head.position =
        p->positions.words ? p->positions.words + head.token * p->positions.stride : head.slot;
    head.scale = part->scales ? part->scales + head.index * part->scale_stride : part->scales;
    return head;
}

/* What the device holds about a head, other than its values. */
typedef struct tlf_head_facts {
    int64_t slot, position;
    float scale;
} tlf_head_facts;

/* An index's two words are the same one if it is int32. So no load waits for a branch. */
TLF_STEP tlf_head_facts tlf_facts_of(const tlf_append_params *p, tlf_head head) {
    const tlf_indices *slots = &p->slots, *positions = &p->positions;
    int64_t words[] = {head.slot[0], head.slot[slots->wide], head.position[0],
                       head.position[positions->wide]};
    float scale = head.scale ? *head.scale : 1;
    if (slots->wide)
        words[0] = words[1] * ((int64_t)1 << 32) + (uint32_t)words[0];
    if (positions->wide)
        words[2] = words[3] * ((int64_t)1 << 32) + (uint32_t)words[2];
    tlf_head_facts facts = {
        words[0], p->positions.words ? tlf_clamp(words[2], 0, p->last_position) : head.token,
        scale * head.part->scale};
    return facts;
}

/* Where the head goes, in elements; negative if it is skipped. */
TLF_STEP int64_t tlf_destination(const tlf_append_params *p, tlf_head head, int64_t slot) {
    const tlf_append_part *part = head.part;
    if (part->cached && (slot < 0 || slot >= p->capacity))
        return -1;
    int32_t page = part->cached ? (int32_t)slot : 0;
    int32_t row = part->cached ? tlf_take_digit(&page, p->page_size) : head.token;
    return page * part->page_stride + row * part->row_stride + head.index * part->head_stride;
}

typedef struct tlf_unit {
    int32_t columns[2]; /* a piece at or past the head's end is zeros, and is not written */
    int32_t pair;       /* the first of its eight; negative if it does not turn */
    tlf_piece values[2];
    tlf_wide_piece weights[2], cos, sin;
} tlf_unit;

/* Chooses the columns, and reads nothing. `column` is a multiple of TLF_APPEND_UNIT. */
TLF_STEP void tlf_place_unit(const tlf_append_params *p, tlf_head head, int32_t column,
                             tlf_unit *unit) {
    int32_t pair = (column - p->rotary_start) / 2, pairs = head.part->pairs;
    bool turns = pair >= 0 && pair < pairs, apart = turns && !p->interleaved;
    unit->pair = turns ? pair : -1;
    unit->columns[0] = apart ? p->rotary_start + pair : column;
    unit->columns[1] = unit->columns[0] + (apart ? pairs : 8);
}

TLF_STEP void tlf_fetch_values(tlf_head head, tlf_unit *unit) {
    for (int i = 0; i < 2; i++)
        unit->values[i] =
            tlf_fetch(unit->columns[i] < head.part->dim, head.values, unit->columns[i]);
}

TLF_STEP void tlf_fetch_weights(tlf_head head, tlf_unit *unit) {
    const tlf_rms *rms = &head.part->rms;
    if (rms->weight)
        for (int i = 0; i < 2; i++)
            unit->weights[i] = tlf_fetch_wide(unit->columns[i] < head.part->dim, rms->weight,
                                              rms->dtype, unit->columns[i]);
}

TLF_STEP void tlf_fetch_angles(const tlf_append_params *p, int64_t position, tlf_unit *unit) {
    if (unit->pair < 0)
        return;
    unit->cos = tlf_fetch_wide(true, p->cos, p->table_dtype, position * p->cos_stride + unit->pair);
    unit->sin = tlf_fetch_wide(true, p->sin, p->table_dtype, position * p->sin_stride + unit->pair);
}

TLF_STEP float tlf_unit_squares(const tlf_append_params *p, const tlf_unit *unit) {
    return tlf_squares(unit->values[0], p->dtype) + tlf_squares(unit->values[1], p->dtype);
}

/* Of every unit that is a multiple of `step` columns past `column`, that one included. */
TLF_STEP float tlf_squares_from(const tlf_append_params *p, tlf_head head, int32_t column,
                                int32_t step) {
    float squares = 0;
    for (; column < head.part->dim; column += step) {
        tlf_unit unit;
        tlf_place_unit(p, head, column, &unit);
        tlf_fetch_values(head, &unit);
        squares += tlf_unit_squares(p, &unit);
    }
    return squares;
}

/* Pair i of the 16 values is x[step * i] and the one `gap` after it. */
TLF_STEP void tlf_turn(const float *cos, const float *sin, int64_t step, int gap, float *x) {
    for (int i = 0; i < 8; i++) {
        float a = x[step * i], b = x[step * i + gap];
        x[step * i] = a * cos[i] - b * sin[i];
        x[step * i + gap] = b * cos[i] + a * sin[i];
    }
}

/* `squares` are those of the whole head, if it has a norm. */
TLF_STEP void tlf_finish_unit(const tlf_append_params *p, const tlf_append_part *part,
                              const tlf_unit *unit, float squares, float scale, int64_t to) {
    float x[TLF_APPEND_UNIT];
    tlf_unpack(unit->values[0], p->dtype, x);
    tlf_unpack(unit->values[1], p->dtype, x + 8);
    if (part->rms.weight) {
        float factor = tlf_rms_factor(&part->rms, squares);
        tlf_rms_apply(&part->rms, factor, unit->weights[0], x);
        tlf_rms_apply(&part->rms, factor, unit->weights[1], x + 8);
    }
    if (unit->pair >= 0) {
        float cos[8], sin[8];
        tlf_unpack_wide(unit->cos, p->table_dtype, cos);
        tlf_unpack_wide(unit->sin, p->table_dtype, sin);
        if (p->interleaved)
            tlf_turn(cos, sin, 2, 1, x);
        else
            tlf_turn(cos, sin, 1, 8, x);
    }
    bool whole = unit->columns[1] < part->dim;
    if (part->to_dtype == TLF_E4M3) {
        for (int i = 0; i < TLF_APPEND_UNIT; i++)
            x[i] /= scale;
        tlf_put_e4m3(x, part->to, to + unit->columns[0]);
        if (whole)
            tlf_put_e4m3(x + 8, part->to, to + unit->columns[1]);
    } else {
        tlf_put(tlf_pack(p->dtype, x), part->to, to + unit->columns[0]);
        if (whole)
            tlf_put(tlf_pack(p->dtype, x + 8), part->to, to + unit->columns[1]);
    }
}

/* All the steps, for the same units as in tlf_squares_from(). */
TLF_STEP void tlf_finish_from(const tlf_append_params *p, tlf_head head, int32_t column,
                              int32_t step, tlf_head_facts facts, float squares, int64_t to) {
    for (; column < head.part->dim; column += step) {
        tlf_unit unit;
        memset(&unit, 0, sizeof unit);
        tlf_place_unit(p, head, column, &unit);
        tlf_fetch_values(head, &unit);
        tlf_fetch_weights(head, &unit);
        tlf_fetch_angles(p, facts.position, &unit);
        tlf_finish_unit(p, head.part, &unit, squares, facts.scale, to);
    }
}

#endif
