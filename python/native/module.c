/* tilefish._native: the module, and its functions that take no tensors. */
#include "calls.h"
#include "kinds.h"
#include "plans.h"
#include "types.h"

static PyObject *setup(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *hooks, *exchange;
    if (!PyArg_ParseTuple(args, "OO", &hooks, &exchange) || !call_setup(hooks, exchange))
        return NULL;
    return Py_NewRef(Py_None);
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyUnicode_FromString(tlf_version());
}

static PyObject *variants(PyObject *Py_UNUSED(module), PyObject *args) {
    int op, backend, device;
    if (!PyArg_ParseTuple(args, "iii", &op, &backend, &device))
        return NULL;
    PyObject *names = PyList_New(0);
    for (int32_t i = 0; names && i < tlf_variant_count((tlf_operator)op); i++) {
        tlf_variant_info info = {.struct_size = sizeof info};
        tlf_status status = tlf_variant_get((tlf_operator)op, i, device, &info);
        if (status != TLF_OK) {
            Py_DECREF(names);
            return raise_status(status, tlf_last_error());
        }
        if (info.backend != backend || !info.available)
            continue;
        PyObject *name = PyUnicode_FromString(info.name);
        if (!name || PyList_Append(names, name) != 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *load_tuning(PyObject *Py_UNUSED(module), PyObject *path) {
    char *name = NULL;
    if (path != Py_None && PyBytes_AsStringAndSize(path, &name, NULL) != 0)
        return NULL;
    tlf_status status = tlf_tuning_load(name);
    return status == TLF_OK ? Py_NewRef(Py_None) : raise_status(status, tlf_last_error());
}

static PyObject *data_bytes(PyObject *Py_UNUSED(module), PyObject *facts) {
    call c = {0};
    tlf_matrix matrix = read_facts(&c, facts);
    if (c.failed)
        return NULL;
    int64_t data, scales, zeros;
    tlf_status status = tlf_matrix_bytes(&matrix, &data, &scales, &zeros);
    return status == TLF_OK ? PyLong_FromLongLong(data) : raise_status(status, tlf_last_error());
}

static PyObject *dtypes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(ELEMENT_TYPES);
    for (int i = 0; names && i < ELEMENT_TYPES; i++) {
        PyObject *name = Py_BuildValue("z", element_types[i].name);
        if (!name || PyTuple_SetItem(names, i, name) != 0)
            Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef functions[] = {
    {"setup", setup, METH_VARARGS, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"variants", variants, METH_VARARGS, NULL},
    {"load_tuning", load_tuning, METH_O, NULL},
    {"data_bytes", data_bytes, METH_O, NULL},
    {"dtypes", dtypes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tilefish._native",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, call_functions) != 0 ||
                   PyModule_AddFunctions(module, plan_functions) != 0))
        Py_CLEAR(module);
    return module;
}
