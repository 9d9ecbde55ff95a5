// Rounding a row of 16-bit values to e4m3 under one scale, as tilefish.h describes for TLF_FP8.
#pragma once

#include "core/formats.h"
#include "cuda/ptx/number.cuh"
#include "quant/rows.h"

// Of a block of whole warps. `maxima` is shared memory, with a word for each.
DEVICE uint32_t block_max(uint32_t value, uint32_t *maxima) {
    value = __reduce_max_sync(ALL_LANES, value);
    if (blockDim.x == 32)
        return value;
    __syncthreads();
    if (lane_index() == 0)
        maxima[threadIdx.x / 32] = value;
    __syncthreads();
    return __reduce_max_sync(ALL_LANES, lane_index() < blockDim.x / 32 ? maxima[lane_index()] : 0);
}

// Eight 16-bit values at any alignment.
DEVICE uint4 load_eight(const uint16_t *at) {
    if ((uintptr_t)at % 16 == 0)
        return *(const uint4 *)at;
    auto pair = [&](int i) { return at[i] | (uint32_t)at[i + 1] << 16; };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// Puts each 128 bytes of a row in the order that the FP8 GEMM decodes its weights in: k = 32q + 16b
// + 8h + 2s + e goes to position 64b + 16s + 4q + 2e + h. A whole warp brings consecutive pieces of
// eight, from a multiple of 16. Each thread leaves with other bytes, and the piece that they make.
DEVICE int interleave_step(int piece, uint2 &bytes) {
    bool h = piece & 1, q = piece & 4;
    uint32_t other = __shfl_xor_sync(ALL_LANES, h ? bytes.x : bytes.y, 1);
    uint32_t low = h ? other : bytes.x, high = h ? bytes.y : other;
    uint32_t even = __byte_perm(low, high, 0x5140), odd = __byte_perm(low, high, 0x7362);
    other = __shfl_xor_sync(ALL_LANES, q ? even : odd, 4);
    bytes = q ? uint2{other, odd} : uint2{even, other};
    return (piece & -16) + (piece & 3) * 4 + q * 2 + (piece >> 3 & 1);
}

// Keeps a pair of largest magnitudes, as 16-bit patterns.
DEVICE void measure_eight(uint4 v, uint32_t &largest) {
    for (uint32_t pair : {v.x, v.y, v.z, v.w})
        largest = __vmaxu2(largest, pair & 0x7fff7fff);
}

// The scale of the row that the whole block has measured.
DEVICE float measured_scale(int dtype, uint32_t largest, uint32_t *maxima) {
    uint16_t bits = block_max(max(largest >> 16, largest & 0xffff), maxima);
    return tlf_row_scale(TLF_BY_16_BIT_TYPE(dtype, f16::widen(bits), bf16::widen(bits)));
}

DEVICE uint2 round_eight(uint4 v, int dtype, float inverse_scale) {
    float x[8];
    tlf_unpack_eight(v, dtype, x);
#pragma unroll
    for (float &value : x)
        value *= inverse_scale;
    return {e4m3::pack(x[0], x[1], x[2], x[3]), e4m3::pack(x[4], x[5], x[6], x[7])};
}

// The whole block takes one row. load(i) gives values 8i to 8i + 7, and store(i, bytes) takes the
// result, interleaved and padded with zeros to whole steps. What a thread cannot hold it loads
// twice. Returns the row's scale.
template <class Load, class Store>
DEVICE float round_row(int dtype, int pieces, uint32_t *maxima, Load load, Store store) {
    uint4 held[TLF_ROW_PIECES] = {};
    uint32_t largest = 0;
    int rest = threadIdx.x + TLF_ROW_PIECES * blockDim.x;
#pragma unroll
    for (int i = 0; i < TLF_ROW_PIECES; i++)
        if (int piece = threadIdx.x + i * blockDim.x; piece < pieces)
            held[i] = load(piece);
    for (int piece = rest; piece < pieces; piece += blockDim.x)
        measure_eight(load(piece), largest);
#pragma unroll
    for (uint4 v : held)
        measure_eight(v, largest);

    float scale = measured_scale(dtype, largest, maxima), inverse = 1 / scale;
    auto round = [&](int piece, uint4 v) {
        uint2 bytes = round_eight(v, dtype, inverse);
        int to = interleave_step(piece, bytes);
        if ((piece & -16) < pieces)
            store(to, bytes);
    };
#pragma unroll
    for (int i = 0; i < TLF_ROW_PIECES; i++)
        if (int piece = threadIdx.x + i * blockDim.x; (piece & -32) < pieces)
            round(piece, held[i]);
    for (int piece = rest; (piece & -32) < pieces; piece += blockDim.x)
        round(piece, piece < pieces ? load(piece) : uint4{});
    return scale;
}
