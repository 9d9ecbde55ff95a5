// The first pass of attention. Block 0 zeroes the counters and, for a balanced order, shares out
// the work as schedule.cuh describes. Any other blocks zero the rows that belong to no sequence.
#include "attention/schedule.cuh"
#include "cuda/ptx/number.cuh"

constexpr int THREADS = TLF_PREPARE_THREADS, WARPS = THREADS / 32;

// In blocks of keys: what cutting a heavy tile costs, and the least that makes a share.
constexpr int CUT_COST = 5, LEAST_LIGHT_SHARE = 2, LEAST_HEAVY_SHARE = 4;

// One sequence's work, for one tile of heads.
struct Load {
    int tiles = 0, longest = 0, shortest = 0;
    bool light = true;

    DEVICE Load(const Params &p, int b) {
        if (b >= p.batch.size)
            return;
        tlf_sequence s = tlf_sequence_of(&p.batch, b);
        tiles = tiles_of(p, s.queries);
        light = s.queries <= TLF_LIGHT_ROWS && s.queries * p.pack.value <= TLF_LIGHT_ROWS;
        int first = max(tile_at<true>(p, b, s, 0, 0).blocks, 1), last = first;
        if (tiles > 1)
            last = max(tile_at<true>(p, b, s, 0, tiles - 1).blocks, 1);
        longest = max(first, last);
        shortest = min(first, last);
    }

    DEVICE float blocks() const { return tiles * (0.5f * (longest + shortest) + TILE_OVERHEAD); }
};

// The sum of `value` over this thread and those before it. `total` gains the whole block's.
template <class Number>
DEVICE Number block_prefix_sum(Number value, Number &total) {
    __shared__ Number sums[WARPS];
    int warp = threadIdx.x / 32;
    value = warp_prefix_sum(value);
    __syncthreads();
    if (lane_index() == 31)
        sums[warp] = value;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        value += i == warp ? total : 0;
        total += sums[i];
    }
    return value;
}

// Each running block's fair part of all the work, and of the heavy tiles alone.
struct Fair {
    float all = 0, heavy = 0;

    DEVICE void measure(const Params &p) {
        float own_all = 0, own_heavy = 0, scale = __fdividef(p.head_tiles.value, p.workers);
        for (int b = threadIdx.x; b < p.batch.size; b += THREADS) {
            Load load(p, b);
            own_all += load.blocks() * scale;
            own_heavy += load.light ? 0 : load.blocks() * scale;
        }
        block_prefix_sum(own_all, all);
        block_prefix_sum(own_heavy, heavy);
    }

    // Heavy tiles have large partial results, so they are cut only where whole ones would leave
    // much of the GPU idle: in the last round of equal tiles, or behind one that is too long.
    DEVICE bool cuts(const Params &p, const Load &load) const {
        if (load.light || !p.most_cuts)
            return p.most_cuts;
        bool equal = 4 * load.shortest >= 3 * load.longest;
        float tile = equal ? __fdividef(load.blocks(), load.tiles) : load.longest + TILE_OVERHEAD;
        float time = equal ? ceilf(__fdividef(heavy, tile)) * tile : tile;
        return time > all * (equal ? 1.125f : 1.5f) + CUT_COST;
    }
};

// Sorts the whole sequences by their longest tiles, to within a quarter. The order among equals
// depends on timing, and no result does. A bin counts sequences in its high word and tiles in its
// low.
struct Bins {
    using Count = unsigned long long;
    static constexpr int BINS = 128;
    Count *counts;

    DEVICE Count add(const Params &p, const Load &load) const {
        int bin = BINS - 1 - ((__float_as_int(load.longest) - __float_as_int(1)) >> 21);
        return atomicAdd(counts + bin, (Count)1 << 32 | load.tiles * p.head_tiles.value);
    }

    // Turns counts into starts, and returns the total.
    DEVICE Count accumulate() const {
        __syncthreads();
        Count own = threadIdx.x < BINS ? counts[threadIdx.x] : 0, total = 0;
        Count end = block_prefix_sum(own, total);
        if (threadIdx.x < BINS)
            counts[threadIdx.x] = end - own;
        __syncthreads();
        return total;
    }
};

