/* Exits, memory, time and text. */
#include "base/util.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void (*fatal_hook)(const char *message);
static Text repeat;

void complain(const char *format, ...) {
    va_list args;
    va_start(args, format);
    fflush(stdout);
    fputs("tilefish: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
}

void fatal(int code, const char *format, ...) {
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    complain("%s", message);
    if (repeat.length)
        fprintf(stderr, "repeat with: %s\n", repeat.data);
    if (fatal_hook)
        fatal_hook(message);
    fflush(stdout);
    _exit(code); /* the driver's exit handlers would wait for a hung kernel */
}

void set_fatal_hook(void (*hook)(const char *message)) {
    fatal_hook = hook;
}

void set_repeat_command(const char *command) {
    repeat.length = 0;
    text_add(&repeat, "%s", command);
}

const char *repeat_command(void) {
    return repeat.data;
}

void *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 256, bytes ? bytes : 1) != 0)
        fatal(EXIT_DEVICE, "out of host memory for %zu bytes", bytes);
    return memory;
}

void *allocate_zeros(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        fatal(EXIT_DEVICE, "out of host memory for %zu items of %zu bytes", count, size);
    return memory;
}

double now_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

void sleep_seconds(double seconds) {
    struct timespec time = {(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    nanosleep(&time, NULL);
}

void text_add(Text *text, const char *format, ...) {
    size_t room = sizeof text->data - text->length;
    va_list args;
    va_start(args, format);
    int wanted = vsnprintf(text->data + text->length, room, format, args);
    va_end(args);
    text->length += (size_t)clamp64(wanted, 0, (int64_t)room - 1);
}

char *after_mark(char *text) {
    return strncmp(text, "\xEF\xBB\xBF", 3) ? text : text + 3;
}

void print_json_string(const char *string) {
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)string; *c; c++) {
        if (*c == '"' || *c == '\\')
            printf("\\%c", *c);
        else if (*c < 0x20)
            printf("\\u%04x", *c);
        else
            putchar(*c);
    }
    putchar('"');
}

void print_json_number(const char *key, double value) {
    if (isfinite(value))
        printf(", \"%s\": %.6g", key, value);
    else
        printf(", \"%s\": null", key);
}
