/* tlf_add_rms_norm's parameters, and its steps on one piece of a row. For C and for kernels. */
#ifndef TLF_LAYER_NORM_H
#define TLF_LAYER_NORM_H

#include "layer/piece.h"
#include "quant/rows.h"

#include <assert.h>

/* A thread block holds a whole row in its registers. */
enum { TLF_NORM_MAX_WIDTH = 8 * TLF_ROW_PIECES * TLF_ROW_THREADS };

typedef struct tlf_rows {
    void *data; /* NULL if they are absent */
    int64_t stride;
} tlf_rows;

typedef struct tlf_norm_params {
    tlf_rows x, residual, sum, out;
    tlf_rows scales; /* present if out is e4m3 */
    tlf_rms rms;
    int32_t dtype;
    int32_t pieces; /* in a row */
} tlf_norm_params;

static_assert(sizeof(tlf_norm_params) == 112, "C and CUDA must agree on the layout");

TLF_STEP int64_t tlf_piece_index(tlf_rows rows, int64_t row, int piece) {
    return row * rows.stride + 8 * (int64_t)piece;
}

/* Zeros past the row's end, and for absent rows. */
TLF_STEP tlf_piece tlf_norm_fetch(const tlf_norm_params *p, tlf_rows rows, int64_t row, int piece) {
    return tlf_fetch(rows.data && piece < p->pieces, rows.data, tlf_piece_index(rows, row, piece));
}

TLF_STEP tlf_wide_piece tlf_norm_weights(const tlf_norm_params *p, int piece) {
    return tlf_fetch_wide(piece < p->pieces, p->rms.weight, p->rms.dtype, 8 * (int64_t)piece);
}

/* Returns the rounded sum, and stores it if that is asked for. */
TLF_STEP tlf_piece tlf_norm_add(const tlf_norm_params *p, int64_t row, int piece, tlf_piece x,
                                tlf_piece residual) {
    if (p->residual.data) {
        float a[8], b[8];
        tlf_unpack(x, p->dtype, a);
        tlf_unpack(residual, p->dtype, b);
        for (int i = 0; i < 8; i++)
            a[i] += b[i];
        x = tlf_pack(p->dtype, a);
    }
    if (p->sum.data)
        tlf_put(x, p->sum.data, tlf_piece_index(p->sum, row, piece));
    return x;
}

/* Returns the rounded result, and stores it unless it has yet to become e4m3. */
TLF_STEP tlf_piece tlf_norm_finish(const tlf_norm_params *p, int64_t row, int piece, tlf_piece sum,
                                   float factor, tlf_wide_piece weights) {
    float x[8];
    tlf_unpack(sum, p->dtype, x);
    tlf_rms_apply(&p->rms, factor, weights, x);
    tlf_piece result = tlf_pack(p->dtype, x);
    if (!p->scales.data)
        tlf_put(result, p->out.data, tlf_piece_index(p->out, row, piece));
    return result;
}

#endif
