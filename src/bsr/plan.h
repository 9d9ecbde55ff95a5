/* The decisions: a matrix's stored format, once; the kernel and schedule of each product with a
 * dense matrix; and the kernel for two sparse ones. All are pure: they read only patterns, shapes,
 * alignments and `gpu`. */
#ifndef TLF_BSR_PLAN_H
#define TLF_BSR_PLAN_H

#include "bsr/pairs.h"
#include "bsr/variants.h"

/* The tallest blocks that add the fewest zeros, with a stack of 1. */
tlf_bsr_format tlf_bsr_plain_format(const tlf_bsr_pattern *given);

typedef struct tlf_bsr_formats {
    tlf_bsr_format own;
    tlf_bsr_format stacked; /* of a second listing of the same pieces; all zero if there is none */
    bool merged;
} tlf_bsr_formats;

/* Of `args`, it reads no_merge, typical_n and the values' type. The second formats are for a second
 * copy of the matrix, which serves few columns. They are all zero if that would not pay. */
tlf_status tlf_bsr_choose_formats(const tlf_bsr_pattern *given, const tlf_gpu *gpu,
                                  tlf_choice request, const tlf_bsr_create_args *args,
                                  tlf_bsr_formats formats[2]);

typedef struct tlf_bsr_plan {
    tlf_choice choice;
    const tlf_bsr *a; /* the problem's, or its second copy */
    const tlf_bsr_listing *listing;
    tlf_bsr_schedule schedule;
    size_t counter_at, workspace_bytes;
    int64_t staged_stride; /* of B's lines in the workspace, if a first pass copies it; else 0 */
    bool streams_a;        /* whether A would only push B out of L2 */
} tlf_bsr_plan;

/* An empty problem gets a plan too. */
tlf_status tlf_bsr_plan_for(const tlf_bsr_problem *problem, const tlf_call *call,
                            tlf_choice request, tlf_bsr_plan *plan);

/* The variant and panel width for sparse times sparse, whose slices come in runs of `box`. */
tlf_status tlf_bsr_choose_pairing(const tlf_bsr_operands *stored, int box, int32_t dtype,
                                  const tlf_gpu *gpu, tlf_choice request, tlf_choice *choice);

/* How many clusters of a variant's blocks run at once. */
int tlf_bsr_workers(const tlf_variant *v, int cluster, const tlf_gpu *gpu);

/* Whether a tensor map can describe it. */
bool tlf_bsr_mappable(const tlf_bsr_dense *dense);

/* Whether so many bytes, touched once, should be kept from pushing others out of L2. */
bool tlf_bsr_crowds_l2(int64_t bytes, const tlf_gpu *gpu);

#endif
