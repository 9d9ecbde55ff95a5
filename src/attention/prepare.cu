// The first pass of attention. Block 0 zeroes the counters and, for a balanced order, shares out
// the work as schedule.cuh describes. Any other blocks zero the rows that belong to no sequence.
#include "attention/line.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/number.cuh"

constexpr int THREADS = TLF_PREPARE_THREADS, WARPS = THREADS / 32;

// In blocks of keys: what cutting heavy tiles costs, and the least that makes a share of them.
constexpr int CUT_COST = 4, LEAST_HEAVY_SHARE = 4;

// One sequence's work, for one tile of heads.
struct Load {
    tlf_sequence s = {};
    int tiles = 0, first = 0, last = 0; // the tiles, and the lengths of two
    bool light = true;

    DEVICE Load(const Params &p, int b) {
        if (b >= p.batch.size)
            return;
        s = tlf_sequence_of(&p.batch, b);
        tiles = tiles_of(p, s.queries);
        light = s.queries <= TLF_LIGHT_ROWS && s.queries * p.pack.value <= TLF_LIGHT_ROWS;
        first = length_of(p, b, s, 0);
        last = tiles > 1 ? length_of(p, b, s, tiles - 1) : first;
    }

    DEVICE int longest() const { return max(first, last); }
    DEVICE float mean() const { return 0.5f * (first + last); }
    DEVICE bool is_flat() const { return 4 * min(first, last) >= 3 * longest(); }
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

// Each running block's fair part of the light tiles' work, and of the heavy ones'. `flat` is the
// part of `heavy` in sequences whose tiles are about equal.
struct Fair {
    float light = 0, heavy = 0, flat = 0;

    DEVICE void measure(const Params &p) {
        __shared__ float3 sums[WARPS];
        float3 own = {};
        float scale = __fdividef(p.head_tiles.value, p.workers);
        for (int b = threadIdx.x; b < p.batch.size; b += THREADS) {
            Load load(p, b);
            float work = load.tiles * load.mean() * scale;
            (load.light ? own.x : own.y) += work;
            own.z += !load.light && load.is_flat() ? work : 0;
        }
        own = {warp_prefix_sum(own.x), warp_prefix_sum(own.y), warp_prefix_sum(own.z)};
        if (lane_index() == 31)
            sums[threadIdx.x / 32] = own;
        __syncthreads();
#pragma unroll
        for (float3 sum : sums)
            light += sum.x, heavy += sum.y, flat += sum.z;
    }

    // Heavy tiles have large partial results, so they are cut only where whole ones would leave
    // much of the GPU idle: the last round of equal tiles, unless shorter ones fill it, or all if
    // the longest holds up the rest.
    DEVICE int tiles_to_cut(const Params &p, const Load &load) const {
        if (load.light || !p.most_cuts)
            return p.most_cuts ? load.tiles : 0;
        if (!load.is_flat())
            return load.longest() > 1.5f * (light + heavy) + CUT_COST ? load.tiles : 0;
        float rounds = __fdividef(flat, load.mean());
        if (ceilf(rounds) * load.mean() <= 1.04f * (light + heavy) + CUT_COST)
            return 0;
        return load.tiles - (int)__fdividef(load.tiles * floorf(rounds), rounds);
    }
};

// Sorts the whole sequences by their mean tiles, to within a quarter, so one whose tiles are all
// long comes before one that ends on short tiles. The order among equals depends on timing, and no
// result does. A bin counts sequences in its high word and tiles in its low.
struct Bins {
    using Count = unsigned long long;
    static constexpr int BINS = 128;
    Count *counts;

