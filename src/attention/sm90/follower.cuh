// A row of 512 outputs fills two warpgroups' registers. The leader is an ordinary consumer for the
// first half. For each block it mails its weights and its softmax, thread to thread, to a follower,
// which multiplies the second half.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/sm90/products.cuh"

template <class S>
struct Mail : Ring<1> {
    static constexpr int PIECES = S::KEYS / 16;
    using Weights = uint32_t[4 * PIECES];

    DEVICE Mail() : Ring<1>(shared_base() + S::MAIL_RING_AT) {}

    static DEVICE uint32_t at(int piece) {
        return shared_base() + S::MAIL_AT + 16 * (piece * WARPGROUP + threadIdx.x % WARPGROUP);
    }

    DEVICE void send(const Weights &w, const Softmax<S::WIDENS> &s) {
        wait_empty();
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            store_shared128(at(i), {w[4 * i], w[4 * i + 1], w[4 * i + 2], w[4 * i + 3]});
        store_shared_floats(at(PIECES), {s.reference[0], s.reference[1], s.sum[0], s.sum[1]});
        barrier_arrive(full());
        advance();
    }

    // Returns the references and the sums.
    DEVICE float4 read(Weights &w) {
        wait_full();
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            uint4 piece = load_shared128(at(i));
            w[4 * i] = piece.x, w[4 * i + 1] = piece.y, w[4 * i + 2] = piece.z,
                  w[4 * i + 3] = piece.w;
        }
        float4 state = load_shared_floats(at(PIECES));
        barrier_arrive(empty());
        advance();
        return state;
    }
};

// One half of a block's P V. There is room for few stages, so it lets go of this one at once.
template <class T, class S>
DEVICE void multiply_half(const Params &p, Ring<S::STAGES> &ring, int half,
                          float (&o)[S::V_DIM / 4], uint32_t (&weights)[S::KEYS / 4],
                          bool accumulate) {
    ring.wait_full();
    if (S::gathers(p))
        fence_async_proxy();
    pin(o), pin(weights);
    wgmma_fence();
    multiply_values<T, S>(o, weights,
                          shared_base() + S::V_AT + ring.stage * S::V_BYTES +
                              half * S::V_DIM / 128 * S::KV_STRIP,
                          accumulate);
    wgmma_commit();
    wgmma_wait<0>();
    pin(o), pin(weights);
    ring.release();
    ring.advance();
}

// The leader has seen the first tile, and sees each other one before it mails the last one's end.
template <class T, class S>
DEVICE void follow(const Params &p, int row) {
    constexpr int HALF = S::V_DIM / 2;
    Ring<S::STAGES> v_ring(shared_base() + S::V_RING_AT);
    Mail<S> mail;
    float o[HALF / 2] = {};
    uint32_t weights[S::KEYS / 4];
#pragma unroll 1
    for (int tile = 0; int blocks = warp_uniform((int)load_shared32(S::tile_slot(tile))); tile++) {
        Softmax<S::WIDENS> softmax;
        if constexpr (S::WIDENS)
            softmax.set(p, scales_of(p, S::published(tile)));
#pragma unroll 1
        for (int block = 0; block < blocks; block++) {
            float4 state = mail.read(weights);
            softmax.adopt(p, {state.x, state.y}, {state.z, state.w}, o, block == 0);
            multiply_half<T, S>(p, v_ring, 1, o, weights, block);
        }
        store_tile<T, true>(p, S::published(tile), row, softmax, o, HALF);
    }
}
