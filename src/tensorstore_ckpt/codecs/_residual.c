/* The `_residual` extension: native/residual.h for Python, with the GIL released. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

#include "native/residual.h"

int vectors;

/* Checks the arguments that both functions take, and completes `e`. */
static int describe(Elements *e, const Py_buffer *values, const Py_buffer *base) {
    int widest_exponent = e->width == 8 ? 11 : 8;
    if ((e->width != 1 && e->width != 2 && e->width != 4 && e->width != 8) || values->len != base->len ||
        values->len % e->width || values->len > 1 << 30 || e->exponent_bits < 0 || e->exponent_bits > widest_exponent ||
        e->mantissa_bits < 0 || e->mantissa_bits >= 8 * e->width - e->exponent_bits) {
        PyErr_SetString(PyExc_TypeError, "the buffers do not fit the element type");
        return 0;
    }
    e->count = (size_t)(values->len / e->width);
    return 1;
}

static PyObject *piece_ends(const Output *out) {
    PyObject *ends = PyList_New((Py_ssize_t)out->pieces);
    for (size_t i = 0; ends && i < out->pieces; i++) {
        PyObject *end = PyLong_FromUnsignedLong(out->ends[i]);
        if (!end || PyList_SetItem(ends, (Py_ssize_t)i, end) < 0) Py_CLEAR(ends);
    }
    return ends;
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    Py_buffer values, base, content;
    Elements e;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "y*y*w*iii", &values, &base, &content, &e.width, &e.mantissa_bits,
                          &e.exponent_bits))
        return NULL;
    if (content.len < values.len + MAX_HEADER) {
        PyErr_SetString(PyExc_TypeError, "the output is too small");
    } else if (describe(&e, &values, &base)) {
        uint8_t *memory = malloc((size_t)values.len + GROUPS * GAP + plane_room(e.count) + bitmap_room(e.count));
        Output out = {content.buf, 0, malloc(MAX_PIECES * sizeof(uint32_t)), 0};
        if (memory && out.ends) {
            Py_BEGIN_ALLOW_THREADS
            if (e.width == 1) encode_8(e, values.buf, base.buf, memory, &out);
            if (e.width == 2) encode_16(e, values.buf, base.buf, memory, &out);
            if (e.width == 4) encode_32(e, values.buf, base.buf, memory, &out);
            if (e.width == 8) encode_64(e, values.buf, base.buf, memory, &out);
            Py_END_ALLOW_THREADS
            result = piece_ends(&out);
        } else {
            PyErr_NoMemory();
        }
        free(memory);
        free(out.ends);
    }
    PyBuffer_Release(&values);
    PyBuffer_Release(&base);
    PyBuffer_Release(&content);
    return result;
}

static PyObject *decode(PyObject *module, PyObject *arguments) {
    Py_buffer content, base, values;
    Elements e;
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "y*y*w*iii", &content, &base, &values, &e.width, &e.mantissa_bits,
                          &e.exponent_bits))
        return NULL;
    if (describe(&e, &values, &base)) {
        uint8_t *memory = malloc((e.count + BLOCK + plane_room(e.count)) * (size_t)e.width + bitmap_room(e.count));
        Input in = {content.buf, (const uint8_t *)content.buf + content.len};
        int valid = 0;
        if (memory) {
            Py_BEGIN_ALLOW_THREADS
            if (e.width == 1) valid = decode_8(e, in, base.buf, values.buf, memory);
            if (e.width == 2) valid = decode_16(e, in, base.buf, values.buf, memory);
            if (e.width == 4) valid = decode_32(e, in, base.buf, values.buf, memory);
            if (e.width == 8) valid = decode_64(e, in, base.buf, values.buf, memory);
            Py_END_ALLOW_THREADS
            result = PyBool_FromLong(valid);
        } else {
            PyErr_NoMemory();
        }
        free(memory);
    }
    PyBuffer_Release(&content);
    PyBuffer_Release(&base);
    PyBuffer_Release(&values);
    return result;
}

static PyObject *count_changes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer values, base;
    size_t words, cells;
    if (!PyArg_ParseTuple(arguments, "y*y*", &values, &base)) return NULL;
    size_t count = (size_t)(values.len < base.len ? values.len : base.len) / (8 * CELL_WORDS);
    Py_BEGIN_ALLOW_THREADS
    count_in_cells(values.buf, base.buf, count, &words, &cells);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&values);
    PyBuffer_Release(&base);
    return Py_BuildValue("nn", (Py_ssize_t)words, (Py_ssize_t)cells);
}

static PyObject *use_vectors(PyObject *Py_UNUSED(module), PyObject *most) {
    long level = PyLong_AsLong(most);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(limit_vectors(level));
}

static PyMethodDef methods[] = {
    {"use_vectors", use_vectors, METH_O, "use_vectors(most): the level of cpu.h that now runs. For tests."},
    {"encode", encode, METH_VARARGS, "See residual_numpy.encode."},
    {"count_changes", count_changes, METH_VARARGS, "See residual_numpy.count_changes."},
    {"decode", decode, METH_VARARGS, "See residual_numpy.decode."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_residual", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__residual(void) {
    vectors = best_vectors();
    return PyModuleDef_Init(&definition);
}
