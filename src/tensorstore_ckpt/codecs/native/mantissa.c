/* Floats rounded to fewer bits of mantissa, with the bits that mantissa.py gives. */

#include "frames.h"

enum { BLOCK = 256 };

/* Any value. `stored` is the number of mantissa bits that its type has. */
INLINE uint64_t round_one(uint64_t bits, uint64_t sign, int stored, int kept) {
    uint64_t magnitude = bits & (sign - 1), infinity = (sign - 1) >> stored << stored;
    int leading = 63 - __builtin_clzll(magnitude | 1), dropped = (leading < stored ? leading : stored) - kept;
    if (magnitude >= infinity || dropped <= 0) return bits;
    uint64_t low = ((uint64_t)1 << dropped) - 1, nearest = (magnitude + (low >> 1) + (magnitude >> dropped & 1)) & ~low;
    return (bits & sign) | (nearest < infinity ? nearest : magnitude & ~low);
}

/* The first loop is one that compilers vectorise. It is right but for subnormals and the very top of the range. */
#define ROUND_ALL(T)                                                                                            \
    INLINE void round_##T##_body(const uint8_t *restrict values, size_t count, int stored, int kept,           \
                                 uint8_t *restrict out) {                                                       \
        const T sign = (T)((T)1 << (8 * sizeof(T) - 1)), unit = (T)((T)1 << (stored - kept));                   \
        const T normal = (T)((T)1 << stored), largest = (T)(sign - normal - unit);                              \
        for (size_t first = 0; first < count; first += BLOCK) {                                                 \
            size_t stop = smaller(count, first + BLOCK);                                                        \
            T bits, unusual = 0;                                                                                \
            for (size_t i = first; i < stop; i++) {                                                             \
                memcpy(&bits, values + sizeof(T) * i, sizeof(T));                                               \
                T magnitude = (T)(bits & (sign - 1));                                                           \
                unusual |= (T)(((T)(magnitude - 1) < (T)(normal - 1)) | (magnitude > largest));                 \
                bits = (T)((bits + unit / 2 - ((bits & unit) == 0)) & ~(T)(unit - 1));                          \
                memcpy(out + sizeof(T) * i, &bits, sizeof(T));                                                  \
            }                                                                                                   \
            for (size_t i = first; unusual && i < stop; i++) {                                                  \
                memcpy(&bits, values + sizeof(T) * i, sizeof(T));                                               \
                bits = (T)round_one(bits, sign, stored, kept);                                                  \
                memcpy(out + sizeof(T) * i, &bits, sizeof(T));                                                  \
            }                                                                                                   \
        }                                                                                                       \
    }                                                                                                           \
    DISPATCHED(round_##T, (const uint8_t *values, size_t count, int stored, int kept, uint8_t *out),            \
               (values, count, stored, kept, out))

ROUND_ALL(uint16_t)
ROUND_ALL(uint32_t)
ROUND_ALL(uint64_t)

void round_mantissas(Input values, size_t itemsize, int stored, int kept, uint8_t *out) {
    if (itemsize == 2) round_uint16_t(values.next, values.length / 2, stored, kept, out);
    else if (itemsize == 4) round_uint32_t(values.next, values.length / 4, stored, kept, out);
    else round_uint64_t(values.next, values.length / 8, stored, kept, out);
}
