// What a warp of the kernel for light tiles loads: the tile's queries, and its own keys and values.
#pragma once

#include "attention/keys.cuh"
#include "attention/sm90/light.h"
#include "attention/softmax.cuh"
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/shared.cuh"

// Whether any of the tile's rows from 8h on exists.
DEVICE bool has_half(const Params &p, const Tile &t, int h) {
    return h == 0 || t.queries * p.pack.value > 8;
}

// A operands in fp16. Of slice i, lane q of a quad holds dims 16i + 4q to 16i + 4q + 3, which are
// those that ldmatrix gives it of a key's bytes.
template <int DIM>
struct Queries {
    uint32_t slices[DIM / 16][4] = {};
    float factors[2] = {1, 1}; // that undo each row's scaling

    DEVICE void load(const Params &p, const Tile &t) {
        int bytes = p.q_dtype == TLF_E4M3 ? 1 : 2;
#pragma unroll
        for (int h = 0; h < 2 && has_half(p, t, h); h++) {
            RowPlace place(p, t, lane_index() / 4 + 8 * h);
            const char *from = (const char *)p.q.data +
                               (place.offset(t, p.q.strides) + lane_index() % 4 * 4) * bytes;
            int dim = place.exists ? p.dim : 0;
#pragma unroll
            for (int i = 0; i < DIM / 16; i++, from += 16 * bytes) {
                slices[i][h] = load_global32_if(16 * i < dim, from);
                slices[i][h + 2] = load_global32_if(16 * i < dim && bytes == 2, from + 4);
            }
        }
    }

    DEVICE void convert(const Params &p, const Tile &t) {
#pragma unroll
        for (int h = 0; h < 2; h++)
            if (p.q_dtype == TLF_BF16 && has_half(p, t, h))
                narrow(h);
        if (p.q_dtype == TLF_E4M3) {
#pragma unroll
            for (int i = 0; i < DIM / 8; i++) {
                uint32_t *pairs = slices[i / 2] + i % 2;
                uint2 wide = widen_four<f16>(pairs[0]);
                pairs[0] = wide.x, pairs[2] = wide.y;
            }
        }
    }

  private:
    // A power of two brings the row's largest element to 2^14. Those within 2^-31 of it stay exact.
    DEVICE void narrow(int h) {
        auto low = [](uint32_t pair) { return bf16::widen(pair); };
        auto high = [](uint32_t pair) { return bf16::widen(pair >> 16); };
        float largest = 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
            uint32_t pair = slices[i / 2][h + i % 2 * 2];
            largest = fmaxf(largest, fmaxf(fabsf(low(pair)), fabsf(high(pair))));
        }
        int exponent = tlf_clamp32((__float_as_int(quad_max(largest)) >> 23) - 127 - 14, -126, 126);
        float factor = __int_as_float((127 - exponent) << 23);
        factors[h] = __int_as_float((127 + exponent) << 23);
#pragma unroll
        for (int i = 0; i < DIM / 8; i++) {
            uint32_t &pair = slices[i / 2][h + i % 2 * 2];
            pair = f16::pack(low(pair) * factor, high(pair) * factor);
        }
    }
};

// Copies a warp's KEYS keys of each block to a stage, and then their values. Its step i is the
// tile's i-th block from the last. Rows before the window or past the sequence, and columns past
// the dim, become zeros.
//
// A segment is a run of those keys that no page ends within. A lookup would wait behind all the
// copies in flight, so a table holds the places of many steps' segments, in units of 16 bytes.
template <int DIM, int KEYS, int WARPS>
class WarpLoader {
    using Source = Keys<KEYS * WARPS, true>;
    static constexpr int PIECES = DIM / 16, PASS_ROWS = 32 / PIECES, PLACES = TLF_LIGHT_PLACES;
    static constexpr uint32_t NOWHERE = ~0u;

