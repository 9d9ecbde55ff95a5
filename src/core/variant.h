/* An operator's kernels, as rows of one shape for all operators and families. */
#ifndef TLF_CORE_VARIANT_H
#define TLF_CORE_VARIANT_H

#include "core/family.h"

/* TLF_COST(NAME, value) defines a constant of a cost model. bench/costs fits these and the
 * variants' costs to timings, in a build of its own where they can change. */
#ifdef TLF_FITTING
void tlf_register_cost(const char *file, const char *name, double *value);
#define TLF_FITTED
#define TLF_COST(name, value)                                                                      \
    static double name;                                                                            \
    __attribute__((constructor)) static void register_##name(void) {                               \
        tlf_register_cost(__FILE__, #name, &name);                                                 \
    }                                                                                              \
    static double name = (value)
#else
#define TLF_FITTED const
#define TLF_COST(name, value) static const double name = (value)
#endif

/* Each operator's variants.h says what these count. */
typedef struct tlf_tile {
    int rows, columns, depth;
    int part_rows; /* a smaller number of rows that the kernel also works in */
} tlf_tile;

typedef struct tlf_variant {
    const char *name;
    tlf_family_id family;
    tlf_tile tile;
    unsigned types;    /* the element types that it is built for */
    unsigned features; /* those of its operator that it serves, one bit each */
    unsigned choices;  /* the TLF_CHOICE_* that it takes */
    int threads, shared_bytes;
    int blocks_per_sm;          /* the most that its registers allow */
    double cost;                /* of a step of its main loop, in its cost model's unit */
    struct tlf_kernel *kernels; /* one for each of `types`, in their order */
} tlf_variant;

/* One family's variants. An operator puts it first in a struct with that family's functions. */
typedef struct tlf_variant_table {
    TLF_FITTED tlf_variant *rows;
    int count;
} tlf_variant_table;

/* A name from an earlier release. Unless a variant still has it, it stands for the first of its
 * family with these features and the nearest number of columns. */
typedef struct tlf_former_variant {
    const char *name;
    tlf_family_id family;
    unsigned features;
    int columns;
    int stages; /* the most that it took */
} tlf_former_variant;

typedef struct tlf_variants {
    const tlf_variant_table *families[TLF_FAMILY_COUNT]; /* NULL where a family has none */
    const char *const *features;      /* by bit, each as the end of "it does not serve ..." */
    const tlf_former_variant *former; /* optional, ending in a NULL name */
} tlf_variants;

/* Defines tlf_OPERATOR_variants from each tlf_OPERATOR_FAMILY that is linked in. */
#define TLF_DECLARE_FAMILY(name, target, lowest, highest, kib, cluster, early, tried, fallback,    \
                           op)                                                                     \
    extern const tlf_##op##_family tlf_##op##_##name __attribute__((weak, visibility("hidden")));
#define TLF_LIST_FAMILY(name, target, lowest, highest, kib, cluster, early, tried, fallback, op)   \
    &tlf_##op##_##name.table,
#define TLF_DEFINE_VARIANTS(op, ...)                                                               \
    TLF_FAMILIES(TLF_DECLARE_FAMILY, op)                                                           \
    const tlf_variants tlf_##op##_variants = {{TLF_FAMILIES(TLF_LIST_FAMILY, op)},                 \
                                              .features = __VA_ARGS__}

/* Counts through all families. NULL past the last, or if `variants` is NULL. */
static inline TLF_FITTED tlf_variant *tlf_variant_at(const tlf_variants *variants, int index) {
    for (int i = 0; variants && index >= 0 && i < TLF_FAMILY_COUNT; i++) {
        const tlf_variant_table *table = variants->families[i];
        if (table && index < table->count)
            return &table->rows[index];
        index -= table ? table->count : 0;
    }
    return NULL;
}

#endif
