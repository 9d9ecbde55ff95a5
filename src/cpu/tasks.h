/* Running independent tasks on a team of threads, each with scratch memory of its own. */
#ifndef TLF_CPU_TASKS_H
#define TLF_CPU_TASKS_H

#include "core/status.h"

/* `scratch` is aligned to a cache line. It holds zeros before a thread's first task, and after that
 * whatever the last task left, on which no result may depend. */
typedef void tlf_cpu_task(const void *context, int64_t index, void *scratch);

/* Runs tasks 0 to count - 1, handing them out in order as threads come free. Fails only for want of
 * memory, before any task has run. */
tlf_status tlf_cpu_run_tasks(tlf_cpu_task *task, const void *context, int64_t count, int threads,
                             size_t scratch_bytes);

/* For tasks numbered across `parts` of unequal size, where part p begins at starts[p] and
 * starts[0] is 0: the part that holds `index`. */
int64_t tlf_cpu_part_of(const int64_t *starts, int64_t parts, int64_t index);

#endif
