/* The open device's entries in a tuning file. The library's parser is the judge of its text. */
#ifndef CLI_TUNE_STORE_H
#define CLI_TUNE_STORE_H

#include <stdbool.h>

/* Makes the file the library's tuning; one that does not exist is empty. Complains on failure. */
bool store_load(const char *path);

/* Makes this the library's only entry. */
void store_load_entry(const char *problem, const char *variant);

/* Whether the file could be replaced. Complains if not. */
bool store_writable(const char *path);

/* Sets the problem's entry, or with a NULL variant removes it, and keeps every other line.
 * Complains on failure, and then the file is as it was. */
bool store_update(const char *path, const char *problem, const char *variant, const char *comment);

#endif
