/* The changes of a sparse residual (FORMAT.md, "Sparse residuals"). sparse_numpy.py is the oracle. */

#include <stdbool.h>
#include <string.h>

#include "cpu.h"

/* As a gap it skips that many words and changes none. As a step it stands for the next wide one. */
enum { ESCAPE = 255, LINE = 64, BYTES_AHEAD = 4096, GAPS_AT_ONCE = 256 };

typedef struct {
    uint8_t *gaps, *steps, *wide;
    size_t gap_count, step_count, wide_count;
} Changes;

INLINE uint64_t word_at(const uint8_t *bytes, size_t width) {
    uint64_t word = 0;
    memcpy(&word, bytes, width);
    return word;
}

/* A bit for each byte of a cache line that differs. */
INLINE uint64_t differing_bytes(const uint8_t *first, const uint8_t *second, bool with_vectors) {
    uint64_t mask = 0;
#ifdef __x86_64__
    if (with_vectors) {
        for (size_t i = 0; i < LINE; i += 16) {
            __m128i a = _mm_loadu_si128((const __m128i *)(first + i)), b = _mm_loadu_si128((const __m128i *)(second + i));
            mask |= (uint64_t)_mm_movemask_epi8(_mm_cmpeq_epi8(a, b)) << i;
        }
        return ~mask;
    }
#endif
    (void)with_vectors;
    const uint64_t low = 0x7f7f7f7f7f7f7f7f;
    for (size_t i = 0; i < LINE; i += 8) {
        uint64_t x = word_at(first + i, 8) ^ word_at(second + i, 8), tops = (x | ((x & low) + low)) & ~low;
        mask |= (tops * 0x0002040810204081 >> 56) << i;
    }
    return mask;
}

/* Of a mask of bytes, the bit of each word's first byte is set if any of the word's bits was. */
INLINE uint64_t first_of_each_word(uint64_t mask, size_t width) {
    for (size_t span = 1; span < width; span *= 2) mask |= mask >> span;
    return mask & UINT64_MAX / ((1u << width) - 1);
}

/* Notes how word `at` changes, and gives `base` the new one. `*next` is the first word after the last change. */
INLINE void note_change(Changes *out, const uint8_t *values, uint8_t *base, size_t at, size_t *next, size_t width) {
    size_t gap = at - *next;
    for (; gap >= ESCAPE; gap -= ESCAPE) out->gaps[out->gap_count++] = ESCAPE;
    out->gaps[out->gap_count++] = (uint8_t)gap;
    *next = at + 1;
    uint64_t value = word_at(values + at * width, width), step = value - word_at(base + at * width, width);
    uint64_t zigzag = (step << 1 ^ -(step >> (8 * width - 1) & 1)) & UINT64_MAX >> (64 - 8 * width);
    memcpy(base + at * width, &value, width);
    out->steps[out->step_count++] = zigzag > ESCAPE ? ESCAPE : (uint8_t)(zigzag - 1);
    if (zigzag > ESCAPE) memcpy(out->wide + width * out->wide_count++, &zigzag, width);
}

/* Each part of `out` has room for an entry for every word. */
INLINE Changes advance_words(Changes out, const uint8_t *values, uint8_t *base, size_t length, size_t width) {
    size_t next = 0, done = 0;
    bool with_vectors = vectors;
    while (done + LINE <= length) {
        /* The lines are compared first, so that no mispredicted branch holds up the reads from memory. */
        uint64_t masks[64], changed = 0;
        size_t lines = (length - done) / LINE < 64 ? (length - done) / LINE : 64;
        for (size_t line = 0; line < lines; line++) {
            __builtin_prefetch((const void *)((uintptr_t)base + done + line * LINE + BYTES_AHEAD));
            masks[line] = differing_bytes(values + done + line * LINE, base + done + line * LINE, with_vectors);
            changed |= (uint64_t)(masks[line] != 0) << line;
        }
        for (; changed; changed &= changed - 1) {
            size_t line = (size_t)__builtin_ctzll(changed), start = done + line * LINE;
            for (uint64_t mask = first_of_each_word(masks[line], width); mask; mask &= mask - 1)
                note_change(&out, values, base, (start + (size_t)__builtin_ctzll(mask)) / width, &next, width);
        }
        done += lines * LINE;
    }
    for (; done < length; done += width)
        if (memcmp(values + done, base + done, width)) note_change(&out, values, base, done / width, &next, width);
    return out;
}

/* Whether the three parts agree with each other, and stay within `count` words. */
static bool changes_fit(Changes in, size_t count) {
    size_t skipped = 0, changed = 0, wide = 0;
    for (size_t i = 0; i < in.gap_count; i++) skipped += in.gaps[i], changed += in.gaps[i] != ESCAPE;
    for (size_t i = 0; i < in.step_count; i++) wide += in.steps[i] == ESCAPE;
    return changed == in.step_count && wide == in.wide_count && skipped + changed <= count;
}

/* The changes fit. */
INLINE void patch_words(Changes in, uint8_t *values, size_t width) {
    size_t at = 0;
    for (size_t done = 0; done < in.gap_count; done += GAPS_AT_ONCE) {
        /* Listed with no branch, and then all fetched at once: they lie too far apart for the CPU to guess the next. */
        size_t places[GAPS_AT_ONCE], count = 0;
        for (size_t i = done; i < in.gap_count && i < done + GAPS_AT_ONCE; i++) {
            size_t is_change = in.gaps[i] != ESCAPE;
            places[count] = at += in.gaps[i];
            count += is_change, at += is_change;
        }
        for (size_t i = 0; i < count; i++) __builtin_prefetch(values + places[i] * width, 1);
        for (size_t i = 0; i < count; i++) {
            uint64_t zigzag = *in.steps++ + 1u;
            if (zigzag > ESCAPE) zigzag = word_at(in.wide, width), in.wide += width;
            uint64_t value = word_at(values + places[i] * width, width) + (zigzag >> 1 ^ -(zigzag & 1));
            memcpy(values + places[i] * width, &value, width);
        }
    }
}
