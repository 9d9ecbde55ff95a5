/* Turns PyTorch tensors into the library's views, and runs a call on them.
 *
 * DLPack's C exchange API gives views and the current stream without entering Python. Whatever is
 * rare (copies, workspace, errors, a PyTorch without that API) is left to tilefish._torch. */
#include "call.h"

#include <stdio.h>

#include "types.h"

static struct {
    PyObject *hooks;
    PyObject *tensor_type;
    PyObject *parameter_type;
    PyObject *is_neg;
    PyObject *cpu_threads;
    PyObject *forward_ad;
    PyObject *requires_grad; /* attribute names, interned once */
    PyObject *current_level;
    const DLPackExchangeAPI *exchange; /* NULL if PyTorch has none that we can use */
} torch;

static const DLPackExchangeAPI *usable_exchange(const DLPackExchangeAPIHeader *header) {
    while (header && header->version.major != DLPACK_MAJOR_VERSION)
        header = header->prev_api;
    const DLPackExchangeAPI *api = (const DLPackExchangeAPI *)header;
    return api && api->dltensor_from_py_object_no_sync ? api : NULL;
}

bool call_setup(PyObject *hooks, PyObject *exchange) {
    static const char capsule[] = "dlpack_exchange_api";
    torch.exchange = PyCapsule_IsValid(exchange, capsule)
                         ? usable_exchange(PyCapsule_GetPointer(exchange, capsule))
                         : NULL;
    if (torch.hooks)
        return true;
    if (!(torch.tensor_type = PyObject_GetAttrString(hooks, "Tensor")) ||
        !(torch.parameter_type = PyObject_GetAttrString(hooks, "PARAMETER")) ||
        !(torch.cpu_threads = PyObject_GetAttrString(hooks, "cpu_threads")) ||
        !(torch.forward_ad = PyObject_GetAttrString(hooks, "forward_ad")) ||
        !(torch.requires_grad = PyUnicode_InternFromString("requires_grad")) ||
        !(torch.current_level = PyUnicode_InternFromString("_current_level")) ||
        !(torch.is_neg = PyObject_GetAttrString(torch.tensor_type, "is_neg")))
        return false;
    torch.hooks = Py_NewRef(hooks);
    return true;
}

PyObject *raise_status(tlf_status status, const char *message) {
    PyObject *type = status == TLF_INVALID_ARGUMENT ? PyExc_ValueError
                     : status == TLF_UNSUPPORTED    ? PyExc_NotImplementedError
                     : status == TLF_OUT_OF_MEMORY  ? PyExc_MemoryError
                                                    : PyExc_RuntimeError;
    return PyErr_Format(type, "%s", message);
}

/* Consumes a hook's result, and says whether the hook succeeded. */
static bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Consumes a hook's integer result. */
static int64_t integer_result(call *c, PyObject *result) {
    int64_t value = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    c->failed |= value == -1 && PyErr_Occurred();
    return value;
}

/* Moves a new reference into a list that is made on first use. */
static bool keep(PyObject **list, PyObject *object) {
    bool kept = object && (*list || (*list = PyList_New(0))) && PyList_Append(*list, object) == 0;
    Py_XDECREF(object);
    return kept;
}

call call_begin(void) {
    call c = {.failed = !torch.hooks};
    if (c.failed)
        PyErr_SetString(PyExc_RuntimeError, "setup() has not been called");
    else
        c.forward_gradients =
            integer_result(&c, PyObject_GetAttr(torch.forward_ad, torch.current_level)) >= 0;
    return c;
}

void *call_memory(call *c, size_t bytes) {
    PyObject *memory = c->failed ? NULL : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    c->failed = !keep(&c->held, memory);
    return c->failed ? NULL : PyByteArray_AsString(memory);
}

static bool needs_no_gradient(const call *c, PyObject *tensor, const char *name) {
    PyObject *requires_grad = PyObject_GetAttr(tensor, torch.requires_grad);
    bool suspect = requires_grad == Py_True || c->forward_gradients;
    if (!succeeded(requires_grad))
        return false;
    return !suspect ||
           succeeded(PyObject_CallMethod(torch.hooks, "refuse_gradient", "sO", name, tensor));
}

