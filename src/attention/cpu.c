/* Attention on the CPU: an online softmax over blocks of keys.
 *
 * A task is a tile of up to 64 columns, each one (query, head) pair of a single sequence and KV
 * head, so grouped heads share every key that is read. All products are transposed:
 *
 *   logits [keys, columns] = k [keys, dim] * q^T [dim, columns]
 *   out^T  [dim, columns] += v^T [dim, keys] * weights [keys, columns]
 *
 * Vectors then run across columns. The softmax needs no sum across lanes, and k and v, whose
 * elements are broadcast, are converted as they lie. Only keys that some column sees are read. */
#include "attention/problem.h"
#include "core/formats.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"

#include <math.h>
#include <stdlib.h>

enum { COLUMNS = 64, STRIDE = TLF_CPU_STRIDE(COLUMNS), BLOCK_KEYS = 96, CELL_KEYS = 64 };

typedef struct job {
    const tlf_attention_problem *problem;
    const tlf_cpu_kernels *cpu;
    const int64_t *first_tasks; /* of each sequence, and then the number of tasks */
} job;

/* A task's state, which lives in its thread's scratch memory. */
typedef struct tile {
    float logits[BLOCK_KEYS * STRIDE];
    float peaks[COLUMNS], totals[COLUMNS], decays[COLUMNS];
    float scales[COLUMNS];     /* the logits' scale, once for each column */
    float addends[BLOCK_KEYS]; /* one column's part of an additive mask */
    int32_t queries[COLUMNS], heads[COLUMNS];

    const tlf_attention_problem *problem;
    const tlf_cpu_kernels *cpu;
    tlf_sequence sequence;
    int32_t b, kv_head, columns;
    uint64_t *cells; /* with key blocks: for each CELL_KEYS keys, a bit per column that sees them */
    float *q, *out;  /* [dim or v_dim, STRIDE] */
    float *kv;       /* [BLOCK_KEYS, TLF_CPU_STRIDE(dim)]: a block of k, then of v */
    _Alignas(64) float storage[];
} tile;

static size_t kv_floats(const tlf_attention_problem *p) {
    return BLOCK_KEYS * TLF_CPU_STRIDE(tlf_max(p->dim, p->v_dim));
}

static size_t tile_bytes(const tlf_attention_problem *p) {
    size_t cells = p->key_blocks.keys ? tlf_ceil_div(p->batch.max_keys, CELL_KEYS) : 0;
    return sizeof(tile) + sizeof(float) * ((p->dim + p->v_dim) * STRIDE + kv_floats(p)) +
           sizeof(uint64_t) * cells;
}

static int64_t columns_of(const tlf_attention_problem *p, int32_t b) {
    int32_t start;
    return (int64_t)tlf_queries_of(&p->batch, b, &start) * (p->heads / p->kv_heads);
}

static void place_tile(const job *j, int64_t task, tile *t) {
    const tlf_attention_problem *p = j->problem;
    t->problem = p;
    t->cpu = j->cpu;
    t->q = t->storage;
    t->out = t->q + p->dim * STRIDE;
    t->kv = t->out + p->v_dim * STRIDE;
    t->cells = p->key_blocks.keys ? (uint64_t *)(t->kv + kv_floats(p)) : NULL;
    t->b = (int32_t)tlf_cpu_part_of(j->first_tasks, p->batch.size, task);
    t->sequence = tlf_sequence_of(&p->batch, t->b);

    /* The last queries go first: under a causal mask they have the most work. */
    int64_t index = task - j->first_tasks[t->b], columns = columns_of(p, t->b);
    int64_t tiles = (j->first_tasks[t->b + 1] - j->first_tasks[t->b]) / p->kv_heads;
    int64_t first = (tiles - 1 - index % tiles) * COLUMNS;
    int32_t group = p->heads / p->kv_heads;
    t->kv_head = (int32_t)(index / tiles);
    t->columns = (int32_t)tlf_min(COLUMNS, columns - first);
    for (int c = 0; c < t->columns; c++) {
        t->queries[c] = (int32_t)((first + c) / group);
        t->heads[c] = t->kv_head * group + (int32_t)((first + c) % group);
    }
}

