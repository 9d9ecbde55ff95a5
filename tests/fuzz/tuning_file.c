/* Any bytes are either refused with a line number, or give a table that finds each key's last entry
 * and that survives being written out and read again. */
#include "core/tuning_file.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : ((void)fprintf(stderr, "not true: %s\n", #condition), abort()))

static void check_refusal(tlf_status status, size_t bytes) {
    REQUIRE(status == TLF_INVALID_ARGUMENT || status == TLF_UNSUPPORTED);
    const char *message = tlf_last_error();
    REQUIRE(!strncmp(message, "input:", 6));
    char *end;
    size_t line = strtoul(message + 6, &end, 10);
    REQUIRE(line >= 1 && line <= bytes && *end == ':');
    for (; *message; message++)
        REQUIRE(*message >= ' ' && *message <= '~');
}

static const char *last_variant(const tlf_tuning_table *table, const tlf_tuning_entry *key) {
    const tlf_tuning_entry *last = key;
    for (const tlf_tuning_entry *e = table->entries; e < table->entries + table->count; e++)
        if (e->line > last->line && !strcmp(e->gpu, key->gpu) && !strcmp(e->problem, key->problem))
            last = e;
    return last->variant;
}

static void check_round_trip(const tlf_tuning_entry *e) {
    char text[sizeof *e + 64];
    int bytes = snprintf(text, sizeof text, "tilefish-tuning 1\n\xEF\xBB\xBF %s|%s|%s", e->gpu,
                         e->problem, e->variant);
    tlf_tuning_table again;
    REQUIRE(tlf_tuning_parse("again", text, (size_t)bytes, &again) == TLF_OK && again.count == 1);
    const char *variant = tlf_tuning_search(&again, e->gpu, e->problem);
    REQUIRE(variant && !strcmp(variant, e->variant));
    free(again.entries);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    tlf_tuning_table table = {.count = SIZE_MAX};
    tlf_status status = tlf_tuning_parse("input", (const char *)data, bytes, &table);
    if (status != TLF_OK) {
        REQUIRE(table.count == SIZE_MAX);
        check_refusal(status, bytes);
        return 0;
    }
    REQUIRE(!tlf_tuning_search(&table, "", ""));
    for (size_t i = 0; i < table.count; i++) {
        const tlf_tuning_entry *e = &table.entries[i];
        REQUIRE(tlf_tuning_search(&table, e->gpu, e->problem) == last_variant(&table, e));
        check_round_trip(e);
    }
    free(table.entries);
    return 0;
}
