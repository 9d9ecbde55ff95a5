/* 4-bit GEMM on the CPU, which is always exact.
 *
 * A task owns a tile of out and walks k in steps of 128. Each step decodes a panel of weights,
 * transposed to [k, columns], and multiplies the tile's rows of a by it. Vectors run across output
 * columns, so none of their lanes is idle at M = 1. A gated call puts the gate's columns in the
 * left half of the panel and the other product's in the right.
 *
 * In every layout, a step of one row is 16 words of 8 codes. Transposing those words, and not the
 * values, leaves the decoding itself to whole vectors. */
#include "core/formats.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "gemm/problem.h"
#include "quant/nvfp4_codes.h"
#include "quant/scales.h"

enum {
    STEP = TLF_UNIT_K,
    WORD_CODES = 8,
    STEP_WORDS = TLF_STEP_WORDS,
    STEP_BLOCKS = STEP / TLF_NVFP4_BLOCK,
    PANEL = 128, /* columns, and the most rows of a matrix that are decoded at once */
    HALF_PANEL = PANEL / 2,
    PANEL_STRIDE = TLF_CPU_STRIDE(PANEL),
    STEP_STRIDE = TLF_CPU_STRIDE(STEP),
    MAX_TILE_ROWS = 256,
    MIN_TILE_ROWS = 32
};

/* A part is a batch entry or a group. The rows past the last group are one more part. */
typedef struct job {
    const tlf_gemm_problem *problem;
    const tlf_cpu_kernels *cpu;
    int32_t tile_rows, tile_cols;
    int32_t first_rows[TLF_MAX_GROUPS + 2];  /* grouped only: of each part, and then the end */
    int64_t first_tasks[TLF_MAX_GROUPS + 2]; /* likewise, and then the number of tasks */
    float e4m3_values[256];
    tlf_cpu_code_place places[TLF_PREPACKED_V2 + 1][STEP]; /* by layout, of each k of a step */
} job;

typedef struct tile {
    int32_t part;
    int32_t row, rows;
    int32_t col, cols;
} tile;

typedef struct scratch {
    uint32_t words[STEP_WORDS][PANEL_STRIDE];
    float scales[STEP_BLOCKS][PANEL_STRIDE];
    float zeros[STEP_BLOCKS][PANEL_STRIDE];
    float panel[STEP * PANEL_STRIDE];
    float factors[PANEL], bias[PANEL];
    float storage[]; /* the sums, [tile_rows, PANEL_STRIDE], then a step of a */
} scratch;

/* A step of a is [rows, k], or [k, rows] if a is NVFP4. */
static size_t scratch_bytes(int32_t tile_rows) {
    int64_t a_floats = tlf_max(tile_rows * STEP_STRIDE, STEP * TLF_CPU_STRIDE(tile_rows));
    return sizeof(scratch) + sizeof(float) * (size_t)(tile_rows * PANEL_STRIDE + a_floats);
}

static void fill_tables(job *j) {
    for (int bits = 0; bits < TLF_COUNT(j->e4m3_values); bits++)
        j->e4m3_values[bits] = tlf_e4m3_to_f32((uint8_t)bits);
    for (int k = 0; k < STEP; k++) {
        int nibble = k % WORD_CODES * 4, c = k / 8 % 4, q = k / 2 % 4, half = k % 2 * 16;
        int whole = half + 4 * c;
        j->places[TLF_PLAIN][k] = j->places[TLF_BLOCKED][k] =
            (tlf_cpu_code_place){k / WORD_CODES, nibble + 3, nibble};
        j->places[TLF_PREPACKED_V1][k] = (tlf_cpu_code_place){
            4 * q + k / 32, half + tlf_unit_sign_bit(c), half + tlf_unit_magnitude_bit(c)};
        j->places[TLF_PREPACKED_V2][k] = (tlf_cpu_code_place){4 * q + k / 32, whole + 3, whole};
    }
}

static uint32_t word_at(const uint8_t *bytes) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* These copy one row's step, of `runs` times 16 values, into column `col` of the scratch. */
static inline void gather_codes(scratch *s, const tlf_packed *m, int32_t l, int32_t row, int32_t k,
                                int runs, int col) {
    const uint8_t *codes = tlf_step_at(m, l, row, k);
    int words = tlf_prepacked(m) ? STEP_WORDS : 2 * runs, swap = tlf_step_swap(m, row);
    for (int w = 0; w < STEP_WORDS && w < words; w++)
        s->words[w][col] = word_at(codes + (4 * w ^ swap));
    /* The hardware does not follow this many streams. */
    if (k + STEP < m->k)
        __builtin_prefetch(tlf_step_at(m, l, row, k + STEP), 0, 2);
}

