#include "bsr/variants.h"

#include "core/integers.h"

static const char *const names[] = {
#define VARIANT(name, height, stack, columns) #name,
#include "bsr/variants.def"
#undef VARIANT
};

const tlf_variant_names tlf_bsr_names = {names, TLF_COUNT(names)};

const tlf_bsr_variant tlf_bsr_variants[] = {
#define VARIANT(name, height, stack, columns) {height, stack, columns},
#include "bsr/variants.def"
#undef VARIANT
};
