/* The model of a GEMM's time that the families share. Times are in SM cycles at 1.75 GHz. */
#ifndef TLF_GEMM_COST_H
#define TLF_GEMM_COST_H

#include "gemm/variants.h"

/* The blocks in a cluster. */
static inline int tlf_gemm_cluster(tlf_choice choice) {
    return (int)tlf_max(choice.splits, 1);
}

/* The blocks that run at once, in whole clusters. */
static inline int64_t tlf_gemm_slots(const tlf_gpu *gpu, tlf_choice choice) {
    int cluster = tlf_gemm_cluster(choice);
    return tlf_max(gpu->clusters[cluster], 1) * cluster;
}

/* The runs of at most so many tokens, and the blocks that would each take one tile of them. For
 * groups these are bounds. */
int64_t tlf_gemm_token_tiles(const tlf_gemm_shape *shape, int tokens);
int64_t tlf_gemm_blocks(const tlf_gemm_shape *shape, tlf_choice choice, int tokens);

double tlf_gemm_dram_bytes_per_cycle(const tlf_gpu *gpu);

/* Near their balance, arithmetic and memory each hold up the other. */
double tlf_gemm_overlap(double work, double load);

/* Of what comes before the first tile: a pass ahead, and a draw from the queue. */
double tlf_gemm_first_pass_cycles(const tlf_gemm_shape *shape, tlf_choice choice);

/* What a block takes for a tile of some width, where DRAM does not bind. */
typedef struct tlf_gemm_pace {
    double step; /* for each step of K */
    double fixed;
} tlf_gemm_pace;

/* `choice` has splits=1 for groups that make too many tiles to split. `busy` is the share of the
 * SMs that are at work. */
typedef tlf_gemm_pace (*tlf_gemm_pacer)(const tlf_gemm_shape *shape, tlf_choice choice, int width,
                                        double busy);

/* Of the whole call, in tiles of at most so many tokens. */
double tlf_gemm_cycles(const tlf_gemm_shape *shape, const tlf_gpu *gpu, tlf_choice choice,
                       int tokens, tlf_gemm_pacer pace);

#endif
