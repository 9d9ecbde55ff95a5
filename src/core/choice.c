#include "core/choice.h"

#include "core/integers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CHOICE_VALUE = 1024 };

static const char *const key_names[] = {"splits", "cluster", "stages", "band"};
static const tlf_variant_names keys = {key_names, TLF_COUNT(key_names)};

static int *value_of(tlf_choice *choice, int key) {
    int *values[] = {&choice->splits, &choice->cluster, &choice->stages, &choice->band};
    return values[key];
}

static int find(tlf_variant_names list, const char *name, size_t length) {
    for (int i = 0; i < list.count; i++)
        if (strlen(list.names[i]) == length && !memcmp(list.names[i], name, length))
            return i;
    return -1;
}

tlf_status tlf_parse_choice(const char *text, tlf_variant_names own, tlf_variant_names foreign,
                            tlf_choice *choice) {
    *choice = (tlf_choice){.variant = TLF_ANY_VARIANT};
    if (!text)
        return TLF_OK;
    size_t length = strcspn(text, ",");
    choice->variant = find(own, text, length);
    if (choice->variant < 0)
        return find(foreign, text, length) >= 0
                   ? TLF_REFUSE("exec.variant is \"%.99s\", which is for another back end", text)
                   : TLF_INVALID("exec.variant is \"%.99s\"; expected a name that `tilefish info` "
                                 "lists for this operator",
                                 text);
    for (const char *at = text + length; *at;) {
        length = strcspn(++at, "=,");
        int key = find(keys, at, length);
        char *end = NULL;
        long value = key >= 0 && at[length] == '=' ? strtol(at + length + 1, &end, 10) : 0;
        if (value < 1 || value > MAX_CHOICE_VALUE || (*end && *end != ','))
            return TLF_INVALID("exec.variant has the choice \"%.99s\"; expected splits=N, "
                               "cluster=N, stages=N or band=N, with N from 1 to %d",
                               at, MAX_CHOICE_VALUE);
        *value_of(choice, key) = (int)value;
        at = end;
    }
    return TLF_OK;
}

tlf_status tlf_check_choices(tlf_choice request, unsigned offered, tlf_variant_names own) {
    for (int key = 0; key < keys.count; key++)
        if (*value_of(&request, key) && !(offered >> key & 1))
            return TLF_REFUSE("exec.variant has %s=%d, a choice that %s does not have",
                              key_names[key], *value_of(&request, key),
                              request.variant < 0 ? "this call" : own.names[request.variant]);
    return TLF_OK;
}

void tlf_format_choice(tlf_choice choice, tlf_variant_names own, char *text, size_t size) {
    size_t used = (size_t)snprintf(text, size, "%s", own.names[choice.variant]);
    for (int key = 0; key < keys.count && used < size; key++)
        if (*value_of(&choice, key))
            used += (size_t)snprintf(text + used, size - used, ",%s=%d", key_names[key],
                                     *value_of(&choice, key));
}
