#include "bsr/variants.h"

#include "bsr/params.h"

static const char *const names[] = {
#define HOPPER(name, ...) #name,
#define PORTABLE(name, ...) #name,
#include "bsr/variants.def"
};

const tlf_variant_names tlf_bsr_names = {names, TLF_COUNT(names)};

const tlf_bsr_variant tlf_bsr_variants[] = {
#define HOPPER(name, height, stack, columns)                                                       \
    {TLF_SM90, height, stack, columns, TLF_BSR_THREADS, TLF_BSR_SHARED_BYTES, 1},
#define PORTABLE(name, height, columns, threads, stages, blocks)                                   \
    {TLF_SM80, height,  1,                                                                         \
     columns,  threads, (stages) * ((height) + (columns)) * TLF_BSR_STAGE_DEPTH * 2,               \
     blocks},
#include "bsr/variants.def"
};
