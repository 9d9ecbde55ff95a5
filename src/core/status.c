#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Larger than any struct will grow, so a size past it is an uninitialised field. */
enum { MAX_STRUCT_SIZE = 16384 };

static _Thread_local char message[512];

#define TEXT_OF(number) #number
#define VERSION_TEXT(major, minor, patch) TEXT_OF(major) "." TEXT_OF(minor) "." TEXT_OF(patch)

const char *tlf_version(void) {
    return VERSION_TEXT(TLF_VERSION_MAJOR, TLF_VERSION_MINOR, TLF_VERSION_PATCH);
}

void tlf_set_error(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)vsnprintf(message, sizeof message, format, values);
    va_end(values);
}

const char *tlf_last_error(void) {
    return message;
}

const char *tlf_status_name(tlf_status status) {
    static const char *const names[] = {"ok",        "invalid argument", "unsupported",
                                        "no device", "out of memory",    "driver error"};
    return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}

static tlf_status read_size(const char *name, const void *given, size_t first_size, size_t *size) {
    if (!given)
        return TLF_INVALID("%s is NULL", name);
    memcpy(size, given, sizeof *size);
    if (*size < first_size || *size > MAX_STRUCT_SIZE)
        return TLF_INVALID("%s.struct_size is %zu; expected the struct's sizeof, at least %zu",
                           name, *size, first_size);
    return TLF_OK;
}

tlf_status tlf_read_struct(const char *name, const void *args, size_t first_size, void *copy,
                           size_t size) {
    size_t given = 0;
    TLF_TRY(read_size(name, args, first_size, &given));
    for (size_t i = size; i < given; i++)
        if (((const unsigned char *)args)[i])
            return TLF_REFUSE("%s sets a field at byte %zu, which Tilefish %s does not know", name,
                              i, tlf_version());
    size_t known = given < size ? given : size;
    memcpy(copy, args, known);
    memset((char *)copy + known, 0, size - known);
    return TLF_OK;
}

tlf_status tlf_read_args(const void *args, size_t first_size, void *copy, size_t size) {
    return tlf_read_struct("args", args, first_size, copy, size);
}

tlf_status tlf_write_info(void *info, size_t first_size, const void *filled, size_t size) {
    size_t given = 0;
    TLF_TRY(read_size("info", info, first_size, &given));
    size_t known = given < size ? given : size;
    memcpy((char *)info + sizeof given, (const char *)filled + sizeof given, known - sizeof given);
    memset((char *)info + known, 0, given - known);
    return TLF_OK;
}
