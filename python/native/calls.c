/* The field list of each compute call, and the list of those calls.
 *
 * An operator's released schema never changes, so a new field goes at the end of its list. In the
 * schema, each field after VARIANT has a default, which is the library's zero. */
#include "calls.h"

#include "kinds.h"
#include "plans.h"

// clang-format off
#define ARGS tlf_attention_args
#define ATTENTION_BASICS                                                                           \
    FIELD(q, ALIGNED),                                                                             \
    FIELD(k, ALIGNED),                                                                             \
    FIELD(v, ALIGNED),                                                                             \
    FIELD(out, ALIGNED | OUTPUT),                                                                  \
    FLAG(causal),                                                                                  \
    COMPOUND("scale", &scale_kind),                                                                \
    ROW("mask", mask, &four_dims_kind, OPTIONAL)

static const field attention_fields[] = {
    ATTENTION_BASICS,
    FIELD(lse, OUTPUT | OPTIONAL),
    COMPOUND("window", &window_kind),
    FIELD(softcap, 0),
    FIELD(sinks, UNIT_STRIDE | OPTIONAL),
    FIELD(kv_lengths, UNIT_STRIDE | OPTIONAL),
    FIELD(block_table, UNIT_STRIDE | OPTIONAL),
    FIELD(cu_seqlens_q, UNIT_STRIDE | OPTIONAL),
    FIELD(cu_seqlens_k, UNIT_STRIDE | OPTIONAL),
    FIELD(max_seqlen_q, 0),
    FIELD(max_seqlen_k, 0),
    VARIANT,
    FLAG(zero_unused_rows),
    FIELD(key_block_indices, OPTIONAL),
    FIELD(key_block_counts, OPTIONAL),
    FIELD(query_block, 0),
    FIELD(key_block, 0),
    FIELD(q_scale, OPTIONAL),
    FIELD(k_scale, OPTIONAL),
    FIELD(v_scale, OPTIONAL),
    COMPOUND("v_factor", &v_factor_kind),
    {0},
};

static const field sdpa_fields[] = {
    ATTENTION_BASICS,
    VARIANT,
    COMPOUND("bottom_right", &alignment_kind),
    {0},
};
#undef ARGS

