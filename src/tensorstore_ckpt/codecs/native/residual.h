/* The content of a residual (FORMAT.md, "Residuals"). residual_numpy.py writes the same bytes, and is the oracle. */

#include <stdint.h>
#include <string.h>

#include "residual_avx512.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The residual codec needs a little-endian machine."
#endif

/* The loader picks the clone for the CPU at hand. */
#if defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#if __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#endif
#else
#define VECTORISED
#endif

enum {
    GROUPS = 256,
    MAX_WIDTH = 8,
    MAX_DEPTH = 10,
    MAX_PIECES = 1 + GROUPS * MAX_WIDTH * (MAX_DEPTH + 1),
    MAX_HEADER = 3 + GROUPS * (5 + MAX_WIDTH),
    /* Elements that pass through the vector and scalar loops together, within the L1 cache. */
    BLOCK = 2048,
    /* Bitmaps are read and written a word at a time. */
    SLACK = 16 * (MAX_DEPTH + 1),
    /* Bytes after each group, which a vector may overwrite. */
    GAP = 64,
    CELL_WORDS = 16,
};

typedef struct {
    size_t count;
    int width;
    int mantissa_bits;
    int exponent_bits; /* 0 for integers */
} Elements;

typedef struct {
    uint8_t *data;
    size_t length;
    uint32_t *ends; /* Where each piece with statistics of its own ends. */
    size_t pieces;
} Output;

typedef struct {
    const uint8_t *next;
    const uint8_t *end;
} Input;

static inline uint64_t load_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static void end_piece(Output *out) { out->ends[out->pieces++] = (uint32_t)out->length; }

VECTORISED static size_t count_nonzero(const uint8_t *bytes, size_t length) {
    uint32_t count = 0;
    for (size_t i = 0; i < length; i++) count += bytes[i] != 0;
    return count;
}

/* Appends `bytes`, behind as many bitmaps as pay, and returns their number. `bytes` has SLACK bytes of room. */
static uint8_t put_sparse(Output *out, uint8_t *bytes, size_t length, uint8_t *scratch) {
    if (length <= 8 || 3 * count_nonzero(bytes, length) > length) {
        memcpy(out->data + out->length, bytes, length);
        out->length += length;
        end_piece(out);
        return 0;
    }
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
    size_t bitmap_length = (length + 7) / 8;
    memset(bytes + length, 0, 8);
    for (size_t i = IF_WIDE(1, mark_nonzero(bytes, length, scratch) / 8, 0); i < bitmap_length; i++) {
        uint64_t word = load_word(bytes + 8 * i);
        uint64_t nonzero = (((word & low_bits) + low_bits) | word) & ~low_bits;
        scratch[i] = (uint8_t)((nonzero >> 7) * 0x0102040810204080 >> 56); /* Gathers the eight flags. */
    }
    memset(scratch + bitmap_length, 0, 8);
    uint8_t depth = put_sparse(out, scratch, bitmap_length, scratch + bitmap_length + 8);
    uint8_t *next = out->data + out->length;
    for (size_t i = IF_WIDE(1, put_nonzero(bytes, length, &next) / 8, 0); i < bitmap_length; i += 8)
        for (uint64_t bits = load_word(scratch + i); bits; bits &= bits - 1)
            *next++ = bytes[8 * i + (size_t)__builtin_ctzll(bits)];
    out->length = (size_t)(next - out->data);
    end_piece(out);
    return (uint8_t)(depth + 1);
}

/* Fills `bytes`, which has SLACK bytes of room. Returns 0 if the input is invalid. */
static int get_sparse(Input *in, uint8_t *bytes, size_t length, int depth, uint8_t *scratch) {
    if (depth == 0) {
        if ((size_t)(in->end - in->next) < length) return 0;
        memcpy(bytes, in->next, length);
        in->next += length;
        return 1;
    }
    size_t bitmap_length = (length + 7) / 8;
    if (!get_sparse(in, scratch, bitmap_length, depth - 1, scratch + bitmap_length + 8)) return 0;
    if (length % 8 && scratch[bitmap_length - 1] >> (length % 8)) return 0;
    memset(scratch + bitmap_length, 0, 8);
    const uint8_t *next = in->next, *end = in->end;
    size_t done = IF_WIDE(1, get_nonzero(bytes, length, scratch, &next, end), 0);
    memset(bytes + done, 0, length - done);
    for (size_t i = done / 8; i < bitmap_length; i += 8)
        for (uint64_t bits = load_word(scratch + i); bits; bits &= bits - 1) {
            if (next == end) return 0;
            bytes[8 * i + (size_t)__builtin_ctzll(bits)] = *next++;
        }
    in->next = next;
    return 1;
}

