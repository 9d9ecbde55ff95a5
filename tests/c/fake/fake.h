/* A libcuda.so.1 that runs nothing, and refuses what the real driver would. This is how a test sets
 * it up and reads what happened. */
#ifndef TESTS_FAKE_H
#define TESTS_FAKE_H

#include <cuda.h>
#include <stdbool.h>
#include <stddef.h>

enum { FAKE_MAX_DEVICES = 2 };

typedef struct fake_state {
    /* The machine. It starts as two H100s, with a driver as new as the toolkit. */
    int version;
    int devices;
    int compute_capability[FAKE_MAX_DEVICES];
    const char *missing_function;
    bool refuses_ptx; /* as a driver does that is older than the toolkit */
    bool capturing;   /* whether every stream is being captured */
    bool (*is_device_memory)(const void *start, size_t bytes); /* besides the fake's own */

    /* Call number `fail_at`, counted in `calls`, returns `failure`, and its name goes in `failed`.
     */
    long calls, fail_at;
    CUresult failure;
    const char *failed;

    /* The first rule that was broken, or NULL. */
    const char *_Atomic broken;

    int allocations, frees, copies, waits, launches, loads, retains;
    int early_launches; /* those that may start before the kernel ahead has ended */
    CUstream last_stream;
    CUcontext last_context;
    int last_device;
} fake_state;

extern fake_state fake;

/* The calling thread's contexts and capture mode. */
int fake_context_depth(void);
CUstreamCaptureMode fake_capture_mode(void);

/* A context on the device that is not its primary one, and has eight SMs. */
CUcontext fake_green_context(int device);

/* A kernel of a loaded fatbin that has been neither launched nor measured, or NULL. */
const char *fake_unused_kernel(void);

#endif