#define ARGS tlf_attention_merge_args
static const field attention_merge_fields[] = {
    COMPOUND("parts", &parts_kind),
    FIELD(out, ALIGNED | OUTPUT),
    FIELD(lse, OUTPUT),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_gemm_args
static const field gemm_fields[] = {
    COMPOUND("a", &gemm_input_kind),
    ROW("b", b, &matrix_kind, 0),
    ROW("b2", b2, &matrix_kind, 0),
    FIELD(out, UNIT_STRIDE | OUTPUT),
    FIELD(a_scale, UNIT_STRIDE | OPTIONAL),
    FIELD(bias, UNIT_STRIDE | OPTIONAL),
    FIELD(bias2, UNIT_STRIDE | OPTIONAL),
    FIELD(ends, UNIT_STRIDE | OPTIONAL),
    ROW("activation", gate, &gate_kind, 0),
    FLAG(activate),
    FIELD(precision, 0),
    VARIANT,
    {0},
};

/* Exported programs name the three nvfp4 operators. */
static const field nvfp4_gemm_fields[] = {
    COMPOUND("a", &nvfp4_input_kind),
    ROW("b", b, &nvfp4_kind, 0),
    ROW("b2", b2, &nvfp4_kind, 0),
    FIELD(out, UNIT_STRIDE | OUTPUT),
    FIELD(bias, UNIT_STRIDE | OPTIONAL),
    FIELD(ends, UNIT_STRIDE | OPTIONAL),
    FIELD_AS("activation", gate.activation, 0),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_moe_args
static const field moe_fields[] = {
    FIELD(x, UNIT_STRIDE),
    FIELD(expert_ids, UNIT_STRIDE),
    FIELD(expert_weights, UNIT_STRIDE),
    ROW("gate", gate, &matrix_kind, 0),
    ROW("up", up, &matrix_kind, 0),
    ROW("down", down, &matrix_kind, 0),
    FIELD(out, UNIT_STRIDE | OUTPUT),
    FIELD(gate_bias, UNIT_STRIDE | OPTIONAL),
    FIELD(up_bias, UNIT_STRIDE | OPTIONAL),
    FIELD(down_bias, UNIT_STRIDE | OPTIONAL),
    ROW("activation", activation, &gate_kind, 0),
    FIELD(precision, 0),
    FLAG(weights_first),
    FIELD(first_expert, 0),
    FIELD(total_experts, 0),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_add_rms_norm_args
static const field add_rms_norm_fields[] = {
    FIELD(x, ALIGNED),
    FIELD(residual, ALIGNED | OPTIONAL),
    FIELD(weight, ALIGNED),
    FIELD(sum, ALIGNED | OUTPUT | OPTIONAL),
    FIELD(out, ALIGNED | OUTPUT),
    FIELD(out_scale, OUTPUT | OPTIONAL),
    FIELD(eps, 0),
    FIELD(weight_offset, 0),
    VARIANT,
    {0},
};
#undef ARGS

/* A cache in another layout is refused, since copying it would cost more than a whole step. */
#define ARGS tlf_kv_append_args
static const field kv_append_fields[] = {
    FIELD(k, ALIGNED),
    FIELD(v, ALIGNED | OPTIONAL),
    FIELD(k_cache, OUTPUT),
    FIELD(v_cache, OUTPUT | OPTIONAL),
    FIELD(slots, 0),
    FIELD(k_scale, OPTIONAL),
    FIELD(k_factor, 0),
    FIELD(v_scale, OPTIONAL),
    FIELD(v_factor, 0),
    FIELD(q, ALIGNED | OPTIONAL),
    FIELD(q_out, ALIGNED | OUTPUT | OPTIONAL),
    FIELD(q_norm, ALIGNED | OPTIONAL),
    FIELD(k_norm, ALIGNED | OPTIONAL),
    FIELD(eps, 0),
    FIELD(weight_offset, 0),
    FIELD(cos, ALIGNED | OPTIONAL),
    FIELD(sin, ALIGNED | OPTIONAL),
    FIELD(positions, OPTIONAL),
    FLAG(interleaved),
    FIELD(rotary_start, 0),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_quantize_args
static const field quantize_fields[] = {
    FIELD(x, UNIT_STRIDE),
    COMPOUND("out", &quantized_kind),
    VARIANT,
    {0},
};

static const field nvfp4_quantize_fields[] = {
    FIELD(x, UNIT_STRIDE),
    COMPOUND("out", &nvfp4_quantized_kind),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_dequantize_args
static const field dequantize_fields[] = {
    ROW("x", x, &matrix_kind, 0),
    FIELD(out, UNIT_STRIDE | OUTPUT),
    VARIANT,
    {0},
};

static const field nvfp4_dequantize_fields[] = {
    ROW("x", x, &nvfp4_kind, 0),
    FIELD(out, UNIT_STRIDE | OUTPUT),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_repack_args
static const field repack_fields[] = {
    ROW("x", x, &matrix_kind, 0),
    ROW("out", out, &matrix_kind, OUTPUT),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_bsr_update_args
static const field bsr_update_fields[] = {
    ROW("plan", plan, &matrix_plan_kind, 0),
    FIELD(values, CONTIGUOUS),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_bsr_matmul_args
static const field bsr_matmul_fields[] = {
    ROW("a", a, &matrix_plan_kind, 0),
    FIELD(b, EITHER_MAJOR),
    FIELD(out, EITHER_MAJOR | OUTPUT),
    VARIANT,
    {0},
};
#undef ARGS

#define ARGS tlf_bsr_product_matmul_args
static const field bsr_product_matmul_fields[] = {
    ROW("product", product, &product_plan_kind, 0),
    FIELD(out, EITHER_MAJOR | OUTPUT),
    VARIANT,
    {0},
};
#undef ARGS

/* NAME reads NAME_fields and runs tlf_CALL. An OPERATOR is also in torch.ops. A step before the
 * call may rearrange the struct.
 *    name                call                has a query  in torch.ops  step */
#define CALLS(X)                                                                                   \
    X(attention,          attention,          QUERY,       OPERATOR,     (void))                   \
    X(sdpa,               attention,          QUERY,       OPERATOR,     swap_heads_and_sequence)  \
    X(attention_merge,    attention_merge,    NO_QUERY,    OPERATOR,     (void))                   \
    X(gemm,               gemm,               QUERY,       OPERATOR,     (void))                   \
    X(moe,                moe,                QUERY,       OPERATOR,     (void))                   \
    X(add_rms_norm,       add_rms_norm,       NO_QUERY,    OPERATOR,     (void))                   \
    X(kv_append,          kv_append,          NO_QUERY,    OPERATOR,     (void))                   \
    X(quantize,           quantize,           QUERY,       OPERATOR,     (void))                   \
    X(dequantize,         dequantize,         NO_QUERY,    OPERATOR,     (void))                   \
    X(repack,             repack,             NO_QUERY,    OPERATOR,     (void))                   \
    X(nvfp4_gemm,         gemm,               QUERY,       OPERATOR,     drop_unused_activation)   \
    X(nvfp4_quantize,     quantize,           QUERY,       OPERATOR,     (void))                   \
    X(nvfp4_dequantize,   dequantize,         NO_QUERY,    OPERATOR,     (void))                   \
    X(bsr_update,         bsr_update,         NO_QUERY,    EAGER_ONLY,   (void))                   \
    X(bsr_matmul,         bsr_matmul,         QUERY,       OPERATOR,     (void))                   \
    X(bsr_product_matmul, bsr_product_matmul, QUERY,       OPERATOR,     (void))
// clang-format on

/* Transposing the views here saves four transposes in PyTorch, of about a microsecond each. */
static void swap_heads_and_sequence(tlf_attention_args *a) {
    tlf_tensor *views[] = {&a->q, &a->k, &a->v, &a->out};
    for (int i = 0; i < 4; i++) {
        tlf_tensor given = *views[i];
        for (int j = 1; j <= 2; j++) {
            views[i]->shape[j] = given.shape[3 - j];
            views[i]->strides[j] = given.strides[3 - j];
        }
    }
}

static void drop_unused_activation(tlf_gemm_args *a) {
    if (!a->b2)
        a->gate.activation = 0;
}

/* Adapters to `entry`, since C does not allow a call through a cast function pointer. */
#define RUN(name, call)                                                                            \
    static tlf_status run_##name(const void *args) {                                               \
        return tlf_##call(args);                                                                   \
    }
#define NO_QUERY(name, call) static const entry name##_entry = {run_##name, NULL};
#define QUERY(name, call)                                                                          \
    static tlf_status query_##name(const void *args, tlf_call_info *info) {                        \
        return tlf_##call##_query(args, info);                                                     \
    }                                                                                              \
    static const entry name##_entry = {run_##name, query_##name};

#define FUNCTION(name, call_name, ENTRY, traced, step)                                             \
    RUN(name, call_name)                                                                           \
    ENTRY(name, call_name)                                                                         \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arg, Py_ssize_t count) {   \
        call c = call_begin();                                                                     \
        tlf_##call_name##_args a = {.struct_size = sizeof a};                                      \
        read_fields(&c, name##_fields, arg, count, &a);                                            \
        step(&a);                                                                                  \
        return call_run(&c, &name##_entry, &a, &a.exec);                                           \
    }
CALLS(FUNCTION)

static PyObject *operators(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    enum { EAGER_ONLY, OPERATOR };
#define LISTED(name, call, ENTRY, traced, step) {#name, name##_fields, traced},
    static const struct {
        const char *name;
        const field *fields;
        bool traced;
    } calls[] = {CALLS(LISTED)};
    PyObject *found = PyDict_New();
    for (size_t i = 0; found && i < sizeof calls / sizeof *calls; i++) {
        if (!calls[i].traced)
            continue;
        PyObject *fields = describe_fields(calls[i].fields);
        if (!fields || PyDict_SetItemString(found, calls[i].name, fields) != 0)
            Py_CLEAR(found);
        Py_XDECREF(fields);
    }
    return found;
}

#define METHOD(name, call, ENTRY, traced, step) FAST_METHOD(name),

PyMethodDef call_functions[] = {
    {"operators", operators, METH_NOARGS, NULL},
    CALLS(METHOD){NULL, NULL, 0, NULL},
};
