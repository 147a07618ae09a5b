/* The `_frames` extension: Blosc and zstd frames that need no more than Huffman coding, a copy that bypasses
 * the cache, and a cast to bfloat16. Each releases the GIL. */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

#include "frames.h"

int vectors;

static Input input_of(const Py_buffer *buffer) { return (Input){buffer->buf, (size_t)buffer->len}; }

static bool require(bool condition, const char *message) {
    if (!condition) PyErr_SetString(PyExc_TypeError, message);
    return condition;
}

static bool holds_elements(const Py_buffer *data, Py_ssize_t itemsize) {
    return require(itemsize > 0 && itemsize <= MAX_ITEMSIZE && data->len % itemsize == 0,
                   "the buffer does not fit the element size");
}

static bool has_room(const Py_buffer *out, const Py_buffer *data) {
    return require((size_t)out->len >= frame_room((size_t)data->len), "the output is too small");
}

static PyObject *release(Py_buffer *first, Py_buffer *second, PyObject *result) {
    PyBuffer_Release(first);
    if (second) PyBuffer_Release(second);
    return result;
}

static PyObject *room(PyObject *Py_UNUSED(module), PyObject *length) {
    size_t bytes = PyLong_AsSize_t(length);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(frame_room(bytes));
}

static PyObject *survey(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data;
    Py_ssize_t itemsize;
    uint8_t kinds[MAX_ITEMSIZE];
    bool done;
    if (!PyArg_ParseTuple(arguments, "y*n", &data, &itemsize)) return NULL;
    if (!holds_elements(&data, itemsize)) return release(&data, NULL, NULL);
    Py_BEGIN_ALLOW_THREADS
    done = survey_planes(input_of(&data), (size_t)itemsize, kinds);
    Py_END_ALLOW_THREADS
    return release(&data, NULL, done ? PyBytes_FromStringAndSize((const char *)kinds, itemsize) : PyErr_NoMemory());
}

static PyObject *encode_blosc(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data, out;
    Py_ssize_t itemsize;
    size_t size;
    if (!PyArg_ParseTuple(arguments, "y*w*n", &data, &out, &itemsize)) return NULL;
    if (!holds_elements(&data, itemsize) || !has_room(&out, &data)) return release(&data, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    size = encode_blosc_frame(input_of(&data), (size_t)itemsize, out.buf);
    Py_END_ALLOW_THREADS
    return release(&data, &out, PyLong_FromSize_t(size));
}

static PyObject *decode_blosc(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer frame, out;
    Py_ssize_t nbytes;
    bool done;
    if (!PyArg_ParseTuple(arguments, "y*w*n", &frame, &out, &nbytes)) return NULL;
    if (!require(out.len <= nbytes, "the output is too large")) return release(&frame, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    done = decode_blosc_frame(input_of(&frame), (size_t)nbytes, out.buf, (size_t)out.len);
    Py_END_ALLOW_THREADS
    return release(&frame, &out, PyBool_FromLong(done));
}

/* Whether `sizes`, 32 bits each, cut `data` into pieces whose frames all fit `out`. */
static bool are_pieces(Input sizes, const Py_buffer *data, const Py_buffer *out) {
    size_t total = 0, needed = 0;
    for (uint64_t size; take_number(&sizes, 4, &size); total += size) needed += frame_room(size);
    return require(total == (size_t)data->len, "the sizes do not add up") &&
           require(needed <= (size_t)out->len, "the output is too small");
}

static PyObject *encode_zstd(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data, out;
    const char *listed;
    Py_ssize_t listed_bytes;
    if (!PyArg_ParseTuple(arguments, "y*w*y#", &data, &out, &listed, &listed_bytes)) return NULL;
    Input in = input_of(&data), sizes = {(const uint8_t *)listed, (size_t)listed_bytes}, piece;
    size_t done = 0;
    if (!are_pieces(sizes, &data, &out)) return release(&data, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    Encoder *encoder = data.len <= INT32_MAX ? malloc(sizeof *encoder) : NULL;
    if (encoder) encoder->ahead = (Input){NULL, 0};
    for (uint64_t size; encoder && take_number(&sizes, 4, &size) && take(&in, size, &piece);)
        if (size) done += encode_zstd_frame(encoder, piece, (uint8_t *)out.buf + done);
    free(encoder);
    Py_END_ALLOW_THREADS
    return release(&data, &out, PyLong_FromSize_t(done));
}

static PyObject *decode_zstd(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer frames, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &frames, &out)) return NULL;
    Input in = input_of(&frames);
    size_t done = 0, length = (size_t)out.len;
    Py_BEGIN_ALLOW_THREADS
    Decoder *decoder = malloc(sizeof *decoder);
    for (size_t size = 1; decoder && size && done < length; done += size)
        size = decode_zstd_frame(decoder, &in, (uint8_t *)out.buf + done, length - done);
    free(decoder);
    Py_END_ALLOW_THREADS
    return release(&frames, &out, PyBool_FromLong(done && done == length && !in.length));
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer data, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &data, &out)) return NULL;
    if (!require(data.len == out.len, "the sizes differ")) return release(&data, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    copy_past_cache(input_of(&data), out.buf);
    Py_END_ALLOW_THREADS
    return release(&data, &out, Py_NewRef(Py_None));
}

