// The steps around a layer's two products: sort the slots, gather their tokens, and sum each
// token's results.
#include "cuda/ptx/global.cuh"
#include "moe/sort.cuh"
#include "quant/rows.cuh"

using Params = tlf_moe_params;

DEVICE float weight_of(const Params &p, int slot) {
    return load_float(p.weights.data, p.weights.dtype, slot_offset(p, p.weights, slot));
}

extern "C" __global__ void __launch_bounds__(TLF_MOE_SORT_THREADS)
    moe_sort(const __grid_constant__ Params p) {
    __shared__ Sort sort;
    release_next_grid();
    sort.clear(p);
    wait_for_prior_grid();
    int first = blockIdx.x * p.run;
    sort.run(p, first, min(first + p.run, p.slots));
}

// The whole block copies a token to the rows of `count` slots, at most 32, which all have one
// weight.
DEVICE void gather(const Params &p, const uint16_t *token, int slot, int count) {
    int own_row = lane_index() < count ? p.rows[slot + lane_index()] : -1,
        pieces = p.pieces.columns.value;
    uint32_t held = __ballot_sync(ALL_LANES, own_row >= 0);
    if (!held)
        return;
    auto load = [&](int piece) {
        uint4 values = load_eight(token + 8 * piece);
        if (!p.weights_first)
            return values;
        float x[8], weight = weight_of(p, slot);
        tlf_unpack_eight(values, p.x.dtype, x);
#pragma unroll
        for (float &value : x)
            value *= weight;
        return tlf_pack_eight(p.x.dtype, x);
    };
    int pitch = p.scales ? (pieces + 15) & -16 : pieces;
    auto store = [&](int piece, auto values) {
        for (uint32_t left = held; left; left &= left - 1)
            ((decltype(values) *)
                 p.states)[(int64_t)p.rows[slot + __ffs(left) - 1] * pitch + piece] = values;
    };
    if (p.scales) {
        __shared__ uint32_t maxima[32];
        float scale = round_row(p.x.dtype, pieces, maxima, load, store);
        if (threadIdx.x < 32 && own_row >= 0)
            p.scales[own_row] = scale;
        return;
    }
    for (int piece = threadIdx.x; piece < pieces; piece += 2 * blockDim.x) {
        int second = piece + blockDim.x;
        uint4 values[] = {load(piece), second < pieces ? load(second) : uint4{}};
        store(piece, values[0]);
        if (second < pieces)
            store(second, values[1]);
    }
}

// A block takes a token. With few slots it also sorts that token's.
extern "C" __global__ void __launch_bounds__(TLF_ROW_THREADS, 1)
    moe_gather(const __grid_constant__ Params p) {
    __shared__ Sort sort;
    const uint16_t *token = (const uint16_t *)p.x.data + blockIdx.x * p.x.row_stride;
    int first = blockIdx.x * p.top_k.value, end = first + p.top_k.value,
        together = p.weights_first ? 1 : 32;
    release_next_grid();
    if (!p.run)
        sort.clear(p);
    wait_for_prior_grid();
    if (!p.run) {
        if (8 * threadIdx.x < p.pieces.columns.value)
            prefetch_to_l1(token + 64 * threadIdx.x);
        sort.run(p, first, end);
        __syncthreads();
    }
    for (int slot = first; slot < end; slot += together)
        gather(p, token, slot, min(together, end - slot));
}

// A thread sums eight columns of a token, in the order of its slots.
DEVICE void combine(const Params &p, tlf_cell cell) {
    constexpr int AT_ONCE = 8;
    int first = cell.row * p.top_k.value, end = min(first + (int)p.top_k.value, p.slots);
    float sums[8] = {};
    for (int slot = first; slot < end; slot += AT_ONCE) {
        int rows[AT_ONCE];
        float weights[AT_ONCE];
        uint4 results[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            rows[i] = slot + i < end ? p.rows[slot + i] : -1;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            bool held = rows[i] >= 0;
            results[i] =
                held ? ((const uint4 *)
                            p.states)[(int64_t)rows[i] * p.pieces.columns.value + cell.column]
                     : uint4{};
            weights[i] = held && !p.weights_first ? weight_of(p, slot + i) : 1;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float values[8];
            tlf_unpack_eight(results[i], p.x.dtype, values);
#pragma unroll
            for (int c = 0; c < 8; c++)
                sums[c] = fmaf(weights[i], values[c], sums[c]);
        }
    }
    tlf_store_eight(p.out.data, p.out.dtype, cell.row * p.out.row_stride + 8 * cell.column, sums);
}

extern "C" __global__ void __launch_bounds__(TLF_MOE_COMBINE_THREADS)
    moe_combine(const __grid_constant__ Params p) {
    wait_for_prior_grid();
    release_next_grid();
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < p.pieces.count;
         i += (int64_t)gridDim.x * blockDim.x)
        combine(p, tlf_cell_at(&p.pieces, i));
}
