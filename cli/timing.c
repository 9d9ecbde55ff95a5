/* On a GPU a sample is one replay of a captured graph between two events, so the host's cost of a
 * call is left out. On the CPU it is a loop between two readings of the clock. */
#include "timing.h"

#include <stdlib.h>

#include "device.h"
#include "gpu.h"
#include "watchdog.h"

static const double SAMPLE_SECONDS = 1e-3;

static int64_t calls_per_sample(double seconds_per_call) {
    return max64(1, llround(SAMPLE_SECONDS / fmax(seconds_per_call, 1e-6)));
}

static tlf_status run_calls(Job *job, int64_t calls, int *set) {
    tlf_status status = TLF_OK;
    for (int64_t call = 0; call < calls && status == TLF_OK; call++) {
        *set = (*set + 1) % job->sets;
        status = job->op->run(job, *set);
    }
    return status;
}

static void idle(const Options *options) {
    watchdog_disarm();
    if (options->idle_ms > 0)
        sleep_seconds(1e-3 * options->idle_ms);
    watchdog_arm();
}

static tlf_status sample_cpu(Job *job, const Options *options, Timing *timing, double *seconds) {
    tlf_status status = TLF_OK;
    timing->calls = 1;
    /* Two single calls come first: one to page everything in, and one to size the samples. */
    for (int64_t i = -2 - options->warmups; i < options->samples && status == TLF_OK; i++) {
        idle(options);
        double start = now_seconds();
        status = run_calls(job, timing->calls, &timing->last_set);
        double elapsed = now_seconds() - start;
        if (i == -1 - options->warmups)
            timing->calls = calls_per_sample(elapsed);
        if (i >= 0)
            seconds[i] = elapsed;
    }
    return status;
}

/* `calls` is a multiple of the sets, so that one replay follows on from the last. */
static tlf_status capture(Job *job, int64_t calls, GpuGraph **graph) {
    int set = job->sets - 1;
    gpu_capture_begin();
    tlf_status status = run_calls(job, calls, &set);
    if (status == TLF_DRIVER_ERROR)
        fatal(EXIT_DEVICE, "while capturing a graph: %s", tlf_last_error());
    *graph = gpu_capture_end();
    return status;
}

/* Without idling, replays are queued ahead so that the GPU never waits for the host. */
static void replay(GpuGraph *graph, const Options *options, int64_t warmups, int64_t samples,
                   double *seconds) {
    GpuEvent **events = allocate_zeros(2 * (size_t)samples, sizeof *events);
    for (int64_t i = 0; i < 2 * samples; i++)
        events[i] = gpu_event_create();
    for (int64_t i = -warmups; i < samples; i++) {
        watchdog_arm();
        if (options && options->idle_ms > 0) {
            gpu_wait();
            idle(options);
        }
        if (i >= 0)
            gpu_event_record(events[2 * i]);
        gpu_graph_launch(graph);
        if (i >= 0)
            gpu_event_record(events[2 * i + 1]);
    }
    for (int64_t i = 0; i < samples; i++) {
        watchdog_arm();
        seconds[i] = gpu_seconds_between(events[2 * i], events[2 * i + 1]);
        gpu_event_destroy(events[2 * i]);
        gpu_event_destroy(events[2 * i + 1]);
    }
    free(events);
}

static tlf_status sample_gpu(Job *job, const Options *options, Timing *timing, double *seconds) {
    enum { PROBE_CALLS = 8 }; /* enough for a short kernel to outweigh a graph's launch */
    GpuGraph *graph;
    bool is_short = job->flops < 2e10 && job->bytes_read < 1e8;
    timing->last_set = job->sets - 1;
    timing->calls = round_up(is_short ? PROBE_CALLS : 1, job->sets);
    tlf_status status = capture(job, timing->calls, &graph);
    if (status == TLF_OK) {
        replay(graph, NULL, 1, 1, seconds);
        int64_t calls = calls_per_sample(seconds[0] / (double)timing->calls);
        calls = max64(1, (calls + job->sets / 2) / job->sets) * job->sets;
        if (calls != timing->calls) {
            gpu_graph_destroy(graph);
            status = capture(job, timing->calls = calls, &graph);
        }
    }
    if (status == TLF_OK)
        replay(graph, options, options->warmups, options->samples, seconds);
    gpu_graph_destroy(graph);
    return status;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void summarise(double *seconds, int64_t count, Timing *timing) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        seconds[i] /= (double)timing->calls;
        timing->mean += seconds[i] / (double)count;
    }
    for (int64_t i = 0; i < count; i++)
        squares += pow(seconds[i] - timing->mean, 2);
    qsort(seconds, (size_t)count, sizeof *seconds, compare_doubles);
    timing->least = seconds[0];
    timing->median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
    timing->p99 = seconds[ceil_div(99 * count, 100) - 1];
    timing->deviation = sqrt(squares / (double)max64(count - 1, 1));
}

tlf_status time_job(Job *job, const Options *options, Timing *timing) {
    *timing = (Timing){0};
    double *seconds = allocate_zeros((size_t)options->samples, sizeof *seconds);
    watchdog_arm();
    tlf_status status = (device.is_gpu ? sample_gpu : sample_cpu)(job, options, timing, seconds);
    watchdog_disarm();
    if (status == TLF_OK)
        summarise(seconds, options->samples, timing);
    free(seconds);
    return status;
}

tlf_status time_briefly(Job *job, double expected, double cutoff, double *seconds_per_call) {
    enum { SAMPLES = 3 };
    static const double BRIEF_SECONDS = 2e-4;
    double seconds[SAMPLES];
    Timing timing = {
        .calls = round_up(max64(1, llround(BRIEF_SECONDS / fmax(expected, 2e-6))), job->sets)};
    /* Beside a long sample, the launch that a warm-up would hide does not matter. */
    bool is_long = expected * (double)timing.calls > 10 * BRIEF_SECONDS;
    GpuGraph *graph;
    watchdog_arm();
    tlf_status status = capture(job, timing.calls, &graph);
    if (status == TLF_OK) {
        int64_t count = is_long || cutoff < INFINITY ? 1 : SAMPLES;
        replay(graph, NULL, !is_long || cutoff == INFINITY, count, seconds);
        if (!is_long && count == 1 && seconds[0] <= cutoff * (double)timing.calls) {
            replay(graph, NULL, 1, SAMPLES - 1, seconds + 1);
            count = SAMPLES;
        }
        summarise(seconds, count, &timing);
        *seconds_per_call = timing.median;
    }
    gpu_graph_destroy(graph);
    watchdog_disarm();
    return status;
}
