// Copying a tile's stages to shared memory, 16 bytes per thread at a time.
//
// Whatever lies outside B, or after the tile's last step, becomes zeros and is not read. So the
// copies need no branch, and a slice that only fills up a step is zero in both matrices.
#pragma once

#include "bsr/sm80/tile.cuh"
#include "cuda/ptx/async.cuh"

// Where 32 slices of a tile come from, one in each lane.
struct Sources {
    static constexpr int STAGES = 32 / STAGE_SLICES;

    int a_piece; // with a dense B, the first of the slice's step; -TLF_BSR_STEP_SLICES for none
    int b_at;    // a k, or a cell of a sparse B; from p.b_end on, none

    // From a stage that is a multiple of STAGES. Nothing here waits for the loads.
    DEVICE void read(const tlf_bsr_params &p, const Tile &tile, int stage) {
        int step = stage / STEP_STAGES + lane_index() / TLF_BSR_STEP_SLICES;
        int slice = lane_index() % TLF_BSR_STEP_SLICES, index = tile.first_step + step;
        bool exists = step < tile.steps, sparse = b_is_sparse(p);
        const int32_t *b = sparse ? p.pair_steps[index].b_cell : p.steps[index].k;
        const int32_t *a =
            sparse ? p.pair_steps[index].a_piece + slice : &p.steps[index].first_piece;
        a_piece = -TLF_BSR_STEP_SLICES;
        b_at = p.b_end;
        if (exists)
            a_piece = __ldg(a);
        if (exists)
            b_at = __ldg(b + slice);
    }

    static DEVICE int of(int held, int stage, int slice) {
        return __shfl_sync(ALL_LANES, held, stage * STAGE_SLICES + slice); // wraps at 32
    }
};

// One thread's share of the copies for a tile.
template <class S, bool B_COLUMNS>
struct Loader {
    static constexpr int STRIP_THREADS = STRIP_BYTES / 16, PIECE_THREADS = S::THREADS / 2;
    static constexpr int COPY_COLUMNS = B_COLUMNS ? S::THREADS / 4 : STRIP;
    static constexpr int COPY_BYTES = B_COLUMNS ? S::THREADS * 16 : STRIP_BYTES;

    const tlf_bsr_params &p;

    // Its chunk of B: where it would be at k = 0, and how that moves with k and with each copy.
    const uint16_t *b;
    int64_t k_stride, copy_stride;
    int b_slice, k_in_slice;
    int columns_left;
    uint32_t b_to;

    DEVICE Loader(const tlf_bsr_params &p, const Tile &tile) : p(p) {
        int thread = threadIdx.x, in_strip = thread % STRIP_THREADS, column = tile.column;
        b_slice = B_COLUMNS ? thread % 4 / 2 : thread / STRIP_THREADS;
        if (B_COLUMNS) {
            column += thread / 4;
            b = p.b + column * p.b_stride;
            k_stride = 1;
            copy_stride = COPY_COLUMNS * p.b_stride;
            k_in_slice = thread % 2 * 8;
            b_to = swizzled(thread * 16, 64);
        } else if (b_is_sparse(p)) {
            column += in_strip / 32 * SLICE;
            b = p.b + in_strip / 32 * p.b_stride + lane_index() * 8;
            k_stride = TLF_BSR_CELL;
            copy_stride = STRIP / SLICE * p.b_stride;
            k_in_slice = 0;
            b_to = b_slice * S::B_SLICE_BYTES + in_strip * 16;
        } else {
            column += thread % 8 * 8;
            b = p.b + column;
            k_stride = p.b_stride;
            copy_stride = STRIP;
            k_in_slice = in_strip / 8;
            b_to = b_slice * S::B_SLICE_BYTES + swizzled(in_strip * 16, 128);
        }
        columns_left = p.n - column;
    }

    // Half of the threads take each piece.
    DEVICE void copy_a(const Sources &sources, int stage, uint32_t to) const {
        int slice = threadIdx.x / PIECE_THREADS, at = threadIdx.x % PIECE_THREADS * 16;
        int piece = Sources::of(sources.a_piece, stage, slice);
        piece += b_is_sparse(p) ? 0 : (unsigned)stage % STEP_STAGES * STAGE_SLICES + slice;
        const char *from = (const char *)p.pieces + at + (int64_t)piece * S::PIECE_BYTES;
        to += S::A_AT + slice * S::PIECE_BYTES + at;
#pragma unroll
        for (int done = 0; done < S::PIECE_BYTES; done += PIECE_THREADS * 16)
            if (S::PIECE_BYTES >= PIECE_THREADS * 16 || at < S::PIECE_BYTES)
                copy_async(to + done, from + done, piece >= 0);
    }

    DEVICE void copy_b(const Sources &sources, int stage, uint32_t to) const {
        constexpr int TURNS = B_COLUMNS ? 1 : STAGE_SLICES * STRIP_THREADS / S::THREADS;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++, to += S::B_SLICE_BYTES) {
            int k = Sources::of(sources.b_at, stage, b_slice + turn) + k_in_slice;
            int left = k < p.b_end ? columns_left : 0;
            const uint16_t *from = b + (uint32_t)k * k_stride;
#pragma unroll
            for (int copy = 0; copy < S::COLUMNS / COPY_COLUMNS; copy++, from += copy_stride)
                copy_async(to + b_to + copy * COPY_BYTES, from, copy * COPY_COLUMNS < left);
        }
    }

    DEVICE void copy(const Sources &sources, int stage, uint32_t to) const {
        copy_b(sources, stage, to);
        copy_a(sources, stage, to);
    }
};