/* Each element's place in group order. A loop that also used the places would stall on addresses not yet known. */
static void take_places(uint32_t *restrict cursors, const uint8_t *restrict keys, uint32_t *restrict places, size_t n) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
        uint64_t word = load_word(keys + i);
        _Pragma("GCC unroll 8") for (size_t lane = 0; lane < 8; lane++)
            places[i + lane] = cursors[word >> 8 * lane & 255]++;
    }
    for (; i < n; i++) places[i] = cursors[keys[i]]++;
}

/* Four tallies, because neighbours often share a key and would wait for each other. */
static void tally(uint32_t tallies[4][GROUPS], const uint8_t *keys, size_t n) {
    for (size_t i = 0; i + 4 <= n; i += 4)
        for (size_t lane = 0; lane < 4; lane++) tallies[lane][keys[i + lane]]++;
    for (size_t i = n / 4 * 4; i < n; i++) tallies[0][keys[i]]++;
}

/* The keys with the greatest counts. Any distinct ones would be right, and only slower. */
static void choose_common(const uint32_t counts[GROUPS], uint8_t common[COMMON]) {
    for (int key = 0; key < GROUPS; key++) {
        int place = key < COMMON ? key : COMMON;
        for (; place > 0 && counts[key] > counts[common[place - 1]]; place--)
            if (place < COMMON) common[place] = common[place - 1];
        if (place < COMMON) common[place] = (uint8_t)key;
    }
}

/* Scratch bytes for one plane, and for all its bitmaps. */
static size_t plane_room(size_t count) { return count + SLACK; }
static size_t bitmap_room(size_t count) { return count / 7 + SLACK; }

