// Block-sparse products on Hopper: a persistent kernel whose tile is one band by COLUMNS of B.
//
// A scheduler warp names the tiles, a producer warp fills a ring with a step per stage, and one or
// two consumer warpgroups multiply.
//
// The blocks of a cluster work on the same band side by side: each loads a share of the step's
// pieces for all of them, so a stage is empty only when every block's consumers have released it.
//
// Where B is block-sparse too, each tile has steps of its own, which name the pieces of both
// matrices. That needs a stack of 1 and no cluster.
//
// Shared memory: the stages, each B's slices and then the pieces; the epilogue's buffers; barriers;
// each stage's mask; the tile queue. B lies box after box. Row-major, a box is strips of 64 columns
// with a swizzled line of 128 bytes per k. Column-major, it has a swizzled line of 32, 64 or 128
// bytes per column. Sparse, it has a row of unswizzled 8 x 8 matrices for each 8 of k.
#include "bsr/sm90_epilogue.cuh"
#include "bsr/sm90_scheduler.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"

using T = TLF_ELEMENT;

constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

// ------------------------------------------------------------------------------------ Producer

template <class S>
DEVICE tlf_bsr_step step_of_lane(const tlf_bsr_step &held, int lane) {
    tlf_bsr_step step;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
        step.k[slice] = __shfl_sync(ALL_LANES, held.k[slice], lane);
    step.mask = S::STACK > 1 ? __shfl_sync(ALL_LANES, held.mask, lane) : (1 << SLICES) - 1;
    step.first_piece = __shfl_sync(ALL_LANES, held.first_piece, lane);
    return step;
}

template <class S>
DEVICE void load_pieces(const tlf_bsr_params &p, int first, uint32_t bytes, uint32_t to,
                        uint32_t full) {
    const char *from = (const char *)p.pieces + (int64_t)first * S::PIECE_BYTES;
    uint32_t share = bytes >> p.cluster_log2, at = share * cluster_rank();
    Keep keep = keep_unless(p.streams_a);
    if (p.cluster_log2)
        multicast_bytes(to + at, from + at, share, full, (1 << (1 << p.cluster_log2)) - 1, keep);
    else
        copy_bytes(to, from, bytes, full, keep);
}

template <class S>
DEVICE void load_box(const tlf_bsr_params &p, int k, int column, uint32_t to, uint32_t full) {
    bool by_columns = p.b_layout == TLF_BSR_B_COLUMNS, by_strips = p.b_layout == TLF_BSR_B_STRIPS;
#pragma unroll 1
    for (int done = 0; done < S::COLUMNS; done += p.box_columns) {
        int n = column + done;
        copy_box(to + done * p.box * 2, p.b_map, full,
                 by_columns  ? k
                 : by_strips ? 0
                             : n,
                 by_columns ? n : k, by_strips ? n / TLF_BSR_STRIP : 0);
    }
}

template <class S>
DEVICE void load_step(const tlf_bsr_params &p, const tlf_bsr_step &step, int column,
                      Ring<S::STAGES> &ring) {
    ring.wait_empty();
    if (elect_one()) {
        uint32_t a_bytes = (S::STACK > 1 ? __popcll(step.mask) : SLICES) * S::PIECE_BYTES;
        if constexpr (S::STACK > 1) {
            store_shared32(S::mask_at(ring.stage), (uint32_t)step.mask);
            store_shared32(S::mask_at(ring.stage) + 4, (uint32_t)(step.mask >> 32));
        }
        barrier_expect(ring.full(), a_bytes + S::B_BYTES);
        load_pieces<S>(p, step.first_piece, a_bytes, S::a_at(ring.stage), ring.full());
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            if ((slice * SLICE & (p.box - 1)) == 0)
                load_box<S>(p, step.k[slice], column,
                            S::b_at(ring.stage) + slice * (S::B_BYTES / SLICES), ring.full());
    }
    ring.advance();
}

template <class S>
DEVICE void load_steps(const tlf_bsr_params &p, const tlf_bsr_step &held, int first_lane,
                       int end_lane, int column, Ring<S::STAGES> &ring) {
#pragma unroll 1
    for (int lane = first_lane; lane < end_lane; lane++)
        load_step<S>(p, step_of_lane<S>(held, lane), column, ring);
}

// The lanes hold up to 32 steps. The next batch is requested a few steps before it is needed, and
// no sooner, since at first the scheduler may not know the next tile yet.
template <class S>
DEVICE void produce(const tlf_bsr_params &p) {
    constexpr int LEAD = 3;
    Ring<S::STAGES> ring = S::ring();
    TileQueue<S> tiles;
    Tile rest = tiles.pop();
    tlf_bsr_step coming = p.steps[rest.first_step + lane_index()];
    while (rest.steps >= 0) {
        tlf_bsr_step held = coming;
        int column = rest.column, count = min(rest.steps, 32), early = max(count - LEAD, 0);
        load_steps<S>(p, held, 0, early, column, ring);
        rest.first_step += count;
        rest.steps -= count;
        if (rest.steps == 0)
            rest = tiles.pop();
        coming = p.steps[rest.first_step + lane_index()];
        load_steps<S>(p, held, early, count, column, ring);
    }
    // Once every stage is empty, no other block has an arrival left for this one, and this one's
    // multicasts have landed. Only then may it exit.
    for (int stage = 0; p.cluster_log2 && stage < S::STAGES; stage++, ring.advance())
        ring.wait_empty();
}

