/* Parses and prints the parameters that a table describes. */
#include "base/params.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Words words_split(char *line, char **storage) {
    Words words = {.next = storage, .end = storage};
    char *in = line;
    for (;;) {
        while (isspace((unsigned char)*in))
            in++;
        if (!*in || *in == '#')
            return words;
        char *out = in, quote = 0;
        *words.end++ = out;
        for (; *in && (quote || !isspace((unsigned char)*in)); in++) {
            if (quote ? *in == quote : *in == '\'' || *in == '"')
                quote = (char)(quote ? 0 : *in);
            else
                *out++ = *in;
        }
        words.open_quote = quote;
        in += *in != 0;
        *out = 0;
    }
}

typedef struct {
    char text[48];
} Flag;

static Flag flag_of(const Param *param) {
    Flag flag;
    snprintf(flag.text, sizeof flag.text, "--%s", param->field);
    for (char *c = flag.text; *c; c++)
        *c = (char)(*c == '_' ? '-' : *c);
    return flag;
}

static double get_number(const Param *param, const void *values) {
    const void *field = (const char *)values + param->offset;
    return param->kind == KIND_REAL ? *(const double *)field : (double)*(const int64_t *)field;
}

static void set_number(const Param *param, void *values, double number) {
    void *field = (char *)values + param->offset;
    if (param->kind == KIND_REAL)
        *(double *)field = number;
    else
        *(int64_t *)field = (int64_t)number;
}

void params_reset(const Param *table, void *values) {
    for (const Param *param = table; param->field; param++) {
        if (param->kind == KIND_TEXT)
            ((char *)values)[param->offset] = 0;
        else
            set_number(param, values, param->initial);
    }
}

/* The start of an enum's word, or NULL past the last. */
static const char *enum_word(const Param *param, int64_t index) {
    const char *word = param->words;
    for (; word && index > 0; index--) {
        word = strchr(word, '|');
        word = word ? word + 1 : NULL;
    }
    return word;
}

static bool parse_enum(const Param *param, void *values, const char *value) {
    const char *word;
    for (int index = 0; (word = enum_word(param, index)); index++) {
        if (strlen(value) == strcspn(word, "|") && !strncmp(word, value, strlen(value))) {
            set_number(param, values, index);
            return true;
        }
    }
    complain("%s is '%s'; expected %s", flag_of(param).text, value, param->words);
    return false;
}

static bool parse_number(const Param *param, void *values, const char *value) {
    char *end;
    bool real = param->kind == KIND_REAL;
    double number = real ? strtod(value, &end) : (double)strtoll(value, &end, 10);
    if (end == value || *end || !(number >= param->low && number <= param->high)) {
        complain("%s is '%s'; expected %s from %.16g to %.16g", flag_of(param).text, value,
                 real ? "a number" : "an integer", param->low, param->high);
        return false;
    }
    set_number(param, values, number);
    return true;
}

static bool parse_text(const Param *param, void *values, const char *value) {
    if (strlen(value) >= sizeof(ParamText)) {
        complain("%s has %zu characters; expected fewer than %zu", flag_of(param).text,
                 strlen(value), sizeof(ParamText));
        return false;
    }
    memcpy((char *)values + param->offset, value, strlen(value) + 1);
    return true;
}

/* The value of the flag just read: after its '=', or the next word. A switch may have none. */
static const char *take_value(const Param *param, const char *rest, Words *words) {
    if (*rest == '=')
        return rest + 1;
    bool more = words->next < words->end;
    if (param->kind == KIND_BOOL && !(more && isdigit((unsigned char)**words->next)))
        return "1";
    return more && strncmp(*words->next, "--", 2) ? *words->next++ : NULL;
}

ParseResult params_parse(const Param *table, void *values, Words *words) {
    const char *word = *words->next;
    size_t length = strcspn(word, "=");
    for (const Param *param = table; param->field; param++) {
        Flag flag = flag_of(param);
        if (strlen(flag.text) != length || strncmp(flag.text, word, length))
            continue;
        words->next++;
        const char *value = take_value(param, word + length, words);
        if (!value) {
            complain("%s needs a value", flag.text);
            return PARSE_BAD;
        }
        bool good = param->kind == KIND_ENUM   ? parse_enum(param, values, value)
                    : param->kind == KIND_TEXT ? parse_text(param, values, value)
                                               : parse_number(param, values, value);
        return good ? PARSE_TAKEN : PARSE_BAD;
    }
    return PARSE_UNKNOWN;
}

static void format_value(const Param *param, const void *values, Text *text) {
    if (param->kind == KIND_TEXT) {
        text_add(text, "%s", (const char *)values + param->offset);
        return;
    }
    double number = get_number(param, values);
    if (param->kind == KIND_ENUM) {
        const char *word = enum_word(param, (int64_t)number);
        text_add(text, "%.*s", (int)strcspn(word, "|"), word);
        return;
    }
    char brief[32];
    snprintf(brief, sizeof brief, "%.15g", number);
    if (strtod(brief, NULL) == number)
        text_add(text, "%s", brief);
    else
        text_add(text, "%.17g", number);
}

static bool is_default(const Param *param, const void *values) {
    if (param->kind == KIND_TEXT)
        return ((const char *)values)[param->offset] == 0;
    double number = get_number(param, values);
    return number == param->initial || isnan(number);
}

void params_format(const Param *table, const void *values, int always, Text *text) {
    for (const Param *param = table; param->field; param++) {
        if (param - table >= always && is_default(param, values))
            continue;
        text_add(text, " %s ", flag_of(param).text);
        format_value(param, values, text);
    }
}

void params_print_json(const Param *table, const void *values) {
    for (const Param *param = table; param->field; param++) {
        Text value = {0};
        format_value(param, values, &value);
        printf("%s\"%s\": ", param == table ? "{" : ", ", param->field);
        if (param->kind == KIND_ENUM || param->kind == KIND_TEXT)
            print_json_string(value.data);
        else
            fputs(isfinite(get_number(param, values)) ? value.data : "null", stdout);
    }
    putchar('}');
}

void params_print_help(const Param *table) {
    static const char *const placeholders[] = {" N", " X", "", " WORD", " TEXT"};
    for (const Param *param = table; param->field; param++) {
        Text usage = {0};
        text_add(&usage, "%s%s", flag_of(param).text, placeholders[param->kind]);
        printf("  %-22s %s", usage.data, param->help);
        if (param->kind == KIND_ENUM)
            printf("\n  %-22s [%s]", "", param->words);
        else if ((param->kind == KIND_INT || param->kind == KIND_REAL) && !isnan(param->initial))
            printf(" [%g]", param->initial);
        putchar('\n');
    }
}
