/* ncu is started with an argument vector, and its output comes back through a pipe. */
#include "profile/ncu.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device.h"

extern char **environ;

enum { MAX_OUTPUT = 1 << 20, SHOWN_BYTES = 1500 };

/* Each kernel is replayed for several passes, with its memory saved and restored. */
static const double PROFILED_TIMEOUT = 300;

static bool found_in(const char *folder, int length, const char *name, Text *path) {
    path->length = 0;
    text_add(path, "%.*s%s", length, folder, name);
    return access(path->data, X_OK) == 0;
}

static bool found_on_path(const char *name, Text *path) {
    Text tail = {0};
    text_add(&tail, "/%s", name);
    for (const char *at = getenv("PATH"); at && *at; at += *at == ':') {
        int length = (int)strcspn(at, ":");
        if (length && found_in(at, length, tail.data, path))
            return true;
        at += length;
    }
    return false;
}

bool ncu_find(const char *given, Text *path) {
    const char *home = getenv("CUDA_HOME");
    if (*given
            ? strchr(given, '/') ? found_in("", 0, given, path) : found_on_path(given, path)
            : found_on_path("ncu", path) || (home && found_in(home, INT_MAX, "/bin/ncu", path)) ||
                  found_in("", 0, "/usr/local/cuda/bin/ncu", path))
        return true;
    complain(
        "cannot find %s. Install Nsight Compute, which comes with the CUDA toolkit, and put its "
        "ncu on PATH or name it with --ncu",
        *given ? given : "ncu");
    return false;
}

/* Keeps the first MAX_OUTPUT bytes, and reads on so that the writer never blocks. */
static void read_output(int from, char *output) {
    char chunk[4096];
    size_t used = 0;
    for (ssize_t got; (got = read(from, chunk, sizeof chunk)) > 0 || (got < 0 && errno == EINTR);) {
        for (ssize_t i = 0; i < got && used < MAX_OUTPUT; i++)
            output[used++] = (char)(chunk[i] ? chunk[i] : '?');
    }
}

/* Returns the exit code as a shell gives it, or -1 with errno set. */
static int run_program(char *const *arguments, char *output) {
    int ends[2], status = 0;
    if (pipe(ends) != 0)
        return -1;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    posix_spawn_file_actions_addclose(&actions, ends[0]);
    posix_spawn_file_actions_addclose(&actions, ends[1]);
    /* Standard input may be the rest of a --file. */
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    setenv("LC_ALL", "C", 1); /* ncu spells numbers by the locale */
    pid_t child;
    int error = posix_spawn(&child, arguments[0], &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (!error) {
        read_output(ends[0], output);
        error = waitpid(child, &status, 0) < 0 ? errno : 0;
    }
    close(ends[0]);
    errno = error;
    return error ? -1 : WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* Clocks are left alone, and caches flushed unless --warm, as `bench` has them. */
static void add_ncu_flags(Text *line, const Options *options) {
    text_add(line, "--csv --page raw --print-units base --profile-from-start off ");
    text_add(line, "--clock-control none --cache-control %s ", options->warm ? "none" : "all");
    for (int i = 0; i < METRIC_COUNT; i++)
        text_add(line, "%s%s", i ? "," : "--metrics ", metrics[i].name);
}

static void add_target_flags(Text *line, const Case *c, const Options *options) {
    text_add(line, "profile ");
    case_format(c, line);
    text_add(line, " --target --warm --device %s --seed %" PRIu64 " --timeout %g", device.label,
             c->seed, isnan(options->timeout) ? PROFILED_TIMEOUT : options->timeout);
}

static int run_ncu(const char *ncu, const Case *c, const char *variant, const Options *options,
                   char *output) {
    char self[PATH_MAX] = {0};
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return -1;
    Text flags = {0}, target = {0};
    add_ncu_flags(&flags, options);
    add_target_flags(&target, c, options);
    char **arguments = allocate_zeros(flags.length + target.length, sizeof *arguments);
    arguments[0] = (char *)ncu;
    char **end = words_split(flags.data, arguments + 1).end;
    *end++ = self;
    end = words_split(target.data, end).end;
    if (*variant) {
        *end++ = "--variant";
        *end = (char *)variant;
    }
    int code = run_program(arguments, output);
    free(arguments);
    return code;
}

static const char *remedy_for(const char *output) {
    if (strstr(output, "ERR_NVGPUCTRPERM"))
        return "This user may not read the GPU's counters. Run as root (in a container, with "
               "--cap-add SYS_ADMIN), or load the nvidia module with the option "
               "NVreg_RestrictProfilingToAdminUsers=0.";
    if (strstr(output, "driver resource was unavailable"))
        return "Another program holds the GPU's counters. Stop it; for DCGM, run "
               "`dcgmi profile --pause`.";
    return "If this ncu is older than the driver or the GPU, name a newer one with --ncu.";
}

bool ncu_profile(const char *ncu, const Case *c, const char *variant, const Options *options,
                 Kernels *kernels) {
    char *output = allocate_zeros(MAX_OUTPUT + 1, 1);
    int code = run_ncu(ncu, c, variant, options, output);
    const char *problem = code ? "it failed" : kernels_parse(output, kernels);
    if (code < 0)
        complain("cannot run %s: %s", ncu, strerror(errno));
    else if (problem)
        complain("no profile from %s: %s (exit code %d). It printed:\n%s\n%s", ncu, problem, code,
                 output + max64((int64_t)strlen(output) - SHOWN_BYTES, 0), remedy_for(output));
    free(output);
    return !problem;
}
