#include "kinds.h"

/* -------------------------------------------------------------------------------- Attention */

static void read_scale(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_attention_args *a = args;
    a->has_scale = *arg != Py_None;
    a->scale = a->has_scale ? read_float(c, *arg, f->name) : 0;
}
const kind scale_kind = {read_scale, 1, "float? {name}"};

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

/* ------------------------------------------------------------------------------------ NVFP4 */

enum { DATA, SCALES, GLOBAL_SCALES, GLOBAL_SCALE, FACTS, NVFP4_ARGUMENTS };

#define NVFP4_SCHEMA                                                                               \
    "Tensor{written}? {name}, Tensor{written}? {name}_scales, Tensor? {name}_global_scales, "      \
    "float {name}_global_scale, SymInt[] {name}_facts"

static bool is_absent(PyObject *const *matrix) {
    PyObject *facts = matrix[FACTS];
    return PyTuple_CheckExact(facts) ? PyTuple_Size(facts) == 0
                                     : PyList_Check(facts) && PyList_Size(facts) == 0;
}

static void read_nvfp4(call *c, const field *f, PyObject *const *arg, void *member) {
    tlf_nvfp4 *x = member;
    PyObject *facts = is_absent(arg) ? NULL : read_items(c, arg[FACTS], "facts", 3);
    if (!facts)
        return;
    x->layout = (int32_t)read_integer(c, PyTuple_GetItem(facts, 0), "layout");
    bool prepacked = x->layout >= TLF_NVFP4_PREPACKED_V1;
    x->data = read_tensor(c, arg[DATA], f->name, (prepacked ? ALIGNED : UNIT_STRIDE) | f->needs);
    x->scales = read_tensor(c, arg[SCALES], f->name, UNIT_STRIDE | OPTIONAL | f->needs);
    x->has_global_scale = arg[GLOBAL_SCALES] == Py_None;
    if (x->has_global_scale)
        x->global_scale = read_float(c, arg[GLOBAL_SCALE], "global_scale");
    else
        x->global_scales = read_tensor(c, arg[GLOBAL_SCALES], f->name, UNIT_STRIDE);
    if (prepacked) {
        x->rows = read_integer(c, PyTuple_GetItem(facts, 1), "rows");
        x->k = read_integer(c, PyTuple_GetItem(facts, 2), "k");
    }
    Py_DECREF(facts);
}
const kind nvfp4_kind = {read_nvfp4, NVFP4_ARGUMENTS, NVFP4_SCHEMA};

static void read_gemm_input(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_nvfp4_gemm_args *a = args;
    if (is_absent(arg))
        a->a = read_tensor(c, arg[DATA], f->name, UNIT_STRIDE);
    else
        read_nvfp4(c, f, arg, &a->a_nvfp4);
}
const kind gemm_input_kind = {read_gemm_input, NVFP4_ARGUMENTS, NVFP4_SCHEMA};

static void read_quantized(call *c, const field *f, PyObject *const *arg, void *args) {
    tlf_nvfp4_quantize_args *a = args;
    PyObject *found = arg[2];
    a->find_global_scale = found != Py_None;
    PyObject *matrix[] = {arg[0], arg[1], a->find_global_scale ? Py_None : arg[3], arg[4], arg[5]};
    read_nvfp4(c, &(field){.name = f->name, .needs = OUTPUT}, matrix, &a->out);
    if (a->find_global_scale) {
        a->out.has_global_scale = 0;
        a->out.global_scale = 0;
        a->out.global_scales = read_tensor(c, found, f->name, UNIT_STRIDE | OUTPUT);
    }
}
const kind quantized_kind = {read_quantized, NVFP4_ARGUMENTS + 1,
                             "Tensor(!) data, Tensor(!) scales, Tensor(!)? found_global_scales, "
                             "Tensor? global_scales, float global_scale, SymInt[] facts"};
