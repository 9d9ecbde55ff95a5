/* The little of the CUDA driver that the command needs. All work goes to one non-default stream of
 * the primary context, in order. A driver error is fatal, because most poison the context. */
#ifndef CLI_GPU_H
#define CLI_GPU_H

#include <stdbool.h>
#include <stddef.h>

/* Returns the stream. */
void *gpu_open(int ordinal);

void *gpu_allocate(size_t bytes);
void gpu_free(void *memory);
void gpu_write(void *to, const void *from, size_t bytes);
void gpu_read(void *to, const void *from, size_t bytes); /* waits for the copy */
void gpu_copy(void *to, const void *from, size_t bytes);
void gpu_fill(void *memory, int byte, size_t bytes);
void gpu_wait(void);
void gpu_stall(void); /* holds later work back for far longer than a driver call takes */
bool gpu_is_idle(void);

/* A profiler that does not profile from the start sees what runs between these. */
void gpu_profiler_start(void);
void gpu_profiler_stop(void);

typedef struct GpuGraph GpuGraph;
void gpu_capture_begin(void);
GpuGraph *gpu_capture_end(void);
void gpu_graph_launch(GpuGraph *graph);
void gpu_graph_destroy(GpuGraph *graph);

typedef struct GpuEvent GpuEvent;
GpuEvent *gpu_event_create(void);
void gpu_event_record(GpuEvent *event);
double gpu_seconds_between(GpuEvent *start, GpuEvent *stop); /* waits for stop */
void gpu_event_destroy(GpuEvent *event);

#endif