static int32_t first_key(const tile *t, int c) {
    return tlf_first_key(&t->problem->batch, t->queries[c] + t->sequence.diagonal);
}

static int32_t end_key(const tile *t, int c) {
    return tlf_end_key(&t->problem->batch, t->queries[c] + t->sequence.diagonal, t->sequence.keys);
}

/* Column c's row of q or out, as a [dim, 1] matrix. */
static tlf_cpu_view query_row(const tile *t, const tlf_tensor *x, int c) {
    int64_t row = t->sequence.q_start + t->queries[c];
    int64_t offset = t->b * x->strides[0] + row * x->strides[1] + t->heads[c] * x->strides[2];
    return tlf_cpu_view_of(x, offset, 1, 0);
}

static float scale_of(const tile *t, const tlf_tensor *scales) {
    return tlf_present(scales) ? ((const float *)scales->data)[t->kv_head * scales->strides[0]] : 1;
}

/* A sink is the softmax's first term: it is its own peak, and so weighs 1. */
static void start_columns(tile *t) {
    const tlf_attention_problem *p = t->problem;
    const tlf_tensor *sinks = tlf_present(&p->sinks) ? &p->sinks : NULL;
    double scale = (double)p->scale * scale_of(t, &p->q_scale) * scale_of(t, &p->k_scale);
    for (int c = 0; c < COLUMNS; c++)
        t->scales[c] = (float)scale;
    memset(t->q, 0, sizeof(float) * p->dim * STRIDE);
    memset(t->out, 0, sizeof(float) * p->v_dim * STRIDE);
    for (int c = 0; c < t->columns; c++) {
        tlf_cpu_view row = query_row(t, &p->q, c);
        t->cpu->pack(&row, &(tlf_cpu_tile){t->q + c, p->dim, 1, STRIDE});
        t->peaks[c] =
            sinks ? tlf_load_element(sinks->data, sinks->dtype, t->heads[c] * sinks->strides[0])
                  : -INFINITY;
        t->totals[c] = t->peaks[c] == -INFINITY ? 0 : 1;
    }
}

/* Converts `count` rows of k or v, from `key` on, into t->kv. */
static void pack_keys(tile *t, const tlf_tensor *x, int32_t key, int32_t count) {
    const tlf_batch *batch = &t->problem->batch;
    int64_t dim = x->shape[3], stride = TLF_CPU_STRIDE(dim);
    for (int32_t done = 0, run; done < count; done += run) {
        int64_t outer = t->b, row = t->sequence.k_start + key + done;
        run = count - done;
        if (batch->page_size) {
            outer = tlf_page_of(batch, t->b, (int32_t)(row / batch->page_size));
            row %= batch->page_size;
            run = (int32_t)tlf_min(run, batch->page_size - row);
        }
        tlf_cpu_tile to = {t->kv + done * stride, run, dim, stride};
        if (outer < 0) {
            memset(to.data, 0, sizeof(float) * run * stride);
            continue;
        }
        int64_t offset = outer * x->strides[0] + row * x->strides[1] + t->kv_head * x->strides[2];
        tlf_cpu_view from = tlf_cpu_view_of(x, offset, x->strides[1], 1);
        t->cpu->pack(&from, &to);
    }
}

static int64_t mask_offset(const tile *t, int c, int32_t key) {
    const int64_t *strides = t->problem->mask.strides;
    return t->b * strides[0] + t->heads[c] * strides[1] + t->queries[c] * strides[2] +
           key * strides[3];
}

static bool bool_mask_hides_block(const tile *t, int32_t key, int32_t count) {
    const tlf_tensor *mask = &t->problem->mask;
    if (mask->dtype != TLF_BOOL)
        return false;
    for (int c = 0; c < t->columns; c++) {
        const uint8_t *shown = (const uint8_t *)mask->data + mask_offset(t, c, key);
        for (int32_t i = 0; i < count; i++)
            if (shown[i * mask->strides[3]])
                return false;
    }
    return true;
}

