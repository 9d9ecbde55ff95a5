// Merging the warps' results for a light tile, and then those of a cluster's blocks. Both go by
// cells, as merge.cuh describes.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/merge.cuh"
#include "attention/sm90/light_load.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/shared.cuh"

// One cell's parts in shared memory, `step` bytes apart.
struct SharedParts {
    struct Raw {
        float4 low, high;
    };
    uint32_t values, lses, step;

    DEVICE void load(int part, float &lse, Raw &raw) const {
        lse = __uint_as_float(load_shared32(lses + part * step));
        raw = {load_shared_floats(values + part * step),
               load_shared_floats(values + part * step + 16)};
    }
    DEVICE void widen(Raw raw, float *x) const { memcpy(x, &raw, sizeof raw); }
};

// Warp w leaves its rows at w * WARP_BYTES, each normalised and followed by its lse.
template <int DIM, int WARPS, int WARP_BYTES>
struct LightMerge {
    static constexpr int THREADS = 32 * WARPS, COLUMNS = DIM / DIMS;
    static constexpr int ROW_BYTES = 4 * DIM + 64; // so that two rows' stores share no bank
    static constexpr int BARRIER_AT = WARPS * WARP_BYTES, INBOX_AT = BARRIER_AT + 16;
    static constexpr int LETTER_BYTES = TLF_LIGHT_LETTER_BYTES;

    const Params &p;
    const Tile &t;
    const int cells = t.queries * p.pack.value * COLUMNS;

    // Every thread of a block in a cluster calls this before its one tile.
    static DEVICE void open_inbox() {
        if (threadIdx.x == 0)
            barrier_init(shared_base() + BARRIER_AT, 1);
        barrier_init_fence();
        __syncthreads();
        cluster_arrive_relaxed();
    }

    // Of row g + 8h, o[4j + 2h + c] is column 16 * (j / 2) + 4q + 2c + j % 2.
    DEVICE void leave(int warp, const Softmax<true> &softmax, const float (&o)[DIM / 2]) const {
        Tile part = t;
        part.split |= warp; // a sink counts once
#pragma unroll
        for (int h = 0; h < 2 && has_half(p, t, h); h++) {
            int row = lane_index() / 4 + 8 * h;
            RowPlace place(p, t, row);
            RowTotal total = total_of<true>(p, part, softmax, h, place.head);
            uint32_t to =
                shared_base() + warp * WARP_BYTES + row * ROW_BYTES + lane_index() % 4 * 16;
            if (!place.exists)
                continue;
#pragma unroll
            for (int slice = 0; slice < DIM / 16; slice++) {
                auto x = [&](int i) { return o[8 * slice + 2 * h + i] * total.inverse; };
                store_shared_floats(to + 64 * slice, {x(0), x(4), x(1), x(5)});
            }
            if (lane_index() % 4 == 0)
                store_shared32(to + 4 * DIM, __float_as_uint(total.lse));
        }
    }

    // Once all warps have left theirs.
    DEVICE void run() const {
        if (p.cluster > 1)
            cluster_wait();
#pragma unroll 1
        for (unsigned cell = threadIdx.x; cell < cells; cell += THREADS) {
            uint32_t row = shared_base() + cell / COLUMNS * ROW_BYTES;
            SharedParts parts = {row + cell % COLUMNS * 32, row + 4 * DIM, WARP_BYTES};
            Sums sums = sum_lane(parts, 0, 1, WARPS);
            p.cluster > 1 ? send(cell, sums) : store(cell, sums);
        }
        if (p.cluster > 1)
            receive();
    }

  private:
    // Returns the lse.
    static DEVICE float normalise(Sums &sums) {
        float inverse = sums.total == 0 ? 0 : fast_reciprocal(sums.total);
#pragma unroll
        for (float &value : sums.values)
            value *= inverse;
        return sums.top + fast_log2(sums.total) * LN_2;
    }

    DEVICE void store(unsigned cell, Sums sums) const {
        int row = cell / COLUMNS, column = cell % COLUMNS * DIMS;
        if (column >= p.v_dim)
            return;
        if (t.slot >= 0) {
            float4 *to = (float4 *)(p.partials + (int64_t)(t.slot + row) * p.v_dim + column);
            float lse = normalise(sums), *x = sums.values;
            to[0] = {x[0], x[1], x[2], x[3]};
            to[1] = {x[4], x[5], x[6], x[7]};
            if (!column)
                p.partial_lses[t.slot + row] = lse;
            return;
        }
        RowPlace place(p, t, row);
        store_cell(sums, p.dtype, (uint16_t *)p.out + place.offset(t, p.out_strides) + column,
                   p.lse && !column ? p.lse + place.offset(t, p.lse_strides) : nullptr);
    }

    // Cell c goes to block c % cluster, whose rank is its split.
    DEVICE void send(unsigned cell, Sums sums) const {
        int owner = cell & (p.cluster - 1);
        uint32_t barrier = in_block(owner, shared_base() + BARRIER_AT);
        uint32_t to = barrier + INBOX_AT - BARRIER_AT + (cell - owner + t.split) * LETTER_BYTES;
        float lse = normalise(sums), *x = sums.values;
        send_floats(to, {x[0], x[1], x[2], x[3]}, barrier);
        send_floats(to + 16, {x[4], x[5], x[6], x[7]}, barrier);
        send_floats(to + 32, {lse}, barrier);
    }

    DEVICE void receive() const {
        static_assert(COLUMNS % 8 == 0, "each block of a cluster owns as many cells");
        if (threadIdx.x == 0)
            barrier_expect(shared_base() + BARRIER_AT, cells * LETTER_BYTES);
        barrier_wait_in_cluster(shared_base() + BARRIER_AT, 0);
#pragma unroll 1
        for (int first = threadIdx.x * p.cluster; first < cells; first += THREADS * p.cluster) {
            uint32_t letter = shared_base() + INBOX_AT + first * LETTER_BYTES;
            SharedParts parts = {letter, letter + 32, LETTER_BYTES};
            store(first + t.split, sum_lane(parts, 0, 1, p.cluster));
        }
    }
};
