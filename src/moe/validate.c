#include "moe/validate.h"

#include "gemm/validate.h"

#include <inttypes.h>

static tlf_gemm_problem product_by(const tlf_packed *b, int32_t precision) {
    return (tlf_gemm_problem){.batch = b->batch,
                              .n = b->rows,
                              .k = b->k,
                              .precision = precision,
                              .keeps_spare = true,
                              .a_nvfp4.global_scale = 1,
                              .b = *b};
}

static tlf_status read_bias(const char *name, const tlf_tensor *given, const char *meaning,
                            const tlf_gemm_problem *product, tlf_tensor *bias) {
    TLF_TRY(tlf_check_optional(name, given, TLF_TYPES_FLOAT, 2, 2));
    *bias = tlf_with_ndim(given, 2);
    return tlf_check_shape(name, given, 2, (int64_t[]){product->batch, product->n}, meaning);
}

static tlf_status read_up(tlf_moe_inputs *in, tlf_gemm_problem *p) {
    const tlf_moe_args *args = &in->args;
    tlf_packed up;
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("up"), args->up, &in->up, &up));
    if (in->up.shape.ndim == 2)
        return TLF_INVALID("up is a single matrix; expected [E, I, H]");
    if (up.batch < 1 || up.batch > TLF_MAX_GROUPS)
        return TLF_FAIL(up.batch ? TLF_UNSUPPORTED : TLF_INVALID_ARGUMENT,
                        "up has %d experts; expected 1 to %d", up.batch, TLF_MAX_GROUPS);
    *p = product_by(&up, args->precision);
    p->gated = args->gate != NULL;
    p->activated = true;
    p->gate = args->activation;
    TLF_TRY(tlf_check_gate("activation", &p->gate, p->gated));
    TLF_TRY(read_bias("up_bias", &args->up_bias, "[E, I]", p, p->gated ? &p->bias2 : &p->bias));
    if (!p->gated)
        return tlf_given(&args->gate_bias)
                   ? TLF_INVALID("gate_bias is given; expected it only with gate")
                   : TLF_OK;
    p->b2 = up;
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("gate"), args->gate, &in->gate, &p->b));
    TLF_TRY(tlf_check_gated_pair(&in->gate, &in->up));
    return read_bias("gate_bias", &args->gate_bias, "[E, I]", p, &p->bias);
}

static tlf_status read_down(tlf_moe_inputs *in, const tlf_gemm_problem *up, tlf_gemm_problem *p) {
    const tlf_moe_args *args = &in->args;
    tlf_packed down;
    TLF_TRY(tlf_read_weights(TLF_MATRIX_LABELS("down"), args->down, &in->down, &down));
    TLF_TRY(tlf_check_shape("down", &in->down.shape, 3, (int64_t[]){up->batch, up->k, up->n},
                            "[E, H, I]"));
    *p = product_by(&down, args->precision);
    return read_bias("down_bias", &args->down_bias, "[E, H]", p, &p->bias);
}

/* Requires [tokens, columns]. */
static tlf_status read_rows(const char *name, const tlf_tensor *given, unsigned types,
                            const int64_t *shape, const char *meaning, tlf_tensor *rows) {
    TLF_TRY(tlf_check_tensor(name, given, types, 2, 2));
    *rows = tlf_with_ndim(given, 2);
    return tlf_check_shape(name, given, 2, shape, meaning);
}

static tlf_status read_tokens(const tlf_moe_args *args, tlf_moe_problem *p) {
    const int64_t tokens = args->x.shape[0], top_k = args->expert_ids.shape[1];
    const int64_t states[] = {tokens, p->up.k}, slots[] = {tokens, top_k};
    TLF_TRY(read_rows("x", &args->x, TLF_TYPES_16, states, "[tokens, H]", &p->x));
    TLF_TRY(read_rows("expert_ids", &args->expert_ids, TLF_TYPES_INDEX, slots, "[tokens, top_k]",
                      &p->ids));
    TLF_TRY(read_rows("expert_weights", &args->expert_weights, TLF_TYPES_FLOAT, slots,
                      "[tokens, top_k]", &p->weights));
    TLF_TRY(read_rows("out", &args->out, TLF_TYPES_FLOAT, states, "[tokens, H]", &p->out));
    TLF_TRY(tlf_check_extent("the number of tokens", tokens));
    TLF_TRY(tlf_check_extent("top_k", top_k));
    TLF_TRY(tlf_check_extent("tokens * top_k", tokens * top_k));
    p->tokens = (int32_t)tokens;
    p->top_k = (int32_t)top_k;
    TLF_TRY(tlf_check_unit_stride("x", &args->x));
    return tlf_check_unit_stride("out", &args->out);
}

static tlf_status read_shard(const tlf_moe_args *args, tlf_moe_problem *p) {
    if (args->first_expert < 0)
        return TLF_INVALID("first_expert is %" PRId64 "; expected 0 or more", args->first_expert);
    TLF_TRY(tlf_check_extent("first_expert", args->first_expert));
    TLF_TRY(tlf_check_extent("total_experts", args->total_experts));
    int64_t end = args->first_expert + p->up.batch;
    if (args->total_experts && args->total_experts < end)
        return TLF_INVALID("total_experts is %" PRId64
                           "; expected 0, or at least first_expert + E = %" PRId64,
                           args->total_experts, end);
    p->first_expert = (int32_t)args->first_expert;
    p->total_experts = (int32_t)tlf_max(args->total_experts, end);
    return TLF_OK;
}

tlf_status tlf_moe_validate(const tlf_moe_args *args, tlf_moe_inputs *inputs,
                            tlf_moe_problem *problem, tlf_tensor_list *tensors) {
    *inputs = (tlf_moe_inputs){0};
    TLF_TRY(tlf_read_args(args, TLF_SIZE_THROUGH(tlf_moe_args, total_experts), &inputs->args,
                          sizeof inputs->args));
    args = &inputs->args;
    problem->weights_first = args->weights_first != 0;
    TLF_TRY(tlf_check_precision(args->precision));
    TLF_TRY(read_up(inputs, &problem->up));
    TLF_TRY(read_down(inputs, &problem->up, &problem->down));
    TLF_TRY(read_tokens(args, problem));
    TLF_TRY(read_shard(args, problem));
    *tensors =
        TLF_TENSORS(1, {"out", &args->out}, {"x", &args->x}, {"expert_ids", &args->expert_ids},
                    {"expert_weights", &args->expert_weights}, TLF_MATRIX_TENSORS(inputs->gate),
                    TLF_MATRIX_TENSORS(inputs->up), TLF_MATRIX_TENSORS(inputs->down),
                    {"gate_bias", &args->gate_bias}, {"up_bias", &args->up_bias},
                    {"down_bias", &args->down_bias});
    return tlf_check_overlap(tensors);
}
