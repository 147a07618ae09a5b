/* Blosc frames of Zstandard streams (FORMAT.md, section 6.1), laid out as blosc.py does. */

#include <stdlib.h>

#include "frames.h"

enum {
    HEADER_BYTES = 16,
    /* The versions 2 and 1, and the flags for shuffled and for Zstandard */
    SIGNATURE = 0x810102,
    COPIED = 0x020000,
    /* A block and its planes fit the L2 cache. */
    BLOCK_BYTES = 256 << 10,
    MAX_BLOCK_BYTES = 16 << 20,
    MAX_BYTES = 1 << 30,
};

/* Points `content` at the stream's `length` bytes: in the frame if they are raw, and otherwise in `spare`. */
static bool decode_stream(Decoder *decoder, Input *in, size_t length, uint8_t *spare, const uint8_t **content) {
    uint64_t size;
    Input stream;
    if (!take_number(in, 4, &size) || !take(in, size, &stream)) return false;
    *content = size == length ? stream.next : spare;
    return size == length || (decode_zstd_frame(decoder, &stream, spare, length) == length && !stream.length);
}

static bool decode_block(Decoder *decoder, Input *in, size_t count, size_t itemsize, bool split, uint8_t *spare,
                         const uint8_t *planes[]) {
    if (!split) {
        if (!decode_stream(decoder, in, count * itemsize, spare, planes)) return false;
        for (size_t p = 1; p < itemsize; p++) planes[p] = planes[p - 1] + count;
        return true;
    }
    for (size_t p = 0; p < itemsize; p++) {
        if (!decode_stream(decoder, in, count, spare, &planes[p])) return false;
        if (planes[p] == spare) spare += count;
    }
    return true;
}

bool decode_blosc_frame(Input in, size_t nbytes, uint8_t *out, size_t length) {
    const uint8_t *frame = in.next;
    Input header, starts;
    if (!take(&in, HEADER_BYTES, &header)) return false;
    size_t signature = load(frame, 3), itemsize = frame[3], block_bytes = load(frame + 8, 4);
    if ((signature & ~(size_t)COPIED) != SIGNATURE || !itemsize || itemsize > MAX_ITEMSIZE) return false;
    if (load(frame + 4, 4) != nbytes || load(frame + 12, 4) != HEADER_BYTES + in.length) return false;
    if (nbytes > MAX_BYTES || !block_bytes || block_bytes > smaller(nbytes, MAX_BLOCK_BYTES)) return false;
    if (block_bytes % itemsize || nbytes % itemsize || length % itemsize) return false;
    if (signature & COPIED) {
        if (in.length == nbytes) memcpy(out, in.next, length);
        return in.length == nbytes;
    }
    if (block_bytes / itemsize < MIN_PLANE_BYTES) return false;
    if (!take(&in, 4 * ceil_div(nbytes, block_bytes), &starts)) return false;

    Decoder *decoder = malloc(sizeof *decoder + block_bytes);
    if (!decoder) return false;
    uint8_t *spare = (uint8_t *)(decoder + 1);
    bool valid = true;
    for (size_t done = 0; valid && done < nbytes; done += block_bytes, starts.next += 4) {
        const uint8_t *planes[MAX_ITEMSIZE];
        size_t bytes = smaller(block_bytes, nbytes - done);
        valid = load(starts.next, 4) == (size_t)(in.next - frame) &&
                decode_block(decoder, &in, bytes / itemsize, itemsize, bytes == block_bytes, spare, planes);
        if (valid && done < length) join_planes(planes, smaller(bytes, length - done) / itemsize, itemsize, out + done);
    }
    free(decoder);
    return valid && !in.length;
}

static uint8_t *encode_block(Encoder *encoder, const uint8_t *elements, size_t count, size_t itemsize,
                             const uint8_t kinds[], uint8_t *spare, uint8_t *out) {
    uint8_t *planes[MAX_ITEMSIZE];
    size_t placed = 0;
    /* Up to the first coded plane the places in the frame are known, so raw planes go straight there. */
    for (; placed < itemsize && kinds[placed] == PLANE_RAW; placed++) {
        planes[placed] = store(out, count, 4);
        out += 4 + count;
    }
    for (size_t p = placed; p < itemsize; p++) planes[p] = spare + (p - placed) * count;
    split_planes(elements, count, itemsize, planes);
    for (size_t p = placed; p < itemsize; p++) {
        size_t size = kinds[p] == PLANE_RAW ? count : encode_zstd_frame(encoder, (Input){planes[p], count}, out + 4);
        /* Blosc takes a stream of the plane's own length for the plane itself. */
        if (size >= count) memcpy(out + 4, planes[p], size = count);
        out = store(out, size, 4) + size;
    }
    return out;
}

static uint8_t *encode_short_block(const uint8_t *elements, size_t count, size_t itemsize, uint8_t *out) {
    uint8_t *planes[MAX_ITEMSIZE];
    out = store(out, count * itemsize, 4);
    for (size_t p = 0; p < itemsize; p++) planes[p] = out + p * count;
    split_planes(elements, count, itemsize, planes);
    return out + count * itemsize;
}

size_t encode_blosc_frame(Input data, size_t itemsize, uint8_t *out) {
    uint8_t kinds[MAX_ITEMSIZE];
    size_t count = data.length / itemsize;
    if (data.length > MAX_BYTES || !count || !survey_planes(data, itemsize, kinds)) return 0;
    if (memchr(kinds, PLANE_MAY_REPEAT, itemsize)) return 0;
    uint8_t *next = out + data.length;
    size_t block = count / ceil_div(data.length, BLOCK_BYTES);
    if (count >= MIN_PLANE_BYTES && memchr(kinds, PLANE_HUFFMAN, itemsize)) {
        Encoder *encoder = malloc(sizeof *encoder + block * itemsize);
        if (!encoder) return 0;
        uint8_t *starts = out + HEADER_BYTES, *spare = (uint8_t *)(encoder + 1);
        next = starts + 4 * ceil_div(count, block);
        for (size_t first = 0; first < count; first += block) {
            const uint8_t *elements = data.next + first * itemsize;
            size_t stop = smaller(count, first + block);
            encoder->ahead = (Input){data.next + stop * itemsize, smaller(block, count - stop) * itemsize};
            starts = store(starts, (size_t)(next - out), 4);
            next = first + block > count ? encode_short_block(elements, count - first, itemsize, next)
                                         : encode_block(encoder, elements, block, itemsize, kinds, spare, next);
        }
        free(encoder);
    }
    size_t size = (size_t)(next - out), signature = SIGNATURE, block_bytes = block * itemsize;
    if (size >= data.length) {
        memcpy(out + HEADER_BYTES, data.next, data.length);
        size = HEADER_BYTES + data.length;
        signature |= COPIED;
    }
    store(store(store(store(out, itemsize << 24 | signature, 4), data.length, 4), block_bytes, 4), size, 4);
    return size;
}
