/* float32 to bfloat16, with the bits that ml_dtypes gives, several times as fast. */

#include "frames.h"

INLINE void round_each(const uint8_t *values, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + 4 * i, 4);
        uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1), quiet_nan = (bits & 0x80000000) | 0x7fc00000;
        uint16_t rounded = (uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? quiet_nan : nearest_even) >> 16);
        memcpy(out + 2 * i, &rounded, 2);
    }
}

#ifdef __x86_64__
AVX2 static void round_avx2(const uint8_t *values, size_t count, uint8_t *out) { round_each(values, count, out); }
AVX512 static void round_avx512(const uint8_t *values, size_t count, uint8_t *out) { round_each(values, count, out); }
#endif

void round_to_bfloat16(Input values, uint8_t *out) {
    void (*round)(const uint8_t *, size_t, uint8_t *) = NULL;
#ifdef __x86_64__
    round = vectors == WITH_AVX512 ? round_avx512 : vectors ? round_avx2 : NULL;
#endif
    if (round) round(values.next, values.length / 4, out);
    else round_each(values.next, values.length / 4, out);
}
