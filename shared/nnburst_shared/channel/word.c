/* The extension module, and Word: a mailbox word with real atomics, for Python to use. */

#include "module.h"

#include <string.h>

#include "layout.h"

extern PyType_Spec sender_spec;

enum { FIELDS_AT = 8, TIME_AT = 56, LINE_BYTES = 64 };

typedef struct {
    PyObject_HEAD
    Py_buffer view;
    _Atomic uint32_t *word;
} Word;

static PyObject *Word_mark_asleep(PyObject *self, PyObject *seen) {
    uint32_t sequence = (uint32_t)PyLong_AsUnsignedLongMask(seen);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(mark_asleep(((Word *)self)->word, sequence));
}

/* The fields share the word's cache line. Written here, all at once, they move it between the cores
 * once. Written from Python, the polling peer would take it back after every store. */
static PyObject *store(PyObject *self, PyObject *const *args, Py_ssize_t count, int wakes) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "publish() takes 2 arguments");
    _Atomic uint32_t *word = ((Word *)self)->word;
    uint32_t sequence = (uint32_t)PyLong_AsUnsignedLongMask(args[0]);
    char *fields;
    Py_ssize_t size;
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(args[1], &fields, &size) < 0) return NULL;
    if (size > TIME_AT - FIELDS_AT) return PyErr_Format(PyExc_ValueError, "too long");

    int64_t now = now_ns();
    char *line = ((Word *)self)->view.buf;
    atomic_store_explicit(word + 1, (uint32_t)sched_getcpu(), memory_order_relaxed);
    memcpy(line + FIELDS_AT, fields, (size_t)size);
    memcpy(line + TIME_AT, &now, sizeof now);
    int is_asleep = publish(word, sequence);
    if (is_asleep && wakes) wake_word(word);
    return PyBool_FromLong(is_asleep);
}

static PyObject *Word_publish(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return store(self, args, count, 1);
}

static PyObject *Word_publish_quietly(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return store(self, args, count, 0);
}

static PyObject *Word_read(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(sequence_in(((Word *)self)->word));
}

static PyObject *Word_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Word *self = (Word *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (PyArg_ParseTuple(args, "w*", &self->view)) {
        self->word = self->view.buf;
        if (self->view.len >= LINE_BYTES && (uintptr_t)self->word % 4 == 0) return (PyObject *)self;
        PyErr_SetString(PyExc_ValueError, "a Word needs 64 aligned bytes");
    }
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void Word_dealloc(PyObject *self) {
    PyBuffer_Release(&((Word *)self)->view);
    free_instance(self);
}

static PyMethodDef methods[] = {
    {"publish", FASTCALL(Word_publish), NULL},
    {"publish_quietly", FASTCALL(Word_publish_quietly), NULL},
    {"read", Word_read, METH_NOARGS, NULL},
    {"mark_asleep", Word_mark_asleep, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Word_new},
    {Py_tp_dealloc, Word_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec word_spec = {"_polling.Word", sizeof(Word), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_polling", .m_size = -1};

PyMODINIT_FUNC PyInit__polling(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_type(module, &word_spec) || add_type(module, &sender_spec))) Py_CLEAR(module);
    return module;
}
