/* The list of operators, and cases to and from flags. */
#include "cases/cases.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

const Operator *const operators[OPERATOR_COUNT] = {
    &attention_operator,  &merge_operator,  &gemm_operator, &moe_operator,  &quantize_operator,
    &dequantize_operator, &repack_operator, &bsr_operator,  &norm_operator, &append_operator};

int64_t draw_offset(Rng *rng) {
    return rng_chance(rng, 0.25) ? (int64_t)RNG_PICK(rng, 1, 2, 3, 4, 8, 16, 16, 48) : 0;
}

const char *json_name(const Operator *op) {
    return op->first_name ? op->first_name : op->name;
}

const Operator *find_operator(const char *name) {
    Text names = {0};
    for (int i = 0; i < OPERATOR_COUNT; i++) {
        if (!strcmp(operators[i]->name, name) || !strcmp(json_name(operators[i]), name))
            return operators[i];
        text_add(&names, "%s%s", i ? ", " : "", operators[i]->name);
    }
    complain("unknown operator '%s'; expected one of %s", name, names.data);
    return NULL;
}

Case case_create(const Operator *op, uint64_t seed) {
    Case c = {op, allocate_zeros(1, op->params_size), seed, op->name};
    params_reset(op->params, c.params);
    return c;
}

void case_apply_flags(Case *c, const char *flags) {
    Text line = {0};
    char *storage[sizeof line.data / 2 + 1];
    text_add(&line, "%s", flags);
    for (Words words = words_split(line.data, storage); words.next < words.end;) {
        if (params_parse(c->op->params, c->params, &words) != PARSE_TAKEN)
            fatal(EXIT_USAGE, "the built-in case '%s %s' is malformed", c->op->name, flags);
    }
    case_settle(c);
}

Case case_from_flags(const Operator *op, const char *flags, uint64_t seed) {
    Case c = case_create(op, seed);
    case_apply_flags(&c, flags);
    return c;
}

void case_settle(Case *c) {
    if (c->op && c->op->settle)
        c->op->settle(c->params);
}

void case_destroy(Case *c) {
    free(c->params);
    c->params = NULL;
}

void case_format(const Case *c, Text *text) {
    text_add(text, "%s", c->name);
    params_format(c->op->params, c->params, c->op->shape_params, text);
}

void case_announce(const Case *c, const char *command, const char *variant) {
    Text line = {0};
    text_add(&line, "tilefish %s ", command);
    case_format(c, &line);
    text_add(&line, " --device %s --seed %" PRIu64, device.label, c->seed);
    if (c->op->library_operator != NO_VARIANTS)
        text_add(&line, " --variant %s", variant ? variant : "auto");
    set_repeat_command(line.data);
}
