// A ring of shared-memory stages between a producer and its consumers.
//
// Each stage has two barriers: `full` ends a phase when the data has landed, and `empty` when every
// consumer has let go of it. Each party walks the ring with its own copy of this struct.
#pragma once

#include "cuda/ptx/barrier.cuh"

template <int STAGES>
struct Ring {
    static constexpr int BYTES = 16 * STAGES;

    uint32_t barriers;
    uint32_t stage = 0, parity = 0;

    DEVICE explicit Ring(uint32_t address) : barriers(address) {}

    // After so many steps. A count takes fewer registers to keep than a ring.
    DEVICE Ring(uint32_t address, uint32_t steps)
        : barriers(address), stage(steps % STAGES), parity(steps / STAGES % 2) {}

    DEVICE uint32_t full() const { return barriers + 16 * stage; }
    DEVICE uint32_t empty() const { return full() + 8; }

    DEVICE void init_stage(int which, int fillers, int users) const {
        barrier_init(barriers + 16 * which, fillers);
        barrier_init(barriers + 16 * which + 8, users);
    }

    // Called by a whole warp, before barrier_init_fence().
    DEVICE void init(int fillers, int users) const {
        if (elect_one()) {
#pragma unroll
            for (int i = 0; i < STAGES; i++)
                init_stage(i, fillers, users);
        }
    }

    DEVICE void wait_empty() const {
        barrier_wait(empty(), parity ^ 1);
    }
    DEVICE void wait_empty_in_cluster() const {
        barrier_wait_in_cluster(empty(), parity ^ 1);
    }
    DEVICE void wait_full() const {
        barrier_wait(full(), parity);
    }

    // One arrival for the calling warp. If it read the stage with ordinary loads, a proxy fence
    // must come before the copy engine refills it.
    DEVICE void release() const {
        barrier_arrive_for_warp_if(true, empty());
    }

    // A ring may use fewer stages than it has barriers for.
    DEVICE void advance(uint32_t stages = STAGES) {
        bool wraps = stage == stages - 1;
        stage = wraps ? 0 : stage + 1;
        parity ^= wraps;
    }

    DEVICE void skip(uint32_t count, uint32_t stages) {
        uint32_t laps = (stage + count) / stages;
        stage += count - laps * stages;
        parity ^= laps & 1;
    }
};
