/* The one allocation that a plan holds on its device. `gpu` is NULL for the CPU. */
#ifndef TLF_BSR_STORAGE_H
#define TLF_BSR_STORAGE_H

#include "cuda/device.h"

typedef struct tlf_bsr_part {
    const void *from; /* NULL leaves it to be filled later */
    int64_t bytes;
    void *placed; /* the result */
} tlf_bsr_part;

typedef struct tlf_bsr_storage {
    void *memory;
    int64_t bytes;
} tlf_bsr_storage;

/* Fills a zeroed `storage`, which needs tlf_bsr_unplace() even if this fails. What the parts come
 * from must last until tlf_bsr_synchronize(). */
tlf_status tlf_bsr_place(const tlf_gpu *gpu, void *stream, tlf_bsr_part *parts, int count,
                         tlf_bsr_storage *storage);

tlf_status tlf_bsr_synchronize(const tlf_gpu *gpu, void *stream);

void tlf_bsr_unplace(const tlf_gpu *gpu, tlf_bsr_storage storage);

#endif
