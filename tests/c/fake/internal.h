/* What the fake driver's files share. */
#ifndef TESTS_FAKE_INTERNAL_H
#define TESTS_FAKE_INTERNAL_H

#include "fake.h"

#include <stdint.h>
#include <string.h>

enum { MAX_SHARED_BYTES = 227 << 10, DEFAULT_SHARED_BYTES = 48 << 10 };

typedef enum requirement { NOTHING, STARTED, CONTEXT } requirement;

CUresult fake_begin(const char *function, requirement needs);
CUresult fake_break(CUresult error, const char *rule);
void fake_lock(void);
void fake_unlock(const int *unused);
CUcontext fake_current_context(void);
int fake_current_device(void);
int fake_block_shared_bytes(int device);
bool fake_holds(const void *start, size_t bytes);

/* Opens a driver function: it locks until the return, counts the call, and may fail it. */
#define ENTER(needs)                                                                               \
    fake_lock();                                                                                   \
    __attribute__((cleanup(fake_unlock), unused)) const int held = 0;                              \
    CUresult begun = fake_begin(__func__, (needs));                                                \
    if (begun != CUDA_SUCCESS)                                                                     \
    return begun

#define REQUIRE(error, rule)                                                                       \
    do {                                                                                           \
        if (!(rule))                                                                               \
            return fake_break((error), #rule);                                                     \
    } while (0)
#define VALUE(rule) REQUIRE(CUDA_ERROR_INVALID_VALUE, rule)

struct CUkern_st {
    const struct CUlib_st *library;
    const char *name;
    int max_threads;
    int static_shared_bytes;
    int opted_in[FAKE_MAX_DEVICES]; /* the dynamic shared memory allowed; 0 for the default */
    bool used;
};

struct CUlib_st {
    const void *image;
    bool hopper; /* whether it has sm_90a code */
    bool has_ptx;
    int code_count, codes[16]; /* the compute capabilities of its other machine code */
    int count;
    struct CUkern_st kernels[256];
};

CUresult fake_read_fatbin(const uint8_t *fatbin, struct CUlib_st *library);

#endif