static inline void gather_nvfp4(const job *j, scratch *s, const tlf_packed *m, int32_t l,
                                int32_t row, int32_t k, int runs, int col) {
    int32_t block = k / TLF_NVFP4_BLOCK;
    gather_codes(s, m, l, row, k, runs, col);
    for (int first = 0; first < runs; first += 4) {
        const uint8_t *scales = tlf_nvfp4_scale_at(m, l, row, block + first);
        for (int i = 0; i < 4 && first + i < runs; i++)
            s->scales[first + i][col] = j->e4m3_values[scales[i]];
    }
    if (k + STEP < m->k)
        __builtin_prefetch(tlf_nvfp4_scale_at(m, l, row, block + STEP_BLOCKS), 0, 2);
}

static inline void gather_other(scratch *s, const tlf_packed *m, int32_t l, int32_t row, int32_t k,
                                int runs, int col) {
    gather_codes(s, m, l, row, k, runs, col);
    const uint8_t *scales = tlf_scale_at(m, l, row, k);
    const uint8_t *zeros = m->has_zeros ? tlf_zero_at(m, l, row, k) : NULL;
    int blocks = ((runs * TLF_NVFP4_BLOCK - 1) >> m->block_bits) + 1;
    if (m->format == TLF_FORMAT_MXFP4) {
        uint32_t top = tlf_load_top(m, l, row);
        for (int i = 0; i < blocks; i++)
            s->scales[i][col] = tlf_e8m0_to_f32(tlf_scale_from_stored(scales[i], top));
    } else {
        for (int i = 0; i < blocks; i++) {
            s->scales[i][col] = tlf_load_element(scales, m->scale_dtype, i);
            s->zeros[i][col] = (float)(zeros ? zeros[i] & 15 : TLF_INT4_MIDDLE);
        }
    }
    if (k + STEP < m->k)
        __builtin_prefetch(tlf_scale_at(m, l, row, k + STEP), 0, 2);
}

/* Decodes a step of matrix l, from (row, k) on, into a [k, rows] tile, without the global scale. */
static void decode(const job *j, scratch *s, const tlf_packed *matrix, int32_t l, int32_t row,
                   int32_t k, tlf_cpu_tile to) {
    const tlf_packed m = *matrix; /* a copy that the stores below cannot alias */
    const uint32_t *words = (const uint32_t *)s->words;
    int runs = (int)to.rows / TLF_NVFP4_BLOCK;
    for (int32_t first = 0; first < to.cols; first += PANEL) {
        int cols = (int)tlf_min(PANEL, to.cols - first);
        if (m.format != TLF_FORMAT_NVFP4)
            for (int col = 0; col < cols; col++)
                gather_other(s, &m, l, row + first + col, k, runs, col);
        else if (runs == STEP_BLOCKS) /* a constant lets the compiler unroll */
            for (int col = 0; col < cols; col++)
                gather_nvfp4(j, s, &m, l, row + first + col, k, STEP_BLOCKS, col);
        else
            for (int col = 0; col < cols; col++)
                gather_nvfp4(j, s, &m, l, row + first + col, k, runs, col);
        for (int i = 0; i < to.rows; i += TLF_NVFP4_BLOCK) {
            const tlf_cpu_code_place *places = j->places[m.layout] + i;
            int block = i >> m.block_bits;
            tlf_cpu_tile values = {to.data + i * to.stride + first, TLF_NVFP4_BLOCK, cols,
                                   to.stride};
            if (m.format == TLF_FORMAT_INT4)
                j->cpu->expand_int4(words, PANEL_STRIDE, places, s->scales[block], s->zeros[block],
                                    &values);
            else
                j->cpu->expand_e2m1(words, PANEL_STRIDE, places, s->scales[block], &values);
        }
    }
}

