/* A file is parsed whole into a new table, which then replaces the loaded one under a lock. */
#include "core/tuning.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FILE_BYTES = 16 << 20 };

static atomic_bool absent;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    bool settled; /* by a load, or by reading the environment */
    tlf_tuning_table table;
    tlf_status status; /* of reading TILEFISH_TUNING */
    char message[512];
} loaded;

/* Not snprintf, which would take longer than the rest of a query. */
static void append(tlf_key *key, const char *text) {
    size_t length = key->length;
    while (*text && length + 1 < sizeof key->text)
        key->text[length++] = *text++;
    key->text[length] = 0;
    key->length = length;
}

void tlf_key_begin(tlf_key *key, const char *operation) {
    key->length = 0;
    append(key, operation);
}

void tlf_key_add(tlf_key *key, const char *name, int64_t value) {
    if (value <= 0)
        return;
    char digits[24] = {0}, *first = digits + sizeof digits - 1;
    for (; value; value /= 10)
        *--first = (char)('0' + value % 10);
    *--first = '=';
    append(key, " ");
    append(key, name);
    append(key, first);
}

static tlf_status unreadable(const char *path) {
    return TLF_INVALID("cannot read the tuning file %.300s: %s", path, strerror(errno));
}

/* Reads to the end without seeking, so that a pipe serves too. The caller frees *text. */
static tlf_status read_all(FILE *file, const char *path, char **text, size_t *bytes) {
    for (size_t room = 1 << 14; room <= MAX_FILE_BYTES; room *= 2) {
        char *grown = realloc(*text, room);
        if (!grown)
            return TLF_FAIL(TLF_OUT_OF_MEMORY, "no memory to read %.300s", path);
        *text = grown;
        *bytes += fread(grown + *bytes, 1, room - *bytes, file);
        if (*bytes < room)
            return ferror(file) ? unreadable(path) : TLF_OK;
    }
    return TLF_INVALID("the tuning file %.300s is too large; expected under %d MiB", path,
                       MAX_FILE_BYTES >> 20);
}

static tlf_status parse_file(const char *path, tlf_tuning_table *table) {
    FILE *file = fopen(path, "re");
    if (!file)
        return unreadable(path);
    char *text = NULL;
    size_t bytes = 0;
    tlf_status status = read_all(file, path, &text, &bytes);
    (void)fclose(file);
    if (status == TLF_OK)
        status = tlf_tuning_parse(path, text, bytes, table);
    free(text);
    return status;
}

/* Needs the lock. */
static void settle(tlf_tuning_table table, tlf_status status) {
    free(loaded.table.entries);
    loaded.table = table;
    loaded.status = status;
    loaded.settled = true;
    absent = status == TLF_OK && !table.count;
}

static tlf_status install(tlf_tuning_table table) {
    pthread_mutex_lock(&lock);
    settle(table, TLF_OK);
    pthread_mutex_unlock(&lock);
    return TLF_OK;
}

tlf_status tlf_tuning_load(const char *path) {
    tlf_tuning_table table = {0};
    if (path)
        TLF_TRY(parse_file(path, &table));
    return install(table);
}

tlf_status tlf_tuning_load_text(const char *text, size_t bytes) {
    if (!text && bytes)
        return TLF_INVALID("text is NULL; expected %zu bytes", bytes);
    tlf_tuning_table table;
    TLF_TRY(tlf_tuning_parse("text", text, bytes, &table));
    return install(table);
}

/* Needs the lock. */
static void read_environment(void) {
    const char *path = getenv("TILEFISH_TUNING");
    tlf_tuning_table table = {0};
    tlf_status status = path && *path ? parse_file(path, &table) : TLF_OK;
    (void)snprintf(loaded.message, sizeof loaded.message, "%s", tlf_last_error());
    settle(table, status);
}

bool tlf_tuning_absent(void) {
    return atomic_load_explicit(&absent, memory_order_relaxed);
}

tlf_status tlf_tuning_find(const char *gpu, const tlf_key *key, char variant[TLF_VARIANT_BYTES]) {
    pthread_mutex_lock(&lock);
    if (!loaded.settled)
        read_environment();
    const char *found = tlf_tuning_search(&loaded.table, gpu, key->text);
    found = found ? found : "";
    memcpy(variant, found, strlen(found) + 1);
    tlf_status status = loaded.status;
    if (status != TLF_OK)
        tlf_set_error("TILEFISH_TUNING: %s", loaded.message);
    pthread_mutex_unlock(&lock);
    return status;
}
