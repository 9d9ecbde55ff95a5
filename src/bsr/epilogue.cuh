// Storing one warp's fragment of 16 x WIDTH straight from its registers. Its two indices are called
// m and n as in the multiply: out's row and column, or with TRANSPOSED its column and row.
//
// Aligned 16-bit output is stored 16 bytes per lane, and L2 is asked not to keep it. Everything
// else is stored element by element.
#pragma once

#include "bsr/params.h"
#include "cuda/fragment.cuh"
#include "cuda/ptx/number.cuh"

// The four 8 x 8 matrices of columns 16 * group on: matrix i is at m = 8 * (i % 2), n = 8 * (i /
// 2).
template <class Out, int COUNT>
DEVICE uint4 pack_group(const float (&d)[COUNT], int group) {
    const float *x = d + 8 * group;
    return {Out::pack(x[0], x[1]), Out::pack(x[2], x[3]), Out::pack(x[4], x[5]),
            Out::pack(x[6], x[7])};
}

template <int WIDTH, bool TRANSPOSED>
struct DirectStores {
    using Fragment = float[WIDTH / 2];

    const tlf_bsr_params &p;

    DEVICE int m_size() const { return TRANSPOSED ? p.n : p.rows; }
    DEVICE int n_size() const { return TRANSPOSED ? p.rows : p.n; }
    DEVICE bool m_contiguous() const { return TRANSPOSED != (bool)p.out_column_major; }

    // A quad of lanes writes 64 bytes of one row.
    template <class Out>
    DEVICE void store_along_n(const Fragment &d, int m, int n) const {
        m += lane_index() / 4;
        n += lane_index() % 4 * 8;
        uint16_t *upper = (uint16_t *)p.out + m * p.out_stride + n;
        uint16_t *lower = upper + 8 * p.out_stride;
#pragma unroll
        for (int at = 0; at < WIDTH; at += 32) {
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
        m += lane_index() % 2 * 8;
        n += lane_index() / 2 % 2 * 8 + lane_index() / 4;
        uint16_t *to = (uint16_t *)p.out + n * p.out_stride + m;
#pragma unroll
        for (int at = 0; at < WIDTH; at += 16, to += 16 * p.out_stride) {
            uint4 column = gather_columns(pack_group<Out>(d, at / 16));
            if (n + at < n_size() && m < m_size())
                __stcs((uint4 *)to, column);
        }
    }

    // For an aligned 16-bit out.
    template <class Out>
    DEVICE void store_runs(const Fragment &d, int m, int n) const {
        m_contiguous() ? store_along_m<Out>(d, m, n) : store_along_n<Out>(d, m, n);
    }

    template <class Element, class Convert>
    DEVICE void store_elements(const Fragment &d, int m, int n, Convert convert) const {
        m += lane_index() / 4;
        n += lane_index() % 4 * 2;
        int64_t m_stride = m_contiguous() ? 1 : p.out_stride;
        int64_t n_stride = m_contiguous() ? p.out_stride : 1;
#pragma unroll
        for (int half = 0; half < 2; half++, m += 8) {
            Element *to = (Element *)p.out + m * m_stride + n * n_stride;
            int room = m < m_size() ? n_size() - n : 0;
#pragma unroll
            for (int at = 0; at < WIDTH; at += 8, to += 8 * n_stride) {
                if (at < room)
                    to[0] = convert(d[at / 2 + 2 * half]);
                if (at + 1 < room)
                    to[n_stride] = convert(d[at / 2 + 2 * half + 1]);
            }
        }
    }

    DEVICE void store_unaligned(const Fragment &d, int m, int n) const {
        int dtype = p.out_dtype;
        if (dtype == TLF_F32)
            store_elements<float>(d, m, n, [](float x) { return x; });
        else
            TLF_BY_16_BIT_TYPE(
                dtype, store_elements<uint16_t>(d, m, n, [](float x) { return f16::pack(x, 0); }),
                store_elements<uint16_t>(d, m, n, [](float x) { return bf16::pack(x, 0); }));
    }
};
