// Merging the splits of a tile on chip, within a cluster.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/sm90/layout.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/shared.cuh"

// The on-chip merge runs warp to warp: warp w of every block holds the same 16 rows, as 8 pairs
// (g, g + 8). Each block finishes 8 / cluster of the pairs, and the others send it theirs. A block
// stores its own directly, since the cluster's network is slow even from a block to itself.
// An inbox is [column group j, then the totals][sender, pair][q] of 16 bytes.
struct Inbox {
    uint32_t address, barrier;

    DEVICE uint32_t at(int j, int slot) const {
        return address + 512 * j + 64 * slot + lane_index() % 4 * 16;
    }
};

template <bool GENERAL, class Softmax, int COUNT>
DEVICE void send_rows(const Params &p, const Tile &t, int row, const Softmax &softmax,
                      const float (&o)[COUNT], Inbox inbox) {
    int pairs = 8 >> (__ffs(p.cluster) - 1), g = lane_index() / 4;
    int owner = g * p.cluster / 8, slot = t.split * pairs + (g & (pairs - 1));
    RowTotal upper = total_of<GENERAL>(p, t, softmax, 0, RowPlace(p, t, row).head);
    RowTotal lower = total_of<GENERAL>(p, t, softmax, 1, RowPlace(p, t, row + 8).head);
    auto put_all = [&](uint32_t to, auto put) {
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++)
            put(to + 512 * j, {o[4 * j], o[4 * j + 1], o[4 * j + 2], o[4 * j + 3]});
        put(to + 128 * COUNT, {upper.lse, upper.inverse, lower.lse, lower.inverse});
    };
    uint32_t barrier = in_block(owner, inbox.barrier);
    if (owner != t.split)
        put_all(in_block(owner, inbox.at(0, slot)),
                [&](uint32_t to, float4 v) { send_floats(to, v, barrier); });
    __syncwarp();
    if (owner == t.split)
        put_all(inbox.at(0, slot), [](uint32_t to, float4 v) { store_shared_floats(to, v); });
    __syncwarp();
}

// Gives each part's factor for its accumulator, and returns the joint lse.
template <int PARTS>
DEVICE float weigh_parts(const RowTotal (&totals)[PARTS], float (&weights)[PARTS]) {
    float peak = -INFINITE, sum = 0;
#pragma unroll
    for (int i = 0; i < PARTS; i++)
        peak = fmaxf(peak, totals[i].lse);
    peak = peak == -INFINITE ? 0 : peak;
#pragma unroll
    for (int i = 0; i < PARTS; i++)
        sum += weights[i] = fast_exp2((totals[i].lse - peak) * LOG2_E);
    float inverse = sum == 0 ? 0 : fast_reciprocal(sum);
#pragma unroll
    for (int i = 0; i < PARTS; i++)
        weights[i] *= inverse * totals[i].inverse;
    return fmaf(fast_log2(sum), LN_2, peak);
}

template <class T, int DIM, int PARTS>
DEVICE void merge_rows(const Params &p, const Tile &t, int warp_row, Inbox inbox) {
    constexpr int PAIRS = 8 / PARTS;
    int pair = lane_index() / 4 / PARTS, first_j = lane_index() / 4 % PARTS;
    int row = warp_row + t.split * PAIRS + pair, column = 8 * first_j + lane_index() % 4 * 2;
    RowPlace places[2] = {{p, t, row}, {p, t, row + 8}};
    uint16_t *to[2] = {(uint16_t *)p.out + places[0].offset(t, p.out_strides) + column,
                       (uint16_t *)p.out + places[1].offset(t, p.out_strides) + column};
    barrier_wait_in_cluster(inbox.barrier, 0);

    RowTotal totals[2][PARTS];
    float weights[2][PARTS];
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        float4 both = load_shared_floats(inbox.at(DIM / 8, i * PAIRS + pair));
        totals[0][i] = {both.x, both.y};
        totals[1][i] = {both.z, both.w};
    }
    float lse[2] = {weigh_parts(totals[0], weights[0]), weigh_parts(totals[1], weights[1])};
#pragma unroll
    for (int j = 0; j < DIM / 8; j += PARTS) {
        float4 sum = {0, 0, 0, 0};
#pragma unroll
        for (int i = 0; i < PARTS; i++) {
            float4 part = load_shared_floats(inbox.at(first_j + j, i * PAIRS + pair));
            sum = {fmaf(part.x, weights[0][i], sum.x), fmaf(part.y, weights[0][i], sum.y),
                   fmaf(part.z, weights[1][i], sum.z), fmaf(part.w, weights[1][i], sum.w)};
        }
        if (places[0].exists && column + 8 * j < p.v_dim)
            *(uint32_t *)(to[0] + 8 * j) = T::pack(sum.x, sum.y);
        if (places[1].exists && column + 8 * j < p.v_dim)
            *(uint32_t *)(to[1] + 8 * j) = T::pack(sum.z, sum.w);
    }
#pragma unroll
    for (int h = 0; h < 2; h++)
        if (p.lse && places[h].exists && column == 0)
            p.lse[places[h].offset(t, p.lse_strides)] = lse[h];
}

// The block's rank in its cluster is the tile's split. Every block must have set up its barriers.
template <class T, bool GENERAL, class Softmax, int COUNT>
DEVICE void merge_in_cluster(const Params &p, const Tile &t, int row, const Softmax &softmax,
                             const float (&o)[COUNT], Inbox inbox) {
    constexpr int BYTES = TLF_ATTENTION_WARP_INBOX_BYTES(2 * COUNT);
    int warp_row = row - lane_index() / 4;
    if (!RowPlace(p, t, warp_row).exists)
        return;
    if (elect_one())
        barrier_expect(inbox.barrier, BYTES - (BYTES >> (__ffs(p.cluster) - 1)));
    send_rows<GENERAL>(p, t, row, softmax, o, inbox);
    if (p.cluster == 2)
        merge_rows<T, 2 * COUNT, 2>(p, t, warp_row, inbox);
    else if (p.cluster == 4)
        merge_rows<T, 2 * COUNT, 4>(p, t, warp_row, inbox);
    else
        merge_rows<T, 2 * COUNT, 8>(p, t, warp_row, inbox);
}
