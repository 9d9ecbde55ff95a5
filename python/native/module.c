/* tilefish._native: one function per call of tilefish.h, each filling in its argument struct.
 * Arguments are positional, in the order that _native.pyi gives. */
#include "call.h"

/* Adapters to `entry`, since C does not allow a call through a cast function pointer. */
#define RUN(name)                                                                                  \
    static tlf_status run_##name(const void *args) {                                               \
        return tlf_##name(args);                                                                   \
    }
#define QUERY(name)                                                                                \
    static tlf_status query_##name(const void *args, tlf_call_info *info) {                        \
        return tlf_##name##_query(args, info);                                                     \
    }
#define ENTRY(name) RUN(name) static const entry name##_entry = {.run = run_##name}
#define ENTRY_WITH_WORKSPACE(name)                                                                 \
    RUN(name)                                                                                      \
    QUERY(name) static const entry name##_entry = {.run = run_##name, .query = query_##name}

ENTRY_WITH_WORKSPACE(attention);
ENTRY(attention_merge);
ENTRY_WITH_WORKSPACE(nvfp4_gemm);
ENTRY_WITH_WORKSPACE(nvfp4_quantize);
ENTRY(nvfp4_dequantize);
ENTRY(nvfp4_repack);
ENTRY(bsr_update);
ENTRY_WITH_WORKSPACE(bsr_matmul);
ENTRY_WITH_WORKSPACE(bsr_product_matmul);

#define FUNCTION(name)                                                                             \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *arg, Py_ssize_t count)

static bool is_tuple(call *c, PyObject *object, Py_ssize_t size, const char *name) {
    if (!c->failed && (!PyTuple_Check(object) || PyTuple_Size(object) != size)) {
        PyErr_Format(PyExc_TypeError, "%s is %R; expected a tuple of %zd", name, object, size);
        c->failed = true;
    }
    return !c->failed;
}

/* -------------------------------------------------------------------------------- Attention */

static void swap_heads_and_sequence(tlf_tensor *t) {
    tlf_tensor given = *t;
    for (int i = 1; i <= 2; i++) {
        t->shape[i] = given.shape[3 - i];
        t->strides[i] = given.strides[3 - i];
    }
}

static tlf_tensor broadcast_to_four_dims(tlf_tensor t) {
    int missing = 4 - t.ndim;
    if (t.dtype == TLF_NONE || missing <= 0)
        return t;
    for (int i = 3; i >= 0; i--) {
        t.shape[i] = i < missing ? 1 : t.shape[i - missing];
        t.strides[i] = i < missing ? 0 : t.strides[i - missing];
    }
    t.ndim = 4;
    return t;
}

static void read_window(call *c, PyObject *window, tlf_attention_args *a) {
    if (c->failed)
        return;
    PyObject *pair = PyList_Check(window) ? PyList_AsTuple(window) : Py_NewRef(window);
    c->failed = !pair;
    if (is_tuple(c, pair, 2, "window")) {
        int64_t left = read_integer(c, PyTuple_GetItem(pair, 0), "window[0]");
        int64_t right = read_integer(c, PyTuple_GetItem(pair, 1), "window[1]");
        if (left != -1 || right != -1) {
            a->has_window = 1;
            a->window_left = left;
            a->window_right = right;
        }
    }
    Py_XDECREF(pair);
}

/* The seven arguments that attention() and sdpa() begin with. */
static void read_attention_basics(call *c, PyObject *const *arg, tlf_attention_args *a) {
    a->q = read_tensor(c, arg[0], "q", ALIGNED);
    a->k = read_tensor(c, arg[1], "k", ALIGNED);
    a->v = read_tensor(c, arg[2], "v", ALIGNED);
    a->out = read_tensor(c, arg[3], "out", ALIGNED | OUTPUT);
    a->causal = read_flag(c, arg[4]);
    a->has_scale = arg[5] != Py_None;
    a->scale = a->has_scale ? read_float(c, arg[5], "scale") : 0;
    a->mask = broadcast_to_four_dims(read_tensor(c, arg[6], "mask", ANY_LAYOUT | OPTIONAL));
}