    const Params &p;
    const Tile &t;
    const uint32_t table;
    const int last_key; // the first of step 0
    const int segment_bits = __ffs(p.batch.page_size | KEYS) - 1;
    const Keep keep = warp_uniform(t.streams) ? Keep::BRIEFLY : Keep::NORMAL;

    DEVICE uint32_t offset_of(const tlf_row_source &x, typename Source::Place at) const {
        return (uint32_t)(x.strides.batch >> 4) * at.outer +
               (uint32_t)(x.strides.row >> 4) * at.row +
               (uint32_t)(x.strides.head >> 4) * tlf_quotient(t.head, p.group);
    }

    DEVICE void look_up(int first_step) const {
        typename Source::Place places[PLACES / 32];
        auto key_at = [&](int i) {
            unsigned row = (32 * i + lane_index()) << segment_bits;
            return max(key_of(first_step + row / KEYS), 0) + row % KEYS;
        };
        if (Source::paged(p) && t.keys) {
            // With no branch between them the reads overlap. Unseen keys take a seen one's page.
#pragma unroll
            for (int i = 0; i < PLACES / 32; i++) {
                int key = key_at(i), seen = min(max(key, t.first_key), t.keys - 1);
                places[i] = {tlf_page_of(&p.batch, t.sequence, tlf_quotient(seen, p.page_size)),
                             tlf_take_digit(&key, p.page_size)};
            }
        } else {
#pragma unroll
            for (int i = 0; i < PLACES / 32; i++)
                places[i] = Source::in_rows(p, t, key_at(i));
        }
#pragma unroll
        for (int i = 0; i < PLACES / 32; i++)
            store_shared64(table + 8 * (32 * i + lane_index()),
                           {places[i].outer < 0 ? NOWHERE : offset_of(p.k, places[i]),
                            offset_of(p.v, places[i])});
        __syncwarp();
    }

  public:
    static constexpr int K_BYTES = KEYS * DIM;

    DEVICE WarpLoader(const Params &params, const Tile &tile, int warp, uint32_t table_address)
        : p(params), t(tile), table(table_address),
          last_key(((t.first + t.blocks - 1) * WARPS + warp) * KEYS) {}

    DEVICE int key_of(int step) const {
        return last_key - step * KEYS * WARPS;
    }

    // Like pieces of eight rows share no bank.
    static DEVICE uint32_t piece_at(int row, int piece) {
        return row * DIM + (piece ^ (DIM == 64 ? row / 2 % 4 : row % 8)) * 16;
    }

    // One group of copies, which is empty past the last step. The warp has just synchronised.
    DEVICE void load(int step, uint32_t stage) const {
        if (step < t.blocks) {
            unsigned entry = (unsigned)step * KEYS >> segment_bits & PLACES - 1;
            if (entry == 0)
                look_up(step);
            int piece = lane_index() % PIECES;
            unsigned seen = max(t.keys - t.first_key, 0), first = key_of(step) - t.first_key;
            uint2 places[KEYS / PASS_ROWS];
#pragma unroll
            for (int pass = 0; pass < KEYS / PASS_ROWS; pass++) {
                int row = pass * PASS_ROWS + lane_index() / PIECES;
                places[pass] = load_shared64(table + 8 * (entry + (row >> segment_bits)));
            }
#pragma unroll
            for (int pass = 0; pass < KEYS / PASS_ROWS; pass++) {
                int row = pass * PASS_ROWS + lane_index() / PIECES;
                uint32_t within = row & (1 << segment_bits) - 1, to = stage + piece_at(row, piece);
                bool exists = (places[pass].x != NOWHERE) & (first + row < seen);
                auto from = [&](const tlf_row_source &x, uint32_t place) {
                    return (const uint4 *)x.data +
                           (place + within * (uint32_t)(x.strides.row >> 4) + piece);
                };
                copy_async(to, from(p.k, places[pass].x), exists && 16 * piece < p.dim, keep);
                copy_async(to + K_BYTES, from(p.v, places[pass].y), exists && 16 * piece < p.v_dim,
                           keep);
            }
        }
        async_commit();
    }
};
