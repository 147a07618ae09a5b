/* Bytes to Huffman streams, two symbols for each look-up where few symbols are in use.
 *
 * An entry has its code in the top bits and the code's length in the low five, where a shift instruction can take it as
 * it is. Entries are joined whole, so the low five bits of a word of codes are never part of them.
 */

#include "frames.h"

enum {
    LENGTH_MASK = 31,
    /* With up to 7 bits that wait for their byte to fill. */
    MAX_GROUP_BITS = 64 - 5 - 7,
    /* A group of this many look-ups nearly always fits. */
    GROUP_SINGLES = 5,
    GROUP_PAIRS = 6,
    MAX_PAIRED_ENTROPY = 13 * BIT / 4,
};

void prepare_encoder(Encoder *encoder, const Code *code, uint32_t symbol_entropy, size_t length) {
    uint64_t next_code = 0;
    memset(encoder->singles, 0, sizeof encoder->singles);
    memset(encoder->codes, 0, SYMBOLS);
    memcpy(encoder->lengths, code->lengths, SYMBOLS);
    for (int i = 0; i < code->count; i++) {
        uint8_t bits = code->lengths[code->sorted[i]];
        encoder->singles[code->sorted[i]] = next_code | bits;
        encoder->codes[code->sorted[i]] = (uint8_t)(next_code >> (64 - bits));
        next_code += (uint64_t)1 << (64 - bits);
    }
    encoder->paired = vectors < WITH_AVX512 && symbol_entropy <= MAX_PAIRED_ENTROPY &&
                      (size_t)(8 * code->count * code->count) <= length;
    for (int i = 0; encoder->paired && i < code->count; i++) {
        uint64_t second = encoder->singles[code->sorted[i]], *row = encoder->pairs + SYMBOLS * code->sorted[i];
        for (int j = 0; j < code->count; j++) {
            uint64_t first = encoder->singles[code->sorted[j]];
            row[code->sorted[j]] = first + ((second & ~(uint64_t)LENGTH_MASK) >> (first & 63)) + (second & LENGTH_MASK);
        }
    }
}

INLINE void put(Writer *w, uint64_t codes, uint64_t length) {
    w->bits = w->bits >> length | codes;
    w->count += length;
    store(w->next, w->bits >> (-w->count & 63), 8);
    w->next += w->count / 8;
    w->count %= 8;
}

INLINE void put_each(Writer *w, const Encoder *encoder, const uint8_t *symbols, size_t count) {
    while (count--) put(w, encoder->singles[symbols[count]], encoder->singles[symbols[count]] & LENGTH_MASK);
}

/* The decoder reads backwards, so the last symbol goes first. A group is joined apart from the stream, so that the CPU
 * can work on several at once. */
INLINE uint8_t *put_stream(const Encoder *encoder, size_t width, Input in, Writer w, const uint8_t *limit) {
    const uint64_t *table = width == 2 ? encoder->pairs : encoder->singles;
    const size_t lookups = width == 2 ? GROUP_PAIRS : GROUP_SINGLES, step = lookups * width, odd = in.length % step;
    for (const uint8_t *group = in.next + in.length; group != in.next + odd && w.next < limit;) {
        uint64_t codes = 0, length = 0;
        group -= step;
#pragma GCC unroll 8
        for (size_t i = 1; i <= lookups; i++) {
            uint64_t entry = table[load(group + step - i * width, width)];
            codes = codes >> (entry & 63) | entry;
            length += entry;
        }
        if (__builtin_expect((uint8_t)length <= MAX_GROUP_BITS, 1)) put(&w, codes, (uint8_t)length);
        else put_each(&w, encoder, group, step);
    }
    put_each(&w, encoder, in.next, odd);
    put(&w, (uint64_t)1 << 63, 1); /* The end mark */
    return w.next + (w.count > 0);
}

INLINE void encode_stream_body(Encoder *encoder, Input in, uint8_t **out, const uint8_t *limit) {
    Writer w = {0, 0, *out};
#ifdef __x86_64__
    if (vectors == WITH_AVX512) in.length = put_vectors(encoder, in, &w, limit);
#endif
    *out = encoder->paired ? put_stream(encoder, 2, in, w, limit) : put_stream(encoder, 1, in, w, limit);
}

DISPATCHED(encode_stream, (Encoder *encoder, Input in, uint8_t **out, const uint8_t *limit),
           (encoder, in, out, limit))

uint8_t *encode_streams(Encoder *encoder, Input in, bool four, uint8_t *out, const uint8_t *limit) {
    size_t count = four ? 4 : 1, share = ceil_div(in.length, count);
    uint8_t *sizes = out;
    out += 2 * (count - 1);
    for (size_t i = 0; i < count && out < limit; i++) {
        const uint8_t *start = out;
        encode_stream(encoder, (Input){in.next + i * share, smaller(share, in.length - i * share)}, &out, limit);
        if (i + 1 < count) sizes = store(sizes, (uint64_t)(out - start), 2);
    }
    return out < limit ? out : NULL;
}