DEVICE void cut_line(const Params &p, bool heavy, tlf_attention_work &work) {
    unsigned length = work.length, round = p.most_cuts * p.light_share * (heavy ? 8 : 1);
    unsigned rounds =
        min((length + round - 1) / round, heavy ? TLF_HEAVY_ROUNDS : TLF_LIGHT_ROUNDS);
    unsigned cuts = rounds * p.most_cuts;
    work.share = max((length + cuts - 1) / cuts, heavy ? LEAST_HEAVY_SHARE : LEAST_LIGHT_SHARE);
    work.shares = (length + work.share - 1) / work.share * p.head_tiles.value;
    work.slot_rows = heavy ? p.slot_rows : min(p.slot_rows, TLF_LIGHT_ROWS);
}

DEVICE void balance(const Params &p, tlf_attention_work &work) {
    __shared__ Bins::Count counts[Bins::BINS];
    Bins bins = {counts};
    Fair fair;
    bool all_cut = p.slot_rows <= TLF_LIGHT_ROWS && p.most_cuts, heavy = false;
    if (!all_cut) {
        if (threadIdx.x < Bins::BINS)
            counts[threadIdx.x] = 0;
        fair.measure(p);
    }
    for (int b = threadIdx.x; b - (int)threadIdx.x < p.batch.size; b += THREADS) {
        Load load(p, b);
        bool cut = fair.cuts(p, load);
        heavy |= cut && !load.light;
        if (!cut && load.tiles)
            bins.add(p, load);
        int end =
            block_prefix_sum(cut ? load.tiles * (load.longest + TILE_OVERHEAD) : 0, work.length);
        if (b < p.batch.size)
            p.cut_ends[b] = end;
    }
    if (!all_cut) {
        heavy = __syncthreads_or(heavy);
        Bins::Count total = bins.accumulate();
        work.whole_sequences = total >> 32;
        work.tiles = (int)total;
        for (int b = threadIdx.x; b < p.batch.size; b += THREADS) {
            Load load(p, b);
            if (p.cut_ends[b] > (b ? p.cut_ends[b - 1] : 0) || !load.tiles)
                continue;
            Bins::Count start = bins.add(p, load);
            p.whole_sequences[start >> 32] = b;
            p.whole_ends[start >> 32] = (int)start + load.tiles * p.head_tiles.value;
        }
    }
    if (work.length)
        cut_line(p, heavy, work);
}

// A warp zeroes these rows of a packed output.
DEVICE void zero_rows(const Params &p, int from, int to) {
    unsigned pieces = p.v_dim / 8, heads = p.head_tiles.value * p.pack.value;
    for (int64_t row = from; row < to; row++) {
        for (uint64_t i = lane_index(); i < (uint64_t)heads * pieces; i += 32) {
            int64_t head = i / pieces, piece = i - head * pieces;
            uint16_t *out = (uint16_t *)p.out + row * p.out_strides.row + head * p.out_strides.head;
            store_global128_if(true, out + 8 * piece, {0, 0, 0, 0});
            if (p.lse && !piece)
                p.lse[row * p.lse_strides.row + head * p.lse_strides.head] = -INFINITE;
        }
    }
}

// Each warp takes a run of rows, and looks for the gaps before, between and after the sequences.
// With offsets out of order a gap may cover another sequence, whose tiles write it afterwards.
DEVICE void zero_unused_rows(const Params &p) {
    int warps = (gridDim.x - 1) * WARPS, rows = (p.batch.q_tokens + warps - 1) / warps;
    int first = ((blockIdx.x - 1) * WARPS + threadIdx.x / 32) * rows;
    int end = min(first + rows, p.batch.q_tokens);
    for (int b = lane_index(); b - lane_index() <= p.batch.size; b += 32) {
        int start = 0, from = end, to = end;
        if (b <= p.batch.size) {
            int queries = b ? tlf_queries_of(&p.batch, b - 1, &start) : 0;
            from = max(start + queries, first);
            to = b < p.batch.size ? min(p.batch.cu_seqlens_q[b], end) : end;
        }
        for (unsigned gaps = __ballot_sync(ALL_LANES, from < to); gaps; gaps &= gaps - 1)
            zero_rows(p, __shfl_sync(ALL_LANES, from, __ffs(gaps) - 1),
                      __shfl_sync(ALL_LANES, to, __ffs(gaps) - 1));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_prepare(const __grid_constant__ Params p) {
    release_next_grid();
    wait_for_prior_grid();
    if (blockIdx.x > 0)
        return zero_unused_rows(p);
    tlf_attention_work work = {};
    if (p.balanced)
        balance(p, work);
    if (p.work && threadIdx.x == 0)
        *p.work = work;
}
