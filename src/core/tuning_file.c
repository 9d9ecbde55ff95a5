/* Only a line's form is checked here. A name that this release does not know is no damage: it may
 * come from another release, and then it matches no call or is stale. */
#include "core/tuning_file.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "tilefish-tuning"
#define BOM "\xEF\xBB\xBF"
#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

typedef struct span {
    const char *at, *end;
} span;

typedef struct parser {
    const char *source;
    size_t line;
    bool versioned;
    tlf_tuning_table table;
    size_t capacity;
} parser;

#define FAULT(p, status, format, ...)                                                              \
    TLF_FAIL(status, "%.200s:%zu: " format, (p)->source, (p)->line, __VA_ARGS__)
#define DAMAGED(p, ...) FAULT(p, TLF_INVALID_ARGUMENT, __VA_ARGS__)

static bool skip(span *s, const char *prefix) {
    size_t length = strlen(prefix);
    bool found = (size_t)(s->end - s->at) >= length && !memcmp(s->at, prefix, length);
    s->at += found ? length : 0;
    return found;
}

/* Takes what comes before the first of `stops`. */
static span take_until(span *s, const char *stops) {
    const char *start = s->at;
    while (s->at < s->end && !(*s->at && strchr(stops, *s->at)))
        s->at++;
    return (span){start, s->at};
}

static bool skip_blanks(span *s) {
    const char *start = s->at;
    while (skip(s, " ") || skip(s, "\t"))
        continue;
    return s->at > start;
}

/* Copies a field without its outer blanks, and with one space for each run of inner ones. */
static tlf_status read_field(const parser *p, span s, const char *what, char *to, size_t size) {
    size_t used = 0;
    while (s.at < s.end) {
        bool gap = skip_blanks(&s) && used;
        if (s.at == s.end)
            break;
        unsigned char byte = (unsigned char)*s.at++;
        if (byte < ' ' || byte > '~')
            return DAMAGED(p, "the %s has the byte 0x%02X; expected plain ASCII text", what, byte);
        if (used + gap + 1 >= size)
            return DAMAGED(p, "the %s is too long; expected under %zu characters", what, size);
        if (gap)
            to[used++] = ' ';
        to[used++] = (char)byte;
    }
    to[used] = 0;
    return used ? TLF_OK : DAMAGED(p, "the %s is missing; expected GPU | problem | variant", what);
}

static bool pass_over(const char **text, const char *characters) {
    size_t length = strspn(*text, characters);
    *text += length;
    return length > 0;
}

/* A name, and then any number of name=number, each after `separator`. */
static bool is_name_with_settings(const char *text, char separator) {
    bool good = pass_over(&text, NAME_CHARACTERS);
    while (good && *text)
        good = *text++ == separator && pass_over(&text, NAME_CHARACTERS) && *text++ == '=' &&
               pass_over(&text, DIGITS);
    return good;
}

static tlf_status read_entry(const parser *p, span s, tlf_tuning_entry *e) {
    e->line = p->line;
    TLF_TRY(read_field(p, take_until(&s, "|"), "GPU's name", e->gpu, sizeof e->gpu));
    skip(&s, "|");
    TLF_TRY(read_field(p, take_until(&s, "|"), "problem", e->problem, sizeof e->problem));
    skip(&s, "|");
    TLF_TRY(read_field(p, s, "variant", e->variant, sizeof e->variant));
    if (!is_name_with_settings(e->problem, ' '))
        return DAMAGED(p, "the problem is \"%.200s\"; expected an operator, then name=number ...",
                       e->problem);
    if (!is_name_with_settings(e->variant, ','))
        return DAMAGED(p, "the variant is \"%s\"; expected a name, then any choices as ,splits=4",
                       e->variant);
    return TLF_OK;
}

static tlf_status add_entry(parser *p, span s) {
    if (p->table.count == p->capacity) {
        p->capacity = 2 * p->capacity + 16;
        tlf_tuning_entry *grown = realloc(p->table.entries, p->capacity * sizeof *grown);
        if (!grown)
            return FAULT(p, TLF_OUT_OF_MEMORY, "no memory for %zu entries", p->capacity);
        p->table.entries = grown;
    }
    return read_entry(p, s, &p->table.entries[p->table.count++]);
}

static tlf_status read_version(parser *p, span s) {
    char text[64] = "";
    TLF_TRY(read_field(p, s, "version line", text, sizeof text));
    p->versioned = !strcmp(text, MAGIC " 1");
    if (p->versioned)
        return TLF_OK;
    const char *number = text + strlen(MAGIC);
    bool numbered = *number++ == ' ' && pass_over(&number, DIGITS) && !*number;
    return FAULT(p, numbered ? TLF_UNSUPPORTED : TLF_INVALID_ARGUMENT,
                 "the version line is \"%s\"; this release reads \"" MAGIC " 1\"", text);
}

/* A mark and a version may begin any line, so that files can be joined. */
static tlf_status read_line(parser *p, span line) {
    if (memchr(line.at, 0, (size_t)(line.end - line.at)))
        return DAMAGED(p, "the line has a zero byte; expected %s, not UTF-16", "ASCII or UTF-8");
    skip(&line, BOM);
    skip_blanks(&line);
    span content = take_until(&line, "#"), rest = content;
    if (content.at == content.end)
        return TLF_OK;
    if (skip(&rest, MAGIC))
        return read_version(p, content);
    if (!p->versioned)
        return DAMAGED(p, "this is not a tuning file; expected \"%s 1\" first", MAGIC);
    return add_entry(p, content);
}

static int compare_key(const tlf_tuning_entry *e, const char *gpu, const char *problem) {
    int order = strcmp(e->problem, problem);
    return order ? order : strcmp(e->gpu, gpu);
}

/* Of entries with one key, the latest comes first. */
static int compare_entries(const void *left, const void *right) {
    const tlf_tuning_entry *a = left, *b = right;
    int order = compare_key(a, b->gpu, b->problem);
    return order ? order : (a->line < b->line) - (a->line > b->line);
}

tlf_status tlf_tuning_parse(const char *source, const char *text, size_t bytes,
                            tlf_tuning_table *table) {
    parser p = {.source = source};
    tlf_status status = TLF_OK;
    for (span s = {text, bytes ? text + bytes : text}; s.at != s.end && status == TLF_OK;) {
        p.line++;
        status = read_line(&p, take_until(&s, "\r\n"));
        skip(&s, "\r");
        skip(&s, "\n");
    }
    if (status != TLF_OK) {
        free(p.table.entries);
        return status;
    }
    if (p.table.count)
        qsort(p.table.entries, p.table.count, sizeof *p.table.entries, compare_entries);
    *table = p.table;
    return TLF_OK;
}

const char *tlf_tuning_search(const tlf_tuning_table *table, const char *gpu, const char *problem) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (compare_key(&table->entries[middle], gpu, problem) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    bool found = low < table->count && !compare_key(&table->entries[low], gpu, problem);
    return found ? table->entries[low].variant : NULL;
}
