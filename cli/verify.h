/* Judges what a call wrote. */
#ifndef CLI_VERIFY_H
#define CLI_VERIFY_H

#include "job.h"

typedef struct {
    Text report;  /* one line per finding; empty if all is well */
    double worst; /* the largest error, as a share of its tolerance */
} Verdict;

/* Records a failed library call, and returns whether the call succeeded. A driver error is fatal.
 */
bool verify_status(tlf_status status, Verdict *verdict);

/* Prints the report indented, and after it the command that repeats the case, if there is one. */
void print_findings(const Verdict *verdict, const char *repeat);

/* Fetches a set's outputs and compares them with the job's expectations. */
void verify_values(Job *job, int set, Verdict *verdict);

/* Runs an open job twice over different poison. Checks the values, that both runs wrote the same
 * bits to every element, and that they wrote nothing else near the outputs or the workspace. */
void verify_runs(Job *job, Verdict *verdict);

/* Runs an open job once, over memory as it is, and checks the values. */
void verify_one_run(Job *job, Verdict *verdict);

/* On a GPU: runs an open job behind other work, and has its operator close it at once. */
void verify_early_close(Job *job, Verdict *verdict);

/* Checks that the library refuses the job, says why, and writes nothing. */
void verify_refusal(Job *job, Verdict *verdict);

/* For a closed job whose query asks for a workspace: given none, it is right or is refused. */
void verify_without_workspace(Job *job, Verdict *verdict);

#endif
