/* How often each byte occurs. */

#include "frames.h"

enum {
    /* Neighbours count in different tables, so that a frequent byte does not wait for its own last increment. */
    TABLES = 4,
    RUN = 32,
    /* A prime, so that the runs meet every column of a matrix. */
    RUN_STRIDE = 251,
    MIN_SAMPLED_LENGTH = 48 << 10,
    /* With more, a sample misjudges the rare ones, at a cost of up to 1%. */
    MAX_SAMPLED_SYMBOLS = 128,
};

static void count_runs(const uint8_t *bytes, size_t length, size_t stride, uint32_t counts[SYMBOLS]) {
    uint32_t tables[TABLES][SYMBOLS] = {{0}};
    size_t start = 0;
    for (; start + RUN <= length; start += stride) {
#pragma GCC unroll 32
        for (size_t i = 0; i < RUN; i++) tables[i % TABLES][bytes[start + i]]++;
    }
    for (; start < length; start++) tables[0][bytes[start]]++;
    for (int s = 0; s < SYMBOLS; s++) counts[s] = tables[0][s] + tables[1][s] + tables[2][s] + tables[3][s];
}

void count_bytes(const uint8_t *bytes, size_t length, uint32_t counts[SYMBOLS]) {
    count_runs(bytes, length, RUN, counts);
}

#ifdef __x86_64__
/* Marks the bytes of whole pairs of vectors, and returns how many that were. */
AVX2 static size_t mark_vectors(const uint8_t *bytes, size_t length, bool seen[SYMBOLS]) {
    /* Byte s is bit (s >> 4 & 7) of unseen[s >> 7][s & 15], which three shuffles look up. */
    uint8_t unseen[2][16] = {{0}};
    for (int s = 0; s < SYMBOLS; s++) unseen[s >> 7][s & 15] |= (uint8_t)(!seen[s] << (s >> 4 & 7));
    const __m256i bit_of = _mm256_set1_epi64x((long long)0x8040201008040201);
    size_t start = 0;
    for (; start + 64 <= length; start += 64) {
        __m256i low = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)unseen[0]));
        __m256i high = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)unseen[1]));
        __m256i found = _mm256_setzero_si256();
        for (size_t half = 0; half < 64; half += 32) {
            __m256i v = _mm256_loadu_si256((const __m256i *)(bytes + start + half));
            __m256i row = _mm256_shuffle_epi8(low, v) | _mm256_shuffle_epi8(high, v ^ _mm256_set1_epi8(-128));
            found |= row & _mm256_shuffle_epi8(bit_of, _mm256_srli_epi16(v, 4) & _mm256_set1_epi8(7));
        }
        if (__builtin_expect(_mm256_testz_si256(found, found), 1)) continue;
        for (size_t i = start; i < start + 64; i++) {
            uint8_t s = bytes[i];
            seen[s] = true;
            unseen[s >> 7][s & 15] &= (uint8_t)~(1 << (s >> 4 & 7));
        }
    }
    return start;
}
#endif

void estimate_counts(const uint8_t *bytes, size_t length, uint32_t counts[SYMBOLS]) {
    bool seen[SYMBOLS];
    size_t symbols = 0, marked = 0;
    if (length >= MIN_SAMPLED_LENGTH) {
        count_runs(bytes, length, RUN_STRIDE, counts);
        for (int s = 0; s < SYMBOLS; s++) symbols += seen[s] = counts[s];
    }
    if (!symbols || symbols > MAX_SAMPLED_SYMBOLS) {
        count_bytes(bytes, length, counts);
        return;
    }
#ifdef __x86_64__
    if (vectors) marked = mark_vectors(bytes, length, seen);
#endif
    for (; marked < length; marked++) seen[bytes[marked]] = true;
    for (int s = 0; s < SYMBOLS; s++) counts[s] = counts[s] * RUN_STRIDE / RUN + seen[s];
}

/* In 65536ths, and within 0.002. Floating point would make the choices depend on the maths library. */
static uint64_t logarithm(uint32_t nonzero) {
    int whole = highest_bit(nonzero);
    uint64_t x = ((uint64_t)nonzero << 16 >> whole) - 65536;
    return ((uint64_t)whole << 16) + x + (x * (65536 - x) * (27714 - (10400 * x >> 16)) >> 32);
}

uint32_t entropy(const uint32_t counts[SYMBOLS], uint16_t costs[SYMBOLS]) {
    uint32_t total = 0;
    for (int s = 0; s < SYMBOLS; s++) total += counts[s];
    uint64_t sum = 0, log_total = logarithm(total);
    for (int s = 0; s < SYMBOLS; s++) {
        if (!counts[s]) continue;
        uint64_t cost = log_total - logarithm(counts[s]);
        costs[s] = (uint16_t)(cost / (65536 / BIT));
        sum += counts[s] * cost;
    }
    return (uint32_t)(sum / total / (65536 / BIT));
}