#define DEFINE_CODEC(BITS)                                                                                             \
    typedef uint##BITS##_t __attribute__((aligned(1), may_alias)) u##BITS;                                             \
                                                                                                                       \
    static inline void keys_##BITS(Elements e, const u##BITS *restrict base, uint8_t *restrict keys, size_t n) {       \
        const uint##BITS##_t mask = (uint##BITS##_t)((1u << e.exponent_bits) - 1);                                     \
        const int shift = e.mantissa_bits & (BITS - 1);                                                                \
        for (size_t i = 0; i < n; i++) {                                                                               \
            uint##BITS##_t exponent = (uint##BITS##_t)(base[i] >> shift) & mask;                                       \
            int32_t centred = (int32_t)exponent - 896;                                                                 \
            keys[i] = BITS < 64 ? (uint8_t)exponent : (uint8_t)(centred < 0 ? 0 : centred > 255 ? 255 : centred);      \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    /* With `flip` set to all but the sign and the shifted-out bits, floats sort as integers. Its own inverse. */      \
    static inline uint##BITS##_t ordered_##BITS(uint##BITS##_t value, uint##BITS##_t flip) {                           \
        return value ^ ((uint##BITS##_t)((int##BITS##_t)value >> (BITS - 1)) & flip);                                  \
    }                                                                                                                  \
                                                                                                                       \
    static inline uint##BITS##_t flip_##BITS(Elements e, int shift) {                                                  \
        return e.exponent_bits ? (uint##BITS##_t)((UINT##BITS##_MAX >> 1) >> shift << shift) : 0;                      \
    }                                                                                                                  \
                                                                                                                       \
    VECTORISED static void encode_##BITS(Elements e, const u##BITS *restrict values, const u##BITS *restrict base,     \
                                         uint8_t *memory, Output *out) {                                               \
        u##BITS *sorted = (u##BITS *)memory;                                                                           \
        uint8_t *restrict plane = memory + e.count * (BITS / 8) + GROUPS * GAP;                                        \
        uint8_t keys[BLOCK], common[COMMON];                                                                           \
        uint##BITS##_t used = 0;                                                                                       \
        uint32_t tallies[4][GROUPS] = {{0}}, counts[GROUPS], cursors[GROUPS], total = 0;                               \
        for (size_t first = 0; first < e.count; first += BLOCK) {                                                      \
            size_t n = e.count - first < BLOCK ? e.count - first : BLOCK;                                              \
            for (size_t i = first; i < first + n; i++) used |= values[i] | base[i];                                    \
            keys_##BITS(e, base + first, keys, n);                                                                     \
            tally(tallies, keys, first ? IF_WIDE(1, count_common(common, keys, n, tallies[0]), n) : n);                \
            if (!first) choose_common(tallies[0], common);                                                             \
        }                                                                                                              \
        const int shift = (used ? __builtin_ctzll(used) : 0) & (BITS - 1);                                             \
        const uint##BITS##_t flip = flip_##BITS(e, shift);                                                             \
                                                                                                                       \
        uint16_t groups = 0;                                                                                           \
        for (int key = 0; key < GROUPS; key++) {                                                                       \
            counts[key] = tallies[0][key] + tallies[1][key] + tallies[2][key] + tallies[3][key];                       \
            cursors[key] = total;                                                                                      \
            total += counts[key] + GAP / (BITS / 8);                                                                   \
            groups += counts[key] != 0;                                                                                \
        }                                                                                                              \
        choose_common(counts, common);                                                                                 \
        for (size_t first = 0; first < e.count; first += BLOCK) {                                                      \
            size_t n = e.count - first < BLOCK ? e.count - first : BLOCK;                                              \
            uint##BITS##_t zigzag[BLOCK];                                                                              \
            for (size_t i = 0; i < n; i++) {                                                                           \
                int##BITS##_t step =                                                                                   \
                    (int##BITS##_t)(ordered_##BITS(values[first + i], flip) - ordered_##BITS(base[first + i], flip));  \
                zigzag[i] =                                                                                            \
                    (uint##BITS##_t)((uint##BITS##_t)(step >> shift) << 1) ^ (uint##BITS##_t)(step >> (BITS - 1));     \
            }                                                                                                          \
            uint32_t places[BLOCK];                                                                                    \
            keys_##BITS(e, base + first, keys, n);                                                                     \
            n = IF_WIDE(BITS / 8, scatter_common(BITS / 8, common, keys, zigzag, n, cursors, memory), n);              \
            take_places(cursors, keys, places, n);                                                                     \
            for (size_t i = 0; i < n; i++) sorted[places[i]] = zigzag[i];                                              \
        }                                                                                                              \
                                                                                                                       \
        uint8_t *entry = out->data + 3;                                                                                \
        out->data[0] = (uint8_t)shift;                                                                                 \
        memcpy(out->data + 1, &groups, 2);                                                                             \
        out->length = 3 + (size_t)groups * (5 + BITS / 8);                                                             \
        end_piece(out);                                                                                                \
        for (int key = 0; key < GROUPS; key++) {                                                                       \
            const size_t n = counts[key];                                                                              \
            const u##BITS *group = sorted + cursors[key] - n;                                                          \
            if (!n) continue;                                                                                          \
            entry[0] = (uint8_t)key;                                                                                   \
            memcpy(entry + 1, &counts[key], 4);                                                                        \
            _Pragma("GCC unroll 8") for (int byte = 0; byte < BITS / 8; byte++) {                                      \
                for (size_t i = 0; i < n; i++) plane[i] = (uint8_t)(group[i] >> 8 * byte);                             \
                entry[5 + byte] = put_sparse(out, plane, n, plane + plane_room(e.count));                              \
            }                                                                                                          \
            entry += 5 + BITS / 8;                                                                                     \
        }                                                                                                              \
    }                                                                                                                  \
                                                                                                                       \
    VECTORISED static int decode_##BITS(Elements e, Input in, const u##BITS *restrict base, u##BITS *restrict values,  \
                                        uint8_t *memory) {                                                             \
        u##BITS *sorted = (u##BITS *)memory;                                                                           \
        uint8_t *planes = memory + (e.count + BLOCK) * (BITS / 8);                                                     \
        uint8_t *scratch = planes + plane_room(e.count) * (BITS / 8);                                                  \
        uint16_t groups;                                                                                               \
        if (in.end - in.next < 3 || in.next[0] >= BITS) return 0;                                                      \
        const int shift = in.next[0] & (BITS - 1);                                                                     \
        memcpy(&groups, in.next + 1, 2);                                                                               \
        const uint8_t *entry = in.next + 3;                                                                            \
        if ((size_t)(in.end - entry) < (size_t)groups * (5 + BITS / 8)) return 0;                                      \
        in.next = entry + (size_t)groups * (5 + BITS / 8);                                                             \
                                                                                                                       \
        uint32_t cursors[GROUPS] = {0}, ends[GROUPS] = {0}, counts[GROUPS] = {0}, total = 0, count;                    \
        for (int previous = -1; groups--; previous = entry[0], entry += 5 + BITS / 8) {                                \
            memcpy(&count, entry + 1, 4);                                                                              \
            if (entry[0] <= previous || count == 0 || count > e.count - total) return 0;                               \
            const size_t n = count, room = plane_room(n);                                                              \
            for (size_t byte = 0; byte < BITS / 8; byte++)                                                             \
                if (entry[5 + byte] > MAX_DEPTH ||                                                                     \
                    !get_sparse(&in, planes + byte * room, n, entry[5 + byte], scratch))                               \
                    return 0;                                                                                          \
            uint8_t *restrict group = (uint8_t *)(sorted + total);                                                     \
            for (size_t i = 0; i < n; i++)                                                                             \
                for (size_t byte = 0; byte < BITS / 8; byte++) group[i * (BITS / 8) + byte] = planes[byte * room + i]; \
            cursors[entry[0]] = total;                                                                                 \
            ends[entry[0]] = total += counts[entry[0]] = count;                                                        \
        }                                                                                                              \
        uint8_t common[COMMON];                                                                                        \
        choose_common(counts, common);                                                                                 \
        if (total != e.count || in.next != in.end) return 0;                                                           \
                                                                                                                       \
        /* With the wrong base a cursor runs past its group. Within one block it stays inside this margin. */          \
        memset(sorted + e.count, 0, BLOCK * (BITS / 8));                                                               \
        const uint##BITS##_t flip = flip_##BITS(e, shift);                                                             \
        for (size_t first = 0; first < e.count; first += BLOCK) {                                                      \
            size_t n = e.count - first < BLOCK ? e.count - first : BLOCK;                                              \
            uint##BITS##_t zigzag[BLOCK], rare[BLOCK + GAP];                                                           \
            uint8_t keys[BLOCK];                                                                                       \
            uint64_t gaps[BLOCK / 64] __attribute__((unused));                                                         \
            keys_##BITS(e, base + first, keys, n);                                                                     \
            size_t left =                                                                                              \
                IF_WIDE(BITS / 8, gather_common(BITS / 8, common, keys, zigzag, n, cursors, sorted, gaps), n);         \
            uint##BITS##_t *taken = left < n ? rare : zigzag;                                                          \
            for (size_t i = 0; i < left; i++) taken[i] = sorted[cursors[keys[i]]++];                                   \
            if (left < n) IF_WIDE(BITS / 8, fill_gaps(BITS / 8, zigzag, n, gaps, rare), (void)0);                      \
            int overrun = 0;                                                                                           \
            for (int key = 0; key < GROUPS; key++) overrun |= cursors[key] > ends[key];                                \
            if (overrun) return 0;                                                                                     \
            for (size_t i = 0; i < n; i++) {                                                                           \
                uint##BITS##_t step = (uint##BITS##_t)((zigzag[i] >> 1) ^ (0 - (zigzag[i] & 1)));                      \
                uint##BITS##_t moved = (uint##BITS##_t)(ordered_##BITS(base[first + i], flip) + (step << shift));      \
                values[first + i] = ordered_##BITS(moved, flip);                                                       \
            }                                                                                                          \
        }                                                                                                              \
        return 1;                                                                                                      \
    }

DEFINE_CODEC(8)
DEFINE_CODEC(16)
DEFINE_CODEC(32)
DEFINE_CODEC(64)

VECTORISED static void count_in_cells(const u64 *values, const u64 *base, size_t count, size_t *words, size_t *cells) {
    size_t all = 0, changed = 0;
    for (size_t cell = 0; cell < count; cell++, values += CELL_WORDS, base += CELL_WORDS) {
        size_t differing = 0;
#pragma GCC unroll 1
        for (size_t i = 0; i < CELL_WORDS; i++) differing += values[i] != base[i];
        all += differing;
        changed += differing != 0;
    }
    *words = all, *cells = changed;
}
