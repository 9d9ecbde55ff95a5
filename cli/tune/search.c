/* The search knows no variant. Each is first timed with the planner's choices, and the query's text
 * names those choices. For the variants that are not far behind, more queries find each choice's
 * values. All combinations are timed if they fit the budget; otherwise the fastest are bred. */
#include "tune/search.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double FAR_BEHIND = 2; /* times the best */

enum {
    MAX_AXES = 8,
    MAX_VALUES = 40,
    MAX_REFUSALS = 4, /* in a row, above the planner's value, end a choice's range */
    PARENTS = 8,
    MAX_REPEATS = 200 /* children in a row that were all tried before */
};

typedef struct {
    char name[24];
    int values[MAX_VALUES], count; /* rising */
} Axis;

/* A variant and the values of its choices. */
typedef struct {
    char name[VARIANT_BYTES];
    Axis axes[MAX_AXES];
    int axis_count;
    int64_t size;
} Family;

typedef struct {
    Family *families;
    int count;
    int64_t size;
} Space;

/* One index into each axis's values. */
typedef struct {
    int at[MAX_AXES];
} Genes;

static bool in_time(const Search *s) {
    return now_seconds() < s->deadline;
}

/* Every small value, and then steps that grow with the value, but meet every width of a tile. */
static int next_value(int value) {
    int step = 1;
    while (value >= 8 * step)
        step *= 2;
    step *= value >= 32 ? 2 : 1;
    return value + (value < 256 && step > 32 ? 32 : step);
}

static int value_in(const char *variant, const Axis *axis) {
    char label[sizeof axis->name + 2];
    snprintf(label, sizeof label, ",%s=", axis->name);
    const char *at = strstr(variant, label);
    return at ? (int)strtol(at + strlen(label), NULL, 10) : 0;
}

static int place_of(const Axis *axis, int value) {
    int place = 0;
    while (place < axis->count && axis->values[place] < value)
        place++;
    return place;
}

static void add_value(Axis *axis, int value) {
    int place = place_of(axis, value);
    if (!value || axis->count == MAX_VALUES ||
        (place < axis->count && axis->values[place] == value))
        return;
    memmove(axis->values + place + 1, axis->values + place,
            (size_t)(axis->count++ - place) * sizeof(int));
    axis->values[place] = value;
}

/* The library may round a request, so the values are those that it answers with. */
static void probe_axis(Search *s, const char *name, Axis *axis, int planned) {
    add_value(axis, planned);
    int refusals = 0;
    for (int value = 1; value <= 1024 && refusals < MAX_REFUSALS && in_time(s);
         value = next_value(value)) {
        Text request = {0};
        text_add(&request, "%s,%s=%d", name, axis->name, value);
        int index = candidate_find(s, request.data);
        int taken = index == NO_CANDIDATE ? 0 : value_in(s->candidates[index].variant, axis);
        add_value(axis, taken);
        refusals = taken >= value || value <= planned ? 0 : refusals + 1;
    }
}

static void add_family(Search *s, Space *space, int planned) {
    char variant[VARIANT_BYTES];
    memcpy(variant, s->candidates[planned].variant, sizeof variant);
    Family *f = &space->families[space->count++];
    snprintf(f->name, sizeof f->name, "%.*s", (int)strcspn(variant, ","), variant);
    f->size = 1;
    for (const char *at = strchr(variant, ','); at && f->axis_count < MAX_AXES;
         at = strchr(at + 1, ',')) {
        Axis *axis = &f->axes[f->axis_count++];
        snprintf(axis->name, sizeof axis->name, "%.*s", (int)strcspn(at + 1, "="), at + 1);
        probe_axis(s, f->name, axis, value_in(variant, axis));
        f->size *= axis->count;
    }
    space->size += f->size;
}

static const Family *family_of(const Space *space, const char *variant) {
    size_t length = strcspn(variant, ",");
    for (const Family *f = space->families; f < space->families + space->count; f++) {
        if (strlen(f->name) == length && !strncmp(f->name, variant, length))
            return f;
    }
    return NULL;
}

static void try_genes(Search *s, const Family *f, Genes genes) {
    Text request = {0};
    text_add(&request, "%s", f->name);
    for (int i = 0; i < f->axis_count; i++)
        text_add(&request, ",%s=%d", f->axes[i].name, f->axes[i].values[genes.at[i]]);
    candidate_try(s, candidate_find(s, request.data));
}