/* ---------------------------------------------------------------------------------- Scalars */

static void wrong_type(call *c, PyObject *object, const char *name, const char *expected) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is of type %R; expected %s", name, Py_TYPE(object), expected);
    c->failed = true;
}

int64_t read_integer(call *c, PyObject *object, const char *name) {
    if (c->failed)
        return 0;
    int overflow;
    int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow) {
        PyErr_Format(PyExc_ValueError, "%s is %R; expected it to fit 64 bits", name, object);
        c->failed = true;
    } else if (value == -1 && PyErr_Occurred()) {
        wrong_type(c, object, name, "an integer");
    }
    return value;
}

float read_float(call *c, PyObject *object, const char *name) {
    if (c->failed)
        return 0;
    if (PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type) &&
        !needs_no_gradient(c, object, name)) {
        c->failed = true;
        return 0;
    }
    double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred())
        wrong_type(c, object, name, "a number");
    return (float)value;
}

bool read_flag(call *c, PyObject *object) {
    int value = c->failed ? 0 : PyObject_IsTrue(object);
    c->failed |= value < 0;
    return value > 0;
}

const char *read_text(call *c, PyObject *object, const char *name) {
    if (c->failed || object == Py_None)
        return NULL;
    const char *text = PyUnicode_AsUTF8AndSize(object, NULL);
    if (!text)
        wrong_type(c, object, name, "a string or None");
    return text;
}

/* ---------------------------------------------------------------------------------- Tensors */

typedef struct located {
    tlf_tensor view;
    int32_t backend;
    int32_t device;
} located;

static tlf_dtype dtype_from_dlpack(DLDataType type) {
    for (int i = 0; i < ELEMENT_TYPES; i++)
        if (type.code == element_types[i].code && type.bits == element_types[i].bits &&
            type.lanes == 1)
            return (tlf_dtype)i;
    return TLF_NONE;
}

static bool is_floating(int32_t dtype) {
    uint8_t code = element_types[dtype].code;
    return code != kDLInt && code != kDLUInt && code != kDLBool;
}

/* A tensor with no memory, such as a lazy zero tensor, has a pointer that is its offset from NULL.
 * Few real addresses are low enough to need the question. */
static bool may_lack_memory(PyObject *tensor, const tlf_tensor *t) {
    uint64_t address = (uintptr_t)t->data;
    if (address >> 40)
        return false;
    PyObject *offset = PyObject_CallMethod(tensor, "storage_offset", NULL);
    uint64_t elements = offset ? PyLong_AsUnsignedLongLong(offset) : 0;
    Py_XDECREF(offset);
    PyErr_Clear();
    return address == elements * (element_types[t->dtype].bits / 8);
}

/* Raises nothing: view_through_python() explains what is wrong with a tensor that this refuses. */
static bool view_through_dlpack(PyObject *tensor, located *t) {
    DLTensor d;
    if (torch.exchange->dltensor_from_py_object_no_sync(tensor, &d) != 0) {
        PyErr_Clear();
        return false;
    }
    bool on_cuda = d.device.device_type == kDLCUDA;
    t->view.dtype = dtype_from_dlpack(d.dtype);
    if (t->view.dtype == TLF_NONE || d.ndim > TLF_MAX_DIMS ||
        (!on_cuda && d.device.device_type != kDLCPU))
        return false;
    t->backend = on_cuda ? TLF_CUDA : TLF_CPU;
    t->device = on_cuda ? d.device.device_id : 0;
    t->view.data = (void *)((uintptr_t)d.data + d.byte_offset);
    t->view.ndim = d.ndim;
    for (int i = 0; i < d.ndim; i++) {
        t->view.shape[i] = d.shape[i];
        t->view.strides[i] = d.strides[i];
    }
    return !may_lack_memory(tensor, &t->view);
}