FUNCTION(attention) {
    call c;
    if (!call_begin(&c, count, 18))
        return NULL;
    tlf_attention_args a = {.struct_size = sizeof a};
    read_attention_basics(&c, arg, &a);
    a.lse = read_tensor(&c, arg[7], "lse", OUTPUT | OPTIONAL);
    read_window(&c, arg[8], &a);
    a.softcap = read_float(&c, arg[9], "softcap");
    a.sinks = read_tensor(&c, arg[10], "sinks", UNIT_STRIDE | OPTIONAL);
    a.kv_lengths = read_tensor(&c, arg[11], "kv_lengths", UNIT_STRIDE | OPTIONAL);
    a.block_table = read_tensor(&c, arg[12], "block_table", UNIT_STRIDE | OPTIONAL);
    a.cu_seqlens_q = read_tensor(&c, arg[13], "cu_seqlens_q", UNIT_STRIDE | OPTIONAL);
    a.cu_seqlens_k = read_tensor(&c, arg[14], "cu_seqlens_k", UNIT_STRIDE | OPTIONAL);
    a.max_seqlen_q = read_integer(&c, arg[15], "max_seqlen_q");
    a.max_seqlen_k = read_integer(&c, arg[16], "max_seqlen_k");
    a.exec = read_exec(&c, arg[17]);
    return call_run(&c, &attention_entry, &a, &a.exec);
}

/* Transposing the views here saves four transposes in PyTorch, of about a microsecond each. */
FUNCTION(sdpa) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    tlf_attention_args a = {.struct_size = sizeof a};
    read_attention_basics(&c, arg, &a);
    a.top_left = a.causal;
    swap_heads_and_sequence(&a.q);
    swap_heads_and_sequence(&a.k);
    swap_heads_and_sequence(&a.v);
    swap_heads_and_sequence(&a.out);
    a.exec = read_exec(&c, arg[7]);
    return call_run(&c, &attention_entry, &a, &a.exec);
}

FUNCTION(attention_merge) {
    call c;
    if (!call_begin(&c, count, 5))
        return NULL;
    tlf_tensor outs[TLF_MAX_MERGE_PARTS], lses[TLF_MAX_MERGE_PARTS];
    tlf_attention_merge_args a = {.struct_size = sizeof a, .outs = outs, .lses = lses};
    a.parts = PyTuple_Size(arg[0]);
    if (a.parts < 0 || !is_tuple(&c, arg[1], a.parts, "lses"))
        return NULL;
    if (a.parts > TLF_MAX_MERGE_PARTS)
        return PyErr_Format(PyExc_ValueError, "outs has %d parts; expected at most %d",
                            (int)a.parts, TLF_MAX_MERGE_PARTS);
    for (int i = 0; i < a.parts; i++) {
        outs[i] = read_tensor(&c, PyTuple_GetItem(arg[0], i), "a part of outs", ALIGNED);
        lses[i] = read_tensor(&c, PyTuple_GetItem(arg[1], i), "a part of lses", ANY_LAYOUT);
    }
    a.out = read_tensor(&c, arg[2], "out", ALIGNED | OUTPUT);
    a.lse = read_tensor(&c, arg[3], "lse", OUTPUT);
    a.exec = read_exec(&c, arg[4]);
    return call_run(&c, &attention_merge_entry, &a, &a.exec);
}

/* ------------------------------------------------------------------------------------ NVFP4 */

