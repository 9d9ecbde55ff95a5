/* A hung kernel cannot be interrupted. The watchdog names the case that started it, and exits. */
#ifndef CLI_WATCHDOG_H
#define CLI_WATCHDOG_H

/* NaN is the device's default: 10 s on a GPU, and no limit on the CPU. 0 is no limit. */
void watchdog_set_limit(double seconds);

/* Starts the clock, or restarts it after progress. */
void watchdog_arm(void);
void watchdog_disarm(void);

#endif
