/* Pieces of eight values that start on 16 bytes. For C and for kernels.
 *
 * Fetching is apart from widening, so that a kernel has all its loads in flight before it uses one.
 */
#ifndef TLF_LAYER_PIECE_H
#define TLF_LAYER_PIECE_H

#include "core/formats.h"

#include <math.h>
#include <stdbool.h>

#ifdef __CUDACC__
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/number.cuh"
#define TLF_STEP static DEVICE
typedef uint4 tlf_piece;
#else
#define TLF_STEP static inline
typedef struct tlf_piece {
    uint16_t halves[8];
} tlf_piece;
#endif

/* Of weights or angles, which may be fp32. Only then is `high` in use. */
typedef struct tlf_wide_piece {
    tlf_piece low, high;
} tlf_wide_piece;

/* From 16-bit element `index` on. If it is not wanted, it is zeros and nothing is read. */
TLF_STEP tlf_piece tlf_fetch(bool wanted, const void *data, int64_t index) {
#ifdef __CUDACC__
    return load_global128_if(wanted, (const uint16_t *)data + index);
#else
    tlf_piece piece = {{0}};
    if (wanted)
        memcpy(&piece, (const uint16_t *)data + index, sizeof piece);
    return piece;
#endif
}

TLF_STEP tlf_wide_piece tlf_fetch_wide(bool wanted, const void *data, int32_t dtype,
                                       int64_t index) {
    bool wide = dtype == TLF_F32;
    tlf_wide_piece piece = {tlf_fetch(wanted, data, wide ? 2 * index : index),
                            tlf_fetch(wanted && wide, data, 2 * index + 8)};
    return piece;
}

TLF_STEP void tlf_put(tlf_piece piece, void *data, int64_t index) {
#ifdef __CUDACC__
    store_global128_if(true, (uint16_t *)data + index, piece);
#else
    memcpy((uint16_t *)data + index, &piece, sizeof piece);
#endif
}

TLF_STEP void tlf_unpack(tlf_piece piece, int32_t dtype, float *x) {
#ifdef __CUDACC__
    tlf_unpack_eight(piece, dtype, x);
#else
    for (int i = 0; i < 8; i++)
        x[i] = TLF_BY_16_BIT_TYPE(dtype, tlf_f16_to_f32(piece.halves[i]),
                                  tlf_bf16_to_f32(piece.halves[i]));
#endif
}

TLF_STEP void tlf_unpack_wide(tlf_wide_piece piece, int32_t dtype, float *x) {
    if (dtype == TLF_F32)
        memcpy(x, &piece, sizeof piece);
    else
        tlf_unpack(piece.low, dtype, x);
}

TLF_STEP tlf_piece tlf_pack(int32_t dtype, const float *x) {
#ifdef __CUDACC__
    return tlf_pack_eight(dtype, x);
#else
    tlf_piece piece;
    for (int i = 0; i < 8; i++)
        piece.halves[i] = TLF_BY_16_BIT_TYPE(dtype, tlf_f32_to_f16(x[i]), tlf_f32_to_bf16(x[i]));
    return piece;
#endif
}

TLF_STEP void tlf_put_e4m3(const float *x, void *data, int64_t index) {
    uint8_t *to = (uint8_t *)data + index;
#ifdef __CUDACC__
    *(uint2 *)to = {e4m3::pack(x[0], x[1], x[2], x[3]), e4m3::pack(x[4], x[5], x[6], x[7])};
#else
    for (int i = 0; i < 8; i++)
        to[i] = tlf_f32_to_e4m3(x[i]);
#endif
}

/* ---------------------------------------------------------------------------- The RMS norm */

typedef struct tlf_rms {
    const void *weight;
    int32_t dtype;
    float eps;
    float weight_offset;
    float inverse_width;
} tlf_rms;

TLF_STEP float tlf_squares(tlf_piece piece, int32_t dtype) {
    float x[8], sum = 0;
    tlf_unpack(piece, dtype, x);
    for (int i = 0; i < 8; i++)
        sum += x[i] * x[i];
    return sum;
}

TLF_STEP float tlf_rms_factor(const tlf_rms *rms, float squares) {
#ifdef __CUDACC__
    return rsqrtf(squares * rms->inverse_width + rms->eps);
#else
    return 1 / sqrtf(squares * rms->inverse_width + rms->eps);
#endif
}

TLF_STEP void tlf_rms_apply(const tlf_rms *rms, float factor, tlf_wide_piece weights, float *x) {
    float w[8];
    tlf_unpack_wide(weights, rms->dtype, w);
    for (int i = 0; i < 8; i++)
        x[i] = x[i] * factor * (w[i] + rms->weight_offset);
}

#endif
