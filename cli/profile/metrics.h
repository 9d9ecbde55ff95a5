/* What is asked of Nsight Compute, and reading its answer. */
#ifndef CLI_PROFILE_METRICS_H
#define CLI_PROFILE_METRICS_H

#include "base/util.h"

#define OF_PEAK ".avg.pct_of_peak_sustained_elapsed"

/* The JSON key, the label, the decimals shown, the factor from ncu's base unit, and ncu's name. */
#define METRICS(X)                                                                                 \
    X(duration_us, "duration, us", 2, 1e-3, "gpu__time_duration.sum")                              \
    X(clock_ghz, "clock, GHz", 2, 1e-9, "gpc__cycles_elapsed.avg.per_second")                      \
    X(tensor_pct, "tensor pipe busy, %", 1, 1, "sm__pipe_tensor_cycles_active" OF_PEAK)            \
    X(sm_pct, "SM throughput, %", 1, 1, "sm__throughput" OF_PEAK)                                  \
    X(dram_pct, "DRAM throughput, %", 1, 1, "gpu__dram_throughput" OF_PEAK)                        \
    X(l2_pct, "L2 throughput, %", 1, 1, "lts__throughput" OF_PEAK)                                 \
    X(l1_pct, "L1 and shared throughput, %", 1, 1, "l1tex__data_pipe_lsu_wavefronts" OF_PEAK)      \
    X(l1_hit_pct, "L1 hit rate, %", 1, 1, "l1tex__t_sector_hit_rate.pct")                          \
    X(l2_hit_pct, "L2 hit rate, %", 1, 1, "lts__t_sector_hit_rate.pct")                            \
    X(occupancy_pct, "achieved occupancy, %", 1, 1,                                                \
      "sm__warps_active.avg.pct_of_peak_sustained_active")                                         \
    X(max_occupancy_pct, "theoretical occupancy, %", 1, 1,                                         \
      "sm__maximum_warps_per_active_cycle_pct")                                                    \
    X(waves, "waves", 2, 1, "launch__waves_per_multiprocessor")                                    \
    X(branch_pct, "branch efficiency, %", 1, 1,                                                    \
      "smsp__sass_average_branch_targets_threads_uniform.pct")                                     \
    X(registers, "registers per thread", 0, 1, "launch__registers_per_thread")                     \
    X(shared_bytes, "shared memory per block, bytes", 0, 1, "launch__shared_mem_per_block")        \
    X(bank_conflicts, "shared bank conflicts", 0, 1,                                               \
      "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum")

#define METRIC_ENUM(key, ...) METRIC_##key,
enum { METRICS(METRIC_ENUM) METRIC_COUNT };

typedef struct {
    const char *key, *label;
    int decimals;
    double factor;
    const char *name;
} Metric;

extern const Metric metrics[METRIC_COUNT];

typedef struct {
    char name[128];
    double values[METRIC_COUNT]; /* NaN where ncu has none */
} Kernel;

typedef struct {
    Kernel items[8];
    int count;
} Kernels;

/* Reads what `ncu --csv --page raw --print-units base` printed, among any other lines. Returns
 * NULL, or what is wrong with it. */
const char *kernels_parse(const char *output, Kernels *kernels);

/* The unit that is busiest, or "latency" if none is busy enough to bind. */
const char *kernel_limit(const Kernel *kernel);
/* The same as a sentence. */
void kernel_explain(const Kernel *kernel, Text *text);

#endif
