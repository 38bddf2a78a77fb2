/* What the extension modules have in common. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#define FASTCALL(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static inline void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static inline int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int failed = !type || PyModule_AddType(module, (PyTypeObject *)type) < 0;
    Py_XDECREF(type);
    return failed;
}
