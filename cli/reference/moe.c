/* A layer of experts. A hidden value that lies near the edge of a rounding may go either way, so it
 * enters the second product as the span of both. */
#include <stdlib.h>

#include "reference/products.h"

int64_t moe_expert_of(const tlf_moe_args *args, int64_t token, int64_t choice) {
    double expert = GET(&args->expert_ids, token, choice) - (double)args->first_expert;
    return expert >= 0 && expert < (double)args->up->data.shape[0] ? (int64_t)expert : -1;
}

/* The sampled tokens' slots that the shard holds, as rows in the order of their experts. */
typedef struct {
    const int64_t *tokens;
    int64_t top_k, slots, experts, rows;
    int64_t *row_of_slot; /* -1 for none */
    Range *ranges;
} Routes;

static Routes find_routes(const tlf_moe_args *args, const int64_t *tokens, int64_t count) {
    Routes r = {tokens, args->expert_ids.shape[1], .experts = args->up->data.shape[0]};
    r.slots = count * r.top_k;
    r.row_of_slot = allocate_zeros((size_t)r.slots, sizeof *r.row_of_slot);
    r.ranges = allocate_zeros((size_t)r.experts, sizeof *r.ranges);
    for (int64_t slot = 0; slot < r.slots; slot++) {
        r.row_of_slot[slot] = moe_expert_of(args, tokens[slot / r.top_k], slot % r.top_k);
        if (r.row_of_slot[slot] >= 0)
            r.ranges[r.row_of_slot[slot]].end++;
    }
    for (Range *range = r.ranges; range < r.ranges + r.experts; range++) {
        range->begin = r.rows;
        r.rows += range->end;
        range->end = range->begin;
    }
    for (int64_t slot = 0; slot < r.slots; slot++)
        if (r.row_of_slot[slot] >= 0)
            r.row_of_slot[slot] = r.ranges[r.row_of_slot[slot]].end++;
    return r;
}

static double weight_of(const tlf_moe_args *args, const Routes *r, int64_t slot) {
    return GET(&args->expert_weights, r->tokens[slot / r->top_k], slot % r->top_k);
}

/* Each product's results are [rows, N], for the caller to free. */
static Estimate *multiply(const tlf_gemm_args *product, Arithmetic how, const Routes *r,
                          Row *rows) {
    Estimate *results = allocate_zeros((size_t)(r->rows * product->b->rows), sizeof *results);
    multiply_rows(product, how, rows, r->ranges, r->experts, results);
    free(rows);
    return results;
}

static Estimate *multiply_up(const tlf_moe_args *args, Arithmetic how, const Routes *r) {
    int64_t k = args->up->k;
    Row *rows = rows_create(r->rows, k);
#pragma omp parallel for if (r->rows * k > PARALLEL_ELEMENTS / 4)
    for (int64_t slot = 0; slot < r->slots; slot++) {
        if (r->row_of_slot[slot] < 0)
            continue;
        Row *row = rows + r->row_of_slot[slot];
        float weight = (float)weight_of(args, r, slot);
        load_floats(AT(&args->x, r->tokens[slot / r->top_k]), args->x.dtype, 1, k, row->values);
        for (int64_t i = 0; args->weights_first && i < k; i++)
            row->values[i] = (float)round_to(args->x.dtype, row->values[i] * weight);
        prepare_row(row, k, how);
    }
    tlf_gemm_args product = {.b = args->up, .bias = args->up_bias, .activate = 1};
    if (args->gate)
        product = (tlf_gemm_args){
            .b = args->gate, .bias = args->gate_bias, .b2 = args->up, .bias2 = args->up_bias};
    product.gate = args->activation;
    return multiply(&product, how, r, rows);
}

/* All that rounding can make of an estimate that was first held in fp32. */
static Estimate rounded(Estimate x, int dtype) {
    x.error += rounding_error(TLF_F32, x.value);
    double low = round_to(dtype, x.value - x.error), high = round_to(dtype, x.value + x.error);
    return (Estimate){(low + high) / 2, (high - low) / 2};
}

static Estimate *multiply_down(const tlf_moe_args *args, Arithmetic how, const Routes *r,
                               const Estimate *hidden, bool fp8) {
    int64_t k = args->down->k;
    Row *rows = rows_create(r->rows, k);
#pragma omp parallel for if (r->rows * k > PARALLEL_ELEMENTS / 4)
    for (int64_t row = 0; row < r->rows; row++) {
        for (int64_t i = 0; i < k; i++) {
            Estimate x = rounded(hidden[row * k + i], args->x.dtype);
            rows[row].values[i] = (float)x.value;
            rows[row].doubts[i] = (float)x.error;
        }
        rows[row].doubted = true;
        rows[row].spread = fp8 ? EVEN_ERRORS : ANY_ERRORS;
        prepare_row(rows + row, k, how);
    }
    return multiply(&(tlf_gemm_args){.b = args->down, .bias = args->down_bias}, how, r, rows);
}

static int times_named(const tlf_moe_args *args, int64_t token, int64_t choice) {
    int count = 0;
    for (int64_t other = 0; other < args->expert_ids.shape[1]; other++)
        count += moe_expert_of(args, token, other) == moe_expert_of(args, token, choice);
    return count;
}

/* In FP8, the errors of different experts are wide bounds on unrelated sums, and add as squares. */
static void add_slots(const tlf_moe_args *args, const Routes *r, int64_t token,
                      const Estimate *outputs, bool fp8, Estimate *sums) {
    int64_t n = args->down->rows;
    double *squares = allocate_zeros((size_t)n, sizeof *squares);
    for (int64_t col = 0; col < n; col++)
        sums[col] = (Estimate){0, 0};
    for (int64_t slot = token * r->top_k; slot < (token + 1) * r->top_k; slot++) {
        double weight = args->weights_first ? 1 : weight_of(args, r, slot);
        int repeats = fp8 ? times_named(args, r->tokens[token], slot % r->top_k) : 0;
        for (int64_t col = 0; r->row_of_slot[slot] >= 0 && col < n; col++) {
            Estimate x = outputs[r->row_of_slot[slot] * n + col];
            if (fp8) {
                squares[col] += repeats * (weight * x.error) * (weight * x.error);
                x.error = rounding_error(args->x.dtype, fabs(x.value) + x.error);
            } else {
                x = rounded(x, args->x.dtype);
            }
            sums[col].value += weight * x.value;
            sums[col].error += fabs(weight) * (x.error + 0x1p-23 * fabs(x.value)) +
                               0x1p-23 * (fabs(sums[col].value) + sums[col].error);
        }
    }
    for (int64_t col = 0; col < n; col++)
        sums[col].error += sqrt(squares[col]);
    free(squares);
}

void moe_reference(const tlf_moe_args *args, Arithmetic up, Arithmetic down, const int64_t *tokens,
                   int64_t count, Estimate *results) {
    Routes r = find_routes(args, tokens, count);
    bool fp8 = up.kind == IN_FP8 || down.kind == IN_FP8;
    Estimate *hidden = multiply_up(args, up, &r);
    Estimate *outputs = multiply_down(args, down, &r, hidden, fp8);
#pragma omp parallel for if (r.rows * args->down->rows > PARALLEL_ELEMENTS / 4)
    for (int64_t token = 0; token < count; token++)
        add_slots(args, &r, token, outputs, fp8, results + token * args->down->rows);
    free(hidden);
    free(outputs);
    free(r.row_of_slot);
    free(r.ranges);
}
