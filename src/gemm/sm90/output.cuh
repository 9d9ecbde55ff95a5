// The end of a tile. Two storer warps fetch its terms while it is multiplied. Consumers finish
// their sums, transpose them into the ring, and go on; the storers send that to out and free the
// stages.
//
// A gated warp has the same 8 rows of each half. A plain one has 16 neighbouring rows, so that a
// warpgroup's output is whole lines of 128 bytes.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/store.cuh"
#include "cuda/swizzle.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/shape.cuh"

// The unit of a stage that holds a consumer warp's rows h.
template <class S>
DEVICE int unit_of(const Params &p, int warp, int h) {
    return p.gated ? warp + h * S::WARPS : 2 * warp + h;
}

// The others send each chunk's sums to the block that finishes it, warp to warp.
template <class S, int COUNT>
DEVICE void sum_splits(const Params &p, const Tile &t, uint32_t mine, int warp,
                       float (&sums)[COUNT]) {
    constexpr int CHUNK_BYTES = CHUNK_SUMS * 128;
    int splits = p.splits.value, rank = cluster_rank(), chunks = chunks_of(t.tokens);
    int part_bytes = tlf_quotient(chunks + splits - 1, p.splits) * CHUNK_BYTES;
    uint32_t barrier = shared_base() + S::INBOX_BARRIERS_AT + 8 * warp,
             others = ((1 << chunks) - 1) & ~mine;

    // Lane r knows where this warp's share of block r's inbox starts. One in the ring wraps round.
    uint32_t ring_bytes = p.ring.stages * p.ring.stage_bytes, starts = ring_bytes, lap = 0;
    if (inbox_stages(p, t)) {
        barrier_wait_in_cluster(shared_base() + S::PLACES_BARRIER_AT, 0);
        starts =
            load_shared32(shared_base() + S::INBOX_PLACES_AT + 16 * min(lane_index(), splits - 1));
        lap = ring_bytes;
    }
    starts += warp * (splits - 1) * part_bytes;
    auto address = [&](uint32_t at) {
        return S::stage_at(p, 0) + 16 * lane_index() + min(at, at - lap);
    };
    for_chunks(others, sums, [&](int chunk, float *s) {
        int slot = chunk, owner = tlf_take_digit(&slot, p.splits);
        uint32_t to = address(__shfl_sync(ALL_LANES, starts, owner) +
                              (rank - (rank > owner)) * part_bytes + slot * CHUNK_BYTES);
        if (others >> chunk & 1) {
            send_floats(in_block(owner, to), {s[0], s[1], s[2], s[3]}, in_block(owner, barrier));
            send_floats(in_block(owner, to) + 512, {s[4], s[5], s[6], s[7]},
                        in_block(owner, barrier));
        }
    });
    uint32_t inbox = __shfl_sync(ALL_LANES, starts, rank);
    if (!mine)
        return;
    if (elect_one())
        barrier_expect(barrier, (splits - 1) * __popc(mine) * CHUNK_BYTES);
    barrier_wait_in_cluster(barrier, 0);
    for_chunks(mine, sums, [&](int chunk, float *s) {
        if (!(mine >> chunk & 1))
            return;
#pragma unroll 1
        for (int part = 0; part < splits - 1; part++) {
            uint32_t from = address(inbox + part * part_bytes);
            float4 low = load_shared_floats(from), high = load_shared_floats(from + 512);
            s[0] += low.x, s[1] += low.y, s[2] += low.z, s[3] += low.w;
            s[4] += high.x, s[5] += high.y, s[6] += high.z, s[7] += high.w;
        }
        inbox += CHUNK_BYTES;
    });
}

template <class T, int COUNT>
DEVICE void transpose_to(uint32_t region, const Params &p, uint32_t chunks, int warp,
                         float (&sums)[COUNT]) {
    int token = lane_index() % CHUNK;
    if (p.gated) {
        uint32_t to = region + swizzled(token * 64 + warp % 4 * 16, 64);
        for_chunks(chunks, sums, [&](int chunk, float *s) {
            if (chunks >> chunk)
                store_two_transposed(to + chunk * CHUNK * 64, T::pack(s[0], s[1]),
                                     T::pack(s[4], s[5]));
        });
    } else {
        uint32_t to = region + swizzled_piece(token, warp % 4 * 2 + lane_index() / CHUNK);
        for_chunks(chunks, sums, [&](int chunk, float *s) {
            uint4 matrices = {T::pack(s[0], s[1]), T::pack(s[4], s[5]), T::pack(s[2], s[3]),
                              T::pack(s[6], s[7])};
            if (chunks >> chunk)
                store_matrices<true>(to + chunk * CHUNK * 128, matrices);
        });
    }
}

