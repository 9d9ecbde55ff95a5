/* A variant and its run-time choices, to and from the text "name,splits=4". */
#ifndef TLF_CORE_CHOICE_H
#define TLF_CORE_CHOICE_H

#include "core/variant.h"

/* In a request, NULL and 0 leave a field to the planner. In a plan, 0 marks a choice that the
 * variant does not have. */
typedef struct tlf_choice {
    const tlf_variant *variant;
    int splits;  /* the parts that the reduction is cut into */
    int cluster; /* the thread blocks that share a load */
    int stages;  /* the depth of the ring */
    int band;    /* the tile order: how many tiles of one side are at work together */

    /* These are 1 for off and 2 for on. */
    int queue;   /* blocks draw their tiles from a counter, so that a busy SM holds up nothing */
    int balance; /* a first pass shares out the work by the lengths that it finds on the device */

    int tokens; /* the most in a tile */

    bool loose_stages; /* a former variant took so many, and today's may run with fewer */
} tlf_choice;

enum { TLF_OFF = 1, TLF_ON = 2 };

enum {
    TLF_CHOICE_SPLITS = 1,
    TLF_CHOICE_CLUSTER = 2,
    TLF_CHOICE_STAGES = 4,
    TLF_CHOICE_BAND = 8,
    TLF_CHOICE_QUEUE = 16,
    TLF_CHOICE_BALANCE = 32,
    TLF_CHOICE_TOKENS = 64
};

/* Refuses, as unsupported, a request with a choice outside the set `offered`. */
tlf_status tlf_check_choices(tlf_choice request, unsigned offered);

/* `foreign` are the other back end's variants, which are refused as unsupported, not as unknown. */
tlf_status tlf_parse_choice(const char *text, const tlf_variants *own, const tlf_variants *foreign,
                            tlf_choice *choice);

void tlf_format_choice(tlf_choice choice, char *text, size_t size);

#endif
