/* One call from Python into the library: it reads the arguments, finds the device and stream, and
 * owns the copies and workspace that the call needs.
 *
 * A failure is sticky. Once a reader has set a Python exception the later ones do nothing, so an
 * operator reads all its arguments in a row and call_run() reports the first fault. */
#ifndef TILEFISH_PYTHON_CALL_H
#define TILEFISH_PYTHON_CALL_H

#include <Python.h>
#include <stdbool.h>

#include "tilefish.h"

typedef struct call {
    bool failed;
    bool forward_gradients; /* whether forward-mode differentiation is switched on */
    const char *placed_by;  /* the argument that fixed the device; NULL until one has */
    int32_t backend;
    int32_t device;
    PyObject *held;   /* list of temporary tensors and memory, or NULL */
    PyObject *staged; /* list of (output, the copy that is written in its place), or NULL */
} call;

/* What the library asks of a tensor. One with another layout is copied. */
enum {
    UNIT_STRIDE = 1 << 0,  /* the last stride is 1 */
    ALIGNED = 1 << 1,      /* so too, and the pointer and other strides are multiples of 16 bytes */
    EITHER_MAJOR = 1 << 2, /* a matrix with one stride of 1 */
    CONTIGUOUS = 1 << 3,
    OUTPUT = 1 << 4,   /* its copy is written back */
    OPTIONAL = 1 << 5, /* None is an absent tensor */
    ON_HOST = 1 << 6   /* it has no say in where the call runs */
};

/* Takes the module tilefish._torch, and DLPack's exchange capsule or None. */
bool call_setup(PyObject *hooks, PyObject *exchange);

/* Every call that begins is ended by call_run(), even after a failure. */
call call_begin(void);

/* Memory that lasts until the call ends, for what its struct points to; NULL after a failure. */
void *call_memory(call *c, size_t bytes);

/* Makes the call run on a plan's device, which its tensors must then share. */
void call_place(call *c, const char *name, int32_t backend, int32_t device);

tlf_tensor read_tensor(call *c, PyObject *object, const char *name, int needs);
int64_t read_integer(call *c, PyObject *object, const char *name);
float read_float(call *c, PyObject *object, const char *name);
bool read_flag(call *c, PyObject *object);
const char *read_text(call *c, PyObject *object, const char *name); /* None is NULL */

typedef struct entry {
    tlf_status (*run)(const void *args);
    tlf_status (*query)(const void *args, tlf_call_info *info); /* NULL: needs no workspace */
} entry;

/* Runs `op` on `args` where its tensors are, and ends the call. `exec` is the field of `args` that
 * says where. Returns None or NULL. */
PyObject *call_run(call *c, const entry *op, const void *args, tlf_exec *exec);

/* Raises the exception for a failed status, and returns NULL. */
PyObject *raise_status(tlf_status status, const char *message);

/* The PyMethodDef of a function that takes an array of positional arguments. */
#define FAST_METHOD(name)                                                                          \
    { #name, (PyCFunction)(void (*)(void))(name), METH_FASTCALL, NULL }

#endif
