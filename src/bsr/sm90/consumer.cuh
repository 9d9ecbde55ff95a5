// The consumer warpgroups, which multiply each stage into their fragment of the tile.
#pragma once

#include "bsr/sm90/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/swizzle.cuh"

using T = TLF_ELEMENT;

// A consumer warp's place in the ring. Its lane r tells block r of the cluster when a stage is
// free.
template <class S>
struct Stages : Ring<S::STAGES> {
    bool signals;
    uint32_t remote_empty;

    DEVICE explicit Stages(const tlf_bsr_params &p)
        : Ring<S::STAGES>(S::ring()), signals(lane_index() >> p.cluster_log2 == 0),
          remote_empty(in_block(signals ? lane_index() : 0, this->empty())) {}

    // The fence costs a stack's short steps up to 10%, so under the one compiler that was checked
    // they release to their own block only. Its code has used all that the warp read by then.
    DEVICE void release_if(bool condition, uint32_t stage) const {
        constexpr bool FENCES = S::STACK == 1 || !TLF_CHECKED_COMPILER;
        if (FENCES && S::STACK > 1)
            fence_async_proxy(); // B was read with ordinary loads
        __syncwarp();
        if (FENCES)
            release_shared_to_cluster();
        barrier_arrive_remote_if<FENCES>(condition && signals, remote_empty + 16 * stage);
    }
};

// Where a slice of a consumer's columns starts within a stage's B.
template <class S, Major B>
DEVICE uint32_t slice_offset(int box, int slice, int consumer) {
    int in_box = slice * SLICE & (box - 1);
    return ((slice * SLICE - in_box) * S::COLUMNS + S::column_of(consumer) * box) * 2 +
           in_box * (B == K_MAJOR ? 2 : 128);
}

// A slice of a consumer's columns in the first stage. With no swizzle, the leading offset runs
// along k and the stride along n.
template <class S, Major B>
DEVICE Descriptor describe_b(const tlf_bsr_params &p, int slice, int consumer) {
    if (B == MN_MAJOR && b_is_sparse<S>(p))
        return describe(S::b_at(0) + slice * (S::B_BYTES / SLICES) + S::column_of(consumer) * 16, 0,
                        S::COLUMNS * 16, 128);
    int box = p.box;
    uint32_t address = S::b_at(0) + slice_offset<S, B>(box, slice, consumer);
    return B == K_MAJOR ? describe(address, 2 * box, 16, 8 * 2 * box)
                        : describe_strips(address, 128 * box);
}

// Core matrices of 8 x 8: the two of a row group lie together.
DEVICE Descriptor describe_piece(uint32_t address) {
    return describe(address, 0, 128, 256);
}

template <int COUNT>
DEVICE void clear(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        d[i] = 0;
    pin(d); // or the compiler turns a rare clearing into selects on every tile
}

// A stack of 1: every step is four full-width wgmmas. A ring of three cannot spare a stage for the
// group in flight, so it leaves the overlap to the other consumer.
template <class S, Major B>
DEVICE void multiply_whole(const tlf_bsr_params &p, float (&d)[S::WIDTH / 2], int steps,
                           int consumer, Stages<S> &ring, Epilogue<S> &epilogue) {
    constexpr bool OVERLAPS = S::STAGES > 3;
    Descriptor first_a = describe_piece(S::a_at(0) + S::row_of(consumer) * SLICE * 2);
    Descriptor first_b[SLICES];
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
        first_b[slice] = describe_b<S, B>(p, slice, consumer);
    uint32_t previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        uint32_t at = ring.stage * S::STAGE_BYTES;
        ring.wait_full();
        pin(d);
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            Descriptor a = first_a + at + slice * S::PIECE_BYTES;
            Descriptor b = first_b[slice] + at;
            if constexpr (S::TRANSPOSED)
                Mma<S::WIDTH>::template shared<T, B, K_MAJOR>(d, b, a, step || slice);
            else
                Mma<S::WIDTH>::template shared<T, K_MAJOR, B>(d, a, b, step || slice);
        }
        wgmma_commit();
        wgmma_wait<OVERLAPS>();
        ring.release_if(!OVERLAPS || step, OVERLAPS ? previous : ring.stage);
        previous = ring.stage;
        ring.advance();
        epilogue.go_on(step, steps);
    }
    wgmma_wait<0>();
    pin(d);
    if constexpr (OVERLAPS)
        ring.release_if(true, previous);
}

