/* Which vector instructions run. Each extension has its own `vectors`, and writes the same bytes with any. */

#ifndef CPU_H
#define CPU_H

#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

enum { PORTABLE, WITH_AVX2, WITH_AVX512 };
extern int vectors;

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,bmi,bmi2,movbe")))
/* As of Ice Lake and Zen 4. Earlier CPUs with AVX-512 cannot compress bytes, and slow their clock for it. */
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi,bmi2,movbe,popcnt")))

/* The lanes of `width` bytes that `mask` picks, at the front. Merging into `lanes` spares Zen a false dependency. */
AVX512 INLINE __m512i compress_lanes(size_t width, uint64_t mask, __m512i lanes) {
    return width == 1   ? _mm512_mask_compress_epi8(lanes, mask, lanes)
           : width == 2 ? _mm512_mask_compress_epi16(lanes, (__mmask32)mask, lanes)
                        : _mm512_mask_compress_epi32(lanes, (__mmask16)mask, lanes);
}

/* `lanes`, with the first of `taken` in the places that `mask` picks. */
AVX512 INLINE __m512i expand_lanes(size_t width, uint64_t mask, __m512i lanes, __m512i taken) {
    return width == 1   ? _mm512_mask_expand_epi8(lanes, mask, taken)
           : width == 2 ? _mm512_mask_expand_epi16(lanes, (__mmask32)mask, taken)
                        : _mm512_mask_expand_epi32(lanes, (__mmask16)mask, taken);
}
#endif

static inline int best_vectors(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
        __get_cpuid(1, &a, &b, &c, &d) && c & bit_MOVBE)
        return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                       __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2")
                   ? WITH_AVX512
                   : WITH_AVX2;
#endif
    return PORTABLE;
}

/* Returns the level now in use. */
static inline int limit_vectors(long most) { return vectors = most < best_vectors() ? (int)most : best_vectors(); }

#endif
