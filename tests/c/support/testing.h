/* What every test program includes: cmocka, checks on a status, and seeded random numbers. */
#ifndef TESTS_TESTING_H
#define TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "core/integers.h"
#include "tilefish.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

/* Each test starts with the same seed, an empty arena and no plans. */
#define CASE(name) cmocka_unit_test_setup_teardown(name, begin_test, end_test)
#define RUN(...)                                                                                   \
    int main(void) {                                                                               \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                           \
        return cmocka_run_group_tests_name(__FILE__, tests, NULL, NULL) != 0;                      \
    }

int begin_test(void **state);
int end_test(void **state);

typedef struct place {
    const char *file;
    int line;
} place;

#define HERE ((place){__FILE__, __LINE__})

/* Names what a loop is working on, for a failure to print. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail_at(place at, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Unless `expected` is TLF_OK, the thread's message must hold `text`. */
void check_status(place at, tlf_status status, tlf_status expected, const char *text);

#define CHECK(condition) ((condition) ? (void)0 : fail_at(HERE, "%s", #condition))
#define SUCCEEDS(call) check_status(HERE, (call), TLF_OK, "")
#define FAILS(call, status, text) check_status(HERE, (call), (status), (text))

uint64_t random_bits(void);
int64_t between(int64_t low, int64_t high); /* inclusive */
int64_t up_to(int64_t high);                /* from 1, with every magnitude about as likely */

#define ONE_IN(n) (between(1, (n)) == 1)
#define ONE_OF(...)                                                                                \
    ((const int[]){__VA_ARGS__}[between(1, TLF_COUNT(((const int[]){__VA_ARGS__}))) - 1])

#endif
