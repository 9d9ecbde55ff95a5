#include "fields.h"

static void tensor_field(call *c, const field *f, PyObject *const *arg, void *member) {
    if (*arg != Py_None || !(f->needs & OPTIONAL))
        *(tlf_tensor *)member = read_tensor(c, *arg, f->name, f->needs);
}

static void int64_field(call *c, const field *f, PyObject *const *arg, void *member) {
    *(int64_t *)member = read_integer(c, *arg, f->name);
}

static void int32_field(call *c, const field *f, PyObject *const *arg, void *member) {
    int64_t value = read_integer(c, *arg, f->name);
    if (!c->failed && (value < INT32_MIN || value > INT32_MAX)) {
        PyErr_Format(PyExc_ValueError, "%s is %R; expected it to fit 32 bits", f->name, *arg);
        c->failed = true;
    }
    *(int32_t *)member = (int32_t)value;
}

static void float_field(call *c, const field *f, PyObject *const *arg, void *member) {
    *(float *)member = read_float(c, *arg, f->name);
}

static void flag_field(call *c, const field *Py_UNUSED(f), PyObject *const *arg, void *member) {
    *(int32_t *)member = read_flag(c, *arg);
}

static void text_field(call *c, const field *f, PyObject *const *arg, void *member) {
    *(const char **)member = read_text(c, *arg, f->name);
}

const kind tensor_kind = {tensor_field, 1, "Tensor{written}{optional} {name}"};
const kind int64_kind = {int64_field, 1, "SymInt {name}"};
const kind int32_kind = {int32_field, 1, "int {name}"};
const kind float_kind = {float_field, 1, "float {name}"};
const kind flag_kind = {flag_field, 1, "bool {name}"};
const kind text_kind = {text_field, 1, "str? {name}"};

void read_fields(call *c, const field *fields, PyObject *const *arg, Py_ssize_t count, void *args) {
    Py_ssize_t taken = 0;
    for (const field *f = fields; f->name; f++) {
        if (!c->failed && taken + f->kind->arguments <= count)
            f->kind->read(c, f, arg + taken, (char *)args + f->offset);
        taken += f->kind->arguments;
    }
    if (taken != count) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "got %zd arguments; expected %zd", count, taken);
        c->failed = true;
    }
}

PyObject *read_items(call *c, PyObject *object, const char *name, Py_ssize_t size) {
    if (c->failed)
        return NULL;
    bool is_list = !PyTuple_CheckExact(object) && PyList_Check(object);
    PyObject *items = is_list ? PyList_AsTuple(object) : Py_NewRef(object);
    if (items && (!PyTuple_Check(items) || (size >= 0 && PyTuple_Size(items) != size))) {
        PyErr_Format(PyExc_TypeError,
                     size < 0 ? "%s is %R; expected a tuple" : "%s is %R; expected a tuple of %zd",
                     name, items, size);
        Py_CLEAR(items);
    }
    c->failed = !items;
    return items;
}

PyObject *describe_fields(const field *fields) {
    PyObject *rows = PyList_New(0);
    for (const field *f = fields; rows && f->name; f++) {
        PyObject *row = Py_BuildValue("ssii", f->name, f->kind->schema, (f->needs & OUTPUT) != 0,
                                      (f->needs & OPTIONAL) != 0);
        if (!row || PyList_Append(rows, row) != 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}
