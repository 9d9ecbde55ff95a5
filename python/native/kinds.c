#include "kinds.h"

/* -------------------------------------------------------------------------------- Attention */

static void read_scale(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_attention_args *a = args;
    a->has_scale = *arg != Py_None;
    a->scale = a->has_scale ? read_float(c, *arg, f->name) : 0;
}
const kind scale_kind = {read_scale, 1, "float? {name}"};

static void read_v_factor(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_attention_args *a = args;
    a->has_v_factor = *arg != Py_None;
    a->v_factor = a->has_v_factor ? read_float(c, *arg, f->name) : 0;
}
const kind v_factor_kind = {read_v_factor, 1, "float? {name}"};

static void read_window(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_attention_args *a = args;
    PyObject *pair = read_items(c, *arg, f->name, 2);
    if (!pair)
        return;
    int64_t left = read_integer(c, PyTuple_GetItem(pair, 0), "window[0]");
    int64_t right = read_integer(c, PyTuple_GetItem(pair, 1), "window[1]");
    if (left != -1 || right != -1) {
        a->has_window = 1;
        a->window_left = left;
        a->window_right = right;
    }
    Py_DECREF(pair);
}
const kind window_kind = {read_window, 1, "SymInt[2] {name}"};

static void read_alignment(call *c, const field *Py_UNUSED(f), PyObject *const *arg, void *args) {
    tlf_attention_args *a = args;
    a->top_left = a->causal && !read_flag(c, *arg);
}
const kind alignment_kind = {read_alignment, 1, "bool {name}"};

static void read_four_dims(call *c, const field *f, PyObject *const *arg, void *member) {
    tlf_tensor *t = member;
    tensor_kind.read(c, f, arg, t);
    int missing = 4 - t->ndim;
    if (t->dtype == TLF_NONE || missing <= 0)
        return;
    for (int i = 3; i >= 0; i--) {
        t->shape[i] = i < missing ? 1 : t->shape[i - missing];
        t->strides[i] = i < missing ? 0 : t->strides[i - missing];
    }
    t->ndim = 4;
}
const kind four_dims_kind = {read_four_dims, 1, "Tensor{optional} {name}"};

static void read_parts(call *c, const field *Py_UNUSED(f), PyObject *const *arg, void *args) {
    tlf_attention_merge_args *a = args;
    PyObject *outs = read_items(c, arg[0], "outs", -1);
    Py_ssize_t parts = outs ? PyTuple_Size(outs) : 0;
    PyObject *lses = read_items(c, arg[1], "lses", parts);
    if (lses && parts > TLF_MAX_MERGE_PARTS) {
        PyErr_Format(PyExc_ValueError, "outs has %zd parts; expected at most %d", parts,
                     TLF_MAX_MERGE_PARTS);
        c->failed = true;
    }
    tlf_tensor *views = call_memory(c, 2 * parts * sizeof *views);
    if (views) {
        for (Py_ssize_t i = 0; i < parts; i++) {
            views[i] = read_tensor(c, PyTuple_GetItem(outs, i), "a part of outs", ALIGNED);
            views[parts + i] = read_tensor(c, PyTuple_GetItem(lses, i), "a part of lses", 0);
        }
        a->parts = parts;
        a->outs = views;
        a->lses = views + parts;
    }
    Py_XDECREF(outs);
    Py_XDECREF(lses);
}
const kind parts_kind = {read_parts, 2, "Tensor[] outs, Tensor[] lses"};

/* --------------------------------------------------------------------------- 4-bit matrices */

/* A matrix's arguments. The operators for NVFP4 alone lack the zeros, and the facts from FORMAT. */
enum { DATA, SCALES, GLOBAL_SCALES, GLOBAL_SCALE, FACTS, ZEROS, MATRIX_ARGUMENTS };
enum { LAYOUT, ROWS, K, FORMAT, BLOCK, SCALE_DTYPE, HAS_ZEROS, ALL_FACTS };

#define NVFP4_SCHEMA                                                                               \
    "Tensor{written}? {name}, Tensor{written}? {name}_scales, Tensor? {name}_global_scales, "      \
    "float {name}_global_scale, SymInt[] {name}_facts"
#define MATRIX_SCHEMA NVFP4_SCHEMA ", Tensor{written}? {name}_zeros"

static bool is_absent(PyObject *const *matrix) {
    PyObject *facts = matrix[FACTS];
    return PyTuple_CheckExact(facts) ? PyTuple_Size(facts) == 0
                                     : PyList_Check(facts) && PyList_Size(facts) == 0;
}

