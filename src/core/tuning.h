/* The tuning that the process has loaded, and the keys by which calls find their entries. */
#ifndef TLF_CORE_TUNING_H
#define TLF_CORE_TUNING_H

#include "core/tuning_file.h"

#include <stdbool.h>

typedef struct tlf_key {
    char text[TLF_PROBLEM_BYTES];
    size_t length;
} tlf_key;

void tlf_key_begin(tlf_key *key, const char *operation);

/* Appends " name=value" if the value is positive. So a new option leaves older keys valid. */
void tlf_key_add(tlf_key *key, const char *name, int64_t value);

/* True once it is known that nothing is loaded. It is one atomic load. */
bool tlf_tuning_absent(void);

/* Copies the entry's variant, or "" for none. The first search reads TILEFISH_TUNING; if that
 * failed, every search fails with its message until a load succeeds. */
tlf_status tlf_tuning_find(const char *gpu, const tlf_key *key, char variant[TLF_VARIANT_BYTES]);

#endif
