/* --file: many cases in one process. */
#ifndef CLI_SCRIPT_H
#define CLI_SCRIPT_H

#include "options.h"

/* Runs the request's case on the device that it names, or else each line of its --file as the
 * arguments of `command`. Returns an exit code. */
int script_run(const Command *command, const Request *request,
               int (*run_case)(const Case *c, const Options *options));

/* The file being run, or "". */
const char *script_path(void);

#endif
