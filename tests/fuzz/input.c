#include "input.h"

#include <stdio.h>
#include <stdlib.h>

static const uint8_t *next, *end;
static char noted[256];

void draw_from(const uint8_t *data, size_t bytes) {
    next = data;
    end = data + bytes;
}

/* A draw takes no more bytes than its range needs, so that a mutation changes one decision. */
int64_t between(int64_t low, int64_t high) {
    uint64_t range = (uint64_t)(high - low), bits = 0;
    for (uint64_t rest = range; rest && next < end; rest >>= 8)
        bits = bits << 8 | *next++;
    return low + (int64_t)(bits % (range + 1));
}

int64_t up_to(int64_t high) {
    int64_t power = (int64_t)1 << between(0, 64 - __builtin_clzll((uint64_t)high));
    return tlf_min(power - between(0, power - 1), high);
}

void fail_at(place at, const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)fprintf(stderr, "%s:%d: ", at.file, at.line);
    (void)vfprintf(stderr, format, values);
    (void)fprintf(stderr, "\n%s\nlast error: %s\n", noted, tlf_last_error());
    va_end(values);
    abort();
}

void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(noted, sizeof noted, format, values);
    va_end(values);
}

void check_status(place at, tlf_status status, tlf_status expected, const char *text) {
    if (status != expected || (status != TLF_OK && !strstr(tlf_last_error(), text)))
        fail_at(at, "got %s; expected %s %s", tlf_status_name(status), tlf_status_name(expected),
                text);
}