static void apply_bool_mask(tile *t, int c, int32_t key, int32_t count) {
    const tlf_tensor *mask = &t->problem->mask;
    const uint8_t *shown = (const uint8_t *)mask->data + mask_offset(t, c, key);
    for (int32_t i = 0; i < count; i++) {
        /* Indexing, where a branch would be mispredicted on an irregular mask. */
        float outcomes[2] = {-INFINITY, t->logits[i * STRIDE + c]};
        t->logits[i * STRIDE + c] = outcomes[shown[i * mask->strides[3]] != 0];
    }
}

static void apply_additive_mask(tile *t, int c, int32_t key, int32_t count) {
    const tlf_tensor *mask = &t->problem->mask;
    tlf_cpu_view row = tlf_cpu_view_of(mask, mask_offset(t, c, key), 0, mask->strides[3]);
    t->cpu->pack(&row, &(tlf_cpu_tile){t->addends, 1, count, BLOCK_KEYS});
    for (int32_t i = 0; i < count; i++)
        t->logits[i * STRIDE + c] += t->addends[i];
}

static void apply_window(tile *t, int c, int32_t key, int32_t count) {
    int64_t first = tlf_clamp((int64_t)first_key(t, c) - key, 0, count);
    int64_t end = tlf_clamp((int64_t)end_key(t, c) - key, first, count);
    if (t->cells && !(t->cells[key / CELL_KEYS] >> c & 1))
        end = first;
    for (int64_t i = 0; i < first; i++)
        t->logits[i * STRIDE + c] = -INFINITY;
    for (int64_t i = end; i < count; i++)
        t->logits[i * STRIDE + c] = -INFINITY;
}

/* The window comes last, so that it replaces whatever an additive mask holds for a hidden key. */
static void apply_masks(tile *t, int32_t key, int32_t count) {
    const tlf_tensor *mask = &t->problem->mask;
    for (int c = 0; c < t->columns; c++) {
        if (mask->dtype == TLF_BOOL)
            apply_bool_mask(t, c, key, count);
        else if (tlf_present(mask))
            apply_additive_mask(t, c, key, count);
        apply_window(t, c, key, count);
    }
}

static void attend_block(tile *t, int32_t key, int32_t count) {
    const tlf_attention_problem *p = t->problem;
    tlf_cpu_tile logits = {t->logits, count, t->columns, STRIDE};
    tlf_cpu_tile out = {t->out, p->v_dim, t->columns, STRIDE};

    pack_keys(t, &p->k, key, count);
    tlf_cpu_term k_q = {t->kv, t->q, p->dim};
    t->cpu->multiply(&(tlf_cpu_product){.terms = &k_q,
                                        .count = 1,
                                        .a_row_stride = TLF_CPU_STRIDE(p->dim),
                                        .a_k_stride = 1,
                                        .b_stride = STRIDE},
                     &logits);
    t->cpu->scale_columns(&logits, t->scales, NULL);
    if (p->softcap > 0)
        t->cpu->soft_limit(&logits, p->softcap);
    apply_masks(t, key, count);

    t->cpu->softmax_step(&logits, t->peaks, t->totals, t->decays);
    t->cpu->scale_columns(&out, t->decays, NULL);

    pack_keys(t, &p->v, key, count);
    tlf_cpu_term v_weights = {t->kv, t->logits, count};
    t->cpu->multiply(&(tlf_cpu_product){.terms = &v_weights,
                                        .count = 1,
                                        .a_row_stride = 1,
                                        .a_k_stride = TLF_CPU_STRIDE(p->v_dim),
                                        .b_stride = STRIDE,
                                        .accumulate = true},
                     &out);
}

