/* Copier: checks and copies the plain arrays of `Model.run`, into a request's regions and out.
 *
 * Shapes are int64 words, as hal.proto describes for a reshaped call. Anything unusual is left to
 * Python, which also words the errors. */

#include "module.h"

#include <string.h>

enum { MOST_RANK = 32, SMALL_BYTES = 4096, LARGE_BYTES = 256 << 10 };

typedef struct {
    PyObject *name, *dtype;
    Py_ssize_t item_size;
    Py_buffer region;
} Place;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* Owns what the fields below point to. */
    PyObject *empty_results, *new_array, *new_large_array;
    PyTypeObject *array_type, *shared_type;
    Py_ssize_t inputs, count;
    Place *places; /* The inputs, then the outputs. */
    int64_t *shapes;
} Copier;

static PyObject *dtype_name, *base_name;

static void copy(void *target, const void *source, Py_ssize_t bytes) {
    if (bytes < LARGE_BYTES) return (void)(bytes && memcpy(target, source, (size_t)bytes));
    Py_BEGIN_ALLOW_THREADS
    /* In one piece, the C library would bypass the cache, from which the next reader wants it. */
    for (Py_ssize_t at = 0; at < bytes; at += LARGE_BYTES)
        memcpy((char *)target + at, (const char *)source + at,
               (size_t)(bytes - at < LARGE_BYTES ? bytes - at : LARGE_BYTES));
    Py_END_ALLOW_THREADS
}

/* Whether the array lies in shared memory already, so that Python can pass it without a copy. */
static int is_shared(Copier *self, PyObject *array) {
    /* Each array owns its base, so the borrowed references stay valid. */
    while (array && Py_TYPE(array) != self->shared_type && PyObject_TypeCheck(array, self->array_type))
        Py_XDECREF(array = PyObject_GetAttr(array, base_name));
    return !array || Py_TYPE(array) == self->shared_type;
}

/* Returns the end of the shape that it wrote, or NULL if the array is not for it. */
static int64_t *copy_input(Copier *self, Place *place, PyObject *array, int64_t *shape) {
    if (!array || Py_TYPE(array) != self->array_type) return NULL;
    PyObject *dtype = PyObject_GetAttr(array, dtype_name);
    int is_right_type = dtype == place->dtype;
    Py_XDECREF(dtype);
    Py_buffer view;
    if (!is_right_type || PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS) < 0) return NULL;
    int fits = view.len <= place->region.len && view.ndim <= MOST_RANK &&
               (view.len <= SMALL_BYTES || !is_shared(self, array));
    if (fits) {
        *shape++ = view.ndim;
        for (int axis = 0; axis < view.ndim; axis++) *shape++ = view.shape[axis];
        copy(place->region.buf, view.buf, view.len);
    }
    PyBuffer_Release(&view);
    return fits ? shape : NULL;
}

