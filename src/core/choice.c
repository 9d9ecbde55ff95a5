#include "core/choice.h"

#include "core/integers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CHOICE_VALUE = 1024 };

static const char *const key_names[] = {"splits", "cluster", "stages", "band",
                                        "queue",  "balance", "tokens"};

static int *value_of(tlf_choice *choice, int key) {
    int *values[] = {&choice->splits, &choice->cluster, &choice->stages, &choice->band,
                     &choice->queue,  &choice->balance, &choice->tokens};
    return values[key];
}

static bool spells(const char *text, size_t length, const char *name) {
    return strlen(name) == length && !memcmp(name, text, length);
}

static const tlf_former_variant *find_former(const tlf_variants *variants, const char *text,
                                             size_t length) {
    for (const tlf_former_variant *f = variants ? variants->former : NULL; f && f->name; f++)
        if (spells(text, length, f->name))
            return f;
    return NULL;
}

static const tlf_variant *find_variant(const tlf_variants *variants, const char *text,
                                       size_t length) {
    const tlf_former_variant *former = find_former(variants, text, length);
    const tlf_variant *heir = NULL;
    for (int i = 0;; i++) {
        const tlf_variant *v = tlf_variant_at(variants, i);
        if (!v || spells(text, length, v->name))
            return v ? v : heir;
        if (former && v->family == former->family && v->features == former->features &&
            (!heir ||
             abs(v->tile.columns - former->columns) < abs(heir->tile.columns - former->columns)))
            heir = v;
    }
}

static int find_key(const char *text, size_t length) {
    int key = TLF_COUNT(key_names) - 1;
    while (key >= 0 && !spells(text, length, key_names[key]))
        key--;
    return key;
}

tlf_status tlf_parse_choice(const char *text, const tlf_variants *own, const tlf_variants *foreign,
                            tlf_choice *choice) {
    *choice = (tlf_choice){0};
    if (!text)
        return TLF_OK;
    size_t length = strcspn(text, ",");
    choice->variant = find_variant(own, text, length);
    if (!choice->variant)
        return find_variant(foreign, text, length)
                   ? TLF_REFUSE("exec.variant is \"%.99s\", which is for another back end", text)
                   : TLF_INVALID("exec.variant is \"%.99s\"; expected a name that `tilefish info` "
                                 "lists for this operator",
                                 text);
    for (const char *at = text + length; *at;) {
        length = strcspn(++at, "=,");
        int key = find_key(at, length);
        char *end = NULL;
        long value = key >= 0 && at[length] == '=' ? strtol(at + length + 1, &end, 10) : 0;
        if (value < 1 || value > MAX_CHOICE_VALUE || (*end && *end != ','))
            return TLF_INVALID(
                "exec.variant has the choice \"%.99s\"; expected splits=N, "
                "cluster=N, stages=N, band=N, queue=N, balance=N or tokens=N, with N from 1 to %d",
                at, MAX_CHOICE_VALUE);
        *value_of(choice, key) = (int)value;
        at = end;
    }
    const tlf_former_variant *former = find_former(own, text, strcspn(text, ","));
    choice->loose_stages = former && choice->stages <= former->stages && !choice->tokens;
    return TLF_OK;
}

tlf_status tlf_check_choices(tlf_choice request, unsigned offered) {
    for (int key = 0; key < TLF_COUNT(key_names); key++)
        if (*value_of(&request, key) && !(offered >> key & 1))
            return TLF_REFUSE("exec.variant has %s=%d, a choice that %s does not have",
                              key_names[key], *value_of(&request, key),
                              request.variant ? request.variant->name : "this call");
    if (request.queue > TLF_ON || request.balance > TLF_ON)
        return TLF_REFUSE(
            "exec.variant has queue or balance over 2; expected 1 for off or 2 for on");
    return TLF_OK;
}

void tlf_format_choice(tlf_choice choice, char *text, size_t size) {
    size_t used = (size_t)snprintf(text, size, "%s", choice.variant->name);
    for (int key = 0; key < TLF_COUNT(key_names) && used < size; key++)
        if (*value_of(&choice, key))
            used += (size_t)snprintf(text + used, size - used, ",%s=%d", key_names[key],
                                     *value_of(&choice, key));
}
