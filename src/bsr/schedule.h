/* Which cluster computes which tiles, in which order, with no counter on the device.
 *
 * A unit is one band times the columns of B that one cluster covers. Units are listed panel by
 * panel, so that the columns in flight stay in L2. Within a panel they go band by band in order of
 * length, falling in one panel and rising in the next, so that neighbours in the list are about
 * equally long. The list is dealt out in rounds, forwards and then backwards, which cancels the
 * slope that is left. */
#ifndef TLF_BSR_SCHEDULE_H
#define TLF_BSR_SCHEDULE_H

#include "core/integers.h"

typedef struct tlf_bsr_schedule {
    int32_t clusters;
    int32_t bands;
    int32_t strips;       /* units across B */
    int32_t panel_strips; /* and across a panel */
} tlf_bsr_schedule;

typedef struct tlf_bsr_unit {
    int32_t band; /* its rank by length, or -1 when the cluster has finished */
    int32_t strip;
} tlf_bsr_unit;

TLF_INLINE tlf_bsr_unit tlf_bsr_unit_at(tlf_bsr_schedule s, int32_t cluster, int32_t round) {
    tlf_bsr_unit unit = {-1, 0};
    int32_t index = round * s.clusters + (round % 2 ? s.clusters - 1 - cluster : cluster);
    if (index >= s.bands * s.strips)
        return unit;
    int32_t panel = index / (s.bands * s.panel_strips), first = panel * s.panel_strips;
    int32_t width = (int32_t)tlf_min(s.panel_strips, s.strips - first);
    int32_t panels_after = (s.strips - first - 1) / s.panel_strips;
    index -= first * s.bands;
    unit.band = panels_after % 2 ? s.bands - 1 - index / width : index / width;
    unit.strip = first + index % width;
    return unit;
}

#endif
