// Storing a consumer's fragment of 64 x WIDTH, whose two indices are called m and n as in wgmma.
//
// Aligned 16-bit output goes through shared memory and the copy engine, 64 x 64 at a time, so that
// the last stores drain during the next tile. A tile with no room for that stores 16 bytes per
// lane, and since only large products choose it, asks L2 not to keep them. Everything else is
// stored element by element.
#pragma once

#include "bsr/sm90_tile.cuh"
#include "cuda/fragment.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/number.cuh"
#include "cuda/ptx/store.cuh"

// The four 8 x 8 matrices of columns 16 * group on: matrix i is at m = 8 * (i % 2), n = 8 * (i /
// 2).
template <class Out, int COUNT>
DEVICE uint4 pack_group(const float (&d)[COUNT], int group) {
    const float *x = d + 8 * group;
    return {Out::pack(x[0], x[1]), Out::pack(x[2], x[3]), Out::pack(x[4], x[5]),
            Out::pack(x[6], x[7])};
}

template <class S>
struct Epilogue {
    using Fragment = float[S::WIDTH / 2];

    const tlf_bsr_params &p;
    int consumer, warp;
    uint32_t buffer = 0;

    DEVICE int m_size() const { return S::TRANSPOSED ? p.n : p.rows; }
    DEVICE int n_size() const { return S::TRANSPOSED ? p.rows : p.n; }
    DEVICE bool m_contiguous() const { return S::TRANSPOSED != (bool)p.out_column_major; }
    static DEVICE bool issues_stores() { return threadIdx.x % WARPGROUP == 0; }

    template <class Out, bool M_CONTIGUOUS>
    DEVICE void store_boxes(const Fragment &d, int m, int n) {
        int line = lane_index() % 8, m_half = lane_index() / 8 % 2, n_half = lane_index() / 16;
#pragma unroll
        for (int chunk = 0; chunk < S::WIDTH / CHUNK; chunk++, n += CHUNK, buffer ^= 1) {
            uint32_t box = shared_base() + S::OUT_AT + (2 * consumer + buffer) * CHUNK_BYTES;
            if (issues_stores())
                wait_for_box_reads<1>();
            named_sync(1 + consumer, WARPGROUP);
#pragma unroll
            for (int group = 0; group < CHUNK / 16; group++) {
                int m_eighth = 2 * warp + m_half, n_eighth = 2 * group + n_half;
                int across = M_CONTIGUOUS ? n_eighth : m_eighth;
                int along = M_CONTIGUOUS ? m_eighth : n_eighth;
                store_matrices<M_CONTIGUOUS>(box + (8 * across + line) * 128 + (along ^ line) * 16,
                                             pack_group<Out>(d, chunk * CHUNK / 16 + group));
            }
            fence_async_proxy();
            named_sync(1 + consumer, WARPGROUP);
            if (issues_stores())
                store_box(p.out_map, box, M_CONTIGUOUS ? m : n, M_CONTIGUOUS ? n : m,
                          keep_unless(p.streams_out));
        }
    }

    // A quad of lanes writes 64 bytes of one row.
    template <class Out>
    DEVICE void store_along_n(const Fragment &d, int m, int n) const {
        m += 16 * warp + lane_index() / 4;
        n += lane_index() % 4 * 8;
        uint16_t *upper = (uint16_t *)p.out + m * p.out_stride + n;
        uint16_t *lower = upper + 8 * p.out_stride;
#pragma unroll
        for (int at = 0; at < S::WIDTH; at += 32) {
            uint4 left = pack_group<Out>(d, at / 16), right = pack_group<Out>(d, at / 16 + 1);
            uint4 top = gather_rows({left.x, left.z, right.x, right.z});
            uint4 bottom = gather_rows({left.y, left.w, right.y, right.w});
            if (n + at < n_size() && m < m_size())
                __stcs((uint4 *)(upper + at), top);
            if (n + at < n_size() && m + 8 < m_size())
                __stcs((uint4 *)(lower + at), bottom);
        }
    }

    template <class Out>
    DEVICE void store_along_m(const Fragment &d, int m, int n) const {
        m += 16 * warp + lane_index() % 2 * 8;
        n += lane_index() / 2 % 2 * 8 + lane_index() / 4;
        uint16_t *to = (uint16_t *)p.out + n * p.out_stride + m;
#pragma unroll
        for (int at = 0; at < S::WIDTH; at += 16, to += 16 * p.out_stride) {
            uint4 column = gather_columns(pack_group<Out>(d, at / 16));
            if (n + at < n_size() && m < m_size())
                __stcs((uint4 *)to, column);
        }
    }

    template <class Out>
    DEVICE void store_aligned(const Fragment &d, int m, int n) {
        if constexpr (S::BUFFERS_OUT)
            m_contiguous() ? store_boxes<Out, true>(d, m, n) : store_boxes<Out, false>(d, m, n);
        else
            m_contiguous() ? store_along_m<Out>(d, m, n) : store_along_n<Out>(d, m, n);
    }

    template <class Element, class Convert>
    DEVICE void store_elements(const Fragment &d, int m, int n, Convert convert) const {
        m += 16 * warp + lane_index() / 4;
        n += lane_index() % 4 * 2;
        int64_t m_stride = m_contiguous() ? 1 : p.out_stride;
        int64_t n_stride = m_contiguous() ? p.out_stride : 1;
#pragma unroll
        for (int half = 0; half < 2; half++, m += 8) {
            Element *to = (Element *)p.out + m * m_stride + n * n_stride;
            int room = m < m_size() ? n_size() - n : 0;
#pragma unroll
            for (int at = 0; at < S::WIDTH; at += 8, to += 8 * n_stride) {
                if (at < room)
                    to[0] = convert(d[at / 2 + 2 * half]);
                if (at + 1 < room)
                    to[n_stride] = convert(d[at / 2 + 2 * half + 1]);
            }
        }
    }

    DEVICE void store(const Fragment &d, Tile tile) {
        int row = tile.row + S::row_of(consumer), column = tile.column + S::column_of(consumer);
        int m = S::TRANSPOSED ? column : row, n = S::TRANSPOSED ? row : column;
        int dtype = p.out_dtype;
        if (p.out_aligned && dtype == TLF_F16)
            store_aligned<f16>(d, m, n);
        else if (p.out_aligned)
            store_aligned<bf16>(d, m, n);
        else if (dtype == TLF_F32)
            store_elements<float>(d, m, n, [](float x) { return x; });
        else if (dtype == TLF_F16)
            store_elements<uint16_t>(d, m, n, [](float x) { return f16::pack(x, 0); });
        else
            store_elements<uint16_t>(d, m, n, [](float x) { return bf16::pack(x, 0); });
    }

    // Shared memory must outlive the stores that read it.
    DEVICE void finish() const {
        if (S::BUFFERS_OUT && issues_stores())
            wait_for_box_reads<0>();
    }
};
