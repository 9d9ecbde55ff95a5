#include "plans.h"

#include <string.h>

/* What a capsule points to: a matrix's plan or a product's. */
typedef struct plan {
    tlf_bsr *bsr;
    tlf_bsr_product *product;
    int32_t backend;
    int32_t device;
} plan;

static const char plan_capsule[] = "tilefish.plan";

static void free_plan(PyObject *capsule) {
    plan *p = PyCapsule_GetPointer(capsule, plan_capsule);
    PyThreadState *thread = PyEval_SaveThread();
    tlf_bsr_destroy(p->bsr);
    tlf_bsr_product_destroy(p->product);
    PyEval_RestoreThread(thread);
    PyMem_Free(p);
}

static plan read_plan(call *c, PyObject *capsule) {
    const plan *p = c->failed ? NULL : PyCapsule_GetPointer(capsule, plan_capsule);
    if (!p) {
        c->failed = true;
        return (plan){0};
    }
    call_place(c, "the sparse matrix", p->backend, p->device);
    return *p;
}

static void read_matrix_plan(call *c, const field *Py_UNUSED(f), PyObject *const *arg, void *to) {
    /* Some structs' pointers are to const, and some are not. */
    tlf_bsr *bsr = read_plan(c, *arg).bsr;
    memcpy(to, &bsr, sizeof bsr);
}
const kind matrix_plan_kind = {read_matrix_plan, 1, "SymInt {name}"};

static void read_product_plan(call *c, const field *Py_UNUSED(f), PyObject *const *arg, void *to) {
    *(const tlf_bsr_product **)to = read_plan(c, *arg).product;
}
const kind product_plan_kind = {read_product_plan, 1, "SymInt a, SymInt b"};

/* Returns a capsule of the plan that `run` makes. Its `request` has the fields `exec` and `made`.
 */
static PyObject *make_plan(call *c, tlf_status (*run)(const void *), void *request, tlf_exec *exec,
                           plan **made) {
    plan *p = *made = c->failed ? NULL : PyMem_Calloc(1, sizeof *p);
    PyObject *capsule = p ? PyCapsule_New(p, plan_capsule, free_plan) : NULL;
    if (capsule) {
        *p = (plan){.backend = c->backend, .device = c->device};
    } else if (!c->failed) {
        PyMem_Free(p);
        PyErr_NoMemory();
        c->failed = true;
    }
    PyObject *done = call_run(c, &(entry){.run = run}, request, exec);
    if (!done)
        Py_CLEAR(capsule);
    Py_XDECREF(done);
    return capsule;
}

typedef struct creation {
    tlf_bsr_create_args args;
    plan *made;
} creation;

static tlf_status run_creation(const void *request) {
    const creation *r = request;
    return tlf_bsr_create(&r->args, &r->made->bsr);
}

#define ARGS tlf_bsr_create_args
static const field creation_fields[] = {
    FIELD(rows, 0),
    FIELD(cols, 0),
    FIELD(row_offsets, CONTIGUOUS | ON_HOST),
    FIELD(col_indices, CONTIGUOUS | ON_HOST),
    FIELD(values, CONTIGUOUS),
    FLAG(no_merge),
    FIELD(typical_n, 0),
    VARIANT,
    {0},
};
#undef ARGS

static PyObject *bsr_create(PyObject *Py_UNUSED(module), PyObject *const *arg, Py_ssize_t count) {
    call c = call_begin();
    creation r = {.args.struct_size = sizeof r.args};
    read_fields(&c, creation_fields, arg, count, &r.args);
    return make_plan(&c, run_creation, &r, &r.args.exec, &r.made);
}

static PyObject *bsr_describe(PyObject *Py_UNUSED(module), PyObject *capsule) {
    const plan *p = PyCapsule_GetPointer(capsule, plan_capsule);
    if (!p)
        return NULL;
    tlf_bsr_info info = {.struct_size = sizeof info};
    tlf_status status = tlf_bsr_describe(p->bsr, &info);
    if (status != TLF_OK)
        return raise_status(status, tlf_last_error());
    return Py_BuildValue("(LL)LLN", (long long)info.block_height, (long long)info.block_width,
                         (long long)info.blocks, (long long)info.bytes,
                         PyBool_FromLong(info.merged));
}

typedef struct product_creation {
    tlf_bsr_product_create_args args;
    plan *made;
} product_creation;

static tlf_status run_product_creation(const void *request) {
    const product_creation *r = request;
    return tlf_bsr_product_create(&r->args, &r->made->product);
}

#define ARGS tlf_bsr_product_create_args
static const field product_creation_fields[] = {
    ROW("a", a, &matrix_plan_kind, 0),
    ROW("b", b, &matrix_plan_kind, 0),
    VARIANT,
    {0},
};
#undef ARGS

static PyObject *bsr_product_create(PyObject *Py_UNUSED(module), PyObject *const *arg,
                                    Py_ssize_t count) {
    call c = call_begin();
    product_creation r = {.args.struct_size = sizeof r.args};
    read_fields(&c, product_creation_fields, arg, count, &r.args);
    return make_plan(&c, run_product_creation, &r, &r.args.exec, &r.made);
}

PyMethodDef plan_functions[] = {
    FAST_METHOD(bsr_create),
    {"bsr_describe", bsr_describe, METH_O, NULL},
    FAST_METHOD(bsr_product_create),
    {NULL, NULL, 0, NULL},
};
