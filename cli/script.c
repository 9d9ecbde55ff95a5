/* Each line is parsed as a command line, over the options that were given beside --file. */
#include "script.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *running = "";

const char *script_path(void) {
    return running;
}

static int run_line(const Command *command, char *line, const Options *options, int *cases) {
    char **storage = allocate_zeros(strlen(line) / 2 + 1, sizeof *storage);
    Words words = words_split(after_mark(line), storage);
    if (words.next < words.end && !strcmp(*words.next, "tilefish"))
        words.next++;
    if (words.next < words.end && !strcmp(*words.next, command->name))
        words.next++;
    *cases += words.next < words.end;
    int code = words.open_quote ? EXIT_USAGE : 0;
    if (code)
        complain("a line of --file has a %c with no closing one", words.open_quote);
    else if (words.next < words.end)
        code = command_run(command, words, options);
    free(storage);
    return code;
}

/* Reads up to LF, CR or both. Returns the line's bytes, or -1 at the end of the file. */
static ssize_t read_line(FILE *file, char **line) {
    size_t bytes = 0;
    free(*line);
    FILE *copy = open_memstream(line, &bytes);
    if (!copy)
        fatal(EXIT_DEVICE, "no memory for a line of --file");
    int c = getc(file);
    for (; c != EOF && c != '\n' && c != '\r'; c = getc(file))
        putc(c, copy);
    if (c == '\r' && (c = getc(file)) != '\n')
        c = ungetc(c, file) == EOF ? '\n' : c;
    fclose(copy);
    return c == EOF && !bytes ? -1 : (ssize_t)bytes;
}

/* A failed line does not stop the rest. */
static int run_file(const Command *command, const Options *options) {
    bool reading = *running;
    const char *path = options->file;
    FILE *file = reading ? NULL : !strcmp(path, "-") ? stdin : fopen(path, "r");
    if (!file) {
        complain("cannot read --file %s: %s", path,
                 reading ? "files do not nest" : strerror(errno));
        return EXIT_USAGE;
    }
    Options inherited = *options;
    inherited.file[0] = 0;
    char *line = NULL;
    int code = 0, cases = 0;
    running = path;
    for (ssize_t number = 1, bytes; (bytes = read_line(file, &line)) >= 0; number++) {
        if (strlen(line) < (size_t)bytes) {
            complain("%s:%zd holds a zero byte, as UTF-16 does; expected UTF-8", path, number);
            code = EXIT_USAGE;
            break;
        }
        int line_code = run_line(command, line, &inherited, &cases);
        if (line_code)
            complain("%s:%zd failed", path, number);
        code = code ? code : line_code;
    }
    if (ferror(file)) {
        complain("cannot read --file %s: %s", path, strerror(errno));
        code = EXIT_USAGE;
    }
    if (!code && !cases) {
        complain("--file %s holds no case", path);
        code = EXIT_USAGE;
    }
    running = "";
    free(line);
    fclose(file);
    return code;
}

int script_run(const Command *command, const Request *request,
               int (*run_case)(const Case *c, const Options *options)) {
    const Options *options = &request->options;
    if (!request->chosen.op == !options->file[0]) {
        complain("%s needs either an operator or --file; see `tilefish %s --help`", command->name,
                 command->name);
        return EXIT_USAGE;
    }
    if (options->file[0])
        return run_file(command, options);
    int code = options_open_device(options);
    return code ? code : run_case(&request->chosen, options);
}
