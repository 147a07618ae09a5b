/* The residual codec's loops in AVX-512, for words of up to 4 bytes.
 *
 * Nearly all weights have one of a few exponents. The words of these common keys are picked from each vector with one
 * compress for each key. The rare ones are gathered into a list, for the scalar loops.
 */

#include <string.h>

#include "cpu.h"

enum { COMMON = 8 };

#ifdef __x86_64__
#define IF_WIDE(width, call, otherwise) (vectors == WITH_AVX512 && (width) <= 4 ? call : otherwise)

#define FOR_COMMON(c) _Pragma("GCC unroll 8") for (int c = 0; c < COMMON; c++)
/* The 64 words of a vector of keys fill `width` vectors. */
#define FOR_PARTS(p) _Pragma("GCC unroll 4") for (size_t p = 0; p < width; p++)

INLINE uint64_t part_of(uint64_t mask, size_t part, size_t width) {
    return mask >> (64 / width * part) & UINT64_MAX >> (64 - 64 / width);
}

/* Appends the words that `mask` picks, and overwrites up to 64 bytes after them. */
AVX512 INLINE uint8_t *append(size_t width, uint64_t mask, const __m512i words[], uint8_t *next) {
    FOR_PARTS(p) {
        uint64_t part = part_of(mask, p, width);
        _mm512_storeu_si512(next, compress_lanes(width, part, words[p]));
        next += width * (size_t)__builtin_popcountll(part);
    }
    return next;
}

/* The inverse. It reads up to 64 bytes past the words that it takes. */
AVX512 INLINE const uint8_t *insert(size_t width, uint64_t mask, __m512i words[], const uint8_t *next) {
    FOR_PARTS(p) {
        uint64_t part = part_of(mask, p, width);
        words[p] = expand_lanes(width, part, words[p], _mm512_loadu_si512(next));
        next += width * (size_t)__builtin_popcountll(part);
    }
    return next;
}

/* What is past the last whole vector counts as rare. Returns the number of all that are. */
INLINE size_t append_rest(size_t width, uint8_t *items, uint8_t *next, size_t n) {
    memmove(next, items + (n - n % 64) * width, n % 64 * width);
    return (size_t)(next - items) / width + n % 64;
}

/* Each of the next three moves the rare keys to the front, and returns their number. */

AVX512 static size_t count_common(const uint8_t common[COMMON], uint8_t *keys, size_t n, uint32_t *counts) {
    uint8_t *rare_keys = keys;
    uint32_t found[COMMON] = {0};
    for (size_t i = 0; i + 64 <= n; i += 64) {
        __m512i vector = _mm512_loadu_si512(keys + i);
        uint64_t rare = UINT64_MAX;
        FOR_COMMON(c) {
            uint64_t mask = _mm512_cmpeq_epi8_mask(vector, _mm512_set1_epi8((char)common[c]));
            found[c] += (uint32_t)__builtin_popcountll(mask);
            rare ^= mask;
        }
        rare_keys = append(1, rare, &vector, rare_keys);
    }
    FOR_COMMON(c) counts[common[c]] += found[c];
    return append_rest(1, keys, rare_keys, n);
}

/* The rare words move to the front too. */
AVX512 INLINE size_t scatter_words(size_t width, const uint8_t common[COMMON], uint8_t *keys, uint8_t *words, size_t n,
                                    uint32_t *cursors, uint8_t *sorted) {
    uint8_t *rare_keys = keys, *rare_words = words, *next[COMMON];
    __m512i wanted[COMMON];
    FOR_COMMON(c) next[c] = sorted + cursors[common[c]] * width, wanted[c] = _mm512_set1_epi8((char)common[c]);
    for (size_t i = 0; i + 64 <= n; i += 64) {
        __m512i vector = _mm512_loadu_si512(keys + i), parts[4];
        uint64_t rare = UINT64_MAX;
        FOR_PARTS(p) parts[p] = _mm512_loadu_si512(words + i * width + 64 * p);
        FOR_COMMON(c) {
            uint64_t mask = _mm512_cmpeq_epi8_mask(vector, wanted[c]);
            next[c] = append(width, mask, parts, next[c]);
            rare ^= mask;
        }
        rare_keys = append(1, rare, &vector, rare_keys);
        rare_words = append(width, rare, parts, rare_words);
    }
    FOR_COMMON(c) cursors[common[c]] = (uint32_t)((size_t)(next[c] - sorted) / width);
    append_rest(width, words, rare_words, n);
    return append_rest(1, keys, rare_keys, n);
}