/* Takes a dict of arrays, or the only array. Returns their shapes, or None. */
static PyObject *Copier_copy_in(PyObject *object, PyObject *given) {
    Copier *self = (Copier *)object;
    int is_dict = PyDict_CheckExact(given);
    if ((is_dict ? PyDict_Size(given) : 1) != self->inputs) Py_RETURN_NONE;
    int64_t *end = self->shapes;
    for (Place *place = self->places; end && place < self->places + self->inputs; place++) {
        PyObject *array = is_dict ? PyDict_GetItemWithError(given, place->name) : given;
        end = copy_input(self, place, array, end);
    }
    if (end) return PyBytes_FromStringAndSize((char *)self->shapes, (end - self->shapes) * 8);
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *damaged(void) {
    return PyErr_Format(PyExc_BufferError, "the shapes do not fit the outputs");
}

/* `words` is the length, the rank and the extents. */
static PyObject *copy_output(Copier *self, Place *place, const int64_t *words) {
    int64_t length = words[0], bytes = place->item_size;
    for (int64_t axis = 0; axis < words[1]; axis++)
        if (words[2 + axis] < 0 || __builtin_mul_overflow(bytes, words[2 + axis], &bytes))
            return damaged();
    if (bytes != length || length > place->region.len) return damaged();
    PyObject *shape = PyTuple_New(words[1]);
    for (int64_t axis = 0; shape && axis < words[1]; axis++) {
        PyObject *extent = PyLong_FromLongLong(words[2 + axis]);
        if (!extent || PyTuple_SetItem(shape, axis, extent) < 0) Py_CLEAR(shape);
    }
    if (!shape) return NULL;
    PyObject *create = length < LARGE_BYTES ? self->new_array : self->new_large_array;
    PyObject *array = PyObject_CallFunctionObjArgs(create, shape, place->dtype, NULL);
    Py_DECREF(shape);
    Py_buffer view;
    if (!array || PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) return Py_XDECREF(array), NULL;
    copy(view.buf, place->region.buf, view.len < length ? view.len : length);
    PyBuffer_Release(&view);
    return array;
}

/* Takes the outputs' shapes, and returns a dict of new arrays. */
static PyObject *Copier_copy_out(PyObject *object, PyObject *shapes) {
    Copier *self = (Copier *)object;
    char *start;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(shapes, &start, &size) < 0) return NULL;
    const int64_t *words = (const int64_t *)start, *end = words + size / 8;
    PyObject *results = PyDict_Copy(self->empty_results);
    for (Py_ssize_t at = self->inputs; results && at < self->count; at++) {
        /* Each output has its position, length, rank and extents. */
        int is_whole = end - words >= 3 && words[2] >= 0 && words[2] <= end - words - 3;
        PyObject *array = is_whole ? copy_output(self, &self->places[at], words + 1) : damaged();
        if (!array || PyDict_SetItem(results, self->places[at].name, array) < 0) Py_CLEAR(results);
        else words += 3 + words[2];
        Py_XDECREF(array);
    }
    return results;
}

static PyObject *Copier_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    if (!dtype_name && !(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    if (!base_name && !(base_name = PyUnicode_InternFromString("base"))) return NULL;
    Copier *self = (Copier *)PyType_GenericAlloc(type, 0);
    PyObject *places;
    if (!self) return NULL;
    self->arguments = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "O!nO!OOO!O!", &PyTuple_Type, &places, &self->inputs, &PyDict_Type,
                          &self->empty_results, &self->new_array, &self->new_large_array,
                          &PyType_Type, &self->array_type, &PyType_Type, &self->shared_type))
        goto fail;
    Py_ssize_t count = PyTuple_Size(places);
    self->places = PyMem_Calloc((size_t)count + 1, sizeof(Place));
    self->shapes = PyMem_Calloc((size_t)count + 1, (MOST_RANK + 1) * sizeof(int64_t));
    if (!self->places || !self->shapes) {
        PyErr_NoMemory();
        goto fail;
    }
    for (; self->count < count; self->count++) {
        Place *place = &self->places[self->count];
        if (!PyArg_ParseTuple(PyTuple_GetItem(places, self->count), "UOnw*", &place->name,
                              &place->dtype, &place->item_size, &place->region))
            goto fail;
    }
    if (self->inputs >= 0 && self->inputs <= count) return (PyObject *)self;
    PyErr_SetString(PyExc_ValueError, "there are fewer places than inputs");
fail:
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void Copier_dealloc(PyObject *object) {
    Copier *self = (Copier *)object;
    for (Py_ssize_t at = 0; at < self->count; at++) PyBuffer_Release(&self->places[at].region);
    PyMem_Free(self->places);
    PyMem_Free(self->shapes);
    Py_XDECREF(self->arguments);
    free_instance(object);
}

static PyMethodDef methods[] = {
    {"copy_in", Copier_copy_in, METH_O, NULL},
    {"copy_out", Copier_copy_out, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Copier_new},
    {Py_tp_dealloc, Copier_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

static PyType_Spec copier_spec = {"_copying.Copier", sizeof(Copier), 0, Py_TPFLAGS_DEFAULT, slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_copying", .m_size = -1};

PyMODINIT_FUNC PyInit__copying(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &copier_spec)) Py_CLEAR(module);
    return module;
}
