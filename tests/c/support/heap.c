#include "support/heap.h"

#include <stdatomic.h>
#include <stddef.h>

static atomic_long live, countdown;

long heap_live(void) {
    return live;
}

bool heap_fail_in(long n) {
    return atomic_exchange(&countdown, n) <= 0;
}

static bool refuse(void) {
    return atomic_fetch_sub(&countdown, 1) == 1;
}

static void *counted(void *memory) {
    live += memory != NULL;
    return memory;
}

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *memory, size_t bytes);
void *__real_aligned_alloc(size_t alignment, size_t bytes);
void __real_free(void *memory);

void *__wrap_malloc(size_t bytes) {
    return refuse() ? NULL : counted(__real_malloc(bytes));
}

void *__wrap_calloc(size_t count, size_t bytes) {
    return refuse() ? NULL : counted(__real_calloc(count, bytes));
}

void *__wrap_realloc(void *memory, size_t bytes) {
    if (!memory)
        return __wrap_malloc(bytes);
    return refuse() ? NULL : __real_realloc(memory, bytes);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    return refuse() ? NULL : counted(__real_aligned_alloc(alignment, bytes));
}

void __wrap_free(void *memory) {
    live -= memory != NULL;
    __real_free(memory);
}