static bool view_through_python(PyObject *tensor, const char *name, located *t) {
    PyObject *facts = PyObject_CallMethod(torch.hooks, "describe", "sO", name, tensor);
    PyObject *shape, *strides;
    unsigned long long address;
    bool ok = facts && PyArg_ParseTuple(facts, "KiiiOO", &address, &t->view.dtype, &t->backend,
                                        &t->device, &shape, &strides);
    if (ok) {
        t->view.data = (void *)(uintptr_t)address;
        t->view.ndim = (int32_t)PyTuple_Size(shape);
        for (int i = 0; i < t->view.ndim; i++) {
            t->view.shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
            t->view.strides[i] = PyLong_AsLongLong(PyTuple_GetItem(strides, i));
        }
    }
    Py_XDECREF(facts);
    return ok && !PyErr_Occurred();
}

/* PyTorch leaves any value in a stride that is never stepped along. Give it the dense one. */
static void tidy_strides(tlf_tensor *t) {
    bool empty = false;
    for (int i = 0; i < t->ndim; i++)
        empty |= t->shape[i] == 0;
    uint64_t dense = 1;
    for (int i = t->ndim - 1; i >= 0; i--) {
        if (empty || t->shape[i] == 1)
            t->strides[i] = (int64_t)dense;
        dense = (uint64_t)t->strides[i] * (uint64_t)(t->shape[i] ? t->shape[i] : 1);
    }
}

/* Any other subclass may only wrap tensors, as DTensor does. DLPack then gives a wild pointer. */
static bool is_plain(PyObject *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    return type == torch.tensor_type || type == torch.parameter_type;
}

static bool view_of(PyObject *tensor, const char *name, located *t) {
    if (!(torch.exchange && is_plain(tensor) && view_through_dlpack(tensor, t)) &&
        !view_through_python(tensor, name, t))
        return false;
    tidy_strides(&t->view);
    return true;
}

static bool has_layout(const tlf_tensor *t, int needs) {
    int last = t->ndim - 1;
    if (last < 0)
        return true;
    if (needs & EITHER_MAJOR)
        return t->strides[0] == 1 || t->strides[last] == 1;
    if (needs & (UNIT_STRIDE | ALIGNED | CONTIGUOUS) && t->strides[last] != 1)
        return false;
    if (needs & ALIGNED && (uintptr_t)t->data % 16)
        return false;
    for (int i = 0; i < last; i++) {
        if (needs & ALIGNED && t->strides[i] * (element_types[t->dtype].bits / 8) % 16)
            return false;
        if (needs & CONTIGUOUS && t->strides[i] != t->strides[i + 1] * t->shape[i + 1])
            return false;
    }
    return true;
}

/* A view may stand for the negative of its memory, and DLPack does not say so. Only inputs are
 * asked: tilefish._torch.writable() and the dispatcher see to outputs. */
static bool is_negated(call *c, PyObject *tensor) {
    PyObject *negated = PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL);
    c->failed |= !negated;
    return succeeded(negated) && negated == Py_True;
}

/* An output's copy starts with its contents, since a call may leave some rows as they were. */
static bool view_of_copy(call *c, PyObject *tensor, const char *name, int needs, located *t) {
    const char *hook = needs & OUTPUT ? "copy_output" : "copy_input";
    PyObject *copy = PyObject_CallMethod(torch.hooks, hook, "sO", name, tensor);
    if (!keep(&c->held, copy))
        return false;
    if (needs & OUTPUT && !keep(&c->staged, PyTuple_Pack(2, tensor, copy)))
        return false;
    return view_of(copy, name, t);
}

static const char *device_name(char text[static 24], int32_t backend, int32_t device) {
    snprintf(text, 24, "cuda:%d", device);
    return backend == TLF_CUDA ? text : "cpu";
}