// The line that this lane gives to ldmatrix, for its warp's 16 columns of a slice.
template <class S, Major B>
DEVICE uint32_t line_offset(int box, int slice, int consumer, int warp) {
    int line = lane_index() % 8, k = lane_index() / 16 * 8;
    int column = 16 * warp + lane_index() / 8 % 2 * 8, line_bytes = B == K_MAJOR ? 2 * box : 128;
    uint32_t offset = slice_offset<S, B>(box, slice, consumer) +
                      (B == K_MAJOR ? (column + line) * line_bytes + 2 * k
                                    : (k + line) * line_bytes + 2 * column);
    return swizzled(offset, line_bytes);
}

// Multiplies the pieces that exist, and no others, so that NaN in B meets only stored blocks. They
// come in runs of RUN slices. ptxas wants a fence and a commit on the same side of each branch as
// its wgmmas; the groups still overlap, since nothing waits between them.
template <class S, int RUN>
DEVICE void multiply_pieces(float (&d)[S::WIDTH / 2], const uint32_t (&b)[SLICES][4], uint2 mask,
                            Descriptor piece) {
#pragma unroll
    for (int level = 0; level < S::STACK; level++) {
        auto &sums = *(float(*)[S::HEIGHT / 2])(d + level * S::HEIGHT / 2);
        uint32_t word = level < 8 ? mask.x : mask.y, first_bit = 1u << level % 8 * SLICES;
        if (RUN == 1 && !(word & first_bit * ((1 << SLICES) - 1)))
            continue;
#pragma unroll
        for (int first = 0; first < SLICES; first += RUN) {
            if (!(word & first_bit << first))
                continue;
            wgmma_fence();
#pragma unroll
            for (int slice = first; slice < first + RUN; slice++) {
                Mma<S::HEIGHT>::template registers<T, K_MAJOR>(sums, b[slice], piece, true);
                piece = piece + S::PIECE_BYTES;
            }
            wgmma_commit();
        }
    }
}

// A stack of block rows: B's slices go to registers once, and serve every row that has a piece.
template <class S, Major B, int RUN>
DEVICE void multiply_stacked(float (&d)[S::WIDTH / 2], int steps, int box, int consumer, int warp,
                             Stages<S> &ring) {
    uint32_t lines[SLICES];
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
        lines[slice] = S::b_at(0) + line_offset<S, B>(box, slice, consumer, warp);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        ring.wait_full();
        uint4 header = load_shared128(S::header_at(ring.stage));
        uint32_t b[SLICES][4];
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            load_matrices<B == MN_MAJOR>(b[slice], lines[slice] + header.z);
        uint2 mask = {warp_uniform(header.x), S::STACK > 8 ? warp_uniform(header.y) : 0};
        pin(d);
        multiply_pieces<S, RUN>(d, b, mask, describe_piece(S::a_at(0) + warp_uniform(header.z)));
        wgmma_wait<0>();
        pin(d);
        ring.release_if(true, ring.stage);
        ring.advance();
    }
}

template <class S, Major B>
DEVICE void multiply(const tlf_bsr_params &p, float (&d)[S::WIDTH / 2], int steps, int consumer,
                     int warp, Stages<S> &ring, Epilogue<S> &epilogue) {
    int box = p.box;
    if constexpr (S::STACK == 1)
        multiply_whole<S, B>(p, d, steps, consumer, ring, epilogue);
    else if (box >= S::HEIGHT)
        multiply_stacked<S, B, S::HEIGHT / SLICE>(d, steps, box, consumer, warp, ring);
    else if constexpr (S::HEIGHT > SLICE)
        multiply_stacked<S, B, 1>(d, steps, box, consumer, warp, ring);
}

template <class S>
DEVICE void consume(const tlf_bsr_params &p, int consumer, int warp) {
    Stages<S> ring(p);
    TileQueue<S> tiles;
    Epilogue<S> epilogue = {p, consumer, warp};
    float d[S::WIDTH / 2] = {};
    for (Tile tile; (tile = tiles.pop()).steps >= 0;) {
        if (S::STACK > 1)
            clear(d);
        if (tile.steps == 0)
            clear(d);
        else if (p.b_layout == TLF_BSR_B_COLUMNS)
            multiply<S, K_MAJOR>(p, d, tile.steps, consumer, warp, ring, epilogue);
        else
            multiply<S, MN_MAJOR>(p, d, tile.steps, consumer, warp, ring, epilogue);
        epilogue.store(d, tile);
        __syncwarp();
    }
    epilogue.finish();
}
