// The steps between a layer's products. At one token each is a chain of latencies, so it lets the
// next kernel start at once, and issues all the loads that it can before it uses any.
#include "layer/append.h"
#include "layer/norm.h"
#include "quant/rows.cuh"

// Over each 2^bits neighbouring lanes, which all get the same bits.
DEVICE float sum_over_lanes(float value, int bits) {
#pragma unroll
    for (int bit = 0; bit < 5; bit++)
        if (bit < bits)
            value += __shfl_xor_sync(ALL_LANES, value, 1 << bit);
    return value;
}

// Of a block of whole warps, once in a kernel.
DEVICE float block_sum(float value) {
    __shared__ float sums[32];
    value = sum_over_lanes(value, 5);
    if (lane_index() == 0)
        sums[threadIdx.x / 32] = value;
    __syncthreads();
    return sum_over_lanes(lane_index() < blockDim.x / 32 ? sums[lane_index()] : 0, 5);
}

DEVICE void prefetch_weights(const tlf_rms &rms, int column) {
    prefetch_line_to_l2((const char *)rms.weight + column * (rms.dtype == TLF_F32 ? 4 : 2));
}

// A block takes a row, and each thread up to PIECES of its pieces.
template <int PIECES>
DEVICE void normalise_row(const tlf_norm_params &p) {
    int64_t row = blockIdx.x;
    auto piece = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
    release_next_grid();
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        if (row == 0 && piece(i) < p.pieces)
            prefetch_weights(p.rms, 8 * piece(i));
    wait_for_prior_grid();

    constexpr bool EARLY_WEIGHTS = PIECES <= 2; // more would not fit the registers
    uint4 held[PIECES], residual[PIECES];
    tlf_wide_piece weights[PIECES];
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        held[i] = tlf_norm_fetch(&p, p.x, row, piece(i));
        residual[i] = tlf_norm_fetch(&p, p.residual, row, piece(i));
        if constexpr (EARLY_WEIGHTS)
            weights[i] = tlf_norm_weights(&p, piece(i));
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        if (piece(i) < p.pieces) {
            held[i] = tlf_norm_add(&p, row, piece(i), held[i], residual[i]);
            squares += tlf_squares(held[i], p.dtype);
        }
    float factor = tlf_rms_factor(&p.rms, block_sum(squares));
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        if (piece(i) < p.pieces)
            held[i] = tlf_norm_finish(&p, row, piece(i), held[i], factor,
                                      EARLY_WEIGHTS ? weights[i] : tlf_norm_weights(&p, piece(i)));
    if (!p.scales.data)
        return;

    uint32_t largest = 0;
#pragma unroll
    for (uint4 v : held)
        measure_eight(v, largest);
    __shared__ uint32_t maxima[32];
    float scale = measured_scale(p.dtype, largest, maxima), inverse = 1 / scale;
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        if (piece(i) < p.pieces)
            *(uint2 *)((uint8_t *)p.out.data + tlf_piece_index(p.out, row, piece(i))) =
                round_eight(held[i], p.dtype, inverse);
    if (threadIdx.x == 0)
        ((float *)p.scales.data)[row * p.scales.stride] = scale;
}

extern "C" __global__ void __launch_bounds__(TLF_ROW_THREADS)
    add_rms_norm(const __grid_constant__ tlf_norm_params p) {
    if (p.pieces <= 2 * blockDim.x)
        normalise_row<2>(p);
    else
        normalise_row<TLF_ROW_PIECES>(p);
}

// Neighbouring lanes take the units of a head. Only past 512 values has a lane more than one.
extern "C" __global__ void __launch_bounds__(TLF_APPEND_THREADS)
    kv_append(const __grid_constant__ tlf_append_params p) {
    release_next_grid();
    int number = blockIdx.x * (TLF_APPEND_THREADS >> p.lane_bits) + (threadIdx.x >> p.lane_bits);
    tlf_head head = tlf_head_at(&p, min(number, p.count - 1));
    const tlf_append_part &part = *head.part;
    int step = TLF_APPEND_UNIT << p.lane_bits;
    // Lanes past the last head stay for the shuffles, with a unit past the end of that one.
    int column = number < p.count ? TLF_APPEND_UNIT * threadIdx.x & (step - 1) : 1 << 30;
    tlf_unit unit;
    tlf_place_unit(&p, head, column, &unit);
    // Has the addresses worked out while the kernel ahead is still running.
    asm volatile("" ::"l"(head.values), "l"(head.slot), "l"(head.position), "l"(head.scale),
                 "r"(unit.columns[0]), "r"(unit.columns[1]), "r"(unit.pair));
    if (head.token == 0 && part.rms.weight && column < part.dim)
        prefetch_weights(part.rms, column);
    wait_for_prior_grid();

    tlf_fetch_values(head, &unit);
    tlf_fetch_weights(head, &unit);
    tlf_head_facts facts = tlf_facts_of(&p, head);
    tlf_fetch_angles(&p, facts.position, &unit);
    float squares = 0;
    if (p.parts[TLF_APPEND_Q].rms.weight || p.parts[TLF_APPEND_K].rms.weight)
        squares = sum_over_lanes(tlf_unit_squares(&p, &unit) +
                                     tlf_squares_from(&p, head, column + step, step),
                                 p.lane_bits);

    int64_t to = tlf_destination(&p, head, facts.slot);
    if (to < 0 || column >= part.dim)
        return;
    tlf_finish_unit(&p, &part, &unit, squares, facts.scale, to);
    tlf_finish_from(&p, head, column + step, step, facts, squares, to);
}
