/* The one device that a run of the command uses. The CPU gets "device memory" of its own too, so
 * every case takes the same path on both back ends. */
#ifndef CLI_DEVICE_H
#define CLI_DEVICE_H

#include <tilefish.h>

#include "base/util.h"

typedef struct {
    bool is_gpu;
    /* For a sanitizer: each tensor is a new allocation with no guard or slack, so that an overrun
     * leaves it, and outputs and workspace start uninitialised. */
    bool bare;
    char label[24]; /* "cpu" or "cuda:0" */
    tlf_exec exec;
    tlf_device_info info;
} Device;

extern Device device;

/* Opens "cpu", "cuda" or "cuda:N"; "" is the first supported GPU, or else the CPU. Complains and
 * returns an exit code on failure. */
int device_open(const char *name);

/* Allocations form a stack: release frees those made since a mark. They align to 256 bytes. */
void *device_allocate(size_t bytes);
int device_mark(void);
void device_release(int mark);

void device_write(void *to, const void *from, size_t bytes);
void device_read(void *to, const void *from, size_t bytes);
void device_copy(void *to, const void *from, size_t bytes);
void device_fill(void *memory, int byte, size_t bytes);
void device_wait(void);

#endif
