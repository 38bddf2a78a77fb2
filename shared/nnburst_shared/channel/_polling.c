/* A word in shared memory that one process publishes and another waits on.
 *
 * The word is sequence << 1 | asleep, and the publisher's CPU, a message's fields and the time of
 * publishing follow it. A waiter sets `asleep` by compare-and-swap and a publisher clears it by
 * exchange, so no wake-up is lost. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { ASLEEP, CAUGHT, CHANGED };

/* A yield is a system call, so one whose peer has a core to itself makes few. */
#define YIELD_EVERY_NS 20000
/* A yield that took this long gave the core to someone who needs it. */
#define CROWDED_NS 15000

enum { FIELDS_AT = 8, TIME_AT = 56, LINE_BYTES = 64 };

typedef struct {
    PyObject_HEAD
    Py_buffer view;
    _Atomic uint32_t *word;
} Word;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline int has_changed(_Atomic uint32_t *word, uint32_t seen) {
    return atomic_load_explicit(word, memory_order_acquire) >> 1 != seen;
}

/* Whether the word changed within the window. Gives up early on a crowded core. */
static int spin(_Atomic uint32_t *word, uint32_t seen, int64_t window) {
    int64_t start = now_ns(), now = start;
    while (now - start < window) {
        if (atomic_load_explicit(word + 1, memory_order_relaxed) != (uint32_t)sched_getcpu()) {
            for (int64_t until = now + YIELD_EVERY_NS; now < until; now = now_ns()) {
                for (int i = 0; i < 8; i++) {
                    if (has_changed(word, seen)) return 1;
                    relax();
                }
            }
        }
        if (has_changed(word, seen)) return 1;
        if (now - start >= window) break;
        int64_t before = now_ns();
        sched_yield();
        now = now_ns();
        if (has_changed(word, seen)) return now - start < window;
        if (now - before > CROWDED_NS) break;
    }
    return 0;
}

static PyObject *Word_wait(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "wait() takes 2 arguments");
    _Atomic uint32_t *word = ((Word *)self)->word;
    uint32_t seen = (uint32_t)PyLong_AsUnsignedLongMask(args[0]);
    int64_t window = PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;

    int caught = 0;
    if (window > 0) {
        Py_BEGIN_ALLOW_THREADS
        caught = spin(word, seen, window);
        Py_END_ALLOW_THREADS
    }
    if (caught) return PyLong_FromLong(CAUGHT);
    uint32_t found = seen << 1;
    atomic_compare_exchange_strong(word, &found, found | 1);
    return PyLong_FromLong(found >> 1 == seen ? ASLEEP : CHANGED);
}

/* The fields share the word's cache line. Written here, all at once, they move it between the cores
 * once; written from Python, the polling peer takes it back after every store. */
static PyObject *Word_publish(PyObject *self, PyObject *const *args, Py_ssize_t count) {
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
    return PyBool_FromLong(atomic_exchange(word, sequence << 1) & 1);
}

static PyObject *Word_read(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLong(atomic_load(((Word *)self)->word) >> 1);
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
    PyTypeObject *type = Py_TYPE(self);
    PyBuffer_Release(&((Word *)self)->view);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static PyMethodDef methods[] = {
    {"publish", (PyCFunction)(void (*)(void))Word_publish, METH_FASTCALL, NULL},
    {"read", Word_read, METH_NOARGS, NULL},
    {"wait", (PyCFunction)(void (*)(void))Word_wait, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Word_new},
    {Py_tp_dealloc, Word_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec spec = {"_polling.Word", sizeof(Word), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_polling", .m_size = -1};

PyMODINIT_FUNC PyInit__polling(void) {
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Word", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
