/* What the pretend library needs from the pretend driver. */
#ifndef MOCK_H
#define MOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <tilefish.h>

/* Once this is not 0, events read it in place of the real clock. */
extern double mock_clock;

/* Whether MOCK_FAULT in the environment is this name. */
bool mock_fault(const char *name);

/* While a graph is being captured, records the call with a copy of its arguments and returns true.
 */
bool mock_capture(void (*call)(void *args), const void *args, size_t bytes);

/* Lets all queued work finish. */
void mock_wait(void);

/* Aborts unless this is the stream that the command made. */
void mock_require_stream(const void *stream);

/* Moves a call to the CPU. Returns false if its variant has choices, or is to refuse it. */
bool mock_move_to_cpu(tlf_exec *exec);

/* For valid calls on prepacked weights: INT4 in 16 bits, and other formats in FP8. */
void mock_rounded_gemm(const tlf_gemm_args *args);
void mock_rounded_moe(const tlf_moe_args *args);

#endif
