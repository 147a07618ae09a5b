/* A copy that nothing reads soon. Stores that bypass the cache need not fetch the lines that they overwrite. */

#include "frames.h"

#ifdef __x86_64__
/* `out` starts a cache line. Returns how many bytes it has done. */
AVX2 static size_t stream_lines(const uint8_t *bytes, size_t length, uint8_t *out) {
    length -= length % 64;
    for (size_t i = 0; i < length; i += 32)
        _mm256_stream_si256((__m256i *)(out + i), _mm256_loadu_si256((const __m256i *)(bytes + i)));
    _mm_sfence(); /* No lock orders such stores, and another thread or process reads them. */
    return length;
}
#endif

void copy_past_cache(Input data, uint8_t *out) {
    size_t done = 0;
#ifdef __x86_64__
    if (vectors) {
        done = smaller(-(uintptr_t)out % 64, data.length);
        memcpy(out, data.next, done);
        done += stream_lines(data.next + done, data.length - done, out + done);
    }
#endif
    memcpy(out + done, data.next + done, data.length - done);
}