static void finish_columns(tile *t) {
    const tlf_attention_problem *p = t->problem;
    float inverses[COLUMNS] = {0}, v_scale = p->v_factor * scale_of(t, &p->v_scale);
    for (int c = 0; c < t->columns; c++)
        inverses[c] = v_scale / t->totals[c];
    t->cpu->scale_columns(&(tlf_cpu_tile){t->out, p->v_dim, t->columns, STRIDE}, inverses, NULL);

    for (int c = 0; c < t->columns; c++) {
        if (t->totals[c] == 0) /* it saw no key, whatever its neighbours' values left here */
            for (int32_t i = 0; i < p->v_dim; i++)
                t->out[i * STRIDE + c] = 0;
        tlf_cpu_view row = query_row(t, &p->out, c);
        t->cpu->store(&(tlf_cpu_tile){t->out + c, p->v_dim, 1, STRIDE}, &row);
        if (tlf_present(&p->lse)) {
            const int64_t *strides = p->lse.strides;
            int64_t offset = t->b * strides[0] + t->heads[c] * strides[1] +
                             (t->sequence.q_start + t->queries[c]) * strides[2];
            ((float *)p->lse.data)[offset] = t->peaks[c] + logf(t->totals[c]);
        }
    }
}

static void mark_cells(tile *t) {
    const tlf_key_blocks *k = &t->problem->key_blocks;
    int64_t cells = tlf_ceil_div(t->sequence.keys, CELL_KEYS), each = k->keys / CELL_KEYS;
    memset(t->cells, 0, sizeof *t->cells * cells);
    for (int32_t c = 0, count; c < t->columns; c++) {
        const int32_t *list = tlf_key_list(k, t->b, t->heads[c], t->queries[c], &count);
        for (int64_t i = 0; i < count * each; i++) {
            int64_t cell = list[i / each * k->index_strides[3]] * each + i % each;
            if (cell >= 0 && cell < cells)
                t->cells[cell] |= (uint64_t)1 << c;
        }
    }
}

static void attend_tile(const void *context, int64_t task, void *scratch) {
    tile *t = scratch;
    place_tile(context, task, t);
    start_columns(t);
    if (t->cells)
        mark_cells(t);
    int32_t end = end_key(t, t->columns - 1);
    for (int32_t key = first_key(t, 0), count; key < end; key += count) {
        count = (int32_t)tlf_min(t->cells ? CELL_KEYS - key % CELL_KEYS : BLOCK_KEYS, end - key);
        if ((!t->cells || t->cells[key / CELL_KEYS]) && !bool_mask_hides_block(t, key, count))
            attend_block(t, key, count);
    }
    finish_columns(t);
}

static void zero_row(const tlf_attention_problem *p, int64_t row) {
    for (int64_t head = 0; head < p->heads; head++) {
        memset(
            tlf_cpu_view_of(&p->out, row * p->out.strides[1] + head * p->out.strides[2], 1, 1).data,
            0, (size_t)p->v_dim * tlf_dtype_bytes(p->out.dtype));
        if (tlf_present(&p->lse))
            ((float *)p->lse.data)[head * p->lse.strides[1] + row * p->lse.strides[2]] = -INFINITY;
    }
}

static void zero_unused_rows(const tlf_attention_problem *p, bool *used) {
    for (int32_t b = 0, start; b < p->batch.size; b++) {
        int32_t queries = tlf_queries_of(&p->batch, b, &start);
        memset(used + start, true, queries);
    }
    for (int32_t row = 0; row < p->batch.q_tokens; row++)
        if (!used[row])
            zero_row(p, row);
}

tlf_status tlf_attention_cpu(const tlf_attention_problem *p, const tlf_call *call) {
    int32_t sequences = p->batch.size;
    int64_t *first_tasks = calloc(1, sizeof *first_tasks * ((size_t)sequences + 1) +
                                         (p->zeroes_rows ? p->batch.q_tokens : 0));
    if (!first_tasks)
        return TLF_FAIL(TLF_OUT_OF_MEMORY, "cannot allocate the task list of %d sequences",
                        sequences);
    for (int32_t b = 0; b < sequences; b++)
        first_tasks[b + 1] = first_tasks[b] + p->kv_heads * tlf_ceil_div(columns_of(p, b), COLUMNS);

    job j = {p, tlf_cpu_kernels_for(call->isa), first_tasks};
    tlf_status status = tlf_cpu_run_tasks(attend_tile, &j, first_tasks[sequences],
                                          call->exec.threads, tile_bytes(p));
    if (status == TLF_OK && p->zeroes_rows)
        zero_unused_rows(p, (bool *)(first_tasks + sequences + 1));
    free(first_tasks);
    return status;
}