    // A whole warp calls this, and each lane with tiles gets its bin's count before it. An atomic
    // of 64 bits is a loop that only one lane wins at a time, so one lane adds for all of its bin.
    DEVICE Count add(const Params &p, const Load &load, int tiles) const {
        int bin = BINS - 1 - ((__float_as_int(load.mean()) - __float_as_int(1)) >> 21);
        unsigned own = tiles * p.head_tiles.value, before = 0, total = 0;
        unsigned peers = __match_any_sync(ALL_LANES, tiles ? bin : -1);
        if (!__any_sync(ALL_LANES, tiles))
            return 0;
#pragma unroll 8
        for (int lane = 0; lane < 32; lane++) {
            unsigned other = __shfl_sync(ALL_LANES, own, lane) * (peers >> lane & 1);
            before += lane < lane_index() ? other : 0;
            total += other;
        }
        int rank = __popc(peers & ((1u << lane_index()) - 1));
        Count start =
            tiles && !rank ? atomicAdd(counts + bin, (Count)__popc(peers) << 32 | total) : 0;
        return __shfl_sync(ALL_LANES, start, __ffs(peers) - 1) + ((Count)rank << 32 | before);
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

// Shares of the main queue come last, and fill the gaps that the last whole tiles leave: about a
// third of a tile for each block, since memory could not deliver more. The others may go early.
DEVICE void cut_line(const Params &p, unsigned length, bool heavy, const Fair &fair,
                     tlf_attention_work &work) {
    unsigned round = p.most_cuts * p.light_share;
    unsigned rounds = heavy ? 1 : min((length + round - 1) / round, TLF_LIGHT_ROUNDS);
    work.share =
        share_of(length, rounds * p.most_cuts, heavy ? LEAST_HEAVY_SHARE : LEAST_LIGHT_SHARE);
    work.slot_rows = heavy ? p.slot_rows : min(p.slot_rows, TLF_LIGHT_ROWS);
    int shares = (length + work.share - 1) / work.share * p.head_tiles.value, early = 0;
    if (work.tiles) {
        float tile = __fdividef(fair.heavy * p.workers, work.tiles);
        early = __fdividef(fmaxf(fair.light - 0.36f * tile, 0) * p.workers, work.share);
    }
    work.queued[1] = min(early, shares);
    work.queued[0] += shares - work.queued[1];
}

DEVICE void balance(const Params &p, tlf_attention_work &work) {
    __shared__ Bins::Count counts[Bins::BINS];
    Bins bins = {counts};
    Fair fair;
    bool heavy = false;
    int own = 0, length = 0;
    if (threadIdx.x < Bins::BINS)
        counts[threadIdx.x] = 0;
    fair.measure(p);
    for (int b = threadIdx.x; b - lane_index() < p.batch.size; b += THREADS) {
        Load load(p, b);
        tlf_cut cut = {fair.tiles_to_cut(p, load), load.first};
        if (cut.tiles > 1)
            cut.length = max(cut.length, length_of(p, b, load.s, cut.tiles - 1));
        bins.add(p, load, load.tiles - cut.tiles);
        heavy |= cut.tiles && !load.light;
        own += cut.tiles * cut.length;
        if (b < p.batch.size)
            p.cuts[b] = cut;
    }
    heavy = __syncthreads_or(heavy);
    block_prefix_sum(own, length);
    Bins::Count total = bins.accumulate();
    work.whole_sequences = total >> 32;
    work.queued[0] = work.tiles = (int)total;
    for (int b = threadIdx.x; b - lane_index() < p.batch.size; b += THREADS) {
        Load load(p, b);
        int tiles = load.tiles ? load.tiles - p.cuts[b].tiles : 0;
        Bins::Count start = bins.add(p, load, tiles);
        if (tiles) {
            p.whole_sequences[start >> 32] = b;
            p.whole_ends[start >> 32] = (int)start + tiles * p.head_tiles.value;
        }
    }
    if (length)
        cut_line(p, length, heavy, fair, work);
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
    tlf_attention_work work = {.share = 1};
    if (p.cuts)
        balance(p, work);
    if (p.work && threadIdx.x == 0)
        *p.work = work;
}