static void add_step(const job *j, scratch *s, const tile *t, int32_t k, const tlf_cpu_tile *sums) {
    const tlf_gemm_problem *p = j->problem;
    float *a = s->storage + j->tile_rows * PANEL_STRIDE;
    int64_t depth = tlf_min(STEP, p->k - k);
    tlf_cpu_term term = {a, s->panel, depth};
    tlf_cpu_product product = {
        .terms = &term, .count = 1, .b_stride = PANEL_STRIDE, .accumulate = true};

    if (tlf_present(&p->a)) {
        const int64_t *strides = p->a.strides;
        tlf_cpu_view from =
            tlf_cpu_view_of(&p->a, t->part * strides[0] + t->row * strides[1] + k, strides[1], 1);
        product.a_row_stride = STEP_STRIDE;
        product.a_k_stride = 1;
        j->cpu->pack(&from, &(tlf_cpu_tile){a, t->rows, depth, STEP_STRIDE});
    } else {
        product.a_row_stride = 1;
        product.a_k_stride = TLF_CPU_STRIDE(t->rows);
        decode(j, s, &p->a_nvfp4, t->part, t->row, k,
               (tlf_cpu_tile){a, depth, t->rows, product.a_k_stride});
    }

    tlf_cpu_tile panel = {s->panel, depth, t->cols, PANEL_STRIDE};
    decode(j, s, &p->b, t->part, t->col, k, panel);
    if (p->gated) {
        panel.data += HALF_PANEL;
        decode(j, s, &p->b2, t->part, t->col, k, panel);
    }
    j->cpu->multiply(&product, sums);
}

/* This and the next let NaN through. */
static void clamp_both(const tlf_gate *gate, const tlf_cpu_tile *g, float *up) {
    const float limit = gate->limit, offset = gate->offset;
    for (int64_t row = 0; row < g->rows; row++) {
        float *x = g->data + row * g->stride, *y = up + row * g->stride;
        for (int64_t col = 0; col < g->cols; col++) {
            x[col] = x[col] > limit ? limit : x[col];
            y[col] = (y[col] > limit ? limit : y[col] < -limit ? -limit : y[col]) + offset;
        }
    }
}

static void square_positives(const tlf_cpu_tile *g, const float *up) {
    for (int64_t row = 0; row < g->rows; row++)
        for (int64_t at = row * g->stride; at < row * g->stride + g->cols; at++) {
            float x = g->data[at] < 0 ? 0 : g->data[at];
            g->data[at] = x * x * (up ? up[at] : 1);
        }
}

/* GELU is x * sigmoid(a cubic in x), since (1 + tanh(u)) / 2 = sigmoid(2u). */
static void activate(const job *j, const tlf_cpu_tile *g) {
    const float gelu_slope = 1.5957691216f; /* 2 sqrt(2 / pi) */
    const tlf_gate *gate = &j->problem->gate;
    const float *up = j->problem->gated ? g->data + HALF_PANEL : NULL;
    if (gate->activation == TLF_RELU_SQUARED) {
        square_positives(g, up);
    } else if (gate->activation == TLF_GELU_TANH) {
        j->cpu->gate(g, up, gelu_slope, gelu_slope * 0.044715f);
    } else if (gate->activation == TLF_CLAMPED_SILU) {
        clamp_both(gate, g, g->data + HALF_PANEL);
        j->cpu->gate(g, up, gate->slope, 0);
    } else {
        j->cpu->gate(g, up, 1, 0);
    }
}

static void scale_rows(const tlf_tensor *scales, const tile *t, const tlf_cpu_tile *sums) {
    for (int64_t row = 0; row < sums->rows; row++) {
        int64_t at = t->part * scales->strides[0] + (t->row + row) * scales->strides[1];
        float scale = ((const float *)scales->data)[at];
        for (int64_t col = 0; col < sums->cols; col++)
            sums->data[row * sums->stride + col] *= scale;
    }
}

static void pack_bias(const job *j, const tlf_tensor *bias, const tile *t, float *to) {
    if (!tlf_present(bias))
        return;
    const int64_t *strides = bias->strides;
    tlf_cpu_view from =
        tlf_cpu_view_of(bias, t->part * strides[0] + t->col * strides[1], 0, strides[1]);
    j->cpu->pack(&from, &(tlf_cpu_tile){to, 1, t->cols, PANEL});
}

