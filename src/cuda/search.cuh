// A warp's search of a rising array, 32 ways at each step.
#pragma once

#include "cuda/ptx/thread.cuh"

// The index of the first of `count` ends that lies past `target`. There is one.
DEVICE int find_end(const int32_t *ends, int count, int target) {
    int found = 0;
#pragma unroll 1
    for (int shift = (31 - __clz(count)) / 5 * 5; shift >= 0; shift -= 5) {
        int64_t probe = found + ((int64_t)(lane_index() + 1) << shift) - 1;
        found += __popc(__ballot_sync(ALL_LANES, probe < count && ends[probe] <= target)) << shift;
    }
    return found;
}
