/* The block-sparse kernels that a plan can choose from. */
#ifndef TLF_BSR_VARIANTS_H
#define TLF_BSR_VARIANTS_H

#include "core/choice.h"

extern const tlf_variant_names tlf_bsr_names;

#endif
