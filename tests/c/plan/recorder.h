/* Stands in for src/cuda: a made-up GPU that checks each launch's shape and records it. So planning
 * is tested through the public calls, in every build. */
#ifndef TESTS_RECORDER_H
#define TESTS_RECORDER_H

#include "cuda/launch.h"

typedef struct recording {
    int count;
    struct {
        const tlf_kernel *kernel;
        tlf_grid grid;
    } launches[8];
} recording;

extern recording recorded;

/* If set, it sees each launch's parameters. */
extern void (*watcher)(const tlf_kernel *kernel, const void *params);

/* Makes every device an H100 SXM. */
const tlf_gpu *describe_h100(void);

/* Makes up the facts of every device: from a small slice of a GPU to more than any has. */
const tlf_gpu *make_up_gpu(void);

/* The same, for a GPU that has only the portable kernels. */
const tlf_gpu *make_up_portable_gpu(void);

#endif
