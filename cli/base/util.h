/* Small things that every part of the command uses: exits, memory, time and growing text. */
#ifndef CLI_UTIL_H
#define CLI_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(index) __attribute__((format(printf, index, (index) + 1)))

enum { EXIT_WRONG = 1, EXIT_USAGE = 2, EXIT_DEVICE = 3 };

static inline int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}
static inline int64_t clamp64(int64_t x, int64_t low, int64_t high) {
    return max64(low, min64(x, high));
}
static inline int64_t ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
static inline int64_t round_up(int64_t a, int64_t b) {
    return ceil_div(a, b) * b;
}

/* Prints "tilefish: ..." to stderr. */
void complain(const char *format, ...) PRINTF_LIKE(1);

/* Complains, prints the command that repeats the work in hand, runs the hook and exits. */
_Noreturn void fatal(int code, const char *format, ...) PRINTF_LIKE(2);
void set_fatal_hook(void (*hook)(const char *message));
void set_repeat_command(const char *command);
const char *repeat_command(void);

/* These exit when memory runs out. allocate() aligns to 256 bytes. */
void *allocate(size_t bytes);
void *allocate_zeros(size_t count, size_t size);

double now_seconds(void);
void sleep_seconds(double seconds);

/* Text that is cut short rather than overflow. Zero it to start. */
typedef struct {
    char data[4096];
    size_t length;
} Text;

void text_add(Text *text, const char *format, ...) PRINTF_LIKE(2);

/* The text after its UTF-8 byte-order mark, if it has one. */
char *after_mark(char *text);

void print_json_string(const char *string);
/* Prints `, "key": value`, with null for a value that is not finite. */
void print_json_number(const char *key, double value);

#endif