template <class S>
DEVICE void load_pair_step(const tlf_bsr_params &p, const tlf_bsr_pair_step &held, int lane,
                           Ring<S::STAGES> &ring) {
    tlf_bsr_pair_step step;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        step.a_piece[slice] = __shfl_sync(ALL_LANES, held.a_piece[slice], lane);
        step.b_cell[slice] = __shfl_sync(ALL_LANES, held.b_cell[slice], lane);
    }
    ring.wait_empty();
    if (elect_one()) {
        barrier_expect(ring.full(), S::STAGE_BYTES);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            if (slice * SLICE & (p.box - 1))
                continue;
            int64_t a_piece = step.a_piece[slice];
            int b_piece = step.b_cell[slice] >> p.b_cells_log2;
            int b_row = (step.b_cell[slice] - (b_piece << p.b_cells_log2)) * SLICE;
            copy_bytes(S::a_at(ring.stage) + slice * S::PIECE_BYTES,
                       a_piece < 0 ? p.zeros : p.pieces + a_piece * S::HEIGHT * SLICE,
                       p.box * S::HEIGHT * 2, ring.full());
            copy_box(S::b_at(ring.stage) + slice * (S::B_BYTES / SLICES), p.b_map, ring.full(), 0,
                     b_piece, b_row / 8);
        }
    }
    ring.advance();
}

// The steps of a block's tiles follow one another, so this runs through them with no regard for
// where a tile ends, and short tiles cost it nothing.
template <class S>
DEVICE void produce_pairs(const tlf_bsr_params &p) {
    Ring<S::STAGES> ring = S::ring();
    int first = warp_uniform(p.lists[blockIdx.x].first_step);
    int end = warp_uniform(p.lists[blockIdx.x].end_step);
    tlf_bsr_pair_step coming = p.pair_steps[min(first + lane_index(), end)];
    for (; first < end; first += 32) {
        tlf_bsr_pair_step held = coming;
        coming = p.pair_steps[min(first + 32 + lane_index(), end)];
#pragma unroll 1
        for (int lane = 0; lane < min(32, end - first); lane++)
            load_pair_step<S>(p, held, lane, ring);
    }
}

// ------------------------------------------------------------------------------------ Consumer

// A consumer warp's place in the ring. Its lane r tells block r of the cluster when a stage is
// free.
template <class S>
struct Stages : Ring<S::STAGES> {
    bool signals;
    uint32_t remote_empty;

    DEVICE explicit Stages(const tlf_bsr_params &p)
        : Ring<S::STAGES>(S::ring()), signals(lane_index() >> p.cluster_log2 == 0),
          remote_empty(in_block(signals ? lane_index() : 0, this->empty())) {}

    DEVICE void release_if(bool condition, uint32_t stage) const {
        __syncwarp();
        barrier_arrive_remote_if(condition && signals, remote_empty + 16 * stage);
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
                           int consumer, Stages<S> &ring) {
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
    return offset ^ (offset >> 3 & (line_bytes - 16));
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
        lines[slice] = line_offset<S, B>(box, slice, consumer, warp);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        ring.wait_full();
        uint2 mask = load_shared64(S::mask_at(ring.stage));
        uint32_t b[SLICES][4];
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            load_matrices<B == MN_MAJOR>(b[slice], S::b_at(ring.stage) + lines[slice]);
        mask = {warp_uniform(mask.x), S::STACK > 8 ? warp_uniform(mask.y) : 0};
        pin(d);
        multiply_pieces<S, RUN>(d, b, mask, describe_piece(S::a_at(ring.stage)));
        wgmma_wait<0>();
        pin(d);
        ring.release_if(true, ring.stage);
        ring.advance();
    }
}

template <class S, Major B>
DEVICE void multiply(const tlf_bsr_params &p, float (&d)[S::WIDTH / 2], int steps, int consumer,
                     int warp, Stages<S> &ring) {
    int box = p.box;
    if constexpr (S::STACK == 1)
        multiply_whole<S, B>(p, d, steps, consumer, ring);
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
            multiply<S, K_MAJOR>(p, d, tile.steps, consumer, warp, ring);
        else
            multiply<S, MN_MAJOR>(p, d, tile.steps, consumer, warp, ring);
        epilogue.store(d, tile);
        __syncwarp();
    }
    epilogue.finish();
}

// -------------------------------------------------------------------------------------- Kernel

template <class S>
DEVICE void run(const tlf_bsr_params &p) {
    int warp = warp_index();
    if (warp == 0) {
        S::ring().init(1, 4 * S::CONSUMERS << p.cluster_log2);
        TileQueue<S>().init(!b_is_sparse<S>(p));
        barrier_init_fence();
        if (p.box_columns && elect_one())
            prefetch_map(p.b_map);
    }
    __syncwarp();
    cluster_arrive_relaxed();
    cluster_wait();
    wait_for_prior_grid();
    release_next_grid();

    if (warp < 4) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0)
            b_is_sparse<S>(p) ? produce_pairs<S>(p) : produce<S>(p);
        else if (warp == 1)
            Scheduler<S>{p, {}}.run();
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        int consumer = warp / 4 - 1;
        if (consumer < S::CONSUMERS)
            consume<S>(p, consumer, warp % 4);
    }
}

#define PORTABLE(...)
#define HOPPER(name, height, stack, columns)                                                       \
    extern "C" __global__ void __launch_bounds__(TLF_BSR_THREADS, 1)                               \
        tlf_bsr_##name(const __grid_constant__ tlf_bsr_params params) {                            \
        run<Shape<height, stack, columns>>(params);                                                \
    }
#include "bsr/variants.def"