static PyObject *to_bfloat16(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer values, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &values, &out)) return NULL;
    if (!require(values.len == 2 * out.len && out.len % 2 == 0, "the sizes differ")) return release(&values, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    round_to_bfloat16(input_of(&values), out.buf);
    Py_END_ALLOW_THREADS
    return release(&values, &out, Py_NewRef(Py_None));
}

static PyObject *round_values(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer values, out;
    int itemsize, stored, kept;
    if (!PyArg_ParseTuple(arguments, "y*w*iii", &values, &out, &itemsize, &stored, &kept)) return NULL;
    bool is_float = (itemsize == 2 || itemsize == 4 || itemsize == 8) && stored < 8 * itemsize - 2;
    if (!require(is_float && 0 < kept && kept < stored, "no such rounding") ||
        !require(values.len == out.len && out.len % itemsize == 0, "the sizes differ"))
        return release(&values, &out, NULL);
    Py_BEGIN_ALLOW_THREADS
    round_mantissas(input_of(&values), (size_t)itemsize, stored, kept, out.buf);
    Py_END_ALLOW_THREADS
    return release(&values, &out, Py_NewRef(Py_None));
}

static PyObject *use_vectors(PyObject *Py_UNUSED(module), PyObject *most) {
    long level = PyLong_AsLong(most);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(limit_vectors(level));
}

static PyMethodDef methods[] = {
    {"room", room, METH_O, "room(length): the size of `out` that encoding so many bytes needs."},
    {"survey", survey, METH_VARARGS, "survey(data, itemsize): the kind of each plane, as bytes."},
    {"encode_blosc", encode_blosc, METH_VARARGS, "encode_blosc(data, out, itemsize): the size, or 0 to decline."},
    {"encode_zstd", encode_zstd, METH_VARARGS, "encode_zstd(data, out, sizes): the size of all the frames, or 0."},
    {"decode_blosc", decode_blosc, METH_VARARGS, "decode_blosc(frame, out, nbytes): fills `out` with the first of "
                                                 "the frame's `nbytes` bytes, or returns False to decline."},
    {"decode_zstd", decode_zstd, METH_VARARGS, "decode_zstd(frames, out): fills `out`, or returns False to decline."},
    {"copy", copy, METH_VARARGS, "copy(data, out): fills `out`, which lies apart from `data`, past the CPU's cache."},
    {"to_bfloat16", to_bfloat16, METH_VARARGS, "to_bfloat16(values, out): rounds float32 values into `out`."},
    {"round_mantissas", round_values, METH_VARARGS, "round_mantissas(values, out, itemsize, stored, kept): fills "
                                                    "`out`, which lies apart from `values`."},
    {"use_vectors", use_vectors, METH_O, "use_vectors(most): the level of cpu.h that now runs. For tests."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_frames", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__frames(void) {
    vectors = best_vectors();
    return PyModuleDef_Init(&definition);
}
