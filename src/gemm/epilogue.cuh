// From a thread's sums to results: scales, bias and activation, in place. And the plain stores.
//
// sums[4j + 2h + c] belongs to token 8j + 2q + c, and to the thread's weight row h. Tokens are
// finished in chunks of 16, and a set of chunks is a bit mask.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/number.cuh"
#include "gemm/schedule.cuh"

constexpr int CHUNK_SUMS = CHUNK / 2;

DEVICE float load_entry(const tlf_gemm_vector &v, int l, int index) {
    return load_float(v.data, v.dtype, l * v.batch_stride + index * v.stride);
}

// A weight row's result is sum * scale + bias. Both are 0 past the last group.
struct RowTerms {
    float scale = 0, bias = 0;
};

template <class Format>
DEVICE RowTerms terms_of(const Params &p, const Tile &t, int half, int row) {
    int n = first_row(p, t, half) + row;
    if (t.l == p.batch || n >= p.n)
        return {};
    const tlf_packed &m = p.halves[half];
    return {Format::DECODED_TO_TRUE * tlf_global_scale(&p.a_nvfp4, t.l) *
                tlf_global_scale(&m, t.l) * Format::row_scale(m, t.l, n),
            p.biases[half].data ? load_entry(p.biases[half], t.l, n) : 0};
}

DEVICE float token_scale(const Params &p, const Tile &t, int token) {
    bool exists = t.l < p.batch && token < t.tokens;
    return exists ? ((const float *)p.a_scale
                         .data)[t.l * p.a_scale.batch_stride + (t.token + token) * p.a_scale.stride]
                  : 0;
}

DEVICE float activate(const tlf_gemm_gate &gate, float x) {
    x = clamp(x, gate.floor, gate.limit);
    float sigmoid = fast_reciprocal(1 + fast_exp2(x * fmaf(gate.cubic * x, x, gate.linear)));
    return x * (gate.squares ? x : sigmoid);
}

// Calls work(chunk, its sums) for at least the chunks up to the set's last. The code runs once per
// tile from a cold instruction cache, so it has few branches.
template <int COUNT, class Work>
DEVICE void for_chunks(uint32_t chunks, float (&sums)[COUNT], Work work) {
#pragma unroll
    for (int chunk = 0; chunk < COUNT / CHUNK_SUMS; chunk++) {
        if ((chunk == 1 || chunk % 2 == 0) && !(chunks >> chunk))
            return;
        work(chunk, sums + chunk * CHUNK_SUMS);
    }
}

// scales_at(token) gives the scales of two tokens. A gated result takes the place of row 0.
template <int COUNT, class ScalesAt>
DEVICE void finish_sums(const Params &p, uint32_t chunks, const RowTerms (&terms)[2],
                        ScalesAt scales_at, float (&sums)[COUNT]) {
    if (p.a_scale.data)
        for_chunks(chunks, sums, [&](int chunk, float *s) {
#pragma unroll
            for (int j = 0; j < 2; j++, s += 4) {
                float2 scales = scales_at(chunk * CHUNK + 8 * j + lane_index() % 4 * 2);
                s[0] *= scales.x, s[1] *= scales.y, s[2] *= scales.x, s[3] *= scales.y;
            }
        });
    for_chunks(chunks, sums, [&](int, float *s) {
#pragma unroll
        for (int i = 0; i < CHUNK_SUMS; i++)
            s[i] = fmaf(s[i], terms[i / 2 % 2].scale, terms[i / 2 % 2].bias);
    });
    if (p.gated)
        for_chunks(chunks, sums, [&](int, float *s) {
#pragma unroll
            for (int i : {0, 1, 4, 5})
                s[i] = activate(p.gate, s[i]) *
                       (clamp(s[i + 2], -p.gate.limit, p.gate.limit) + p.gate.offset);
        });
    else if (p.activated)
        for_chunks(chunks, sums, [&](int, float *s) {
#pragma unroll
            for (int i = 0; i < CHUNK_SUMS; i++)
                s[i] = activate(p.gate, s[i]);
        });
}

// A lane stores the eight columns that its warp has for one token and half.
template <int COUNT>
DEVICE void store_pieces(const Params &p, const Tile &t, uint32_t chunks, int row,
                         float (&sums)[COUNT]) {
    int half = lane_index() % 2, token = lane_index() / 4 + lane_index() / 2 % 2 * 8;
    int column = first_row(p, t, half) + row,
        tokens = column < p.n && !(half && p.gated) ? t.tokens : 0;
    uint16_t *to = (uint16_t *)p.out + t.l * p.out_batch_stride +
                   (t.token + token) * p.out_row_stride + column;
    for_chunks(chunks, sums, [&](int chunk, float *s) {
        auto pair = [&](int i) { return pack_as(p.out_dtype, s[i], s[i + 1]); };
        store_global128_if(chunk * CHUNK + token < tokens, to + chunk * CHUNK * p.out_row_stride,
                           gather_columns({pair(0), pair(2), pair(4), pair(6)}));
    });
}

// Element by element: for few tokens, for fp32, and for rows that are not aligned. The thread's
// rows are columns `column` and `column + apart` of out.
template <int COUNT>
DEVICE void store_elements(const Params &p, const Tile &t, uint32_t chunks, int column, int apart,
                           const float (&sums)[COUNT]) {
#pragma unroll 1
    for (; chunks; chunks &= chunks - 1) {
        int chunk = __ffs(chunks) - 1, token = chunk * CHUNK + lane_index() % 4 * 2;
        float values[CHUNK_SUMS];
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (i % CHUNK_SUMS == 0 && i > chunk * CHUNK_SUMS)
                break;
            values[i % CHUNK_SUMS] = sums[i];
        }
        int64_t origin = t.l * p.out_batch_stride + (t.token + token) * p.out_row_stride + column;
        int tokens = t.tokens - token;
        bool wanted[] = {column < p.n, column + apart < p.n && !p.gated};
        auto store = [&](auto *out, auto convert) {
#pragma unroll
            for (int i : {0, 1, 4, 5}) {
                int down = i / 4 * 8 + i % 2;
                auto *row = out + origin + down * p.out_row_stride;
#pragma unroll
                for (int h = 0; h < 2; h++)
                    store_if(down < tokens && wanted[h], row + h * apart,
                             convert(values[i + 2 * h]));
            }
        };
        if (p.out_dtype == TLF_BF16)
            store((uint16_t *)p.out, [](float x) { return (uint16_t)bf16::pack(x, 0); });
        else if (p.out_dtype == TLF_F16)
            store((uint16_t *)p.out, [](float x) { return (uint16_t)f16::pack(x, 0); });
        else
            store((float *)p.out, [](float x) { return x; });
    }
}
