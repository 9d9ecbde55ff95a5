#include "bsr/storage.h"

#include "core/integers.h"
#include "cuda/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PART_ALIGNMENT = 256 };

/* With no scope, the memory is the host's. */
static tlf_status copy_parts(const tlf_cuda_scope *scope, tlf_bsr_part *parts, int count,
                             char *to) {
    for (tlf_bsr_part *part = parts; part < parts + count; part++) {
        part->placed = to;
        if (part->from && scope)
            TLF_TRY(tlf_cuda_upload(scope, to, part->from, (size_t)part->bytes));
        else if (part->from)
            memcpy(to, part->from, (size_t)part->bytes);
        to += tlf_round_up(part->bytes, PART_ALIGNMENT);
    }
    return TLF_OK;
}

tlf_status tlf_bsr_place(const tlf_gpu *gpu, void *stream, tlf_bsr_part *parts, int count,
                         tlf_bsr_storage *storage) {
    for (int i = 0; i < count; i++)
        storage->bytes += tlf_round_up(parts[i].bytes, PART_ALIGNMENT);
    if (!gpu) {
        storage->memory = aligned_alloc(PART_ALIGNMENT, (size_t)storage->bytes);
        if (!storage->memory)
            return TLF_FAIL(TLF_OUT_OF_MEMORY, "cannot allocate %" PRId64 " bytes for the plan",
                            storage->bytes);
        return copy_parts(NULL, parts, count, storage->memory);
    }
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(gpu, stream, &scope));
    tlf_status status = tlf_cuda_allocate(&scope, (size_t)storage->bytes, &storage->memory);
    if (status == TLF_OK)
        status = copy_parts(&scope, parts, count, storage->memory);
    return tlf_cuda_leave(&scope, status);
}

tlf_status tlf_bsr_synchronize(const tlf_gpu *gpu, void *stream) {
    if (!gpu)
        return TLF_OK;
    tlf_cuda_scope scope;
    TLF_TRY(tlf_cuda_enter(gpu, stream, &scope));
    return tlf_cuda_leave(&scope, tlf_cuda_synchronize(&scope));
}

void tlf_bsr_unplace(const tlf_gpu *gpu, tlf_bsr_storage storage) {
    tlf_cuda_scope scope;
    if (!gpu) {
        free(storage.memory);
    } else if (storage.memory && tlf_cuda_enter(gpu, NULL, &scope) == TLF_OK) {
        tlf_cuda_free(&scope, storage.memory);
        tlf_cuda_leave(&scope, TLF_OK);
    }
}
