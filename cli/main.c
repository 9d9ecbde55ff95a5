/* The `tilefish` command: finds the subcommand and hands over. */
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "options.h"

static const Command *const commands[] = {&info_command, &check_command,   &bench_command,
                                          &tune_command, &profile_command, &demo_command};

static void print_usage(FILE *to) {
    fputs("usage: tilefish COMMAND [flags]\n\n"
          "Checks, times and tunes Tilefish's attention, 4-bit and block-sparse kernels.\n\n"
          "Commands:\n",
          to);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(to, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n`tilefish COMMAND --help` lists a command's flags; --version prints the version.\n",
          to);
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_usage(stdout);
        return 0;
    }
    if (!strcmp(argv[1], "--version")) {
        printf("tilefish %s\n", tlf_version());
        return 0;
    }
    Options options = default_options();
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (!strcmp(argv[1], commands[i]->name))
            return command_run(commands[i], (Words){argv + 2, argv + argc, 0}, &options);
    }
    complain("unknown command '%s'; see `tilefish --help`", argv[1]);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGPIPE, SIG_DFL); /* the wheel's launcher is Python, which hands it on as ignored */
    int code = dispatch(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return code;
    complain("cannot write to standard output, so results are lost");
    return code ? code : EXIT_USAGE;
}
