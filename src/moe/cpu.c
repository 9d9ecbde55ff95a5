/* A layer of experts on the CPU. The slots that this shard holds are sorted by expert, their tokens
 * are gathered into rows, two grouped products follow, and each token sums its own rows. */
#include "core/formats.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "moe/problem.h"

#include <stdlib.h>

enum { PIECE = 1024 }; /* the columns that a task widens at once */

typedef struct job {
    const tlf_moe_problem *problem;
    const tlf_cpu_kernels *cpu;
    int32_t ends[TLF_MAX_GROUPS];
    int32_t *rows;     /* of each slot, or -1 if it is not this shard's */
    tlf_tensor states; /* [rows, H]: first the gathered tokens, and then the experts' results */
    tlf_tensor hidden; /* [rows, I] */
} job;

typedef struct scratch {
    float values[PIECE], sums[PIECE];
} scratch;

/* -1 for an id outside the shard. */
static int32_t expert_of(const tlf_moe_problem *p, int64_t slot) {
    int64_t at = slot / p->top_k * p->ids.strides[0] + slot % p->top_k * p->ids.strides[1];
    int64_t id = p->ids.dtype == TLF_I64 ? ((const int64_t *)p->ids.data)[at]
                                         : ((const int32_t *)p->ids.data)[at];
    bool held = id >= p->first_expert && id < p->first_expert + p->up.batch;
    return held ? (int32_t)(id - p->first_expert) : -1;
}

static float weight_of(const tlf_moe_problem *p, int64_t token, int32_t choice) {
    const tlf_tensor *w = &p->weights;
    return tlf_load_element(w->data, w->dtype, token * w->strides[0] + choice * w->strides[1]);
}

/* A counting sort. Each expert's end starts at its first row, and moves on as rows are given out.
 * Returns the number of rows. */
static int32_t sort_slots(job *j, int32_t slots) {
    for (int32_t slot = 0; slot < slots; slot++) {
        j->rows[slot] = expert_of(j->problem, slot);
        if (j->rows[slot] >= 0)
            j->ends[j->rows[slot]]++;
    }
    int32_t rows = 0;
    for (int32_t e = 0; e < j->problem->up.batch; e++) {
        int32_t count = j->ends[e];
        j->ends[e] = rows;
        rows += count;
    }
    for (int32_t slot = 0; slot < slots; slot++)
        if (j->rows[slot] >= 0)
            j->rows[slot] = j->ends[j->rows[slot]]++;
    return rows;
}

static tlf_cpu_view piece_of(const tlf_tensor *t, int64_t row, int64_t col) {
    return tlf_cpu_view_of(t, row * t->strides[0] + col, 0, 1);
}

static void gather_token(const void *context, int64_t token, void *memory) {
    const job *j = context;
    const tlf_moe_problem *p = j->problem;
    scratch *s = memory;
    for (int32_t choice = 0; choice < p->top_k; choice++) {
        int32_t row = j->rows[token * p->top_k + choice];
        float weight = p->weights_first ? weight_of(p, token, choice) : 1;
        for (int32_t col = 0; row >= 0 && col < p->up.k; col += PIECE) {
            tlf_cpu_tile values = {s->values, 1, tlf_min(PIECE, p->up.k - col), PIECE};
            tlf_cpu_view from = piece_of(&p->x, token, col), to = piece_of(&j->states, row, col);
            j->cpu->pack(&from, &values);
            for (int64_t i = 0; i < values.cols; i++)
                s->values[i] *= weight;
            j->cpu->store(&values, &to);
        }
    }
}

static void sum_token(const void *context, int64_t token, void *memory) {
    const job *j = context;
    const tlf_moe_problem *p = j->problem;
    scratch *s = memory;
    for (int32_t col = 0; col < p->up.k; col += PIECE) {
        int64_t cols = tlf_min(PIECE, p->up.k - col);
        memset(s->sums, 0, sizeof s->sums);
        for (int32_t choice = 0; choice < p->top_k; choice++) {
            int32_t row = j->rows[token * p->top_k + choice];
            if (row < 0)
                continue;
            float weight = p->weights_first ? 1 : weight_of(p, token, choice);
            tlf_cpu_view from = piece_of(&j->states, row, col);
            j->cpu->pack(&from, &(tlf_cpu_tile){s->values, 1, cols, PIECE});
            for (int64_t i = 0; i < cols; i++)
                s->sums[i] += weight * s->values[i];
        }
        tlf_cpu_view to = piece_of(&p->out, token, col);
        j->cpu->store(&(tlf_cpu_tile){s->sums, 1, cols, PIECE}, &to);
    }
}

static tlf_status multiply(const job *j, tlf_gemm_problem product, const tlf_tensor *a,
                           const tlf_tensor *out, const tlf_call *call) {
    product.m = (int32_t)a->shape[0];
    product.ends = j->ends;
    product.a = tlf_with_ndim(a, 3);
    product.out = tlf_with_ndim(out, 3);
    return tlf_elements(out) ? tlf_gemm_cpu(&product, call) : TLF_OK;
}

static tlf_status run(const job *j, const tlf_call *call) {
    const tlf_moe_problem *p = j->problem;
    TLF_TRY(tlf_cpu_run_tasks(gather_token, j, p->tokens, call->exec.threads, sizeof(scratch)));
    TLF_TRY(multiply(j, p->up, &j->states, &j->hidden, call));
    TLF_TRY(multiply(j, p->down, &j->hidden, &j->states, call));
    return tlf_cpu_run_tasks(sum_token, j, p->tokens, call->exec.threads, sizeof(scratch));
}

static tlf_status out_of_memory(size_t bytes) {
    return TLF_FAIL(TLF_OUT_OF_MEMORY, "cannot allocate %zu bytes for the experts' slots", bytes);
}

tlf_status tlf_moe_cpu(const tlf_moe_problem *p, const tlf_call *call) {
    int32_t slots = p->tokens * p->top_k;
    size_t row_bytes = sizeof(int32_t) * ((size_t)slots + 1);
    job j = {.problem = p, .cpu = tlf_cpu_kernels_for(call->isa), .rows = malloc(row_bytes)};
    if (!j.rows)
        return out_of_memory(row_bytes);
    int64_t rows = sort_slots(&j, slots);
    size_t bytes = sizeof(uint16_t) * (size_t)(rows * ((int64_t)p->up.k + p->up.n) + 1);
    uint16_t *memory = malloc(bytes);
    tlf_status status = memory ? TLF_OK : out_of_memory(bytes);
    if (memory) {
        tlf_dtype dtype = (tlf_dtype)p->x.dtype;
        j.states = tlf_contiguous(memory, dtype, 2, (int64_t[]){rows, p->up.k});
        j.hidden = tlf_contiguous(memory + rows * p->up.k, dtype, 2, (int64_t[]){rows, p->up.n});
        status = run(&j, call);
    }
    free(memory);
    free(j.rows);
    return status;
}
