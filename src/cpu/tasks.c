#include "cpu/tasks.h"

#include "core/integers.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64 };

tlf_status tlf_cpu_run_tasks(tlf_cpu_task *task, const void *context, int64_t count, int threads,
                             size_t scratch_bytes) {
    if (count == 0)
        return TLF_OK;
    int team = (int)tlf_clamp(threads, 1, count);
    size_t share = (scratch_bytes / CACHE_LINE + 1) * CACHE_LINE, bytes;
    char *memory =
        __builtin_mul_overflow(share, team, &bytes) ? NULL : aligned_alloc(CACHE_LINE, bytes);
    if (!memory)
        return TLF_FAIL(TLF_OUT_OF_MEMORY,
                        "cannot allocate %zu bytes of scratch memory for each of %d threads", share,
                        team);

#pragma omp parallel num_threads(team)
    {
        char *scratch = memory + share * (size_t)omp_get_thread_num();
        memset(scratch, 0, share);
#pragma omp for schedule(dynamic) nowait
        for (int64_t index = 0; index < count; index++)
            task(context, index, scratch);
    }
    free(memory);
    return TLF_OK;
}

int64_t tlf_cpu_part_of(const int64_t *starts, int64_t parts, int64_t index) {
    int64_t low = 0, high = parts;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (starts[middle] <= index)
            low = middle;
        else
            high = middle;
    }
    return low;
}