void call_place(call *c, const char *name, int32_t backend, int32_t device) {
    if (!c->placed_by) {
        c->placed_by = name;
        c->backend = backend;
        c->device = device;
    } else if (backend != c->backend || device != c->device) {
        char here[24], there[24];
        PyErr_Format(PyExc_ValueError, "%s is on %s; expected %s, where %s is", name,
                     device_name(here, backend, device), device_name(there, c->backend, c->device),
                     c->placed_by);
        c->failed = true;
    }
}

tlf_tensor read_tensor(call *c, PyObject *object, const char *name, int needs) {
    located t = {0};
    if (c->failed || (object == Py_None && needs & OPTIONAL))
        return t.view;
    if (!PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type))
        wrong_type(c, object, name, "a torch.Tensor");
    else if (!view_of(object, name, &t) ||
             (is_floating(t.view.dtype) && !needs_no_gradient(c, object, name)))
        c->failed = true;
    else if (!(needs & ON_HOST))
        call_place(c, name, t.backend, t.device);
    else if (t.backend != TLF_CPU) {
        PyErr_Format(PyExc_ValueError, "%s is on a GPU; expected it on the CPU", name);
        c->failed = true;
    }
    if (!c->failed && (!has_layout(&t.view, needs) || (!(needs & OUTPUT) && is_negated(c, object))))
        c->failed = !view_of_copy(c, object, name, needs, &t);
    return t.view;
}

/* ---------------------------------------------------------------------------------- Running */

static void *current_stream(call *c) {
    void *stream = NULL;
    if (torch.exchange)
        c->failed |= torch.exchange->current_work_stream(kDLCUDA, c->device, &stream) != 0;
    else
        stream = (void *)(intptr_t)integer_result(
            c, PyObject_CallMethod(torch.hooks, "current_stream", "i", c->device));
    return stream;
}

static void place_exec(call *c, tlf_exec *exec) {
    exec->backend = c->backend;
    exec->device = c->device;
    if (c->backend == TLF_CUDA)
        exec->stream = current_stream(c);
    else
        exec->threads = (int32_t)integer_result(c, PyObject_CallNoArgs(torch.cpu_threads));
}

/* Even a launch may wait: for room in its stream, or for the driver to load or compile a kernel. */
static tlf_status run_once(const entry *op, const void *args) {
    PyThreadState *thread = PyEval_SaveThread();
    tlf_status status = op->run(args);
    PyEval_RestoreThread(thread);
    return status;
}

/* PyTorch's allocator reuses memory in stream order, so it may be freed as soon as the launch is
 * queued. */
static bool attach_workspace(call *c, tlf_exec *exec, size_t bytes) {
    PyObject *workspace = PyObject_CallMethod(torch.hooks, "workspace", "Kii",
                                              (unsigned long long)bytes, c->backend, c->device);
    located t = {0};
    if (!keep(&c->held, workspace) || !view_of(workspace, "workspace", &t))
        return false;
    exec->workspace = t.view.data;
    exec->workspace_bytes = bytes;
    return true;
}

/* A call with no workspace may take a slower schedule, so it always gets what its query asks. */
static bool run_with_workspace(call *c, const entry *op, const void *args, tlf_exec *exec) {
    tlf_call_info info = {.struct_size = offsetof(tlf_call_info, problem)};
    tlf_status status = op->query && exec->backend != TLF_CPU ? op->query(args, &info) : TLF_OK;
    if (info.workspace_bytes && !attach_workspace(c, exec, info.workspace_bytes))
        return false;
    if (status == TLF_OK)
        status = run_once(op, args);
    return status == TLF_OK || raise_status(status, tlf_last_error());
}

PyObject *call_run(call *c, const entry *op, const void *args, tlf_exec *exec) {
    if (!c->failed)
        place_exec(c, exec);
    bool ok = !c->failed && run_with_workspace(c, op, args, exec);
    if (ok && c->staged)
        ok = succeeded(PyObject_CallMethod(torch.hooks, "write_back", "(O)", c->staged));
    Py_CLEAR(c->held);
    Py_CLEAR(c->staged);
    return ok ? Py_NewRef(Py_None) : NULL;
}
