/* The Huffman encoder's loop for 64 symbols at a time. It writes the bits that huffman_encoder.c would.
 *
 * The codes of neighbours are joined into words, each word is shifted to its place within a byte, and one compress
 * closes the gaps between them.
 */

#include "frames.h"

#ifdef __x86_64__

enum { BATCH = 32 };

typedef uint32_t Lanes32 __attribute__((vector_size(64)));
typedef uint64_t Lanes64 __attribute__((vector_size(64)));

/* The last lane of `latest` has the stream's newest bits at its top. Every lane of `waiting` has `Writer.count`. */
typedef struct {
    __m512i latest, waiting;
    uint8_t *next;
} WideWriter;

INLINE void prefetch(Input *ahead) {
    Input lines;
    if (take(ahead, 128, &lines)) __builtin_prefetch(lines.next, 0, 2), __builtin_prefetch(lines.next + 64, 0, 2);
}

AVX512 INLINE __m512i look_up(const __m512i table[4], __m512i symbols) {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(symbols), _mm512_permutex2var_epi8(table[0], symbols, table[1]),
                                  _mm512_permutex2var_epi8(table[2], symbols, table[3]));
}

/* Eight words of 4 to 56 bits. */
AVX512 INLINE void put_words(WideWriter *w, __m512i words, __m512i lengths) {
    const __m512i zero = _mm512_setzero_si512(), seven = _mm512_set1_epi64(7), width = _mm512_set1_epi64(64);
    __m512i ends = lengths + _mm512_alignr_epi64(lengths, zero, 7);
    ends += _mm512_alignr_epi64(ends, zero, 6);
    ends += _mm512_alignr_epi64(ends, zero, 4);
    __m512i offsets = (ends - lengths + w->waiting) & seven;
    w->waiting = (w->waiting + _mm512_permutexvar_epi64(seven, ends)) & seven;

    /* The bits that wait before a word may come from both of the words before it. */
    __m512i raised = _mm512_sllv_epi64(words, width - lengths);
    __m512i latest = raised | _mm512_srlv_epi64(_mm512_alignr_epi64(raised, w->latest, 7), lengths);
    __m512i before = _mm512_srlv_epi64(_mm512_alignr_epi64(latest, w->latest, 7), width - offsets);
    w->latest = latest;

    const __m512i first_byte = _mm512_set4_epi64(0x0808080808080808, 0, 0x0808080808080808, 0);
    __mmask64 whole = _mm512_cmple_epu8_mask(_mm512_set1_epi64(0x4038302820181008),
                                             _mm512_shuffle_epi8(offsets + lengths, first_byte));
    _mm512_storeu_si512(w->next, compress_lanes(1, whole, _mm512_sllv_epi64(words, offsets) | before));
    w->next += __builtin_popcountll(whole);
}

/* Each lane has four codes in its bytes, and in those of `ends` the bit at which each ends. */
#define JOIN_FOUR(codes, ends)                                                                            \
    ((codes & 255) | (codes >> 8 & 255) << (ends & 31) | (codes >> 16 & 255) << (ends >> 8 & 31) | \
     codes >> 24 << (ends >> 16 & (8 * sizeof ends[0] - 1)))

/* Words on their way. Joining and placing each take long to finish, so the CPU overlaps them best in separate loops. */
typedef struct {
    __m512i words, lengths;
} Words;

AVX512 INLINE Words fours_of(__m256i four_codes, __m256i four_ends) {
    Lanes64 codes = (Lanes64)_mm512_cvtepu32_epi64(four_codes), ends = (Lanes64)_mm512_cvtepu32_epi64(four_ends);
    return (Words){(__m512i)JOIN_FOUR(codes, ends), (__m512i)(ends >> 24)};
}

/* Appends the words of 64 symbols: eight codes to a word, or four if eight may not fit. */
AVX512 INLINE Words *join_codes(Lanes32 codes, Lanes32 lengths, Words *next) {
    Lanes32 ends = lengths * 0x01010101;
    if (_mm512_cmpge_epu32_mask((__m512i)ends, _mm512_set1_epi32(29 << 24))) {
        *next++ = fours_of(_mm512_castsi512_si256((__m512i)codes), _mm512_castsi512_si256((__m512i)ends));
        *next = fours_of(_mm512_extracti64x4_epi64((__m512i)codes, 1), _mm512_extracti64x4_epi64((__m512i)ends, 1));
    } else {
        Lanes64 fours = (Lanes64)JOIN_FOUR(codes, ends), first = (Lanes64)ends >> 24 & 255;
        *next = (Words){(__m512i)((fours & UINT32_MAX) | fours >> 32 << first),
                        (__m512i)(first + ((Lanes64)ends >> 56))};
    }
    return next + 1;
}

AVX512 size_t put_vectors(Encoder *encoder, Input in, Writer *writer, const uint8_t *limit) {
    __m512i code_table[4], length_table[4];
    uint8_t backwards[64];
    for (int i = 0; i < 4; i++) {
        code_table[i] = _mm512_loadu_si512(encoder->codes + 64 * i);
        length_table[i] = _mm512_loadu_si512(encoder->lengths + 64 * i);
    }
    for (int i = 0; i < 64; i++) backwards[i] = (uint8_t)(63 - i);
    const __m512i reversal = _mm512_loadu_si512(backwards);
    WideWriter w = {_mm512_setzero_si512(), _mm512_setzero_si512(), writer->next};
    Input ahead = encoder->ahead;
    while (in.length >= 64 && w.next < limit) {
        Words batch[2 * BATCH], *end = batch;
        for (int i = 0; i < BATCH && in.length >= 64; i++) {
            __m512i symbols = _mm512_permutexvar_epi8(reversal, _mm512_loadu_si512(in.next + (in.length -= 64)));
            end = join_codes((Lanes32)look_up(code_table, symbols), (Lanes32)look_up(length_table, symbols), end);
            prefetch(&ahead);
        }
        for (Words *next = batch; next < end && w.next < limit; next++) {
            put_words(&w, next->words, next->lengths);
            prefetch(&ahead);
        }
    }
    encoder->ahead = ahead;
    *writer = (Writer){(uint64_t)w.latest[7], (uint64_t)w.waiting[0], w.next};
    return in.length;
}

#endif
