/* A variant and its run-time choices, to and from the text "name,splits=4". */
#ifndef TLF_CORE_CHOICE_H
#define TLF_CORE_CHOICE_H

#include "core/status.h"

typedef struct tlf_variant_names {
    const char *const *names;
    int count;
} tlf_variant_names;

#define TLF_ANY_VARIANT (-1)

/* In a request, TLF_ANY_VARIANT and 0 leave a field to the planner. In a plan, 0 marks a choice
 * that the variant does not have. */
typedef struct tlf_choice {
    int variant; /* an index into the back end's names */
    int splits;  /* the parts that the reduction is cut into */
    int cluster; /* the thread blocks that share a load */
    int stages;  /* the depth of the ring */
    int band;    /* the tile order: how many tiles of one side are at work together */
} tlf_choice;

enum { TLF_CHOICE_SPLITS = 1, TLF_CHOICE_CLUSTER = 2, TLF_CHOICE_STAGES = 4, TLF_CHOICE_BAND = 8 };

/* Refuses, as unsupported, a request with a choice outside the set `offered`. */
tlf_status tlf_check_choices(tlf_choice request, unsigned offered, tlf_variant_names own);

/* `foreign` are the other back end's names, which are refused as unsupported, not as unknown. */
tlf_status tlf_parse_choice(const char *text, tlf_variant_names own, tlf_variant_names foreign,
                            tlf_choice *choice);

void tlf_format_choice(tlf_choice choice, tlf_variant_names own, char *text, size_t size);

#endif
