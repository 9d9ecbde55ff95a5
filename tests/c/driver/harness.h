/* The library opens the driver, a device and a kernel only once. So that first calls can be tested
 * again and again, each of these tests runs in a process of its own. */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include "cuda/launch.h"
#include "fake/fake.h"
#include "support/layers.h"
#include "support/problems.h"

/* Returns what `body` does. Fails if it fails, or breaks a rule of the driver. */
bool in_new_process(bool (*body)(const void *argument), const void *argument);

#define DRIVER_TEST(name)                                                                          \
    static void name##_steps(void);                                                                \
    static bool name##_body(const void *argument __attribute__((unused))) {                        \
        name##_steps();                                                                            \
        return true;                                                                               \
    }                                                                                              \
    TEST(name) {                                                                                   \
        in_new_process(name##_body, NULL);                                                         \
    }                                                                                              \
    static void name##_steps(void)

/* Gives the call its workspace, and submits it. */
tlf_status run(call *c);

/* Sparse times sparse: its plan, and a call with exactly the workspace that its query asks for. */
tlf_status pair(tlf_bsr *a, tlf_bsr *b, const char *variant, tlf_bsr_product **product);
tlf_bsr_product_matmul_args matmul_of(const tlf_bsr_product *product, tlf_tensor out,
                                      tlf_call_info *info);

/* The allocations, frees, copies and waits so far. A compute call makes none. */
int memory_calls(void);

/* Makes a device's primary context current, as a caller's own CUDA code would. */
CUcontext enter_device(int device);

/* An instruction is two words. These are the bits of the first that nvdisasm 13 shows to name it.
 */
typedef struct opcode {
    uint64_t mask, bits;
} opcode;

/* Whether any kernel in this one's image has the instruction. Not for the portable family. */
bool image_holds(const tlf_kernel *kernel, opcode wanted);

#endif
