/* ncu's raw page is a row of names, a row of units, and a row for each kernel, every cell quoted.
 */
#include "profile/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define METRIC_ENTRY(key, ...) {#key, __VA_ARGS__},
const Metric metrics[METRIC_COUNT] = {METRICS(METRIC_ENTRY)};

static const double BINDING_PCT = 60;

typedef struct {
    char text[128];
} Cell;

/* Reads a quoted cell and its comma, cutting it to fit. False if there is none. */
static bool next_cell(const char **row, Cell *cell) {
    const char *at = *row;
    size_t length = 0;
    if (*at++ != '"')
        return false;
    for (; *at != '"' || *++at == '"'; at++) {
        if (!*at || *at == '\n')
            return false;
        if (length + 1 < sizeof cell->text)
            cell->text[length++] = *at;
    }
    cell->text[length] = 0;
    *row = at + (*at == ',');
    return true;
}

/* The cell of `row` under `name`. */
static bool find_cell(const char *header, const char *row, const char *name, Cell *cell) {
    for (Cell title; next_cell(&header, &title) && next_cell(&row, cell);) {
        if (!strcmp(title.text, name))
            return true;
    }
    return false;
}

/* NaN for "n/a" and the like. Commas group thousands. */
static double number_in(const Cell *cell) {
    char digits[sizeof cell->text], *end = digits;
    for (const char *c = cell->text; *c; c++) {
        if (*c != ',')
            *end++ = *c;
    }
    *end = 0;
    double value = strtod(digits, &end);
    return end == digits || *end || !isfinite(value) ? NAN : value;
}

/* The next line that begins with `start`, or NULL. */
static const char *line_after(const char *text, const char *start) {
    while (text && (text = strchr(text, '\n')) && strncmp(++text, start, strlen(start)))
        continue;
    return text;
}

const char *kernels_parse(const char *output, Kernels *kernels) {
    static const char first[] = "\"ID\",";
    const char *header = strncmp(output, first, strlen(first)) ? line_after(output, first) : output;
    const char *units = line_after(header, "\"");
    Cell cell;
    kernels->count = 0;
    if (!units)
        return "it printed no table of metrics";
    if (!find_cell(header, units, metrics[METRIC_duration_us].name, &cell) ||
        (strcmp(cell.text, "ns") && strcmp(cell.text, "nsecond")))
        return "its table has no duration in nanoseconds";
    for (const char *row = units; (row = line_after(row, "\""));) {
        if (kernels->count == COUNT(kernels->items))
            return "it profiled more kernels than one call has";
        Kernel *kernel = &kernels->items[kernels->count++];
        if (!find_cell(header, row, "Kernel Name", &cell))
            return "a row of its table names no kernel";
        snprintf(kernel->name, sizeof kernel->name, "%s", cell.text);
        for (int i = 0; i < METRIC_COUNT; i++) {
            bool found = find_cell(header, row, metrics[i].name, &cell);
            kernel->values[i] = found ? number_in(&cell) * metrics[i].factor : NAN;
        }
        if (isnan(kernel->values[METRIC_duration_us]))
            return "a kernel in its table has no duration";
    }
    return kernels->count ? NULL : "it profiled no kernel";
}

typedef struct {
    const char *name;
    double pct;
} Load;

/* The SM's throughput is that of its busiest part, so it counts only where it passes the others. */
static Load busiest(const Kernel *kernel) {
    const double *v = kernel->values;
    const Load loads[] = {{"tensor pipe", v[METRIC_tensor_pct]},
                          {"DRAM", v[METRIC_dram_pct]},
                          {"L2", v[METRIC_l2_pct]},
                          {"L1 and shared memory", v[METRIC_l1_pct]}};
    Load most = {"unknown", -1};
    for (size_t i = 0; i < COUNT(loads); i++)
        most = loads[i].pct > most.pct ? loads[i] : most;
    return v[METRIC_sm_pct] > most.pct + 1 ? (Load){"other SM pipes", v[METRIC_sm_pct]} : most;
}

const char *kernel_limit(const Kernel *kernel) {
    Load most = busiest(kernel);
    return most.pct < 0 || most.pct >= BINDING_PCT ? most.name : "latency";
}

void kernel_explain(const Kernel *kernel, Text *text) {
    Load most = busiest(kernel);
    double waves = kernel->values[METRIC_waves];
    text_add(text, "%s", kernel_limit(kernel));
    if (most.pct >= BINDING_PCT)
        text_add(text, ", at %.0f%% of peak", most.pct);
    else if (most.pct >= 0)
        text_add(text, "; the busiest unit (%s) is at %.0f%% of peak", most.name, most.pct);
    if (waves < 0.9)
        text_add(text, "; the grid fills %.0f%% of one wave", 100 * waves);
}
