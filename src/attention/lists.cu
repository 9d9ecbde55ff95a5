// Lists the blocks of keys that each tile has to read: those that its key_blocks name, and of which
// the mask shows anything. A thread block makes one list.
//
// A list is its length and then its blocks, rising, as Keys::block() names them. Entry 0 of all the
// lists stands for the block of zeros that a tile with no keys takes.
#include "attention/keys.cuh"
#include "core/types.h"

constexpr int ROUND = 4096; // the blocks of keys that are judged at once

enum : uint32_t { NAMED = 1, SHOWS = 2, CHANGES = 4 };

// What a word of the mask's entries does.
struct Judge {
    int dtype;
    uint32_t hidden; // a word in which every entry hides its key

    DEVICE explicit Judge(int dtype)
        : dtype(dtype),
          hidden(dtype == TLF_BOOL  ? 0
                 : dtype == TLF_F32 ? 0xff800000
                                    : TLF_BY_16_BIT_TYPE(dtype, 0xfc00fc00, 0xff80ff80)) {}

    uint32_t shows = 0, changes = 0;

    DEVICE void add(uint32_t word) {
        shows |= word ^ hidden;
        changes |= dtype == TLF_BOOL ? (word - 0x01010101) & ~word & 0x80808080 : word;
    }

    DEVICE void add_entry(const char *at, int bytes) {
        add(bytes == 4   ? *(const uint32_t *)at
            : bytes == 2 ? *(const uint16_t *)at * 0x00010001u
                         : *(const uint8_t *)at * 0x01010101u);
    }

    DEVICE uint32_t verdict() const { return (shows ? SHOWS : 0) | (changes ? CHANGES : 0); }
};

DEVICE void name_blocks(const tlf_lists_params &l, const Tile &t, int first, int count,
                        uint32_t *flags) {
    const tlf_key_blocks &k = l.key_blocks;
    int named, each = tlf_quotient(k.keys, l.attention.block_keys);
    const int32_t *list = tlf_key_list(&k, t.sequence, t.head, t.query, &named);
    for (int i = threadIdx.x; i < named; i += blockDim.x) {
        int64_t block = (int64_t)list[i * k.index_strides[3]] * each - first;
        for (int j = 0; j < each; j++)
            if (block + j >= 0 && block + j < count)
                atomicOr(flags + block + j, NAMED);
    }
}

// A thread goes down a column of 16 bytes, through all the tile's rows or every few of them.
DEVICE void judge_mask(const Params &p, const Tile &t, int first, int count, uint32_t *flags) {
    int bytes = tlf_dtype_bytes(p.mask_dtype), width = 16 / bytes;
    int first_key = first * p.block_keys.value;
    int keys = min(count * p.block_keys.value, t.keys - first_key);
    int columns = (keys + width - 1) / width, queries = p.mask_strides[2] ? t.queries : 1;
    int heads = p.mask_strides[1] ? p.pack.value : 1;
    int step = max(min((int)blockDim.x / columns, queries), 1);
    int64_t row_bytes = p.mask_strides[2] * bytes;
    for (int i = threadIdx.x; i < columns * step; i += blockDim.x) {
        int key = i % columns * width;
        uint32_t *flag = flags + tlf_quotient(key, p.block_keys);
        if (!(atomicOr(flag, 0) & NAMED))
            continue;
        Judge judge(p.mask_dtype);
        for (int head = t.head; head < t.head + heads; head++) {
            const char *at = (const char *)p.mask + t.query * row_bytes +
                             (t.sequence * p.mask_strides[0] + head * p.mask_strides[1] +
                              (first_key + key) * p.mask_strides[3]) *
                                 bytes;
            if (p.mask_aligned && key + width <= keys) {
#pragma unroll 4
                for (int query = i / columns; query < queries; query += step) {
                    uint4 v = __ldcg((const uint4 *)(at + query * row_bytes));
                    judge.add(v.x), judge.add(v.y), judge.add(v.z), judge.add(v.w);
                }
                continue;
            }
            for (int query = i / columns; query < queries; query += step)
#pragma unroll 2
                for (int j = 0; j < min(width, keys - key); j++)
                    judge.add_entry(at + query * row_bytes + j * p.mask_strides[3] * bytes, bytes);
        }
        atomicOr(flag, judge.verdict());
    }
}

// One warp appends the blocks that have anything to show, and returns how many.
DEVICE int append_blocks(const Params &p, int first, int count, const uint32_t *flags,
                         int32_t *to) {
    int length = 0;
    for (int i = lane_index(); i - lane_index() < count; i += 32) {
        bool kept = i < count && (flags[i] & (NAMED | SHOWS)) == (NAMED | SHOWS);
        unsigned all = __ballot_sync(ALL_LANES, kept);
        if (kept)
            to[length + __popc(all & ((1u << lane_index()) - 1))] =
                (first + i) * p.block_keys.value + (flags[i] & CHANGES ? MASKED : 0);
        length += __popc(all);
    }
    return length;
}

extern "C" __global__ void __launch_bounds__(TLF_LISTS_THREADS)
    attention_lists(const __grid_constant__ tlf_lists_params l) {
    __shared__ uint32_t flags[ROUND];
    const Params &p = l.attention;
    int sequence = blockIdx.x, query_tile = tlf_take_digit(&sequence, l.query_tiles);
    int head_tile = tlf_take_digit(&sequence, l.head_tiles), length = 0;
    wait_for_prior_grid();
    release_next_grid();
    if (blockIdx.x == 0 && threadIdx.x == 0)
        p.lists[0] = 0;
    tlf_sequence s = tlf_sequence_of(&p.batch, sequence);
    if (query_tile >= tiles_of(p, s.queries))
        return;
    Tile t = tile_at<true>(p, sequence, s, head_tile, query_tile);
    int32_t *list = p.lists + list_of(p, sequence, head_tile, query_tile);
    for (int done = 0; done < t.blocks; done += ROUND) {
        int first = t.first + done, count = min(t.blocks - done, ROUND);
        for (int i = threadIdx.x; i < count; i += blockDim.x)
            flags[i] = (l.key_blocks.keys ? 0 : NAMED) | (p.mask ? 0 : SHOWS);
        __syncthreads();
        if (l.key_blocks.keys)
            name_blocks(l, t, first, count, flags);
        __syncthreads();
        if (p.mask)
            judge_mask(p, t, first, count, flags);
        __syncthreads();
        if (threadIdx.x < 32)
            length += append_blocks(p, first, count, flags, list + 1 + length);
        __syncthreads();
    }
    if (threadIdx.x == 0)
        *list = length;
}
