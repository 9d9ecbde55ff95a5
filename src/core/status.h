/* Failing with a message, the version, and the size-prefixed structs of the public API. */
#ifndef TLF_CORE_STATUS_H
#define TLF_CORE_STATUS_H

#include "tilefish.h"

void tlf_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Each sets the thread's message and yields its status. */
#define TLF_FAIL(status, ...) (tlf_set_error(__VA_ARGS__), (status))
#define TLF_INVALID(...) TLF_FAIL(TLF_INVALID_ARGUMENT, __VA_ARGS__)
#define TLF_REFUSE(...) TLF_FAIL(TLF_UNSUPPORTED, __VA_ARGS__)

#define TLF_TRY(call)                                                                              \
    do {                                                                                           \
        tlf_status tried_ = (call);                                                                \
        if (tried_ != TLF_OK)                                                                      \
            return tried_;                                                                         \
    } while (0)

/* The size of a public struct's first release, named by the field that ended it. */
#define TLF_SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

/* Copies the caller's struct into `copy`, zeroing the fields that an older caller lacks. A newer
 * caller's struct is accepted while the fields unknown here are zero. */
tlf_status tlf_read_args(const void *args, size_t first_size, void *copy, size_t size);

/* The same for a struct that messages call `name`. */
tlf_status tlf_read_struct(const char *name, const void *args, size_t first_size, void *copy,
                           size_t size);

/* Copies as much of `filled` as the caller's struct holds, and keeps its struct_size. */
tlf_status tlf_write_info(void *info, size_t first_size, const void *filled, size_t size);

#endif
