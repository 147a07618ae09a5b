/* Elements to byte planes and back. The compiler vectorises each loop of a fixed width. */

#include "frames.h"

#define PLANE_PARAMETERS(type)                                                                                 \
    type *restrict p0, type *restrict p1, type *restrict p2, type *restrict p3, type *restrict p4, type *restrict p5, \
        type *restrict p6, type *restrict p7

/* The first `width` planes, each a parameter of its own: only then does `restrict` convince the compiler. */
#define PLANE_ARGUMENTS(p, width) \
    p[0], p[1], width > 2 ? p[2] : NULL, width > 2 ? p[3] : NULL, width > 4 ? p[4] : NULL, width > 4 ? p[5] : NULL, \
        width > 4 ? p[6] : NULL, width > 4 ? p[7] : NULL

INLINE void split_fixed(const uint8_t *restrict e, size_t count, size_t width, PLANE_PARAMETERS(uint8_t)) {
    for (size_t i = 0; i < count; i++, e += width) {
        p0[i] = e[0], p1[i] = e[1];
        if (width > 2) p2[i] = e[2], p3[i] = e[3];
        if (width > 4) p4[i] = e[4], p5[i] = e[5], p6[i] = e[6], p7[i] = e[7];
    }
}

INLINE void join_fixed(uint8_t *restrict e, size_t count, size_t width, PLANE_PARAMETERS(const uint8_t)) {
    for (size_t i = 0; i < count; i++, e += width) {
        e[0] = p0[i], e[1] = p1[i];
        if (width > 2) e[2] = p2[i], e[3] = p3[i];
        if (width > 4) e[4] = p4[i], e[5] = p5[i], e[6] = p6[i], e[7] = p7[i];
    }
}

INLINE void split_body(const uint8_t *elements, size_t count, size_t itemsize, uint8_t *const planes[]) {
    if (itemsize == 1) memcpy(planes[0], elements, count);
    else if (itemsize == 2) split_fixed(elements, count, 2, PLANE_ARGUMENTS(planes, 2));
    else if (itemsize == 4) split_fixed(elements, count, 4, PLANE_ARGUMENTS(planes, 4));
    else if (itemsize == 8) split_fixed(elements, count, 8, PLANE_ARGUMENTS(planes, 8));
    else
        for (size_t p = 0; p < itemsize; p++) {
            uint8_t *plane = planes[p];
            for (size_t i = 0; i < count; i++) plane[i] = elements[i * itemsize + p];
        }
}

INLINE void join_body(const uint8_t *const planes[], size_t count, size_t itemsize, uint8_t *elements) {
    if (itemsize == 1) memcpy(elements, planes[0], count);
    else if (itemsize == 2) join_fixed(elements, count, 2, PLANE_ARGUMENTS(planes, 2));
    else if (itemsize == 4) join_fixed(elements, count, 4, PLANE_ARGUMENTS(planes, 4));
    else if (itemsize == 8) join_fixed(elements, count, 8, PLANE_ARGUMENTS(planes, 8));
    else
        for (size_t p = 0; p < itemsize; p++) {
            const uint8_t *plane = planes[p];
            for (size_t i = 0; i < count; i++) elements[i * itemsize + p] = plane[i];
        }
}

DISPATCHED(split, (const uint8_t *e, size_t count, size_t itemsize, uint8_t *const p[]), (e, count, itemsize, p))
DISPATCHED(join, (const uint8_t *const p[], size_t count, size_t itemsize, uint8_t *e), (p, count, itemsize, e))

#ifdef __x86_64__
#define FOR_PLANES(p) _Pragma("GCC unroll 4") for (size_t p = 0; p < width; p++)

/* The CPU's own prefetching stops at each page. */
INLINE void fetch_ahead(const uint8_t *bytes, size_t distance) {
    __builtin_prefetch((const void *)((uintptr_t)bytes + distance));
}

/* Sends bytes 0, 2, 4... of all the vectors to the first half of them, and bytes 1, 3, 5... to the second. */
AVX512 INLINE void unzip(size_t width, __m512i v[4], __m512i even) {
    __m512i old[4] = {v[0], v[1], v[2], v[3]};
    FOR_PLANES(p) {
        const __m512i *pair = old + 2 * p % width;
        v[p] = _mm512_permutex2var_epi8(pair[0], even | _mm512_set1_epi8(2 * p >= width), pair[1]);
    }
}

AVX512 INLINE size_t split_vectors(size_t width, const uint8_t *elements, size_t count, uint8_t *const planes[]) {
    uint8_t places[64], *out[4];
    for (int i = 0; i < 64; i++) places[i] = (uint8_t)(2 * i);
    const __m512i even = _mm512_loadu_si512(places);
    FOR_PLANES(p) out[p] = planes[p];
    for (size_t i = 0; i + 64 <= count; i += 64, elements += 64 * width) {
        __m512i v[4] = {0};
        FOR_PLANES(p) v[p] = _mm512_loadu_si512(elements + 64 * p), fetch_ahead(elements + 64 * p, 4096);
        for (size_t step = 1; step < width; step *= 2) unzip(width, v, even);
        FOR_PLANES(p) _mm512_storeu_si512(out[p] + i, v[p]), fetch_ahead(out[p] + i, 1024);
    }
    return count - count % 64;
}

/* Returns how many elements it has done. */
AVX512 static size_t split_most(const uint8_t *elements, size_t count, size_t itemsize, uint8_t *const planes[]) {
    if (itemsize == 2) return split_vectors(2, elements, count, planes);
    return itemsize == 4 ? split_vectors(4, elements, count, planes) : 0;
}
#endif

void split_planes(const uint8_t *elements, size_t count, size_t itemsize, uint8_t *const planes[]) {
    uint8_t *rest[MAX_ITEMSIZE];
    size_t done = 0;
#ifdef __x86_64__
    if (vectors == WITH_AVX512) done = split_most(elements, count, itemsize, planes);
#endif
    for (size_t p = 0; p < itemsize; p++) rest[p] = planes[p] + done;
    split(elements + done * itemsize, count - done, itemsize, rest);
}

void join_planes(const uint8_t *const planes[], size_t count, size_t itemsize, uint8_t *elements) {
    join(planes, count, itemsize, elements);
}
