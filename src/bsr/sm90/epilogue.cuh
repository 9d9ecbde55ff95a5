// Storing a consumer's fragment of 64 x WIDTH, whose two indices are called m and n as in wgmma.
//
// Aligned 16-bit output goes through shared memory and the copy engine, 64 x 64 at a time, so that
// the stores drain during the next tile. Chunks that find no buffer wait in registers until then. A
// tile with no room for buffers stores whole lines itself, and any other output is stored directly.
#pragma once

#include "bsr/epilogue.cuh"
#include "bsr/sm90/tile.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/store.cuh"

template <class S>
struct Epilogue {
    static constexpr int CHUNKS = S::WIDTH / CHUNK, GROUPS = CHUNK / 16;
    static constexpr int HELD = S::BUFFERS_OUT && S::STACK == 1 && CHUNKS > 2 ? CHUNKS - 2 : 0;
    using Fragment = float[S::WIDTH / 2];
    using Chunk = uint4[GROUPS];

    const tlf_bsr_params &p;
    int consumer, warp;
    uint32_t buffer = 0;

    // The first `left` of these are the last tile's, from (held_m, held_n) on.
    Chunk held[HELD ? HELD : 1] = {};
    int left = 0, held_m = 0, held_n = 0;

    DEVICE DirectStores<S::WIDTH, S::TRANSPOSED> direct() const { return {p}; }
    static DEVICE bool issues_stores() { return threadIdx.x % WARPGROUP == 0; }

    template <bool M_CONTIGUOUS>
    DEVICE void fill_box(uint32_t box, const Chunk &groups) const {
        int line = lane_index() % 8, m_half = lane_index() / 8 % 2, n_half = lane_index() / 16;
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            int m_eighth = 2 * warp + m_half, n_eighth = 2 * group + n_half;
            int across = M_CONTIGUOUS ? n_eighth : m_eighth;
            int along = M_CONTIGUOUS ? m_eighth : n_eighth;
            store_matrices<M_CONTIGUOUS>(box + (8 * across + line) * 128 + (along ^ line) * 16,
                                         groups[group]);
        }
    }

    DEVICE void store_chunk(const Chunk &groups, int m, int n) {
        uint32_t box = shared_base() + S::OUT_AT + (2 * consumer + buffer) * CHUNK_BYTES;
        bool by_m = direct().m_contiguous();
        buffer ^= 1;
        if (issues_stores())
            wait_for_box_reads<1>();
        named_sync(1 + consumer, WARPGROUP);
        by_m ? fill_box<true>(box, groups) : fill_box<false>(box, groups);
        fence_async_proxy();
        named_sync(1 + consumer, WARPGROUP);
        if (issues_stores())
            store_box(p.out_map, box, by_m ? m : n, by_m ? n : m, keep_unless(p.streams_out));
        __syncwarp();
    }

    DEVICE void store_held() {
        store_chunk(held[0], held_m, held_n);
        held_n += CHUNK;
        left--;
#pragma unroll
        for (int i = GROUPS; i < HELD * GROUPS; i++)
            held[i / GROUPS - 1][i % GROUPS] = held[i / GROUPS][i % GROUPS];
    }

    // Called after each step. It spaces the held chunks evenly, so that none waits for a buffer.
    DEVICE void go_on(int step, int steps) {
        if (HELD && left && (step + 1) * (HELD + 1) >= (HELD + 1 - left) * steps)
            store_held();
    }

    DEVICE void flush() {
#pragma unroll 1
        while (HELD && left)
            store_held();
    }

    template <class Out>
    DEVICE void store_boxes(const Fragment &d, int m, int n) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Chunk now;
            bool holds = chunk >= CHUNKS - HELD;
            auto &groups = holds ? held[chunk - (CHUNKS - HELD)] : now;
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                groups[group] = pack_group<Out>(d, chunk * GROUPS + group);
            if (!holds)
                store_chunk(groups, m, n + chunk * CHUNK);
        }
        left = HELD, held_m = m, held_n = n + (CHUNKS - HELD) * CHUNK;
    }

    // With no room for boxes, each warp turns 8 x 64 at a time into whole lines, and stores them.
    template <class Out>
    DEVICE void store_lines(const Fragment &d, int m, int n) const {
        constexpr int WARP_BYTES = 8 * 128;
        static_assert(S::OUT_AT + 4 * S::CONSUMERS * WARP_BYTES <= S::ROOM, "the lines fit");
        uint32_t lines = shared_base() + S::OUT_AT + (4 * consumer + warp) * WARP_BYTES;
        int low = lane_index() % 8, high = lane_index() / 8;
        m += high;
        n += 8 * low;
        uint16_t *to = (uint16_t *)p.out + m * p.out_stride + n;
#pragma unroll
        for (int part = 0; part < 2 * S::WIDTH / CHUNK; part++) {
            int half = part % 2, first = part / 2 * CHUNK;
            auto pair = [&](int j) {
                return Out::pack(d[first / 2 + 4 * j + 2 * half],
                                 d[first / 2 + 4 * j + 2 * half + 1]);
            };
            __syncwarp();
#pragma unroll
            for (int j = 0; j < 8; j += 4)
                store_matrices<false>(lines + low * 128 + (j + high ^ low) * 16,
                                      {pair(j), pair(j + 1), pair(j + 2), pair(j + 3)});
            __syncwarp();
#pragma unroll
            for (int line = 0; line < 8; line += 4) {
                uint4 run = load_shared128(lines + (line + high) * 128 + (line + high ^ low) * 16);
                int row = 8 * half + line;
                if (m + row < direct().m_size() && n + first < direct().n_size())
                    __stcs((uint4 *)(to + row * p.out_stride + first), run);
            }
        }
    }

    template <class Out>
    DEVICE void store_aligned(const Fragment &d, int m, int n) {
        if constexpr (S::BUFFERS_OUT)
            store_boxes<Out>(d, m, n);
        else if (direct().m_contiguous())
            direct().template store_along_m<Out>(d, m + 16 * warp, n);
        else
            store_lines<Out>(d, m + 16 * warp, n);
    }

    DEVICE void store(const Fragment &d, Tile tile) {
        int row = tile.row + S::row_of(consumer), column = tile.column + S::column_of(consumer);
        int m = S::TRANSPOSED ? column : row, n = S::TRANSPOSED ? row : column;
        flush();
        if (p.out_aligned && p.out_dtype == TLF_F16)
            store_aligned<f16>(d, m, n);
        else if (p.out_aligned)
            store_aligned<bf16>(d, m, n);
        else
            direct().store_unaligned(d, m + 16 * warp, n);
    }

    // Shared memory must outlive the stores that read it.
    DEVICE void finish() {
        flush();
        if (S::BUFFERS_OUT && issues_stores())
            wait_for_box_reads<0>();
    }
};
