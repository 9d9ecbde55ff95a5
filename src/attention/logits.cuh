// From q . k to masked logits, on a thread's accumulator fragment: s[4j + 2h + c] belongs to tile
// row `row + 8h` and to key `key + 8j + c`.
#pragma once

#include "attention/schedule.cuh"
#include "cuda/ptx/number.cuh"

// The hardware's tanh has 11 good bits, which a softcap of 50 would turn into 2% of a weight.
DEVICE float precise_tanh(float x) {
    float square = x * x;
    float series = fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x);
    float closed = fmaf(-2, fast_reciprocal(fast_exp2(x * (2 * LOG2_E)) + 1), 1);
    return square < 0.01f ? series : closed;
}

// Logits are transformed a few at a time, each few behind a branch of its own. Given them all at
// once, ptxas overlaps so many that it runs out of registers.
constexpr int FEW = 8;

template <int COUNT>
DEVICE void scale_and_cap(const Params &p, float (&s)[COUNT]) {
    float softcap = p.softcap;
#pragma unroll
    for (int first = 0; first < COUNT; first += FEW) {
#pragma unroll
        for (int i = first; i < first + FEW; i++)
            s[i] *= p.scale;
        asm volatile("" : "+f"(softcap));
        if (softcap > 0) {
#pragma unroll
            for (int i = first; i < first + FEW; i++)
                s[i] = softcap * precise_tanh(s[i]);
        }
    }
}

// Rows and keys past the sequence read the nearest entry inside it, and are discarded later.
template <class T, int COUNT>
DEVICE void apply_mask(const Params &p, const Tile &t, int row, int key, float (&s)[COUNT]) {
    if (t.keys == 0)
        return;
    int64_t rows[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int query = row + 8 * h;
        int head = t.head + tlf_take_digit(&query, p.pack);
        rows[h] = t.sequence * p.mask_strides[0] + head * p.mask_strides[1] +
                  (t.query + min(query, t.queries - 1)) * p.mask_strides[2];
    }
#pragma unroll
    for (int first = 0; first < COUNT; first += FEW) {
        asm volatile("" : "+r"(key));
        auto mask_few = [&](auto *entries, auto combine) {
#pragma unroll
            for (int i = first; i < first + FEW; i++) {
                unsigned column = min(key + i / 4 * 8 + i % 2, t.keys - 1);
                s[i] = combine(s[i], entries[rows[i / 2 % 2] + column * p.mask_strides[3]]);
            }
        };
        if (p.mask_dtype == TLF_BOOL)
            mask_few((const uint8_t *)p.mask, [](float x, bool on) { return on ? x : -INFINITE; });
        else if (p.mask_dtype == TLF_F32)
            mask_few((const float *)p.mask, [](float x, float bias) { return x + bias; });
        else
            mask_few((const uint16_t *)p.mask, [](float x, uint16_t b) { return x + T::widen(b); });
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

// All of the above, for the block of keys from `block` on. `tile()` is called only where the tile
// is needed, and `hides` says whether any key may be out of a row's range.
template <class T, bool GENERAL, class GetTile, int COUNT>
DEVICE void finish_logits(const Params &p, GetTile tile, int row, int block, bool hides,
                          float (&s)[COUNT]) {
    int key = block + lane_index() % 4 * 2;
    if (GENERAL && p.transform) {
        scale_and_cap(p, s);
        if (p.mask)
            apply_mask<T>(p, tile(), row, key, s);
    }
    if (hides)
        hide_out_of_range<GENERAL>(p, tile(), row, key, s);
}
