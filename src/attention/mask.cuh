// Applying a mask to a thread's logits: s[4j + 2h + c] belongs to tile row `row + 8h`, and to the
// block's key 8j + 2q + c, where q is the lane's place in its quad.
#pragma once

#include "attention/tile.cuh"
#include "cuda/fragment.cuh"
#include "cuda/ptx/number.cuh"

// Logits are transformed a few at a time, each few behind a branch of its own. Given them all at
// once, ptxas overlaps so many that it runs out of registers.
constexpr int FEW = 8;

// A bit for each byte that is not 0.
DEVICE uint32_t bits_of(uint4 bytes) {
    auto four = [](uint32_t w) {
        return ((((w & 0x7f7f7f7f) + 0x7f7f7f7f) | w) & 0x80808080) * 0x00204081 >> 28;
    };
    return four(bytes.x) | four(bytes.y) << 4 | four(bytes.z) << 8 | four(bytes.w) << 12;
}

// The wide ways take the two rows' first entries of the block. A quad reads a row in pieces of 16
// bytes, of which lane q takes q, q + 4 and so on.
template <int PIECES>
DEVICE uint4 load_piece(const void *row, int turn) {
    return __ldg((const uint4 *)row + min(4 * turn + lane_index() % 4, PIECES - 1));
}

template <int COUNT>
DEVICE void hide_wide(const uint8_t *upper, const uint8_t *lower, float (&s)[COUNT]) {
    constexpr int PIECES = COUNT / 8;
    static_assert(PIECES <= 8, "a lane's bits fill one word");
    uint32_t own[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        own[h] = bits_of(load_piece<PIECES>(h ? lower : upper, 0));
        if (PIECES > 4)
            own[h] |= bits_of(load_piece<PIECES>(h ? lower : upper, 1)) << 16;
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        int piece = i / 8;
        uint32_t bits =
            __shfl_sync(ALL_LANES, own[i / 2 % 2], piece % 4, 4) >> lane_index() % 4 * 2;
        s[i] = bits >> (piece / 4 * 16 + i / 4 % 2 * 8 + i % 2) & 1 ? s[i] : -INFINITE;
    }
}

template <class T, int COUNT>
DEVICE void add_wide(const uint16_t *row, int h, float (&s)[COUNT]) {
    constexpr int PIECES = COUNT / 4, TURNS = (PIECES + 3) / 4;
    uint4 pieces[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++)
        pieces[turn] = load_piece<PIECES>(row, turn);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
        uint4 own = gather_rows(pieces[turn]);
        uint32_t pairs[] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (4 * turn + i / 2 < PIECES)
                s[16 * turn + i / 2 * 4 + 2 * h + i % 2] += T::widen(pairs[i / 2] >> i % 2 * 16);
    }
}

// In fp32, the quad's pairs already fill a sector.
template <int COUNT>
DEVICE void add_wide(const float *row, int h, int first, int end, float (&s)[COUNT]) {
#pragma unroll
    for (int j = first; j < end; j++) {
        float2 pair = __ldg((const float2 *)row + 4 * j + lane_index() % 4);
        s[4 * j + 2 * h] += pair.x;
        s[4 * j + 2 * h + 1] += pair.y;
    }
}

template <class T, int COUNT>
DEVICE void mask_wide(const Params &p, const int64_t (&rows)[2], float (&s)[COUNT]) {
    int dtype = p.mask_dtype;
    if (dtype == TLF_BOOL)
        return hide_wide((const uint8_t *)p.mask + rows[0], (const uint8_t *)p.mask + rows[1], s);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        constexpr int HALF = COUNT / 8;
        asm volatile("" : "+r"(dtype));
        if (dtype == TLF_F32)
            add_wide((const float *)p.mask + rows[i / 2], i / 2, i % 2 * HALF, (i % 2 + 1) * HALF,
                     s);
        else if (i % 2 == 0)
            add_wide<T>((const uint16_t *)p.mask + rows[i / 2], i / 2, s);
    }
}

// For any strides. Keys past the sequence read the nearest entry inside it.
template <class T, int COUNT>
DEVICE void mask_entries(const Params &p, const int64_t (&rows)[2], int last, float (&s)[COUNT]) {
    int key = lane_index() % 4 * 2;
#pragma unroll
    for (int first = 0; first < COUNT; first += FEW) {
        asm volatile("" : "+r"(key));
        auto mask_few = [&](auto *entries, auto combine) {
#pragma unroll
            for (int i = first; i < first + FEW; i++) {
                unsigned column = min(key + i / 4 * 8 + i % 2, last);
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

// Rows past the sequence read the nearest one inside it. They, and keys past it, are dropped later.
template <class T, int COUNT>
DEVICE void apply_mask(const Params &p, const Tile &t, int row, int first_key, float (&s)[COUNT]) {
    if (t.keys == 0)
        return;
    int64_t rows[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        RowPlace place(p, t, row + 8 * h);
        rows[h] = t.sequence * p.mask_strides[0] + place.head * p.mask_strides[1] +
                  (t.query + min(place.query, t.queries - 1)) * p.mask_strides[2] +
                  first_key * p.mask_strides[3];
    }
    if (p.mask_aligned && first_key + 2 * COUNT <= p.batch.max_keys)
        mask_wide<T>(p, rows, s);
    else
        mask_entries<T>(p, rows, t.keys - 1 - first_key, s);
}