static void finish_sums(const job *j, scratch *s, const tile *t, const tlf_cpu_tile *sums) {
    const tlf_gemm_problem *p = j->problem;
    float a_scale = tlf_global_scale(&p->a_nvfp4, t->part);
    float left = a_scale * tlf_global_scale(&p->b, t->part);
    float right = p->gated ? a_scale * tlf_global_scale(&p->b2, t->part) : left;
    for (int col = 0; col < PANEL; col++) {
        s->factors[col] = col < HALF_PANEL ? left : right;
        s->bias[col] = 0;
    }
    pack_bias(j, &p->bias, t, s->bias);
    pack_bias(j, &p->bias2, t, s->bias + HALF_PANEL);
    if (tlf_present(&p->a_scale))
        scale_rows(&p->a_scale, t, sums);
    j->cpu->scale_columns(sums, s->factors, s->bias);
    if (p->activated)
        activate(j, &(tlf_cpu_tile){sums->data, t->rows, t->cols, PANEL_STRIDE});
}

static int64_t tasks_for(const job *j, int32_t rows) {
    return tlf_ceil_div(rows, j->tile_rows) * tlf_ceil_div(j->problem->n, j->tile_cols);
}

static tile tile_of(const job *j, int64_t task) {
    const tlf_gemm_problem *p = j->problem;
    tile t = {0};
    int32_t end = p->m;
    if (p->ends) {
        t.part = (int32_t)tlf_cpu_part_of(j->first_tasks, p->batch + 1, task);
        task -= j->first_tasks[t.part];
        t.row = j->first_rows[t.part];
        end = j->first_rows[t.part + 1];
    } else {
        t.part = (int32_t)(task / tasks_for(j, p->m));
        task %= tasks_for(j, p->m);
    }
    int64_t across = tlf_ceil_div(p->n, j->tile_cols);
    t.row += (int32_t)(task / across) * j->tile_rows;
    t.col = (int32_t)(task % across) * j->tile_cols;
    t.rows = (int32_t)tlf_min(j->tile_rows, end - t.row);
    t.cols = (int32_t)tlf_min(j->tile_cols, p->n - t.col);
    return t;
}

static void compute_tile(const void *context, int64_t task, void *memory) {
    const job *j = context;
    const tlf_gemm_problem *p = j->problem;
    scratch *s = memory;
    tile t = tile_of(j, task);

    tlf_cpu_tile sums = {s->storage, t.rows, t.cols + (p->gated ? HALF_PANEL : 0), PANEL_STRIDE};
    memset(sums.data, 0, sizeof(float) * t.rows * PANEL_STRIDE);
    if (t.part < p->batch) {
        for (int32_t k = 0; k < p->k; k += STEP)
            add_step(j, s, &t, k, &sums);
        finish_sums(j, s, &t, &sums);
    }

    const int64_t *strides = p->out.strides;
    int64_t offset = (p->ends ? 0 : t.part * strides[0]) + t.row * strides[1] + t.col;
    tlf_cpu_view to = tlf_cpu_view_of(&p->out, offset, strides[1], 1);
    j->cpu->store(&(tlf_cpu_tile){sums.data, t.rows, t.cols, PANEL_STRIDE}, &to);
}

/* Numbers the tasks for the job's tile size, and returns how many there are. */
static int64_t number_tasks(job *j) {
    const tlf_gemm_problem *p = j->problem;
    if (!p->ends)
        return p->batch * tasks_for(j, p->m);
    for (int32_t g = 0; g <= p->batch; g++) {
        int32_t start = j->first_rows[g];
        int32_t last = p->keeps_spare ? start : p->m;
        int32_t end = g < p->batch ? (int32_t)tlf_clamp(p->ends[g], start, p->m) : last;
        j->first_rows[g + 1] = end;
        j->first_tasks[g + 1] = j->first_tasks[g] + tasks_for(j, end - start);
    }
    return j->first_tasks[p->batch + 1];
}

tlf_status tlf_gemm_cpu(const tlf_gemm_problem *p, const tlf_call *call) {
    job j = {.problem = p,
             .cpu = tlf_cpu_kernels_for(call->isa),
             .tile_rows = (int32_t)tlf_min(p->m, MAX_TILE_ROWS),
             .tile_cols = p->gated ? HALF_PANEL : PANEL};
    fill_tables(&j);

    /* A tall tile decodes each weight less often, so it shrinks only to keep threads busy. The
     * order of an element's sum, and so its bits, do not depend on the tile. */
    int64_t tasks = number_tasks(&j);
    while (tasks < call->exec.threads && j.tile_rows >= 2 * MIN_TILE_ROWS) {
        j.tile_rows = (j.tile_rows + 1) / 2;
        tasks = number_tasks(&j);
    }
    return tlf_cpu_run_tasks(compute_tile, &j, tasks, call->exec.threads,
                             scratch_bytes(j.tile_rows));
}
