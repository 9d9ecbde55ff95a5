/* An H100 SXM as the planners see it. The counts of clusters differ a little from card to card, and
 * a fit of the costs needs those of the card that was timed. */
#ifndef TESTS_H100_H
#define TESTS_H100_H

#include "core/gpu.h"

static const tlf_gpu H100 = {.memory_speed = 1,
                             .l2_bytes = 50 << 20,
                             .family = TLF_FAMILY_sm90,
                             .compute_capability = 90,
                             .sms = 132,
                             .sm_shared_bytes = 228 << 10,
                             .clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

#endif
