// The producer warps, which fill a stage for each step. One warp would need longer to issue a short
// step's copies than the consumers need to multiply it, so they take the steps in turns.
#pragma once

#include "bsr/sm90/tile.cuh"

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

// A producer warp's place in the ring. It passes over every step, and loads those of its own turn.
template <class S>
struct Filler : Ring<S::STAGES> {
    static_assert(PRODUCERS <= S::STAGES, "no warp may wait a whole lap ahead of the consumers");

    int turn;                    // the steps before this warp's next
    uint32_t at = 0, next = 0;   // the bytes that the present stage takes
    uint32_t start = 0, end = 0; // in lane s, those that stage s took last

    DEVICE explicit Filler(int producer) : Ring<S::STAGES>(S::ring()), turn(producer) {}

    DEVICE void place(uint32_t bytes) {
        at = !S::PACKED ? this->stage * S::STAGE_BYTES : next + bytes > S::RING_BYTES ? 0 : next;
        next = at + bytes;
    }

    // Every warp releases every stage in order, and a release covers all that came before it. So of
    // the stages in the way only the latest needs a wait.
    DEVICE void wait_for_room() const {
        this->wait_empty_in_cluster();
        if constexpr (S::PACKED) {
            uint32_t in_the_way = __ballot_sync(ALL_LANES, start < next && at < end);
            uint32_t this_lap = in_the_way & ((1 << this->stage) - 1);
            Ring<S::STAGES> latest = *this;
            latest.stage = 31 - __clz(this_lap ? this_lap : in_the_way);
            latest.parity ^= this_lap != 0;
            if (in_the_way)
                latest.wait_empty_in_cluster();
        }
    }

    DEVICE void pass() {
        if (S::PACKED && lane_index() == this->stage)
            start = at, end = next;
        turn = turn ? turn - 1 : PRODUCERS - 1;
        this->advance();
    }
};

template <class S>
DEVICE void load_step(const tlf_bsr_params &p, const tlf_bsr_step &step, int column,
                      const Filler<S> &ring) {
    uint32_t a_bytes = (S::STACK > 1 ? __popcll(step.mask) : SLICES) * S::PIECE_BYTES;
    ring.wait_for_room();
    if (elect_one()) {
        if constexpr (S::STACK > 1) {
            fence_async_proxy(); // the consumers read B with ordinary loads
            store_shared128(S::header_at(ring.stage),
                            {(uint32_t)step.mask, (uint32_t)(step.mask >> 32), ring.at, 0});
        }
        barrier_expect(ring.full(), a_bytes + S::B_BYTES);
        load_pieces<S>(p, step.first_piece, a_bytes, S::a_at(0) + ring.at, ring.full());
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++)
            if ((slice * SLICE & (p.box - 1)) == 0)
                load_box<S>(p, step.k[slice], column,
                            S::b_at(0) + ring.at + slice * (S::B_BYTES / SLICES), ring.full());
    }
}

template <class S>
DEVICE void load_steps(const tlf_bsr_params &p, const tlf_bsr_step &held, int first_lane,
                       int end_lane, int column, Filler<S> &ring) {
    uint32_t bytes = S::B_BYTES + ((__popcll(held.mask) * S::PIECE_BYTES + 1023) & ~1023);
#pragma unroll 1
    for (int lane = first_lane; lane < end_lane; lane++, ring.pass()) {
        ring.place(S::PACKED ? __shfl_sync(ALL_LANES, bytes, lane) : 0);
        if (ring.turn == 0)
            load_step<S>(p, step_of_lane<S>(held, lane), column, ring);
    }
}

// The lanes hold up to 32 steps. The next batch is requested a few steps before it is needed, and
// no sooner, since at first the scheduler may not know the next tile yet.
template <class S>
DEVICE void produce(const tlf_bsr_params &p, int producer) {
    constexpr int LEAD = 3;
    Filler<S> ring(producer);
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
        ring.wait_empty_in_cluster();
}

template <class S>
DEVICE void load_pair_step(const tlf_bsr_params &p, const tlf_bsr_pair_step &held, int lane,
                           const Ring<S::STAGES> &ring) {
    tlf_bsr_pair_step step;
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        step.a_piece[slice] = __shfl_sync(ALL_LANES, held.a_piece[slice], lane);
        step.b_cell[slice] = __shfl_sync(ALL_LANES, held.b_cell[slice], lane);
    }
    ring.wait_empty_in_cluster();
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
}

// The steps of a block's tiles follow one another, so this runs through them with no regard for
// where a tile ends, and short tiles cost it nothing.
template <class S>
DEVICE void produce_pairs(const tlf_bsr_params &p, int producer) {
    Filler<S> ring(producer);
    int first = warp_uniform(p.lists[blockIdx.x].first_step);
    int end = warp_uniform(p.lists[blockIdx.x].end_step);
    tlf_bsr_pair_step coming = p.pair_steps[min(first + lane_index(), end)];
    for (; first < end; first += 32) {
        tlf_bsr_pair_step held = coming;
        coming = p.pair_steps[min(first + 32 + lane_index(), end)];
#pragma unroll 1
        for (int lane = 0; lane < min(32, end - first); lane++, ring.pass())
            if (ring.turn == 0)
                load_pair_step<S>(p, held, lane, ring);
    }
}
