/* Counts the library's host allocations, and fails a chosen one. The linker sends them here. */
#ifndef TESTS_HEAP_H
#define TESTS_HEAP_H

#include <stdbool.h>

long heap_live(void);

/* Fails the nth allocation from now, or with 0 none. Returns whether the last such failure came. */
bool heap_fail_in(long n);

#endif