/* `gaps` gets a mask for each 64 words, of the rare ones, which `fill_gaps` then adds. */
AVX512 INLINE size_t gather_words(size_t width, const uint8_t common[COMMON], uint8_t *keys, uint8_t *words, size_t n,
                                   uint32_t *cursors, const uint8_t *sorted, uint64_t *gaps) {
    uint8_t *rare_keys = keys;
    const uint8_t *next[COMMON];
    __m512i wanted[COMMON];
    FOR_COMMON(c) next[c] = sorted + cursors[common[c]] * width, wanted[c] = _mm512_set1_epi8((char)common[c]);
    for (size_t i = 0; i + 64 <= n; i += 64) {
        __m512i vector = _mm512_loadu_si512(keys + i), parts[4] = {0};
        uint64_t rare = UINT64_MAX;
        FOR_COMMON(c) {
            uint64_t mask = _mm512_cmpeq_epi8_mask(vector, wanted[c]);
            next[c] = insert(width, mask, parts, next[c]);
            rare ^= mask;
        }
        FOR_PARTS(p) _mm512_storeu_si512(words + i * width + 64 * p, parts[p]);
        rare_keys = append(1, gaps[i / 64] = rare, &vector, rare_keys);
    }
    FOR_COMMON(c) cursors[common[c]] = (uint32_t)((size_t)(next[c] - sorted) / width);
    return append_rest(1, keys, rare_keys, n);
}

AVX512 INLINE void fill_words(size_t width, uint8_t *words, size_t n, const uint64_t *gaps, const uint8_t *rare_words) {
    for (size_t i = 0; i + 64 <= n; i += 64) {
        __m512i parts[4];
        FOR_PARTS(p) parts[p] = _mm512_loadu_si512(words + i * width + 64 * p);
        rare_words = insert(width, gaps[i / 64], parts, rare_words);
        FOR_PARTS(p) _mm512_storeu_si512(words + i * width + 64 * p, parts[p]);
    }
    memcpy(words + (n - n % 64) * width, rare_words, n % 64 * width);
}

/* Compiles `function` for each width. */
#define BY_WIDTH(function, ...) \
    (width == 1 ? function(1, __VA_ARGS__) : width == 2 ? function(2, __VA_ARGS__) : function(4, __VA_ARGS__))

AVX512 static size_t scatter_common(size_t width, const uint8_t common[COMMON], uint8_t *keys, void *words, size_t n,
                                    uint32_t *cursors, void *sorted) {
    return BY_WIDTH(scatter_words, common, keys, words, n, cursors, sorted);
}

AVX512 static size_t gather_common(size_t width, const uint8_t common[COMMON], uint8_t *keys, void *words, size_t n,
                                   uint32_t *cursors, const void *sorted, uint64_t *gaps) {
    return BY_WIDTH(gather_words, common, keys, words, n, cursors, sorted, gaps);
}

AVX512 static void fill_gaps(size_t width, void *words, size_t n, const uint64_t *gaps, const void *rare_words) {
    BY_WIDTH(fill_words, words, n, gaps, rare_words);
}

/* Sparse strings. These do the whole vectors within `length` bytes, and return how many bytes that was. */

AVX512 static size_t mark_nonzero(const uint8_t *bytes, size_t length, uint8_t *bitmap) {
    for (size_t i = 0; i + 64 <= length; i += 64) {
        __m512i vector = _mm512_loadu_si512(bytes + i);
        uint64_t mask = _mm512_test_epi8_mask(vector, vector);
        memcpy(bitmap + i / 8, &mask, 8);
    }
    return length - length % 64;
}

AVX512 static size_t put_nonzero(const uint8_t *bytes, size_t length, uint8_t **out) {
    uint8_t *next = *out;
    for (size_t i = 0; i + 64 <= length; i += 64) {
        __m512i vector = _mm512_loadu_si512(bytes + i);
        uint64_t mask = _mm512_test_epi8_mask(vector, vector), count = (uint64_t)__builtin_popcountll(mask);
        _mm512_mask_storeu_epi8(next, _bzhi_u64(UINT64_MAX, (unsigned)count), compress_lanes(1, mask, vector));
        next += count;
    }
    *out = next;
    return length - length % 64;
}

/* It stops early where the input has less than a vector left. */
AVX512 static size_t get_nonzero(uint8_t *bytes, size_t length, const uint8_t *bitmap, const uint8_t **in,
                                 const uint8_t *end) {
    const uint8_t *next = *in;
    size_t i = 0;
    for (uint64_t mask; i + 64 <= length && end - next >= 64; i += 64) {
        __m512i vector = _mm512_setzero_si512();
        memcpy(&mask, bitmap + i / 8, 8);
        next = insert(1, mask, &vector, next);
        _mm512_storeu_si512(bytes + i, vector);
    }
    *in = next;
    return i;
}

#else
#define IF_WIDE(width, call, otherwise) (otherwise)
#endif
