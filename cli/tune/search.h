/* The candidates for one case: finding them, timing them, and judging the fastest. */
#ifndef CLI_TUNE_SEARCH_H
#define CLI_TUNE_SEARCH_H

#include "bench.h"

enum { VARIANT_BYTES = sizeof(((tlf_call_info *)0)->variant) };

typedef enum {
    UNTRIED,
    PRUNED, /* too slow to be worth running */
    TIMED,
    VERIFIED,
    WRONG
} Standing;

typedef struct {
    char variant[VARIANT_BYTES]; /* with all its choices, as a query spells it */
    size_t workspace_bytes;
    Standing standing;
    double seconds; /* per call, from a few samples; INFINITY unless timed or verified */
} Candidate;

/* Candidates are named by their index, and the library's own choice is the first. */
enum { DEFAULT_CANDIDATE = 0, NO_CANDIDATE = -1 };

typedef struct {
    Job *job;
    const Case *c;
    Candidate *candidates;
    int count, capacity;
    int tried, wrong;
    double best_seconds; /* of a verified candidate within 5% of the fastest; at first a guess */

    double start, deadline;
    double shown;       /* when progress was last printed */
    const char *method; /* "exhaustive", "evolutionary", or "partial" if time ran out first */
} Search;

/* candidates.c */

/* Asks the library what a request stands for. NO_CANDIDATE if it is refused. */
int candidate_find(Search *s, const char *request);
/* Times an untried candidate. One that is clearly the fastest so far is verified too. */
void candidate_try(Search *s, int index);
/* Whether its output is right. A wrong one is reported, once. */
bool candidate_verify(Search *s, int index);
/* Times it afresh, and keeps nothing but a failure, which gives INFINITY. */
double candidate_time(Search *s, int index, double cutoff);
/* The indices of those that have a time, fastest first. The caller frees them. */
int *candidates_ranked(const Search *s, int *count);
void progress_clear(void);

/* search.c */

/* Explores the operator's variants and their choices until the deadline. */
void search_run(Search *s, uint64_t seed);

/* final.c */

typedef struct {
    int index;
    double seconds; /* from the rounds of the final, if there was one */
    double noise;   /* the share by which it had to beat the default */
} Placing;

typedef struct {
    Placing untuned;
    Placing best;  /* the default, unless another beat it by more than the noise */
    Placing entry; /* the same, among those that a tuning file can select */
} Outcome;

/* `incumbent` is what the tuning file holds now, or NO_CANDIDATE. */
Outcome final_run(Search *s, const char *problem, int incumbent);

#endif
