/* The library's compute calls, as functions of the module. */
#ifndef TILEFISH_PYTHON_CALLS_H
#define TILEFISH_PYTHON_CALLS_H

#include <Python.h>

extern PyMethodDef call_functions[];

#endif
