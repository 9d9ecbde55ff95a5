/* An update writes a draft beside the file and renames it, so a reader sees the old text or the
 * new. A lock on the folder keeps two tuners from losing each other's entries. */
#include "tune/store.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device.h"

#define MAGIC "tilefish-tuning"

bool store_load(const char *path) {
    bool missing = access(path, F_OK) != 0 && errno == ENOENT;
    if (tlf_tuning_load(missing ? NULL : path) == TLF_OK)
        return true;
    complain("%s", tlf_last_error());
    return false;
}

void store_load_entry(const char *problem, const char *variant) {
    Text text = {0};
    text_add(&text, MAGIC " 1\n%s | %s | %s\n", device.info.name, problem, variant);
    if (tlf_tuning_load_text(text.data, text.length) != TLF_OK)
        fatal(EXIT_DEVICE, "a tuning file cannot hold this entry: %s", tlf_last_error());
}

/* A link is followed, even to a file that is still to be made, so that it stays a link. */
typedef struct {
    char file[PATH_MAX], folder[PATH_MAX];
} Place;

static void locate(const char *path, Place *place) {
    enum { MOST_LINKS = 40 }; /* as Linux follows */
    snprintf(place->file, sizeof place->file, "%s", path);
    for (int links = 0;; links++) {
        char copy[PATH_MAX], target[PATH_MAX] = {0};
        memcpy(copy, place->file, sizeof copy);
        snprintf(place->folder, sizeof place->folder, "%s", dirname(copy));
        if (links == MOST_LINKS || readlink(place->file, target, sizeof target - 1) < 0)
            return;
        Text next = {0};
        if (*target != '/')
            text_add(&next, "%s/", place->folder);
        text_add(&next, "%s", target);
        snprintf(place->file, sizeof place->file, "%s", next.data);
    }
}

static bool cannot_write(const char *path, const char *reason) {
    complain("cannot write the tuning file %s: %s; choose another with --output, or use --dry-run",
             path, reason);
    return false;
}

bool store_writable(const char *path) {
    Place place;
    struct stat status;
    locate(path, &place);
    bool exists = stat(place.file, &status) == 0;
    if (exists && !S_ISREG(status.st_mode))
        return cannot_write(path, "it is not a regular file");
    if (access(place.folder, W_OK) != 0 || (exists && access(place.file, W_OK) != 0))
        return cannot_write(path, strerror(errno));
    return true;
}

/* Passes over `words` and the bar after them, whatever the blanks. */
static bool take_field(const char **line, const char *words) {
    for (;;) {
        *line += strspn(*line, " \t");
        words += strspn(words, " ");
        size_t length = strcspn(words, " ");
        if (!length)
            return *(*line)++ == '|';
        if (strcspn(*line, " \t|\r\n") != length || strncmp(*line, words, length))
            return false;
        *line += length;
        words += length;
    }
}

/* The new entry takes the place of the first old one, or else comes last. */
static void write_merged(FILE *to, char *old, const char *problem, const char *entry) {
    const char *newline = strstr(old, "\r\n") ? "\r\n" : "\n";
    bool versioned = false, placed = !*entry;
    for (char *line = old; *line;) {
        size_t length = strcspn(line, "\r\n");
        size_t ending = !strncmp(line + length, "\r\n", 2) ? 2 : line[length] != 0;
        const char *at = after_mark(line);
        versioned |= !strncmp(at + strspn(at, " \t"), MAGIC, strlen(MAGIC));
        if (!take_field(&at, device.info.name) || !take_field(&at, problem)) {
            fprintf(to, "%.*s%s", (int)(length + ending), line, ending ? "" : newline);
        } else if (!placed) {
            fprintf(to, "%s%s", entry, newline);
            placed = true;
        }
        line += length + ending;
    }
    if (!versioned)
        fprintf(to, MAGIC " 1%s# GPU | problem | variant%s", newline, newline);
    if (!placed)
        fprintf(to, "%s%s", entry, newline);
}

/* The file's text and status, or those of a new file. NULL on failure. */
static char *read_old(const char *path, struct stat *status) {
    mode_t mask = umask(0);
    umask(mask);
    *status = (struct stat){.st_mode = 0666 & ~mask, .st_uid = (uid_t)-1, .st_gid = (gid_t)-1};
    FILE *file = fopen(path, "r");
    if (!file)
        return errno == ENOENT ? allocate_zeros(1, 1) : NULL;
    char *text = NULL;
    if (fstat(fileno(file), status) == 0) {
        text = allocate_zeros((size_t)status->st_size + 1, 1);
        if (fread(text, 1, (size_t)status->st_size, file) != (size_t)status->st_size) {
            free(text);
            text = NULL;
        }
    }
    fclose(file);
    return text;
}

/* Only root can keep another's ownership, and only a member the group. Neither is required. */
static bool keep_access(int descriptor, const struct stat *old) {
    if (fchown(descriptor, old->st_uid, old->st_gid) != 0)
        (void)!fchown(descriptor, (uid_t)-1, old->st_gid);
    return fchmod(descriptor, old->st_mode & 0777) == 0;
}

/* Leaves errno set on failure. */
static bool replace(const char *path, const char *problem, const char *entry) {
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    struct stat status;
    char *old = read_old(path, &status);
    int descriptor = old ? mkstemp(draft) : -1;
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    bool done = file;
    if (file) {
        write_merged(file, old, problem, entry);
        done = !fflush(file) && !ferror(file) && keep_access(descriptor, &status) &&
               !fsync(descriptor);
        done = !fclose(file) && done && !rename(draft, path);
    }
    int reason = errno;
    if (!done && descriptor >= 0)
        unlink(draft);
    free(old);
    errno = reason;
    return done;
}

bool store_update(const char *path, const char *problem, const char *variant, const char *comment) {
    Text entry = {0};
    if (variant)
        text_add(&entry, "%s | %s | %s  # %s", device.info.name, problem, variant, comment);
    Place place;
    locate(path, &place);
    int folder = open(place.folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0)
        flock(folder, LOCK_EX); /* where there are no locks, the rename is still atomic */
    bool done = store_load(path) &&
                (replace(place.file, problem, entry.data) || cannot_write(path, strerror(errno)));
    tlf_tuning_load(NULL);
    if (folder >= 0)
        close(folder);
    return done;
}
