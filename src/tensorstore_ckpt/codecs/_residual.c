/* The `_residual` extension: native/residual.h and native/sparse.h for Python, with the GIL released. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

#include "native/residual.h"
#include "native/sparse.h"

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

/* Releases the buffers, and returns `result`. */
static PyObject *release(Py_buffer *buffers, size_t count, PyObject *result) {
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
    return result;
}

static PyObject *refuse(PyObject *kind, const char *message) {
    PyErr_SetString(kind, message);
    return NULL;
}

static bool holds_words(const Py_buffer *buffer, Py_ssize_t width) {
    return (width == 1 || width == 2 || width == 4 || width == 8) && buffer->len % width == 0;
}

/* Of the gaps, the steps and the wide steps. */
static Changes changes_in(const Py_buffer *parts, Py_ssize_t width) {
    return (Changes){parts[0].buf,         parts[1].buf,         parts[2].buf,
                     (size_t)parts[0].len, (size_t)parts[1].len, (size_t)(parts[2].len / width)};
}

static PyObject *advance(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given[5], *values = given, *base = given + 1, *parts = given + 2;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "y*w*w*w*w*n", values, base, parts, parts + 1, parts + 2, &width)) return NULL;
    if (!holds_words(values, width) || base->len != values->len || parts[0].len < values->len / width ||
        parts[1].len < values->len / width || parts[2].len < values->len)
        return release(given, 5, refuse(PyExc_TypeError, "the buffers do not fit the words"));
    Changes out = {parts[0].buf, parts[1].buf, parts[2].buf, 0, 0, 0};
    size_t length = (size_t)values->len;
    Py_BEGIN_ALLOW_THREADS
    if (width == 1) out = advance_words(out, values->buf, base->buf, length, 1);
    if (width == 2) out = advance_words(out, values->buf, base->buf, length, 2);
    if (width == 4) out = advance_words(out, values->buf, base->buf, length, 4);
    if (width == 8) out = advance_words(out, values->buf, base->buf, length, 8);
    Py_END_ALLOW_THREADS
    return release(given, 5,
                   Py_BuildValue("nnn", (Py_ssize_t)out.gap_count, (Py_ssize_t)out.step_count, (Py_ssize_t)out.wide_count));
}

static PyObject *fits(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer parts[3];
    Py_ssize_t count, width;
    if (!PyArg_ParseTuple(arguments, "y*y*y*nn", parts, parts + 1, parts + 2, &count, &width)) return NULL;
    bool fit = count >= 0 && holds_words(parts + 2, width) && changes_fit(changes_in(parts, width), (size_t)count);
    return release(parts, 3, PyBool_FromLong(fit));
}

static PyObject *patch(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer given[4], *values = given + 3;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*n", given, given + 1, given + 2, values, &width)) return NULL;
    bool fit = holds_words(given + 2, width);
    Py_BEGIN_ALLOW_THREADS
    if (fit && (fit = changes_fit(changes_in(given, width), (size_t)(values->len / width)))) {
        Changes in = changes_in(given, width);
        if (width == 1) patch_words(in, values->buf, 1);
        if (width == 2) patch_words(in, values->buf, 2);
        if (width == 4) patch_words(in, values->buf, 4);
        if (width == 8) patch_words(in, values->buf, 8);
    }
    Py_END_ALLOW_THREADS
    return release(given, 4, fit ? Py_NewRef(Py_None) : refuse(PyExc_ValueError, "the changes do not fit"));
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
    {"advance", advance, METH_VARARGS, "See sparse_numpy.advance."},
    {"fits", fits, METH_VARARGS, "See sparse_numpy.fits."},
    {"patch", patch, METH_VARARGS, "See sparse_numpy.patch."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_residual", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__residual(void) {
    vectors = best_vectors();
    return PyModuleDef_Init(&definition);
}
