// Block-sparse products on any GPU from sm_80 on: a tile is one block row by COLUMNS of B.
//
// Every warp both copies and multiplies. A tile's first stages are requested before the tile ahead
// of it is stored, and their sources a whole tile earlier, so that the stores hide their latency.
// A dense and a block-sparse B differ only in their addresses.
#include "bsr/epilogue.cuh"
#include "bsr/sm80/loader.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"

using T = TLF_ELEMENT;

template <class S>
using Sums = float[S::WARP_ROWS / 16][S::WARP_COLUMNS / 2];

// A warp's operands for one slice, in cells of 16 x 16.
template <class S>
struct Fragments {
    uint32_t a[S::WARP_ROWS / 16][4], b[S::WARP_COLUMNS / 16][4];

    DEVICE void multiply(Sums<S> &d) const {
#pragma unroll
        for (int i = 0; i < S::WARP_ROWS / 16; i++)
#pragma unroll
            for (int j = 0; j < S::WARP_COLUMNS / 8; j++)
                mma_16x8x16<T>(d[i] + 4 * j, a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
};

// The lines of a stage that this lane gives to ldmatrix. In both operands, odd matrices are the
// lower half of a cell and the last two its right half.
template <class S, bool B_COLUMNS>
struct Reader {
    static constexpr int GROUPS = S::WARP_COLUMNS / 16;

    uint32_t a, b[B_COLUMNS ? STAGE_SLICES : GROUPS];

    DEVICE explicit Reader(const tlf_bsr_params &p) {
        int line = lane_index() % 8, lower = lane_index() / 8 % 2, right = lane_index() / 16;
        uint32_t in_cell = (2 * lower + right) * 128 + line * 16;
        a = S::A_AT + S::warp_row() / 16 * CELL_BYTES + in_cell;
#pragma unroll
        for (int i = 0; i < TLF_COUNT(b); i++) {
            int column = S::warp_column() + 8 * right + (B_COLUMNS ? line : 16 * i);
            if (B_COLUMNS)
                b[i] = swizzled(column * 64 + (2 * i + lower) * 16, 64);
            else if (b_is_sparse(p))
                b[i] = column / 16 * CELL_BYTES + in_cell;
            else
                b[i] = swizzled(column / STRIP * STRIP_BYTES + (8 * lower + line) * 128 +
                                    column % STRIP * 2,
                                128);
        }
    }

    DEVICE void read(Fragments<S> &f, uint32_t stage, int slice) const {
#pragma unroll
        for (int j = 0; j < GROUPS; j++)
            load_matrices<!B_COLUMNS>(
                f.b[j],
                stage + (B_COLUMNS ? b[slice] + j * 16 * 64 : b[j] + slice * S::B_SLICE_BYTES));
#pragma unroll
        for (int i = 0; i < S::WARP_ROWS / 16; i++)
            load_matrices<false>(f.a[i], stage + a + slice * S::PIECE_BYTES + i * CELL_BYTES);
    }
};

// Fills the ring. No warp needs what this overwrites: see multiply().
template <class S, bool B_COLUMNS>
DEVICE void start(const tlf_bsr_params &p, const Tile &tile, const Sources &sources) {
    static_assert(S::STAGES <= Sources::STAGES);
    Loader<S, B_COLUMNS> loader(p, tile);
#pragma unroll 1
    for (int stage = 0; stage < S::STAGES; stage++) {
        if (stage < tile.steps * STEP_STAGES)
            loader.copy(sources, stage, shared_base() + stage * S::STAGE_BYTES);
        async_commit();
    }
}

// A stage's one barrier lies between its slices. By then every warp has read the whole stage, which
// frees it, and the next has landed. What is read after the last barrier is not used.
template <class S, bool B_COLUMNS>
DEVICE void multiply(const tlf_bsr_params &p, const Tile &tile, Sources sources, Sums<S> &d) {
    Loader<S, B_COLUMNS> loader(p, tile);
    Reader<S, B_COLUMNS> reader(p);
    Fragments<S> first, second;
    Sources later;
    later.read(p, tile, Sources::STAGES);
    uint32_t at = 0;
    async_wait<S::STAGES - 1>();
    __syncthreads();
    reader.read(first, shared_base(), 0);
#pragma unroll 1
    for (int coming = S::STAGES; coming < tile.steps * STEP_STAGES + S::STAGES; coming++) {
        uint32_t stage = shared_base() + at;
        reader.read(second, stage, 1);
        first.multiply(d);

        async_wait<S::STAGES - 2>();
        __syncthreads();
        // Here, this branch also keeps ptxas from moving the multiplies that hide the next reads.
        if (coming % Sources::STAGES == 0) {
            sources = later;
            later.read(p, tile, coming + Sources::STAGES);
        }
        at = at == (S::STAGES - 1) * S::STAGE_BYTES ? 0 : at + S::STAGE_BYTES;
        reader.read(first, shared_base() + at, 0);
        loader.copy(sources, coming, stage);
        async_commit();
        second.multiply(d);
    }
    async_wait<0>(); // or zeros from after the last step could land on the next tile
}

template <class S>
DEVICE void store(const tlf_bsr_params &p, const Tile &tile, const Sums<S> &d) {
    DirectStores<S::WARP_COLUMNS, false> stores = {p};
    int row = tile.row + S::warp_row(), column = tile.column + S::warp_column();
#pragma unroll
    for (int i = 0; i < S::WARP_ROWS / 16; i++) {
        if (!p.out_aligned)
            stores.store_unaligned(d[i], row + 16 * i, column);
        else
            TLF_BY_16_BIT_TYPE(p.out_dtype,
                               stores.template store_runs<f16>(d[i], row + 16 * i, column),
                               stores.template store_runs<bf16>(d[i], row + 16 * i, column));
    }
}

template <class S>
DEVICE void run(const tlf_bsr_params &p) {
    bool b_columns = p.b_layout == TLF_BSR_B_COLUMNS;
    Tiles<S> tiles;
    Tile tile = {0, -1, 0, 0};
    Sources sources = {};
    // The first turn has no tile yet, and only starts one.
    do {
        tiles.advance(p);
        Sources next_sources;
        next_sources.read(p, tiles.front(), 0);
        Sums<S> d = {};
        if (tile.steps > 0)
            b_columns ? multiply<S, true>(p, tile, sources, d)
                      : multiply<S, false>(p, tile, sources, d);
        Tile next = tiles.front();
        if (next.steps > 0)
            b_columns ? start<S, true>(p, next, next_sources)
                      : start<S, false>(p, next, next_sources);
        if (tile.steps >= 0)
            store<S>(p, tile, d);
        tile = next;
        sources = next_sources;
    } while (tile.steps >= 0);
}

#define VARIANT(name, height, columns, threads, stages, blocks)                                    \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                  \
        tlf_bsr_##name(const __grid_constant__ tlf_bsr_params params) {                            \
        run<Shape<height, columns, threads, stages>>(params);                                      \
    }
#include "bsr/sm80/variants.def"
