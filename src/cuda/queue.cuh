// A queue of tiles that is only a counter in global memory, drawn from by whole clusters.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/shared.cuh"

// One warp in each of a cluster's `blocks` calls these. The first block draws for all, once the
// others have said that they are ready for its mail.
struct ClusterQueue {
    static constexpr int BYTES = 32;

    uint32_t mail; // a multiple of 16
    int blocks;

    DEVICE uint32_t barrier() const { return mail + 16; }

    // Before barrier_init_fence().
    DEVICE void init() const {
        if (blocks > 1 && elect_one())
            barrier_init(barrier(), cluster_rank() ? 1 : blocks - 1);
    }

    DEVICE int draw(int32_t *counter, int round) const {
        if (blocks == 1)
            return draw_number(counter);
        if (cluster_rank() == 0) {
            int index = draw_number(counter), rank = lane_index() + 1;
            barrier_wait_in_cluster(barrier(), round & 1);
            __syncwarp();
            if (rank < blocks)
                send_floats(in_block(rank, mail), {__int_as_float(index)},
                            in_block(rank, barrier()));
            __syncwarp();
            return index;
        }
        if (elect_one())
            barrier_expect(barrier(), 16);
        __syncwarp();
        release_shared_to_cluster();
        barrier_arrive_remote_if<true>(lane_index() == 0, in_block(0, barrier()));
        barrier_wait_in_cluster(barrier(), round & 1);
        return warp_uniform(load_shared32(mail));
    }
};
