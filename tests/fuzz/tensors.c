#include "tensors.h"

#include <stdlib.h>

static void *buffers[128];
static int buffer_count;
static uint64_t filler;

size_t bytes_of(const tlf_tensor *t) {
    return (size_t)(tlf_elements(t) * tlf_dtype_bytes(t->dtype));
}

tlf_tensor dense(int32_t dtype, int ndim, const int64_t *shape) {
    tlf_tensor t = tlf_contiguous(NULL, (tlf_dtype)dtype, ndim, shape);
    CHECK(buffer_count < TLF_COUNT(buffers));
    size_t bytes = bytes_of(&t);
    uint8_t *data = t.data = buffers[buffer_count++] = malloc(bytes + !bytes);
    for (size_t i = 0; i < bytes; i++) {
        filler = filler * 6364136223846793005 + 1442695040888963407;
        data[i] = (uint8_t)(filler >> 56);
    }
    return t;
}

tlf_tensor modest(tlf_tensor t) {
    for (int64_t i = 0; i < tlf_elements(&t); i++)
        ((uint16_t *)t.data)[i] &= 0xBFFF;
    return t;
}

tlf_tensor mostly_up_to(tlf_tensor t, int64_t high) {
    for (int64_t i = 0; i < tlf_elements(&t); i++) {
        int64_t value = between(-1, high);
        if (one_in(8))
            continue;
        if (t.dtype == TLF_I64)
            ((int64_t *)t.data)[i] = value;
        else
            ((int32_t *)t.data)[i] = (int32_t)value;
    }
    return t;
}

void begin_tensors(const uint8_t *data, size_t bytes) {
    draw_from(data, bytes);
    filler = (uint64_t)between(0, 0xFFFF);
}

void free_tensors(void) {
    while (buffer_count)
        free(buffers[--buffer_count]);
}
