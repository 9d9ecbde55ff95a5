// Copying the portable kernel's tiles to shared memory, with every thread's help.
//
// A tile is stored as strips of 64 columns. A strip's rows have 128 bytes, and piece c of row r
// lies at piece c ^ r % 8, so that no copy and no ldmatrix meets a bank conflict. Eight threads
// take one row of every strip. Rows and columns that do not exist become zeros. Eight values in
// e4m3 land in the first half of their piece, where the same thread later widens them.
#pragma once

#include <type_traits>

#include "attention/epilogue.cuh"
#include "attention/keys.cuh"
#include "cuda/ptx/async.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/swizzle.cuh"

// A plain kernel is given only dims that end in the second half of its tile.
template <int DIM, int THREADS, bool GENERAL>
struct RowCopier {
    static constexpr int PASS_ROWS = THREADS / 8;

    static DEVICE int row() { return threadIdx.x / 8; }
    static DEVICE int column() { return threadIdx.x % 8 * 8; }

    static DEVICE uint32_t place(uint32_t tile, int pass) {
        return tile + swizzled_piece(row(), threadIdx.x % 8) + pass * PASS_ROWS * 128;
    }

    // Copies this thread's part of row `row() + pass * PASS_ROWS`. `from` includes column().
    template <int ROWS, class Element>
    static DEVICE void copy(int dim, uint32_t tile, int pass, const Element *from, bool exists) {
        uint32_t to = place(tile, pass);
#pragma unroll
        for (int strip = 0; strip < DIM / 64; strip++) {
            bool inside = (!GENERAL && strip < DIM / 128) || column() < dim - 64 * strip;
            sizeof(Element) == 1
                ? copy_async8(to + strip * ROWS * 128, from + 64 * strip, exists && inside)
                : copy_async(to + strip * ROWS * 128, from + 64 * strip, exists && inside);
        }
    }
};

template <int DIM, int ROWS, int THREADS, bool GENERAL>
DEVICE void load_queries(const Params &p, const Tile &t, uint32_t to) {
    using Copier = RowCopier<DIM, THREADS, GENERAL>;
#pragma unroll 2
    for (int pass = 0; pass < ROWS / Copier::PASS_ROWS; pass++) {
        RowPlace place(p, t, Copier::row() + pass * Copier::PASS_ROWS);
        Copier::template copy<ROWS>(p.dim, to, pass,
                                    p.q.data + place.offset(t, p.q.strides) + Copier::column(),
                                    place.exists);
    }
    async_commit();
}

// Walks a tile's blocks of K and V from the last to the first.
template <int DIM, int KEYS, int THREADS, bool GENERAL, bool WIDENS>
class KeyLoader {
    using Element = std::conditional_t<WIDENS, uint8_t, uint16_t>;
    using Copier = RowCopier<DIM, THREADS, GENERAL>;
    using Source = Keys<KEYS, GENERAL>;
    static constexpr int PASS_ROWS = Copier::PASS_ROWS, PASSES = KEYS / PASS_ROWS;
    static_assert(KEYS % PASS_ROWS == 0, "whole passes");

    // The tile's head in the sequence's first row or, with pages, in that of page 0. All threads
    // agree on these, so they cost no ordinary registers.
    const Element *k, *v;

    static DEVICE const Element *start(const Params &p, const Tile &t, const tlf_row_source &x) {
        int64_t offset = tlf_quotient(t.head, p.group) * x.strides.head;
        if (!Source::paged(p))
            offset += t.sequence * x.strides.batch + t.k_start * x.strides.row;
        return (const Element *)x.data + offset;
    }

    // The assembly adds column(). The compiler would add it to `k` and `v` once, and spill the
    // sums.
    static DEVICE int64_t offset_of(uint32_t key, const tlf_row_source &x) {
        int64_t offset = key * x.strides.row;
        asm("mad.wide.u32 %0, %1, 8, %0;" : "+l"(offset) : "r"(threadIdx.x % 8));
        return offset;
    }

    static DEVICE void copy(const Params &p, uint32_t stage, int pass, const Element *key,
                            const Element *value, bool exists) {
        Copier::template copy<KEYS>(p.dim, stage, pass, key, exists);
        if (!TLF_IS_LATENT(DIM))
            Copier::template copy<KEYS>(GENERAL ? p.v_dim : p.dim, stage + 2 * KEYS * DIM, pass,
                                        value, exists);
    }

    DEVICE void load_rows(const Params &p, const Tile &t, int key, uint32_t stage) const {
        const Element *k_row = k + offset_of(key, p.k), *v_row = v + offset_of(key, p.v);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            copy(p, stage, pass, k_row, v_row, Source::seen(t, key + pass * PASS_ROWS));
            k_row += PASS_ROWS * p.k.strides.row;
            v_row += PASS_ROWS * p.v.strides.row;
        }
    }

    // All the pages are looked up first, so that those reads overlap.
    DEVICE void load_pages(const Params &p, const Tile &t, int key, uint32_t stage) const {
        typename Source::Place places[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            places[pass] = Source::in_pages(p, t, key + pass * PASS_ROWS);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            uint32_t page = places[pass].outer, row = places[pass].row;
            copy(p, stage, pass,
                 k + Copier::column() + page * p.k.strides.batch + row * p.k.strides.row,
                 v + Copier::column() + page * p.v.strides.batch + row * p.v.strides.row,
                 places[pass].outer >= 0);
        }
    }

  public:
    DEVICE KeyLoader(const Params &p, const Tile &t) : k(start(p, t, p.k)), v(start(p, t, p.v)) {}

    static DEVICE int block(const Params &p, const Tile &t, int index) {
        return Source::block(p, t.first + t.blocks - 1 - index);
    }

    // Once this thread's copies to the stage have landed. Its passes run on through all strips.
    template <class T>
    static DEVICE void widen(uint32_t stage) {
#pragma unroll 4
        for (int pass = 0; pass < (2 - TLF_IS_LATENT(DIM)) * DIM / 64 * PASSES; pass++) {
            uint32_t at = Copier::place(stage, pass);
            store_shared128(at, widen_bytes<T>(load_shared64(at)));
        }
    }

    // Loads the tile's block number `index`, if it has one, as a group.
    DEVICE void load(const Params &p, const Tile &t, int index, uint32_t stage) const {
        if (index < t.blocks && t.keys > 0) {
            int key = Source::first_of(block(p, t, index)) + Copier::row();
            if (Source::paged(p))
                load_pages(p, t, key, stage);
            else
                load_rows(p, t, key, stage);
        }
        async_commit();
    }
};
