/* Turns a subcommand's words into a request. */
#include "options.h"

#include <stdio.h>
#include <string.h>

#include "device.h"
#include "watchdog.h"

#define PARAM_OWNER Options

Options default_options(void) {
    static const Param all[] = {
        OUTPUT_OPTIONS(PARAM_ENTRY) DEVICE_OPTIONS(PARAM_ENTRY) CASE_OPTIONS(PARAM_ENTRY)
            CHECK_OPTIONS(PARAM_ENTRY) BENCH_OPTIONS(PARAM_ENTRY) INPUT_OPTIONS(PARAM_ENTRY)
                TUNE_OPTIONS(PARAM_ENTRY) PROFILE_OPTIONS(PARAM_ENTRY){0}};
    Options options = {0};
    params_reset(all, &options);
    return options;
}

static void print_help(const Command *command, const Operator *op) {
    printf("usage: tilefish %s%s%s [flags]\n\n%s\n\nFlags:\n", command->name,
           command->takes_operator ? " " : "",
           op                        ? op->name
           : command->takes_operator ? "[operator]"
                                     : "",
           command->details);
    params_print_help(command->options);
    if (op) {
        printf("\nFlags of a case of %s. A switch may be followed by 0 or 1:\n", op->summary);
        params_print_help(op->params);
    } else if (command->takes_operator) {
        printf("\nOperators (`tilefish %s OPERATOR --help` lists each one's flags):\n",
               command->name);
        for (int i = 0; i < OPERATOR_COUNT; i++)
            printf("  %-22s %s\n", operators[i]->name, operators[i]->summary);
    }
}

/* Reads one flag, or the operator's name. */
static bool parse_next(const Command *command, Words *words, Request *request) {
    const char *word = *words->next;
    const Operator *op = request->chosen.op;
    if (word[0] != '-' && command->takes_operator && !op) {
        words->next++;
        if ((op = find_operator(word))) {
            request->chosen = case_create(op, 0);
            request->chosen.name = strcmp(word, op->name) ? op->first_name : op->name;
        }
        return op;
    }
    ParseResult result = params_parse(command->options, &request->options, words);
    if (result == PARSE_UNKNOWN && op) {
        result = params_parse(op->params, request->chosen.params, words);
        request->has_case_flags = true;
    }
    if (result == PARSE_UNKNOWN)
        complain("unknown argument '%s'; see `tilefish %s %s%s--help`", word, command->name,
                 op ? op->name : "", op ? " " : "");
    return result == PARSE_TAKEN;
}

static bool has_words(const Text *line, const char *words) {
    const char *at = line->data;
    while ((at = strstr(at, words)) && *(at += strlen(words)) && *at != ' ')
        continue;
    return at != NULL;
}

static bool needs_are_met(const Case *c) {
    if (!c->op || !c->op->needs)
        return true;
    Text given = {0};
    params_format(c->op->params, c->params, 0, &given);
    for (const Need *need = c->op->needs; need->flag; need++) {
        if (has_words(&given, need->flag) && !has_words(&given, need->companion)) {
            complain("%s needs %s", need->flag, need->companion);
            return false;
        }
    }
    return true;
}

static int parse_and_run(const Command *command, Words words, Request *request) {
    while (words.next < words.end) {
        if (!strcmp(*words.next, "--help") || !strcmp(*words.next, "-h")) {
            print_help(command, request->chosen.op);
            return 0;
        }
        if (!parse_next(command, &words, request))
            return EXIT_USAGE;
    }
    request->chosen.seed = (uint64_t)request->options.seed;
    case_settle(&request->chosen);
    return needs_are_met(&request->chosen) ? command->run(request) : EXIT_USAGE;
}

int command_run(const Command *command, Words words, const Options *inherited) {
    Request request = {.options = *inherited};
    int code = parse_and_run(command, words, &request);
    case_destroy(&request.chosen);
    return code;
}

int options_open_device(const Options *options) {
    int code = device_open(options->device);
    if (!code)
        watchdog_set_limit(options->timeout);
    return code;
}

static void add_variant(Variants *variants, const char *name, const char *choices, bool listed) {
    if (variants->count == COUNT(variants->items))
        fatal(EXIT_USAGE, "--variant stands for over %zu variants", COUNT(variants->items));
    snprintf(variants->items[variants->count].name, sizeof variants->items[0].name, "%.63s%.63s",
             name, choices);
    variants->items[variants->count++].listed = listed;
}

static bool get_variant(const Operator *op, int index, tlf_variant_info *info) {
    *info = (tlf_variant_info){.struct_size = sizeof *info};
    return op->library_operator != NO_VARIANTS && index < tlf_variant_count(op->library_operator) &&
           tlf_variant_get(op->library_operator, index, device.exec.device, info) == TLF_OK;
}

static void add_all_variants(const Operator *op, const char *choices, Variants *variants) {
    tlf_variant_info info;
    for (int i = 0; get_variant(op, i, &info); i++) {
        if (info.available && info.backend == device.exec.backend)
            add_variant(variants, info.name, choices, false);
    }
    if (!*choices || op->library_operator == NO_VARIANTS)
        add_variant(variants, "", "", false);
}

void variants_expand(const Operator *op, const char *list, Variants *variants) {
    variants->count = 0;
    for (const char *item = list; *item; item += *item == ';') {
        int length = (int)strcspn(item, ";"), name_length = (int)strcspn(item, ",;");
        Text name = {0}, choices = {0};
        text_add(&name, "%.*s", name_length, item);
        text_add(&choices, "%.*s", length - name_length, item + name_length);
        if (!strcmp(name.data, "all"))
            add_all_variants(op, choices.data, variants);
        else if (!strcmp(name.data, "auto") && !choices.length)
            add_variant(variants, "", "", true);
        else if (length)
            add_variant(variants, name.data, choices.data, true);
        item += length;
    }
}

/* The library lists no name of an earlier release, but calls only an unknown one invalid. */
static bool library_knows(const Operator *op, const char *variant, size_t length) {
    Text name = {0};
    text_add(&name, "%.*s", (int)length, variant);
    Case c = case_from_flags(op, op->tiny[0].flags, 0);
    Job job;
    tlf_call_info info;
    bool known = !job_begin(&job, &c);
    if (known) {
        job_place(&job, 1);
        tlf_status status = job_query(&job, name.data, &info);
        known = status == TLF_OK || status == TLF_UNSUPPORTED;
    }
    job_end(&job);
    case_destroy(&c);
    return known;
}

bool variant_exists(const Operator *op, const char *variant) {
    size_t length = strcspn(variant, ",");
    tlf_variant_info info;
    for (int i = 0; get_variant(op, i, &info); i++) {
        if (strlen(info.name) == length && !strncmp(info.name, variant, length))
            return true;
    }
    return op->library_operator == TLF_OP_GEMM && library_knows(op, variant, length);
}
