/* Which cluster computes which tiles, in which order.
 *
 * A unit is one band times a strip: the columns of B that one cluster covers. Units form one list.
 * It opens with the outsized bands, which would leave a long tail if they came late. The rest go
 * panel by panel, so that the columns in flight stay in L2, and within a panel by length: falling
 * in the last, rising in the one before, and so on, so that neighbours are about equally long.
 *
 * In a long product, clusters draw the units from a counter in the workspace, so that one whose SM
 * is busy takes fewer. Otherwise each unit goes to the cluster with the least work so far, which
 * every block works out for itself. Where tiles are too short to hide that, the list is dealt out
 * forwards and backwards in turn.
 *
 * The portable kernels have no warp to spare, and always deal. That cannot even out outsized bands,
 * so where those matter each unit gets a block of its own, which starts as another ends. */
#ifndef TLF_BSR_SCHEDULE_H
#define TLF_BSR_SCHEDULE_H

#include "core/integers.h"

/* Limits of the greedy schedule, which keeps each cluster's work and number in one register. */
enum { TLF_BSR_GREEDY_CLUSTERS = 160, TLF_BSR_GREEDY_STEPS = 1 << 16 };

typedef struct tlf_bsr_schedule {
    int32_t clusters; /* at most the number of units */
    int32_t bands;
    int32_t outsized;
    int32_t strips;
    int32_t panel_strips;
    int32_t greedy;
} tlf_bsr_schedule;

typedef struct tlf_bsr_unit {
    int32_t band; /* its rank by length */
    int32_t strip;
} tlf_bsr_unit;

TLF_INLINE tlf_bsr_unit tlf_bsr_unit_at(tlf_bsr_schedule s, int32_t index) {
    int32_t first = 0, width = s.strips, rising = 0, lowest = 0;
    if (index >= s.outsized * s.strips) {
        int32_t bands = s.bands - s.outsized;
        index -= s.outsized * s.strips;
        first = index / (bands * s.panel_strips) * s.panel_strips;
        index -= first * bands;
        width = (int32_t)tlf_min(s.panel_strips, s.strips - first);
        rising = (s.strips - first - 1) / s.panel_strips % 2;
        lowest = s.outsized;
    }
    tlf_bsr_unit unit = {rising ? s.bands - 1 - index / width : lowest + index / width,
                         first + index % width};
    return unit;
}

/* A cluster's place in the list when it is dealt out. Past the end, the cluster has finished. */
TLF_INLINE int32_t tlf_bsr_dealt(tlf_bsr_schedule s, int32_t cluster, int32_t round) {
    return round * s.clusters + (round % 2 ? s.clusters - 1 - cluster : cluster);
}

#endif