/* These three return whether they finished before the deadline. */

static bool try_variants(Search *s, const Variants *variants) {
    for (int i = 0; i < variants->count; i++) {
        if (!in_time(s))
            return false;
        candidate_try(s, candidate_find(s, variants->items[i].name));
    }
    return true;
}

/* Mapping is not free where a query makes a plan, so it gets at most half the time left. */
static bool map_space(Search *s, Space *space) {
    double halfway = (now_seconds() + s->deadline) / 2;
    int count, *order = candidates_ranked(s, &count);
    bool whole = true;
    for (int i = 0; i < count && whole; i++) {
        const Candidate *candidate = &s->candidates[order[i]];
        if (candidate->seconds > FAR_BEHIND * s->best_seconds ||
            family_of(space, candidate->variant))
            continue;
        whole = !space->count || now_seconds() < halfway;
        if (whole)
            add_family(s, space, order[i]);
    }
    free(order);
    return whole && in_time(s);
}

static bool try_all(Search *s, const Space *space) {
    for (const Family *f = space->families; f < space->families + space->count; f++) {
        for (int64_t point = 0; point < f->size; point++) {
            if (!in_time(s))
                return false;
            Genes genes = {0};
            int64_t rest = point;
            for (int i = 0; i < f->axis_count; rest /= f->axes[i++].count)
                genes.at[i] = (int)(rest % f->axes[i].count);
            try_genes(s, f, genes);
        }
    }
    return true;
}

/* The better of two draws from the fastest few. */
static const char *pick_parent(const Search *s, const int *order, int count, Rng *rng) {
    int64_t last = min64(count, PARENTS) - 1, first_draw = rng_int(rng, 0, last);
    return s->candidates[order[min64(first_draw, rng_int(rng, 0, last))]].variant;
}

static void mutate(const Family *f, Genes *genes, Rng *rng) {
    int64_t i = rng_int(rng, 0, f->axis_count - 1), last = f->axes[i].count - 1;
    int64_t near = genes->at[i] + (int64_t)RNG_PICK(rng, -2, -1, -1, 1, 1, 2);
    genes->at[i] = (int)(rng_chance(rng, 0.25) ? rng_int(rng, 0, last) : clamp64(near, 0, last));
}

/* A child takes each choice from either parent, and mostly its mother's variant. */
static void breed(Search *s, const Space *space, Rng *rng) {
    int count, *order = candidates_ranked(s, &count);
    const char *mother = pick_parent(s, order, count, rng);
    const char *father = pick_parent(s, order, count, rng);
    free(order);
    const Family *f = family_of(space, mother);
    if (!f || rng_chance(rng, 0.2))
        f = &space->families[rng_int(rng, 0, space->count - 1)];
    Genes genes = {0};
    for (int i = 0; i < f->axis_count; i++) {
        const Axis *axis = &f->axes[i];
        int value = value_in(rng_chance(rng, 0.7) ? mother : father, axis);
        genes.at[i] = (int)min64(place_of(axis, value), axis->count - 1);
    }
    for (int done = 0; f->axis_count && rng_chance(rng, done ? 0.3 : 0.9); done++)
        mutate(f, &genes, rng);
    try_genes(s, f, genes);
}

static void evolve(Search *s, const Space *space, uint64_t seed) {
    Rng rng = rng_stream(seed, 1);
    for (int repeats = 0; repeats < MAX_REPEATS && in_time(s);) {
        int tried = s->tried;
        breed(s, space, &rng);
        repeats = s->tried > tried ? 0 : repeats + 1;
    }
}

void search_run(Search *s, uint64_t seed) {
    Variants variants;
    variants_expand(s->c->op, "all", &variants);
    s->method = "partial";
    if (!try_variants(s, &variants))
        return;
    double cost = (now_seconds() - s->start) / s->tried;
    Space space = {.families = allocate_zeros((size_t)variants.count, sizeof(Family))};
    bool whole = map_space(s, &space);
    if ((double)space.size * cost > s->deadline - now_seconds() && space.count && in_time(s)) {
        s->method = "evolutionary";
        evolve(s, &space, seed);
    }
    /* Breeding that runs out of new children leaves its time to the rest of the space. */
    if (try_all(s, &space) && whole)
        s->method = "exhaustive";
    free(space.families);
}
