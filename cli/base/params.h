/* Named parameters. One list declares a struct's fields and the table that parses them from flags,
 * prints their help and writes them back as a command line. A field a_b is the flag --a-b.
 *
 *     #define THING_PARAMS(X) X(INT, rows, 1, 0, 99, "help") X(BOOL, fast, "help")
 *     typedef struct { THING_PARAMS(PARAM_FIELD) } Thing;
 *     #define PARAM_OWNER Thing
 *     static const Param table[] = {THING_PARAMS(PARAM_ENTRY){0}};
 */
#ifndef CLI_PARAMS_H
#define CLI_PARAMS_H

#include "base/util.h"

typedef enum { KIND_INT, KIND_REAL, KIND_BOOL, KIND_ENUM, KIND_TEXT } ParamKind;

typedef struct {
    const char *field; /* NULL ends a table */
    size_t offset;
    ParamKind kind;
    double initial, low, high; /* a real that starts as NaN is unset */
    const char *words;         /* an enum's values, as "a|b|c"; the first is the default */
    const char *help;
} Param;

typedef char ParamText[1024];

#define PARAM_TYPE_INT int64_t
#define PARAM_TYPE_REAL double
#define PARAM_TYPE_BOOL int64_t
#define PARAM_TYPE_ENUM int64_t
#define PARAM_TYPE_TEXT ParamText
#define PARAM_FIELD(kind, name, ...) PARAM_TYPE_##kind name;

#define PARAM_INT(initial, low, high, help) KIND_INT, initial, low, high, NULL, help
#define PARAM_REAL(initial, low, high, help) KIND_REAL, initial, low, high, NULL, help
#define PARAM_BOOL(help) KIND_BOOL, 0, 0, 1, NULL, help
#define PARAM_ENUM(words, help) KIND_ENUM, 0, 0, 0, words, help
#define PARAM_TEXT(help) KIND_TEXT, 0, 0, 0, NULL, help
#define PARAM_ENTRY(kind, name, ...)                                                               \
    {#name, offsetof(PARAM_OWNER, name), PARAM_##kind(__VA_ARGS__)},

/* The words of a command line that are still to be read. */
typedef struct {
    char **next, **end;
    char open_quote; /* the one that a split line never closed, or 0 */
} Words;

/* Splits a line in place at blanks, honouring quotes and ending at '#'. `storage` needs room for
 * strlen(line) / 2 + 1 words. */
Words words_split(char *line, char **storage);

typedef enum { PARSE_TAKEN, PARSE_UNKNOWN, PARSE_BAD } ParseResult;

/* Reads one flag and its value, if the table has it. Complains of a bad value. */
ParseResult params_parse(const Param *table, void *values, Words *words);
void params_reset(const Param *table, void *values);
void params_print_help(const Param *table);
void params_print_json(const Param *table, const void *values);

/* Appends the flags for the first `always` parameters and for any other that is not the default. */
void params_format(const Param *table, const void *values, int always, Text *text);

#endif
