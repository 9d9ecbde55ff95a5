// A stable counting sort of slots by expert, in which no block waits for another: each counts all
// the slots, which is quick beside the products, and then gives rows to its own run of them.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "moe/params.h"

DEVICE int64_t slot_offset(const tlf_moe_params &p, const tlf_moe_view &view, int slot) {
    int choice = tlf_take_digit(&slot, p.top_k);
    return slot * view.row_stride + choice * view.column_stride;
}

// -1 for an id outside the shard.
DEVICE int expert_of(const tlf_moe_params &p, int slot) {
    int64_t at = slot_offset(p, p.ids, slot);
    int64_t id = p.ids.dtype == TLF_I64 ? ((const int64_t *)p.ids.data)[at]
                                        : ((const int32_t *)p.ids.data)[at];
    uint64_t expert = (uint64_t)id - p.first_expert;
    return expert < p.experts ? (int)expert : -1;
}

struct Sort {
    int before[TLF_MAX_GROUPS]; // each expert's slots ahead of the block's, and then its next row
    int after[TLF_MAX_GROUPS];

    // This touches no global memory.
    DEVICE void clear(const tlf_moe_params &p) {
        for (int e = threadIdx.x; e < p.experts; e += blockDim.x)
            before[e] = after[e] = 0;
        __syncthreads();
    }

    DEVICE void count(const tlf_moe_params &p, int first) {
        constexpr int AT_ONCE = 4;
        for (int base = threadIdx.x; base < p.slots; base += AT_ONCE * blockDim.x) {
            int experts[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                experts[i] =
                    base + i * blockDim.x < p.slots ? expert_of(p, base + i * blockDim.x) : -1;
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (experts[i] >= 0)
                    atomicAdd((base + i * blockDim.x < first ? before : after) + experts[i], 1);
        }
    }

    // By one warp. A lane's run of experts is odd, so that lanes share no bank.
    DEVICE void find_starts(const tlf_moe_params &p) {
        int run = (p.experts + 31) / 32 | 1, first = lane_index() * run,
            end = min(first + run, p.experts), own = 0;
        for (int e = first; e < end; e++)
            own += before[e] + after[e];
        int row = warp_prefix_sum(own) - own;
        for (int e = first; e < end; e++) {
            before[e] += row;
            row = before[e] + after[e];
            if (blockIdx.x == 0)
                p.ends[e] = row;
        }
        if (blockIdx.x == 0 && lane_index() < 2)
            p.counters[lane_index()] = 0;
    }

    // By one warp, for 32 slots.
    DEVICE int next_row(int expert) {
        __syncwarp();
        uint32_t same = __match_any_sync(ALL_LANES, expert);
        int row = expert < 0 ? -1 : before[expert] + __popc(same & ((1u << lane_index()) - 1));
        __syncwarp();
        if (expert >= 0 && same >> lane_index() == 1)
            before[expert] = row + 1;
        return row;
    }

    // The whole block sets p.rows for slots `first` to `end`. A barrier must follow before it reads
    // them.
    DEVICE void run(const tlf_moe_params &p, int first, int end) {
        auto own_expert = [&](int base) {
            return base + lane_index() < end ? expert_of(p, base + lane_index()) : -1;
        };
        int expert = threadIdx.x < 32 ? own_expert(first) : -1;
        count(p, first);
        __syncthreads();
        if (threadIdx.x >= 32)
            return;
        find_starts(p);
        for (int base = first; base < end; base += 32) {
            int next = own_expert(base + 32), row = next_row(expert);
            if (base + lane_index() < end)
                p.rows[base + lane_index()] = row;
            expert = next;
        }
    }
};