/* Reads (data, scales, global scale, layout, rows, k); None is an absent operand. */
static tlf_nvfp4 read_nvfp4(call *c, PyObject *operand, const char *name, int role) {
    tlf_nvfp4 x = {0};
    if (operand == Py_None || !is_tuple(c, operand, 6, name))
        return x;
    x.layout = (int32_t)read_integer(c, PyTuple_GetItem(operand, 3), "layout");
    bool prepacked = x.layout >= TLF_NVFP4_PREPACKED_V1;
    x.data = read_tensor(c, PyTuple_GetItem(operand, 0), name,
                         (prepacked ? ALIGNED : UNIT_STRIDE) | role);
    x.scales = read_tensor(c, PyTuple_GetItem(operand, 1), name, UNIT_STRIDE | OPTIONAL | role);
    PyObject *global_scale = PyTuple_GetItem(operand, 2);
    x.has_global_scale = PyFloat_Check(global_scale);
    if (x.has_global_scale)
        x.global_scale = read_float(c, global_scale, "global_scale");
    else
        x.global_scales = read_tensor(c, global_scale, name, UNIT_STRIDE);
    if (prepacked) {
        x.rows = read_integer(c, PyTuple_GetItem(operand, 4), "rows");
        x.k = read_integer(c, PyTuple_GetItem(operand, 5), "k");
    }
    return x;
}

FUNCTION(nvfp4_gemm) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    tlf_nvfp4_gemm_args a = {.struct_size = sizeof a};
    if (PyTuple_Check(arg[0]))
        a.a_nvfp4 = read_nvfp4(&c, arg[0], "a", 0);
    else
        a.a = read_tensor(&c, arg[0], "a", UNIT_STRIDE);
    a.b = read_nvfp4(&c, arg[1], "b", 0);
    a.b2 = read_nvfp4(&c, arg[2], "b2", 0);
    a.out = read_tensor(&c, arg[3], "out", UNIT_STRIDE | OUTPUT);
    a.bias = read_tensor(&c, arg[4], "bias", UNIT_STRIDE | OPTIONAL);
    a.ends = read_tensor(&c, arg[5], "ends", UNIT_STRIDE | OPTIONAL);
    a.activation = (int32_t)read_integer(&c, arg[6], "activation");
    a.exec = read_exec(&c, arg[7]);
    return call_run(&c, &nvfp4_gemm_entry, &a, &a.exec);
}

FUNCTION(nvfp4_quantize) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    tlf_nvfp4_quantize_args a = {.struct_size = sizeof a};
    a.x = read_tensor(&c, arg[0], "x", UNIT_STRIDE);
    a.out = read_nvfp4(&c, arg[1], "out", OUTPUT);
    a.find_global_scale = read_flag(&c, arg[2]);
    a.exec = read_exec(&c, arg[3]);
    return call_run(&c, &nvfp4_quantize_entry, &a, &a.exec);
}

FUNCTION(nvfp4_dequantize) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    tlf_nvfp4_dequantize_args a = {.struct_size = sizeof a};
    a.x = read_nvfp4(&c, arg[0], "x", 0);
    a.out = read_tensor(&c, arg[1], "out", UNIT_STRIDE | OUTPUT);
    a.exec = read_exec(&c, arg[2]);
    return call_run(&c, &nvfp4_dequantize_entry, &a, &a.exec);
}

FUNCTION(nvfp4_repack) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    tlf_nvfp4_repack_args a = {.struct_size = sizeof a};
    a.x = read_nvfp4(&c, arg[0], "x", 0);
    a.out = read_nvfp4(&c, arg[1], "out", OUTPUT);
    a.exec = read_exec(&c, arg[2]);
    return call_run(&c, &nvfp4_repack_entry, &a, &a.exec);
}

static PyObject *nvfp4_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int layout;
    long long rows, k;
    if (!PyArg_ParseTuple(args, "iLL", &layout, &rows, &k))
        return NULL;
    int64_t data, scales;
    tlf_status status = tlf_nvfp4_bytes((tlf_nvfp4_layout)layout, rows, k, &data, &scales);
    if (status != TLF_OK)
        return raise_status(status, tlf_last_error());
    return Py_BuildValue("LL", (long long)data, (long long)scales);
}

/* ----------------------------------------------------------------------------- Block-sparse */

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