static tlf_matrix described(call *c, PyObject *object, int count) {
    int64_t facts[ALL_FACTS] = {0};
    PyObject *items = read_items(c, object, "facts", count);
    for (int i = 0; items && i < count; i++)
        facts[i] = read_integer(c, PyTuple_GetItem(items, i), "a fact");
    Py_XDECREF(items);
    return (tlf_matrix){.struct_size = sizeof(tlf_matrix),
                        .format = (int32_t)facts[FORMAT],
                        .layout = (int32_t)facts[LAYOUT],
                        .block = (int32_t)facts[BLOCK],
                        .scale_dtype = (int32_t)facts[SCALE_DTYPE],
                        .has_zeros = facts[HAS_ZEROS] != 0,
                        .rows = facts[ROWS],
                        .k = facts[K]};
}

tlf_matrix read_facts(call *c, PyObject *facts) {
    return described(c, facts, ALL_FACTS);
}

/* NULL if it is absent, and after a failure. */
static tlf_matrix *matrix_of(call *c, const field *f, PyObject *const *arg, bool any_format) {
    tlf_matrix *x = is_absent(arg) ? NULL : call_memory(c, sizeof *x);
    if (!x)
        return NULL;
    *x = described(c, arg[FACTS], any_format ? ALL_FACTS : FORMAT);
    int layout = x->layout >= TLF_PREPACKED_V1 ? ALIGNED : UNIT_STRIDE;
    x->data = read_tensor(c, arg[DATA], f->name, layout | f->needs);
    x->scales = read_tensor(c, arg[SCALES], f->name, UNIT_STRIDE | OPTIONAL | f->needs);
    if (any_format)
        x->zeros = read_tensor(c, arg[ZEROS], f->name, UNIT_STRIDE | OPTIONAL | f->needs);
    x->has_global_scale = arg[GLOBAL_SCALES] == Py_None;
    if (x->has_global_scale)
        x->global_scale = read_float(c, arg[GLOBAL_SCALE], "global_scale");
    else
        x->global_scales = read_tensor(c, arg[GLOBAL_SCALES], f->name, UNIT_STRIDE);
    return x;
}

static void read_matrix(call *c, const field *f, PyObject *const *arg, void *member) {
    *(const tlf_matrix **)member = matrix_of(c, f, arg, f->kind->arguments == MATRIX_ARGUMENTS);
}
const kind matrix_kind = {read_matrix, MATRIX_ARGUMENTS, MATRIX_SCHEMA};
const kind nvfp4_kind = {read_matrix, MATRIX_ARGUMENTS - 1, NVFP4_SCHEMA};

static void read_gemm_input(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_gemm_args *a = args;
    if (is_absent(arg))
        a->a = read_tensor(c, arg[DATA], f->name, UNIT_STRIDE);
    else
        read_matrix(c, f, arg, (void *)&a->a_matrix);
}
const kind gemm_input_kind = {read_gemm_input, MATRIX_ARGUMENTS, MATRIX_SCHEMA};
const kind nvfp4_input_kind = {read_gemm_input, MATRIX_ARGUMENTS - 1, NVFP4_SCHEMA};

#define QUANTIZED_SCHEMA                                                                           \
    "Tensor(!) data, Tensor(!) scales, Tensor(!)? found_global_scales, Tensor? global_scales, "    \
    "float global_scale, SymInt[] facts"

static void read_quantized(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_quantize_args *a = args;
    bool any_format = f->kind->arguments > MATRIX_ARGUMENTS;
    PyObject *found = arg[2], *zeros = any_format ? arg[6] : Py_None;
    a->find_global_scale = found != Py_None;
    PyObject *given = a->find_global_scale ? Py_None : arg[3];
    PyObject *matrix[] = {arg[0], arg[1], given, arg[4], arg[5], zeros};
    tlf_matrix *out = matrix_of(c, &(field){.name = f->name, .needs = OUTPUT}, matrix, any_format);
    if (out && a->find_global_scale) {
        out->has_global_scale = 0;
        out->global_scale = 0;
        out->global_scales = read_tensor(c, found, f->name, UNIT_STRIDE | OUTPUT);
    }
    a->out = out;
}
const kind quantized_kind = {read_quantized, MATRIX_ARGUMENTS + 1,
                             QUANTIZED_SCHEMA ", Tensor(!)? zeros"};
const kind nvfp4_quantized_kind = {read_quantized, MATRIX_ARGUMENTS, QUANTIZED_SCHEMA};

static void read_gate(call *c, const field *f, PyObject *const *arg, void *member) {
    tlf_gate *gate = member;
    int32_kind.read(c, f, arg, &gate->activation);
    gate->slope = read_float(c, arg[1], "slope");
    gate->limit = read_float(c, arg[2], "limit");
    gate->offset = read_float(c, arg[3], "offset");
}
const kind gate_kind = {read_gate, 4, "int {name}, float slope, float limit, float offset"};
