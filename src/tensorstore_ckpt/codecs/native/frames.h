/* What the files of the `_frames` extension share. The formats are those of FORMAT.md, section 6, and RFC 8878.
 *
 * Decoders take a subset of what the libraries take. They return false for the rest, valid or not, and the caller
 * then asks the library. Encoders write the same bytes on every CPU.
 */

#ifndef FRAMES_H
#define FRAMES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "cpu.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The frame coder needs a little-endian machine."
#endif

/* Defines the function `name`, which runs `name_body` as compiled for the CPU at hand. */
#ifdef __x86_64__
#define DISPATCHED(name, parameters, arguments)                   \
    AVX2 static void name##_avx2 parameters { name##_body arguments; } \
    static void name parameters { vectors ? name##_avx2 arguments : name##_body arguments; }
#else
#define DISPATCHED(name, parameters, arguments) \
    static void name parameters { name##_body arguments; }
#endif

enum {
    SYMBOLS = 256,
    MAX_CODE_BITS = 11,
    MAX_ITEMSIZE = 16,
    /* Blosc reads shorter planes as one stream. */
    MIN_PLANE_BYTES = 128,
    /* Entropy and costs are in 256ths of a bit. */
    BIT = 256,
};

typedef struct {
    const uint8_t *next;
    size_t length;
} Input;

/* Moves the first `length` bytes of `in` to `part`. */
INLINE bool take(Input *in, size_t length, Input *part) {
    if (length > in->length) return false;
    *part = (Input){in->next, length};
    *in = (Input){in->next + length, in->length - length};
    return true;
}

INLINE uint64_t load(const uint8_t *bytes, size_t width) {
    uint64_t number = 0;
    memcpy(&number, bytes, width);
    return number;
}

INLINE bool take_number(Input *in, size_t width, uint64_t *number) {
    Input part;
    if (!take(in, width, &part)) return false;
    *number = load(part.next, width);
    return true;
}

INLINE uint8_t *store(uint8_t *bytes, uint64_t number, size_t width) {
    memcpy(bytes, &number, width);
    return bytes + width;
}

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
INLINE int highest_bit(uint32_t nonzero) { return 31 - __builtin_clz(nonzero); }

/* Up to 16 bits from bit `position` on. Bits outside `in` are zero. */
INLINE uint32_t bits_at(Input in, ptrdiff_t position, int count) {
    uint64_t word = 0;
    if (position >= 0 && (size_t)position / 8 + 4 <= in.length) {
        word = load(in.next + position / 8, 4);
    } else {
        for (ptrdiff_t i = 0, at = position >> 3; i < 3; i++, at++)
            if (at >= 0 && (size_t)at < in.length) word |= (uint64_t)in.next[at] << 8 * i;
    }
    return (uint32_t)(word >> (position & 7)) & ((1u << count) - 1);
}

/* The bits of a stream that is read backwards from its end mark, or -1 if it has none. */
INLINE ptrdiff_t bits_before_mark(Input in) {
    uint8_t last = in.length ? in.next[in.length - 1] : 0;
    return last ? 8 * (ptrdiff_t)(in.length - 1) + highest_bit(last) : -1;
}

/* The output buffer that either encoder needs for `length` bytes: it covers all headers, and `encode_streams`. */
INLINE size_t frame_room(size_t length) { return length + length / 256 + 1024; }

/* histogram.c */

void count_bytes(const uint8_t *bytes, size_t length, uint32_t counts[SYMBOLS]);
/* Counts from a sample, where that is good enough. Exactly the bytes that occur have a count above zero. */
void estimate_counts(const uint8_t *bytes, size_t length, uint32_t counts[SYMBOLS]);
/* The mean cost of a symbol under an ideal code. Each symbol that occurs gets its own in `costs`. */
uint32_t entropy(const uint32_t counts[SYMBOLS], uint16_t costs[SYMBOLS]);

/* code.c */

/* A complete prefix code. */
typedef struct {
    uint8_t lengths[SYMBOLS]; /* 0 for a symbol with no code */
    uint8_t sorted[SYMBOLS];  /* The symbols in the order of their codes: the longest first. */
    int count;
    int longest;
} Code;

/* The best code of at most MAX_CODE_BITS. Counts must be below 2^18. False if fewer than two symbols occur. */
bool build_code(const uint32_t counts[SYMBOLS], Code *code);
/* Fills in the rest from `lengths`. */
void sort_code(Code *code);

/* description.c */

enum { MAX_DESCRIPTION = 128 };
bool read_description(Input *in, Code *code);
/* Returns the length, at most MAX_DESCRIPTION, or 0 if the format cannot describe this code. */
size_t write_description(const Code *code, uint8_t *out);

/* huffman_decoder.c */

typedef struct {
    Code code;
    int index_bits;
    uint64_t table[1 << MAX_CODE_BITS];
    uint64_t shorter_tables[1 << MAX_CODE_BITS]; /* That of k bits starts at 2^k. */
} Decoder;

/* Builds the table of `decoder->code`, with an effort that suits `length` symbols. */
void prepare_decoder(Decoder *decoder, size_t length);
bool decode_streams(const Decoder *decoder, Input in, bool four, uint8_t *out, size_t length);

/* huffman_encoder.c */

typedef struct {
    uint64_t singles[SYMBOLS];
    uint64_t pairs[SYMBOLS * SYMBOLS]; /* Only those of symbols in use are ever touched. */
    bool paired;
    /* What the caller will read next. The vector loop leaves the memory bus idle, so it fetches that meanwhile. */
    Input ahead;
    /* For vectors. A code's value fits a byte, since the longest codes have the least values. */
    uint8_t codes[SYMBOLS], lengths[SYMBOLS];
} Encoder;

/* The top `count` bits of `bits` belong at `next`. */
typedef struct {
    uint64_t bits;
    uint64_t count;
    uint8_t *next;
} Writer;

void prepare_encoder(Encoder *encoder, const Code *code, uint32_t symbol_entropy, size_t length);
/* Returns where the streams end, or NULL if that is not before `limit`. It may write 192 bytes past `limit`. */
uint8_t *encode_streams(Encoder *encoder, Input in, bool four, uint8_t *out, const uint8_t *limit);

/* huffman_avx512.c */

/* Begins a stream with the last symbols of `in`, and returns how many are left. */
size_t put_vectors(Encoder *encoder, Input in, Writer *writer, const uint8_t *limit);

/* zstd_frame.c */

/* Takes one frame from `in`. Returns the size of its content, or 0. */
size_t decode_zstd_frame(Decoder *decoder, Input *in, uint8_t *out, size_t room);
size_t encode_zstd_frame(Encoder *encoder, Input in, uint8_t *out);

/* cast.c */

void round_to_bfloat16(Input values, uint8_t *out);

/* mantissa.c */

void round_mantissas(Input values, size_t itemsize, int stored, int kept, uint8_t *out);

/* copy.c */

void copy_past_cache(Input data, uint8_t *out);

/* planes.c */

void split_planes(const uint8_t *elements, size_t count, size_t itemsize, uint8_t *const planes[]);
void join_planes(const uint8_t *const planes[], size_t count, size_t itemsize, uint8_t *elements);

/* survey.c. planes.py has the same numbers. */

enum { PLANE_RAW, PLANE_HUFFMAN, PLANE_MAY_REPEAT };
/* Fills in one of those for each plane. False means no memory. */
bool survey_planes(Input data, size_t itemsize, uint8_t kinds[MAX_ITEMSIZE]);

/* blosc_frame.c */

/* `out` takes the first `length` of the frame's `nbytes` bytes. */
bool decode_blosc_frame(Input in, size_t nbytes, uint8_t *out, size_t length);
/* Returns the frame's length, or 0 to leave the work to blosc.py, as when a plane may repeat. */
size_t encode_blosc_frame(Input data, size_t itemsize, uint8_t *out);

#endif
