// From q . k to masked logits, on a thread's accumulator fragment: s[4j + 2h + c] belongs to tile
// row `row + 8h` and to key `key + 8j + c`.
#pragma once

#include "attention/keys.cuh"
#include "attention/mask.cuh"
#include "attention/scales.cuh"

// The hardware's tanh has 11 good bits, which a softcap of 50 would turn into 2% of a weight.
DEVICE float precise_tanh(float x) {
    float square = x * x;
    float series = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
    float closed = fmaf(-2, fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1), 1);
    return square < 0.01f ? series : closed;
}

template <int COUNT>
DEVICE void scale_and_cap(const Params &p, float scale, float (&s)[COUNT]) {
    float softcap = p.softcap;
#pragma unroll
    for (int first = 0; first < COUNT; first += FEW) {
#pragma unroll
        for (int i = first; i < first + FEW; i++)
            s[i] *= scale;
        asm volatile("" : "+f"(softcap));
        if (softcap > 0) {
#pragma unroll
            for (int i = first; i < first + FEW; i++)
                s[i] = softcap * precise_tanh(s[i]);
        }
    }
}

// Applies the sequence's length, causality and the window. It selects, so a NaN there is dropped.
template <bool HAS_LEFT, int COUNT>
DEVICE void hide_out_of_range(const Params &p, const Tile &t, int row, int key, float (&s)[COUNT]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int position = t.position + tlf_quotient(row + 8 * h, p.pack);
        int first = tlf_first_key(&p.batch, position) - key;
        int end = max(tlf_end_key(&p.batch, position, t.keys), 0) - key;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            float &logit = s[i / 2 * 4 + 2 * h + i % 2];
            int column = i / 2 * 8 + i % 2;
            logit = column >= end || (HAS_LEFT && column < first) ? -INFINITE : logit;
        }
    }
}

// All of the above and the mask, for a block as Keys::block() names it. `tile()` is called only
// where the tile is needed. Every row sees the keys from `clear_first` up to `clear_end`.
template <class T, bool GENERAL, bool BY_TILE, class GetTile, int COUNT>
DEVICE void finish_logits(const Params &p, const Scales<BY_TILE> &scales, GetTile tile, int row,
                          int block, int clear_first, int clear_end, float (&s)[COUNT]) {
    int first = Keys<2 * COUNT, GENERAL>::first_of(block);
    if (GENERAL && scales.transform(p))
        scale_and_cap(p, scales.scale(p), s);
    if (GENERAL && block & MASKED)
        apply_mask<T>(p, tile(), row, first, s);
    if (first + 2 * COUNT > clear_end || (GENERAL && first < clear_first))
        hide_out_of_range<GENERAL>(p, tile(), row, first + lane_index() % 4 * 2, s);
}
