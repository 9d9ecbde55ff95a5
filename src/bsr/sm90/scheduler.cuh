// The scheduler warp, which runs ahead of the others and queues the block's tiles for them.
#pragma once

#include "bsr/sm90/tile.cuh"

template <class S>
struct Scheduler {
    static constexpr int PER_LANE = TLF_BSR_GREEDY_CLUSTERS / 32;
    static constexpr uint32_t NAME_MASK = 0xff;

    const tlf_bsr_params &p;
    TileQueue<S> queue;

    DEVICE int cluster() const { return blockIdx.x >> p.cluster_log2; }
    DEVICE int units() const { return p.schedule.bands * p.schedule.strips; }

    DEVICE void take(int index) {
        tlf_bsr_unit unit = tlf_bsr_unit_at(p.schedule, index);
        tlf_bsr_band band = p.bands[unit.band];
        queue.push({band.first_step, band.steps, band.row,
                    ((unit.strip << p.cluster_log2) + cluster_rank()) * S::COLUMNS});
    }

    DEVICE void deal() {
        for (int round = 1, index; (index = tlf_bsr_dealt(p.schedule, cluster(), round)) < units();
             round++)
            take(index);
    }

    // A unit is drawn when the consumers begin the one before.
    DEVICE void draw() {
        for (int round = 0, index; (index = S::units(p).draw(p.counter, round)) < units();
             round++) {
            auto taken = queue.ring;
            take(index);
            barrier_wait(taken.empty(), taken.parity);
        }
    }

    // In steps, of which the epilogue is worth about one.
    DEVICE uint32_t work_of(int index) const {
        tlf_bsr_unit unit = tlf_bsr_unit_at(p.schedule, min(index, units() - 1));
        return (p.bands[unit.band].steps + 1) * (NAME_MASK + 1);
    }

    // The lanes hold every cluster's work so far, with its number in the low byte, so one reduction
    // finds the next to come free. Each batch ends by taking off the least, so nothing overflows.
    DEVICE void share_greedily() {
        uint32_t loads[PER_LANE];
#pragma unroll
        for (int i = 0, name = lane_index(); i < PER_LANE; i++, name += 32)
            loads[i] = name < p.schedule.clusters ? work_of(name) + name : UINT32_MAX;
        uint32_t coming = work_of(p.schedule.clusters + lane_index());
        for (int first = p.schedule.clusters; first < units(); first += 32) {
            uint32_t held = coming, least = 0;
            coming = work_of(first + 32 + lane_index());
            __syncwarp();
            for (int lane = 0; lane < min(32, units() - first); lane++) {
                uint32_t work = __shfl_sync(ALL_LANES, held, lane);
                least = loads[0];
#pragma unroll
                for (int i = 1; i < PER_LANE; i++)
                    least = min(least, loads[i]);
                least = __reduce_min_sync(ALL_LANES, least);
#pragma unroll
                for (int i = 0; i < PER_LANE; i++)
                    loads[i] += loads[i] == least ? work : 0;
                if ((int)(least & NAME_MASK) == cluster())
                    take(first + lane);
            }
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                loads[i] -= loads[i] == UINT32_MAX ? 0 : least & ~NAME_MASK;
        }
    }

    // The plan has shared out the tiles. They can be shorter than a load takes, so 32 come at once.
    DEVICE void follow_list() {
        tlf_bsr_list list = p.lists[blockIdx.x];
        for (int first = list.first_tile; first < list.end_tile; first += 32) {
            Tile held = p.tiles[min(first + lane_index(), list.end_tile - 1)];
#pragma unroll 1
            for (int lane = 0; lane < min(32, list.end_tile - first); lane++)
                queue.push({0, __shfl_sync(ALL_LANES, held.steps, lane),
                            __shfl_sync(ALL_LANES, held.row, lane),
                            __shfl_sync(ALL_LANES, held.column, lane)});
        }
    }

    DEVICE void run() {
        if (b_is_sparse<S>(p)) {
            follow_list();
        } else if (p.counter) {
            draw();
        } else {
            take(cluster());
            p.schedule.greedy ? share_greedily() : deal();
        }
        queue.push({0, -1, 0, 0});
    }
};