FUNCTION(bsr_create) {
    call c;
    if (!call_begin(&c, count, 8))
        return NULL;
    creation r = {.args.struct_size = sizeof r.args};
    r.args.rows = read_integer(&c, arg[0], "rows");
    r.args.cols = read_integer(&c, arg[1], "cols");
    r.args.row_offsets = read_tensor(&c, arg[2], "row_offsets", CONTIGUOUS | ON_HOST);
    r.args.col_indices = read_tensor(&c, arg[3], "col_indices", CONTIGUOUS | ON_HOST);
    r.args.values = read_tensor(&c, arg[4], "values", CONTIGUOUS);
    r.args.no_merge = !read_flag(&c, arg[5]);
    r.args.typical_n = (int32_t)read_integer(&c, arg[6], "typical_n");
    r.args.exec = read_exec(&c, arg[7]);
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

FUNCTION(bsr_update) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    tlf_bsr_update_args a = {.struct_size = sizeof a};
    a.plan = read_plan(&c, arg[0]).bsr;
    a.values = read_tensor(&c, arg[1], "values", CONTIGUOUS);
    a.exec = read_exec(&c, arg[2]);
    return call_run(&c, &bsr_update_entry, &a, &a.exec);
}

FUNCTION(bsr_matmul) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    tlf_bsr_matmul_args a = {.struct_size = sizeof a};
    a.a = read_plan(&c, arg[0]).bsr;
    a.b = read_tensor(&c, arg[1], "b", EITHER_MAJOR);
    a.out = read_tensor(&c, arg[2], "out", EITHER_MAJOR | OUTPUT);
    a.exec = read_exec(&c, arg[3]);
    return call_run(&c, &bsr_matmul_entry, &a, &a.exec);
}

typedef struct product_creation {
    tlf_bsr_product_create_args args;
    plan *made;
} product_creation;

static tlf_status run_product_creation(const void *request) {
    const product_creation *r = request;
    return tlf_bsr_product_create(&r->args, &r->made->product);
}

FUNCTION(bsr_product_create) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    product_creation r = {.args.struct_size = sizeof r.args};
    r.args.a = read_plan(&c, arg[0]).bsr;
    r.args.b = read_plan(&c, arg[1]).bsr;
    r.args.exec = read_exec(&c, arg[2]);
    return make_plan(&c, run_product_creation, &r, &r.args.exec, &r.made);
}

FUNCTION(bsr_product_matmul) {
    call c;
    if (!call_begin(&c, count, 3))
        return NULL;
    tlf_bsr_product_matmul_args a = {.struct_size = sizeof a};
    a.product = read_plan(&c, arg[0]).product;
    a.out = read_tensor(&c, arg[1], "out", EITHER_MAJOR | OUTPUT);
    a.exec = read_exec(&c, arg[2]);
    return call_run(&c, &bsr_product_matmul_entry, &a, &a.exec);
}

/* ------------------------------------------------------------------------------- The module */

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

#define FAST(name)                                                                                 \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

static PyMethodDef functions[] = {
    {"setup", setup, METH_VARARGS, NULL},
    {"version", version, METH_NOARGS, NULL},
    {"variants", variants, METH_VARARGS, NULL},
    {"load_tuning", load_tuning, METH_O, NULL},
    FAST(attention),
    FAST(sdpa),
    FAST(attention_merge),
    {"nvfp4_bytes", nvfp4_bytes, METH_VARARGS, NULL},
    FAST(nvfp4_gemm),
    FAST(nvfp4_quantize),
    FAST(nvfp4_dequantize),
    FAST(nvfp4_repack),
    FAST(bsr_create),
    {"bsr_describe", bsr_describe, METH_O, NULL},
    FAST(bsr_update),
    FAST(bsr_matmul),
    FAST(bsr_product_create),
    FAST(bsr_product_matmul),
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tilefish._native",
                                     .m_size = -1, .m_methods = functions};
    return PyModule_Create(&definition);
}
