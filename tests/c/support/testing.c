#include "support/testing.h"

#include "support/calls.h"
#include "support/heap.h"

#include <stdio.h>
#include <stdlib.h>

static uint64_t seed;
static _Thread_local char subject[256];

int begin_test(void **state __attribute__((unused))) {
    seed = 0x74696c6566697368;
    subject[0] = 0;
    start_on(TLF_CPU);
    return 0;
}

int end_test(void **state __attribute__((unused))) {
    heap_fail_in(0);
    destroy_plans();
    return 0;
}

void note(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(subject, sizeof subject, format, values);
    va_end(values);
}

void fail_at(place at, const char *format, ...) {
    va_list values;
    va_start(values, format);
    print_error("%s:%d: ", at.file, at.line);
    vprint_error(format, values);
    print_error("\n  in: %s\n", subject);
    va_end(values);
    fail();
    abort();
}

void check_status(place at, tlf_status status, tlf_status expected, const char *text) {
    if (status != expected || (status != TLF_OK && !strstr(tlf_last_error(), text)))
        fail_at(at, "got %s \"%s\"; expected %s \"%s\"", tlf_status_name(status),
                status == TLF_OK ? "" : tlf_last_error(), tlf_status_name(expected), text);
}

uint64_t random_bits(void) {
    seed ^= seed << 13;
    seed ^= seed >> 7;
    seed ^= seed << 17;
    return seed;
}

int64_t between(int64_t low, int64_t high) {
    return low + (int64_t)(random_bits() % (uint64_t)(high - low + 1));
}

int64_t up_to(int64_t high) {
    int64_t power = (int64_t)1 << between(0, 64 - __builtin_clzll((uint64_t)high));
    return tlf_min(ONE_IN(3) ? power : between(1, power), high);
}
