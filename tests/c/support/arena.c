#include "support/arena.h"

#include "core/tensor.h"

#include <stdalign.h>

enum { ALIGNMENT = 256, MAX_BUFFERS = 1024 };

/* Not a canonical address on any 64-bit CPU. */
#define NOWHERE ((uintptr_t)1 << 58)

static alignas(ALIGNMENT) uint8_t host[4 << 20];
static struct { uintptr_t start, end; } buffers[MAX_BUFFERS];
static int count;
static size_t used;
static tlf_backend current;

void start_on(tlf_backend backend) {
    current = backend;
    count = 0;
    used = 0;
}

tlf_exec current_exec(void) {
    return (tlf_exec){.backend = (int32_t)current};
}

void *take(size_t bytes) {
    uintptr_t start = (current == TLF_CPU ? (uintptr_t)host : NOWHERE) + used;
    used += (bytes / ALIGNMENT + 2) * ALIGNMENT;
    CHECK(count < MAX_BUFFERS && (current != TLF_CPU || used <= sizeof host));
    buffers[count].start = start;
    buffers[count++].end = start + bytes;
    return (void *)start;
}

static tlf_tensor placed(tlf_tensor t, int padding, int offset) {
    int64_t elements = 1;
    for (int i = t.ndim - 1; i >= 0; i--) {
        t.strides[i] = elements;
        elements *= tlf_max(t.shape[i], 1) + (i == t.ndim - 1 ? padding : 0);
    }
    t.data = (char *)take((size_t)(elements * tlf_dtype_bytes(t.dtype) + offset)) + offset;
    return t;
}

tlf_tensor tensor_of(tlf_dtype dtype, int ndim, const int64_t *shape) {
    return placed(tlf_contiguous(NULL, dtype, ndim, shape), 0, 0);
}

tlf_tensor padded(tlf_tensor t, int padding) {
    return placed(t, padding, 0);
}

tlf_tensor shifted(tlf_tensor t, int bytes) {
    return placed(t, 0, bytes);
}

bool arena_holds(const void *start, size_t bytes) {
    for (int i = 0; i < count; i++)
        if (buffers[i].start <= (uintptr_t)start && (uintptr_t)start + bytes <= buffers[i].end)
            return true;
    return false;
}

/* Finite and positive in every format. It varies, so that a copy or a mean of it shows. */
static uint8_t poison_at(size_t offset) {
    return (uint8_t)(0x30 + ((uint32_t)offset * 2654435761U >> 28));
}

void arena_poison(void) {
    for (size_t i = 0; current == TLF_CPU && i < used; i++)
        host[i] = poison_at(i);
}

bool arena_untouched(void) {
    for (size_t i = 0; current == TLF_CPU && i < used; i++)
        if (host[i] != poison_at(i))
            return false;
    return true;
}
