// Block-sparse products on Hopper: a persistent kernel whose tile is one band by COLUMNS of B.
//
// A scheduler warp names the tiles, three producer warps fill a ring with a step per stage, and one
// or two consumer warpgroups multiply.
//
// The blocks of a cluster work on the same band side by side: each loads a share of the step's
// pieces for all of them, so a stage is empty only when every block's consumers have released it.
//
// Where B is block-sparse too, each tile has steps of its own, which name the pieces of both
// matrices. That needs a stack of 1 and no cluster.
//
// Shared memory: the stages, each B's slices and then the pieces; the epilogue's buffers; barriers;
// each stage's header; the tile queue. B lies box after box. Row-major, a box is strips of 64
// columns with a swizzled line of 128 bytes per k. Column-major, it has a swizzled line of 32, 64
// or 128 bytes per column. Sparse, it has a row of unswizzled 8 x 8 matrices for each 8 of k.
#include "bsr/sm90/consumer.cuh"
#include "bsr/sm90/producer.cuh"
#include "bsr/sm90/scheduler.cuh"

constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

template <class S>
DEVICE void run(const tlf_bsr_params &p) {
    int warp = warp_index();
    if (warp == 0) {
        S::ring().init(1, 4 * S::CONSUMERS << p.cluster_log2);
        TileQueue<S>().init(!b_is_sparse<S>(p));
        S::units(p).init();
        barrier_init_fence();
        if (p.box_columns && elect_one())
            prefetch_map(p.b_map);
    }
    __syncwarp();
    cluster_arrive_relaxed();
    cluster_wait();
    wait_for_prior_grid();
    release_next_grid();

    if (warp < 4) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp < PRODUCERS)
            b_is_sparse<S>(p) ? produce_pairs<S>(p, warp) : produce<S>(p, warp);
        else
            Scheduler<S>{p, {}}.run();
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        int consumer = warp / 4 - 1;
        if (consumer < S::CONSUMERS)
            consume<S>(p, consumer, warp % 4);
    }
}

#define VARIANT(name, height, stack, columns)                                                      \
    extern "C" __global__ void __launch_bounds__(TLF_BSR_THREADS, 1)                               \
        tlf_bsr_##name(const __grid_constant__ tlf_bsr_params params) {                            \
        run<Shape<height, stack, columns>>(params);                                                \
    }
#include "bsr/sm90/variants.def"
