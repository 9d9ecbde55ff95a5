/* The model of attention's time that the families share. */
#ifndef TLF_ATTENTION_COST_H
#define TLF_ATTENTION_COST_H

#include "attention/layout.h"

/* In SM cycles at 1.75 GHz. Where lengths are on the device, it is a mean over likely ones. */
double tlf_attention_cycles(const tlf_attention_shape *shape, const tlf_gpu *gpu,
                            const tlf_attention_plan *plan);

#endif
