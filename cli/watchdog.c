/* One thread polls a deadline. */
#include "watchdog.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#include "device.h"

static _Atomic double limit, deadline = INFINITY;

static void *watch(void *unused) {
    while (now_seconds() <= deadline)
        sleep_seconds(fmin(0.1, limit > 0 ? limit : 1));
    fatal(EXIT_DEVICE, "no progress on %s for %g s: a kernel hangs, or --timeout is too short",
          device.label, limit);
    return unused;
}

void watchdog_set_limit(double seconds) {
    static bool started;
    limit = !isnan(seconds) ? seconds : device.is_gpu ? 10 : 0;
    if (started || limit == 0)
        return;
    pthread_t thread;
    if (pthread_create(&thread, NULL, watch, NULL) != 0)
        fatal(EXIT_DEVICE, "cannot start the watchdog thread");
    pthread_detach(thread);
    started = true;
}

void watchdog_arm(void) {
    deadline = limit > 0 ? now_seconds() + limit : INFINITY;
}

void watchdog_disarm(void) {
    deadline = INFINITY;
}