// A consumer warp's part. `ring` stands after the tile's last step.
template <class S, int COUNT>
DEVICE void finish_tile(const Params &p, const Tile &t, int warp, Stages &ring,
                        const Ring<1> &terms_ring, float (&sums)[COUNT]) {
    uint32_t chunks = own_chunks(p, t), boxed = chunks & boxed_chunks(p, t);
    int row = lane_index() / 4;
    RowTerms terms[2];
    terms_ring.wait_full();
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float2 both =
            load_shared_pair(shared_base() + S::TERMS_AT + 8 * (8 * unit_of<S>(p, warp, h) + row));
        terms[h] = {both.x, both.y};
    }
    if (t.split)
        sum_splits<S>(p, t, chunks, warp, sums);
    finish_sums(
        p, chunks, terms,
        [](int token) { return load_shared_pair(shared_base() + S::TOKEN_SCALES_AT + 4 * token); },
        sums);
    store_elements(p, t, chunks & ~boxed, t.column + 8 * unit_of<S>(p, warp, 0) + row, 8, sums);
    if (output_stages(p, t)) {
        pass_inbox(p, t, ring);
        uint32_t region = S::region_at(p, ring, warp / 4);
#pragma unroll 1
        for (int i = 0; i < p.ring.output_stages; i++, ring.advance(p.ring.stages))
            ring.wait_full();
        p.out_dtype == TLF_F16 ? transpose_to<f16>(region, p, boxed, warp, sums)
                               : transpose_to<bf16>(region, p, boxed, warp, sums);
        fence_async_proxy();
    }
    barrier_arrive(terms_ring.empty());
}

template <class S>
DEVICE void fetch_terms(const Params &p, const Tile &t, int storer) {
    constexpr int HALF_ROWS = S::ROWS / 2, LANES = 32 * S::STORERS,
                  SCALES = (S::TOKENS + LANES - 1) / LANES;
    RowTerms terms[HALF_ROWS / 32];
#pragma unroll
    for (int i = 0; i < HALF_ROWS / 32; i++)
        terms[i] = terms_of<typename S::Format>(p, t, storer, 32 * i + lane_index());
#pragma unroll
    for (int i = 0; i < HALF_ROWS / 32; i++)
        store_shared_pair(shared_base() + S::TERMS_AT +
                              8 * (storer * HALF_ROWS + 32 * i + lane_index()),
                          {terms[i].scale, terms[i].bias});
    if (!p.a_scale.data)
        return;
    float scales[SCALES];
    int first = 32 * storer + lane_index();
#pragma unroll
    for (int i = 0; i < SCALES; i++)
        scales[i] = token_scale(p, t, first + i * LANES);
#pragma unroll
    for (int i = 0; i < SCALES; i++)
        if (first + i * LANES < S::TOKENS)
            store_shared32(shared_base() + S::TOKEN_SCALES_AT + 4 * (first + i * LANES),
                           __float_as_uint(scales[i]));
}

// These are the tile's own_chunks() that are boxed_chunks().
template <class S>
DEVICE void send_output(const Params &p, const Tile &t, int storer, const Stages &ring) {
    int columns = 64 >> p.gated, l = warp_uniform(p.ends ? 0 : t.l), top = warp_uniform(t.token);
    int left = warp_uniform(t.column), apart = t.split ? CHUNK * p.splits.value : CHUNK;
    int first = t.split ? CHUNK * cluster_rank() : 0, end = p.ends ? t.tokens & -CHUNK : t.tokens;
    if (!elect_one())
        return;
#pragma unroll 1
    for (int consumer = storer; consumer < S::CONSUMERS; consumer += S::STORERS) {
        uint32_t region = S::region_at(p, ring, consumer);
        int column = left + consumer * columns;
#pragma unroll 1
        for (int token = column < p.n ? first : end; token < end; token += apart)
            store_box_in_group(p.out_map, region + token * columns * 2, column, top + token, l);
    }
    close_box_group();
    wait_for_box_reads<0>();
}

template <class S>
DEVICE void store_tiles(const Params &p, int storer) {
    Stages ring = S::stages();
    Ring<1> terms = S::terms();
    typename S::Tiles tiles = S::tiles();
#pragma unroll 1
    for (Tile t; S::await(tiles, t); tiles.advance()) {
        fetch_terms<S>(p, t, storer);
        barrier_arrive(terms.full());
        terms.advance();
        ring.skip(t.end_step - t.step + inbox_stages(p, t), p.ring.stages);
        terms.wait_empty();
        barrier_arrive(tiles.empty());
        if (!output_stages(p, t))
            continue;
        send_output<S>(p, t, storer, ring);
#pragma unroll 1
        for (int i = 0; i < p.ring.output_stages; i++, ring.advance(p.ring.stages)) {
            __syncwarp();
            barrier_arrive_if(lane_index() < S::WARPS / S::STORERS, ring.empty());
        }
    }
}
